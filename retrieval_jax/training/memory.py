"""Estimates the peak memory of a jaxpr by liveness analysis.

The equations are assumed to run in trace order. As in XLA, the result of a cheap elementwise
operation is fused into its consumers instead of materialized, which keeps its inputs live.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Literal

from retrieval_jax.training.flops import list_subjaxprs

USABLE_MEMORY_FRACTION = 0.75  # The rest covers the estimate's error and the prefetched batches.
CountBytes = Callable[[Any], float]  # From an array's shape and dtype to its size in bytes.

_TILE_ROWS = 8
_TILE_COLUMNS = 128
_MAX_FUSION_INPUTS = 8
_FUSIBLE_PRIMITIVES = {
    *("add", "add_any", "sub", "mul", "neg", "max", "min", "abs", "square", "integer_pow", "iota"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n", "clamp", "stop_gradient"),
    *("broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "convert_element_type"),
    *("pad", "copy", "sharding_constraint", "split", "unstack", "div", "floor", "round"),
}
# These read their operands from memory.
_MATERIALIZING_PRIMITIVES = {"dot_general", "conv_general_dilated", "scan", "while", "cond"}
_VIEW_PRIMITIVES = {"reshape", "squeeze", "copy", "sharding_constraint", "stop_gradient"}
_CALL_PRIMITIVES = {
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "checkpoint",
    "remat2",
}


def count_dense_bytes(array: Any) -> float:
    """Returns the size of an array without padding."""
    return math.prod(array.shape) * array.dtype.itemsize


def count_tiled_bytes(array: Any) -> float:
    """Returns the size of an array whose two minor axes are padded to a TPU's 8 x 128 tile."""
    shape = [size for size in array.shape if size > 1]
    if len(shape) < 2:
        return count_dense_bytes(array)
    column_count = shape.pop(_select_minor_axis(shape))
    row_count = shape.pop(_select_minor_axis(shape))
    padded_columns = column_count + -column_count % _TILE_COLUMNS
    padded_rows = row_count + -row_count % _TILE_ROWS
    return padded_columns * padded_rows * math.prod(shape) * array.dtype.itemsize


def _select_minor_axis(shape: Sequence[int]) -> int:
    """Returns the last axis, or as in XLA the longest if the last is short, like color channels."""
    return -1 if shape[-1] >= _TILE_ROWS else int(np.argmax(shape))


def estimate_peak_bytes(
    jaxpr: Any, count_bytes: CountBytes = count_dense_bytes, donated_count: int = 0
) -> float:
    """Returns the largest total size of the arrays that are live at the same time.

    Args:
      jaxpr: a jaxpr, open or closed.
      count_bytes: the size of one array.
      donated_count: how many leading outputs reuse the buffers of donated arguments.
    """
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    analysis = _LivenessAnalysis(count_bytes)
    arguments = [_Value(variable.aval, is_materialized=True) for variable in jaxpr.invars]
    outputs = analysis.visit_jaxpr(jaxpr, arguments)
    analysis.materialize_values(outputs)
    analysis.record_use(outputs[donated_count:])
    analysis.discard_buffers(outputs[:donated_count])
    argument_bytes = sum(count_bytes(variable.aval) for variable in jaxpr.invars)
    return argument_bytes + analysis.compute_peak_bytes()


class _Value:
    """An array. Unless it is materialized, each consumer recomputes it from `sources`."""

    def __init__(self, aval: Any, sources: Iterable["_Value"] = (), is_materialized: bool = False):
        self.aval = aval
        self.sources = frozenset(sources)
        self.is_materialized = is_materialized

    @property
    def buffers(self) -> frozenset["_Value"]:
        """The materialized values that a consumer of this one reads."""
        return frozenset([self]) if self.is_materialized else self.sources


@dataclass(slots=True)
class _LiveRange:
    start_time: int
    end_time: int  # Inclusive.
    byte_count: float


class _LivenessAnalysis:
    """Records the live range of each buffer, on a clock that advances with each use."""

    def __init__(self, count_bytes: CountBytes):
        self._count_bytes = count_bytes
        self._time = 0
        self._live_ranges: dict[object, _LiveRange] = {}

    def visit_jaxpr(self, jaxpr: Any, arguments: Sequence[_Value]) -> list[_Value]:
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def get_value(variable: Any) -> _Value:
            if isinstance(variable, Literal) or variable not in values:
                return _Value(variable.aval)
            return values[variable]

        for equation in jaxpr.eqns:
            outputs = self._visit_equation(equation, list(map(get_value, equation.invars)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(get_value, jaxpr.outvars))

    def materialize_values(self, values: Iterable[_Value]) -> None:
        for value in values:
            if not value.is_materialized:
                self.record_use([value])
                self._allocate_buffer(value)

    def record_use(self, values: Iterable[_Value]) -> None:
        self._time += 1
        for value in values:
            for buffer in value.buffers:
                if buffer in self._live_ranges:
                    self._live_ranges[buffer].end_time = self._time

    def discard_buffers(self, values: Iterable[_Value]) -> None:
        for value in values:
            self._live_ranges.pop(value, None)

    def compute_peak_bytes(self) -> float:
        deltas = np.zeros(self._time + 2)
        for live_range in self._live_ranges.values():
            deltas[live_range.start_time] += live_range.byte_count
            deltas[live_range.end_time + 1] -= live_range.byte_count
        return float(deltas.cumsum().max())

    def _allocate_buffer(self, value: _Value) -> None:
        value.is_materialized = True
        byte_count = self._count_bytes(value.aval)
        self._live_ranges[value] = _LiveRange(self._time, self._time, byte_count)

    def _visit_equation(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        primitive = equation.primitive.name
        subjaxprs = list_subjaxprs(equation.params)
        if primitive in _CALL_PRIMITIVES:
            return self.visit_jaxpr(subjaxprs[0], inputs)
        if primitive in _VIEW_PRIMITIVES or _is_trivial_transpose(equation):
            return inputs
        if primitive == "optimization_barrier":
            self.materialize_values(inputs)
            return inputs

        input_buffers = frozenset().union(*(value.buffers for value in inputs))
        outputs = [_Value(variable.aval, input_buffers) for variable in equation.outvars]
        if primitive in _FUSIBLE_PRIMITIVES and len(input_buffers) <= _MAX_FUSION_INPUTS:
            return outputs
        if primitive in _MATERIALIZING_PRIMITIVES:
            self.materialize_values(inputs)
        self.record_use(inputs)
        for value in outputs:
            self._allocate_buffer(value)
        for body in subjaxprs:
            peak_bytes = estimate_peak_bytes(body, self._count_bytes, len(body.outvars))
            argument_bytes = sum(self._count_bytes(variable.aval) for variable in body.invars)
            scratch_bytes = peak_bytes - argument_bytes
            self._live_ranges[object()] = _LiveRange(self._time, self._time, scratch_bytes)
        return outputs


def _is_trivial_transpose(equation: Any) -> bool:
    """Returns whether the equation is a transpose that moves only axes of length 1."""
    if equation.primitive.name != "transpose":
        return False
    shape = equation.invars[0].aval.shape
    axes = [axis for axis in equation.params["permutation"] if shape[axis] > 1]
    return axes == sorted(axes)
