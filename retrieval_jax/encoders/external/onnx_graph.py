"""Converts a JAX function to ONNX, for the primitives that the built-in networks use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
import numpy as np

from retrieval_jax.base.errors import UserError
from retrieval_jax.encoders.external.onnx import INPUT_NAME, OUTPUT_NAME, import_onnx_package

# These versions are from 2023, and most runtimes support them.
_OPSET_VERSION = 18
_IR_VERSION = 8

_ELEMENTWISE_OPS = {
    "abs": "Abs",
    "add": "Add",
    "copy": "Identity",
    "cos": "Cos",
    "div": "Div",
    "erf": "Erf",
    "exp": "Exp",
    "log": "Log",
    "logistic": "Sigmoid",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "optimization_barrier": "Identity",
    "pow": "Pow",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "stop_gradient": "Identity",
    "sub": "Sub",
    "tanh": "Tanh",
}
_REDUCTION_OPS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax"}
_CALL_PRIMITIVES = (
    "checkpoint",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "jit",
    "pjit",
    "remat2",
)


def to_onnx_model(function: Callable[[Any], Any], input_shape: tuple[int, ...]) -> Any:
    """Returns an ONNX model that applies `function` to each row of a batch of any size.

    Args:
      function: maps one uint8 array to one float32 vector.
      input_shape: the shape of that array.
    """
    onnx = import_onnx_package("onnx")
    (batch_dim,) = jax.export.symbolic_shape("batch")
    inputs = jax.ShapeDtypeStruct((batch_dim, *input_shape), np.uint8)
    jaxpr = jax.make_jaxpr(jax.vmap(function))(inputs)
    builder = _GraphBuilder(onnx, batch_dim)
    (result,) = builder.add_jaxpr(jaxpr, [INPUT_NAME])
    builder.nodes.append(onnx.helper.make_node("Identity", [result], [OUTPUT_NAME]))
    input_info = onnx.helper.make_tensor_value_info(
        INPUT_NAME, onnx.TensorProto.UINT8, ["batch", *input_shape]
    )
    output_info = onnx.helper.make_tensor_value_info(
        OUTPUT_NAME, onnx.TensorProto.FLOAT, ["batch", jaxpr.out_avals[0].shape[1]]
    )
    graph = onnx.helper.make_graph(
        builder.nodes, "encoder", [input_info], [output_info], builder.constants
    )
    opsets = [onnx.helper.make_opsetid("", _OPSET_VERSION)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


class _GraphBuilder:
    """Collects the nodes and constants of an ONNX graph, in which a value is a name.

    The method `_convert_NAME` adds the nodes for an equation of the primitive NAME. It takes the
    equation and the names of its inputs, and returns the name or names of its outputs.
    """

    def __init__(self, onnx: Any, batch_dim: Any):
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._onnx = onnx
        self._batch_dim = batch_dim
        self._batch_size = self._add_node("Shape", INPUT_NAME, end=1)

    def add_jaxpr(self, closed_jaxpr: Any, inputs: list[str]) -> list[str]:
        """Adds the nodes of a closed or open jaxpr, and returns the names of its outputs."""
        jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
        constants = [self._add_constant(value) for value in getattr(closed_jaxpr, "consts", ())]
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def resolve_name(variable: Any) -> str:
            is_literal = hasattr(variable, "val")
            if is_literal:
                return self._add_constant(variable.val, variable.aval.dtype)
            return names[variable]

        for equation in jaxpr.eqns:
            outputs = self._add_equation(equation, list(map(resolve_name, equation.invars)))
            if isinstance(outputs, str):
                outputs = [outputs]
            names.update(zip(equation.outvars, outputs, strict=True))
        return list(map(resolve_name, jaxpr.outvars))

    def _add_equation(self, equation: Any, inputs: list[str]) -> str | list[str]:
        primitive = equation.primitive.name
        params = equation.params
        if primitive in _ELEMENTWISE_OPS:
            return self._add_node(_ELEMENTWISE_OPS[primitive], *inputs)
        if primitive in _REDUCTION_OPS:
            axes = self._add_int_vector(params["axes"])
            return self._add_node(_REDUCTION_OPS[primitive], *inputs, axes, keepdims=0)
        is_plain_reshape = primitive == "reshape" and params["dimensions"] is None
        if is_plain_reshape or primitive in ("squeeze", "expand_dims"):
            return self._add_reshape(inputs[0], _get_output_aval(equation).shape)
        if primitive in _CALL_PRIMITIVES:
            (inner_jaxpr,) = (value for value in params.values() if hasattr(value, "eqns"))
            return self.add_jaxpr(inner_jaxpr, inputs)
        converter = getattr(self, f"_convert_{primitive}", None)
        if converter is None:
            raise UserError(
                f"ONNX export does not support the operation {primitive}; use --format=jax."
            )
        return converter(equation, inputs)

    def _add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(self._onnx.helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def _add_constant(self, value: Any, dtype: Any = None) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(self._onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def _add_int_vector(self, values: Sequence[Any]) -> str:
        """Adds an int64 vector. Each value is a number or a multiple of the batch size."""
        symbolic_mask = list(map(jax.export.is_symbolic_dim, values))
        if not any(symbolic_mask):
            return self._add_constant(list(values), np.int64)
        factors = [
            int(value // self._batch_dim) if is_symbolic else value
            for value, is_symbolic in zip(values, symbolic_mask, strict=True)
        ]
        condition = self._add_constant(symbolic_mask)
        one = self._add_constant(1, np.int64)
        multipliers = self._add_node("Where", condition, self._batch_size, one)
        return self._add_node("Mul", multipliers, self._add_constant(factors, np.int64))

    def _add_reshape(self, x: str, shape: Sequence[Any]) -> str:
        return self._add_node("Reshape", x, self._add_int_vector(shape))

    def _add_transpose(self, x: str, permutation: Sequence[int]) -> str:
        return self._add_node("Transpose", x, perm=list(map(int, permutation)))

    def _convert_convert_element_type(self, equation: Any, inputs: list[str]) -> str:
        dtype = self._onnx.helper.np_dtype_to_tensor_dtype(_get_output_aval(equation).dtype)
        return self._add_node("Cast", inputs[0], to=dtype)

    def _convert_rsqrt(self, equation: Any, inputs: list[str]) -> str:
        return self._add_node("Reciprocal", self._add_node("Sqrt", inputs[0]))

    def _convert_square(self, equation: Any, inputs: list[str]) -> str:
        return self._add_node("Mul", inputs[0], inputs[0])

    def _convert_integer_pow(self, equation: Any, inputs: list[str]) -> str:
        exponent = self._add_constant(equation.params["y"], _get_output_aval(equation).dtype)
        return self._add_node("Pow", inputs[0], exponent)

    def _convert_transpose(self, equation: Any, inputs: list[str]) -> str:
        return self._add_transpose(inputs[0], equation.params["permutation"])

    def _convert_concatenate(self, equation: Any, inputs: list[str]) -> str:
        return self._add_node("Concat", *inputs, axis=equation.params["dimension"])

    def _convert_broadcast_in_dim(self, equation: Any, inputs: list[str]) -> str:
        output_shape = _get_output_aval(equation).shape
        input_shape = equation.invars[0].aval.shape
        lengths = dict(zip(equation.params["broadcast_dimensions"], input_shape, strict=True))
        expanded_shape = [lengths.get(axis, 1) for axis in range(len(output_shape))]
        expanded = self._add_reshape(inputs[0], expanded_shape)
        return self._add_node("Expand", expanded, self._add_int_vector(output_shape))

    def _convert_tile(self, equation: Any, inputs: list[str]) -> str:
        return self._add_node("Tile", inputs[0], self._add_int_vector(equation.params["reps"]))

    def _convert_slice(self, equation: Any, inputs: list[str]) -> str:
        rank = _get_output_aval(equation).ndim
        starts = self._add_int_vector(equation.params["start_indices"])
        ends = self._add_int_vector(equation.params["limit_indices"])
        axes = self._add_int_vector(range(rank))
        steps = self._add_int_vector(equation.params["strides"] or [1] * rank)
        return self._add_node("Slice", inputs[0], starts, ends, axes, steps)

    def _convert_split(self, equation: Any, inputs: list[str]) -> list[str]:
        outputs = []
        offset = 0
        for size in equation.params["sizes"]:
            starts = self._add_int_vector([offset])
            ends = self._add_int_vector([offset + size])
            axes = self._add_int_vector([equation.params["axis"]])
            outputs.append(self._add_node("Slice", inputs[0], starts, ends, axes))
            offset += size
        return outputs

    def _convert_unstack(self, equation: Any, inputs: list[str]) -> list[str]:
        axis = equation.params["axis"]
        return [
            self._add_node("Gather", inputs[0], self._add_constant(index, np.int64), axis=axis)
            for index in range(equation.invars[0].aval.shape[axis])
        ]

    def _convert_dot_general(self, equation: Any, inputs: list[str]) -> str:
        """Adds a matmul of [batch, free, contracting] and [batch, contracting, free]."""
        contracting_axes_by_operand, batch_axes_by_operand = equation.params["dimension_numbers"]
        operands = []
        for index, operand in enumerate(inputs):
            shape = equation.invars[index].aval.shape
            contracting_axes = contracting_axes_by_operand[index]
            batch_axes = batch_axes_by_operand[index]
            free_axes = [
                axis for axis in range(len(shape)) if axis not in (*contracting_axes, *batch_axes)
            ]
            groups = [free_axes, contracting_axes] if index == 0 else [contracting_axes, free_axes]
            if batch_axes:
                groups.insert(0, batch_axes)
            transposed = self._add_transpose(operand, [axis for group in groups for axis in group])
            grouped_shape = [math.prod(shape[axis] for axis in group) for group in groups]
            operands.append(self._add_reshape(transposed, grouped_shape))
        product = self._add_node("MatMul", *operands)
        return self._add_reshape(product, _get_output_aval(equation).shape)

    def _convert_conv_general_dilated(self, equation: Any, inputs: list[str]) -> str:
        params = equation.params
        image_axes, kernel_axes, output_axes = params["dimension_numbers"]
        images = self._add_transpose(inputs[0], image_axes)
        kernel = self._add_transpose(inputs[1], kernel_axes)
        output = self._add_node(
            "Conv",
            images,
            kernel,
            pads=_to_onnx_pads(params["padding"]),
            group=params["feature_group_count"],
            strides=params["window_strides"],
            dilations=params["rhs_dilation"],
        )
        return self._add_transpose(output, np.argsort(output_axes).tolist())

    def _convert_reduce_window_max(self, equation: Any, inputs: list[str]) -> str:
        """Adds max pooling over H and W of [..., H, W, C]."""
        params = equation.params
        shape = equation.invars[0].aval.shape
        images = self._add_reshape(inputs[0], [math.prod(shape[:-3]), *shape[-3:]])
        pooled = self._add_node(
            "MaxPool",
            self._add_transpose(images, (0, 3, 1, 2)),
            kernel_shape=params["window_dimensions"][-3:-1],
            strides=params["window_strides"][-3:-1],
            pads=_to_onnx_pads(params["padding"][-3:-1]),
        )
        pooled = self._add_transpose(pooled, (0, 2, 3, 1))
        return self._add_reshape(pooled, _get_output_aval(equation).shape)


def _get_output_aval(equation: Any) -> Any:
    return equation.outvars[0].aval


def _to_onnx_pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    """Converts (before, after) for each axis to all the befores, followed by all the afters."""
    return np.transpose(padding).ravel().tolist()
