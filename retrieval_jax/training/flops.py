"""Counts the floating-point operations of a jaxpr."""

import math
from typing import Any

# The number of [T, D] x [D, T] matmuls in each of cuDNN's attention kernels.
_ATTENTION_MATMUL_COUNTS = {
    "dot_product_attention_fwd_wrapper": 2,
    "dot_product_attention_bwd_wrapper": 5,
}


def list_subjaxprs(params: dict[str, Any]) -> list[Any]:
    """Returns the bodies of a call, loop or branch, given the equation's `params`.

    JAX's function for this is in different modules in the releases that we support.
    """
    subjaxprs = []
    for param in params.values():
        values = param if isinstance(param, tuple) else (param,)
        subjaxprs += [getattr(value, "jaxpr", value) for value in values if hasattr(value, "eqns")]
    return subjaxprs


def count_flops(jaxpr: Any) -> float:
    """Returns the FLOPs of all matmuls and convolutions, including rematerialized ones."""
    flop_count = 0.0
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        flop_count += _count_equation_flops(equation)
    return flop_count


def _count_equation_flops(equation: Any) -> float:
    primitive = equation.primitive.name
    params = equation.params
    if primitive == "dot_general":
        (contracted_axes, _), _ = params["dimension_numbers"]
        lhs_shape = equation.invars[0].aval.shape
        contracted_size = math.prod(lhs_shape[axis] for axis in contracted_axes)
        return 2 * contracted_size * equation.outvars[0].aval.size
    if primitive == "conv_general_dilated":
        kernel = equation.invars[1].aval
        output_channels = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        # The gradient of a strided convolution dilates its input with zeros, which cost nothing.
        dilation = math.prod(params["lhs_dilation"])
        return 2 * kernel.size / output_channels * equation.outvars[0].aval.size / dilation
    if primitive in _ATTENTION_MATMUL_COUNTS:
        queries = equation.invars[0].aval
        key_count = equation.invars[1].aval.shape[1]
        return _ATTENTION_MATMUL_COUNTS[primitive] * 2 * queries.size * key_count
    iteration_count = params.get("length", 1)
    return iteration_count * sum(map(count_flops, list_subjaxprs(params)))
