"""An int8 graph in ONNX's QDQ form: float operators between DequantizeLinear and QuantizeLinear.

An integer primitive holds only the ratios of its values' scales. So scales and zero points are
worked out from the output backwards, and those in the middle of a network are relative.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nplayers import runtime as rt
from nplayers.autograd.backend import Array, Shape
from nplayers.runtime.quantized import IntegerPrimitive, integer_values, moves_bytes

from .nodes import OnnxGraph, integers
from .primitives import convert, convert_node, end_padding

# The part of a step by which whole zero points may miss an offset. More takes a float Add.
_SLACK = 1 / 64

KEEP_NAN = "nplayers_keep_nan"
"""The name of the `Where` that gives NaN for a sample whose NaN was quantized."""


class _Grid(NamedTuple):
    scale: float
    zero: int

    def apply(self, operator: str, graph: OnnxGraph, x: str) -> str:
        return graph.add(operator, x, np.float32(self.scale), np.uint8(self.zero))


class _Reading(NamedTuple):
    """How a node reads its inputs and writes its output, and the steps that this leaves to add."""

    inputs: Sequence[_Grid]
    output: _Grid
    rest: float = 0.0


def convert_quantized(
    network: rt.Graph, graph: OnnxGraph, x: str, shape: Shape, watched: Sequence[int]
) -> str:
    """Add a flat graph, which may have integer primitives, and give its output.

    A sample with a NaN in a `watched` value has NaN as its outputs.
    """
    values, shapes, is_bytes = [x], network.shapes(shape), integer_values(network)
    readings = _readings(network, is_bytes)
    weighted = (n for n, (step, _) in enumerate(network.nodes, 1) if step.arrays() or step.inner())
    last_weights = max(weighted, default=0)
    for made, (step, sources) in enumerate(network.nodes, 1):
        inputs, before = [values[each] for each in sources], shapes[sources[0]]
        match step:
            case rt.Quantize():
                y = _Grid(step.scale, step.zero).apply("QuantizeLinear", graph, *inputs)
            case rt.Dequantize() if made >= last_weights:
                y = _Grid(step.scale, step.zero).apply("DequantizeLinear", graph, *inputs)
            case rt.Dequantize():
                # ONNX Runtime would quantize a float layer that directly followed the operator.
                y = _Grid(1, step.zero).apply("DequantizeLinear", graph, *inputs)
                y = graph.add("Mul", y, np.float32(step.scale))
            case rt.Lookup():
                y = graph.add("Gather", step.table, graph.cast(inputs[0], np.int32))
            case IntegerPrimitive():
                y = _requantized(step, graph, inputs, before, readings[made])
            case rt.Pad() if is_bytes[made]:
                y = _pad(graph, inputs[0], step.before, step.after, int(step.value))
            case rt.MaxPool() if is_bytes[made]:
                after = end_padding(step.axes(before))
                y = _pad(graph, inputs[0], (0, *step.padding), (0, *after), 0)
                bare = dataclasses.replace(step, padding=(), ceil_mode=False)
                y = convert(
                    bare, graph, y, rt.Pad((0, *step.padding), (0, *after)).output_shape(before)
                )
            case _:
                y = convert_node(step, graph, inputs, before)
        values.append(y)
    names = [values[n] for n in watched]
    return _keep_nan(graph, values[-1], len(shapes[-1]), names) if names else values[-1]


def _keep_nan(graph: OnnxGraph, y: str, rank: int, watched: list[str]) -> str:
    marks = (graph.cast(graph.add("IsNaN", x), np.float32) for x in watched)
    counts = [graph.add("ReduceSum", graph.add("Flatten", each), integers([1])) for each in marks]
    lost = graph.cast(graph.reshape(graph.total(counts), [1] * rank), np.bool_)
    y = graph.add("Where", lost, np.float32("nan"), y)
    graph.nodes[-1].name = KEEP_NAN
    return y


def _readings(network: rt.Graph, is_bytes: Sequence[bool]) -> dict[int, _Reading]:
    """For each value that is requantized. All nodes give a value one grid, wherever they can."""
    first = list(range(len(is_bytes)))  # The value whose bytes each one repeats.
    scales: dict[int, float] = {}
    zeros: dict[int, int] = {}
    for made, (step, sources) in enumerate(network.nodes, 1):
        if is_bytes[made] and moves_bytes(step):
            first[made] = first[sources[0]]
        elif isinstance(step, rt.Quantize | rt.Dequantize):
            value = made if is_bytes[made] else first[sources[0]]
            scales[value], zeros[value] = step.scale, step.zero
        elif isinstance(step, rt.IntegerConvolution | rt.IntegerAveragePool):
            zeros.setdefault(first[sources[0]], step.zero)
        elif isinstance(step, rt.IntegerMultiply):
            zeros = dict(zip((first[each] for each in sources), step.zeros, strict=True)) | zeros

    readings = {}
    for made, (step, sources) in reversed(list(enumerate(network.nodes, 1))):
        if isinstance(step, IntegerPrimitive) and not isinstance(step, rt.Lookup):
            scale, values = scales.get(made, 1.0), [*(first[each] for each in sources), made]
            known = [zeros.get(value) for value in values]
            readings[made] = _reading(step, scale, scales.get(values[0], scale), known)
            for value, grid in zip(values, readings[made].inputs, strict=False):
                zeros.setdefault(value, grid.zero)
                if 1e-12 < grid.scale < 1e12:
                    scales.setdefault(value, grid.scale)
    return readings


def _reading(
    step: IntegerPrimitive, scale: float, first: float, known: Sequence[int | None]
) -> _Reading:
    """For an output of `scale`. The first input's scale and the `known` zero points are wishes."""
    zeros = [each or 0 for each in known]
    match step:
        case rt.IntegerAdd():
            gains = [each / 2**24 for each in step.multipliers]
        case rt.IntegerAveragePool():
            gains = [step.multiplier / 2**32 * math.prod(step.kernel_size)]
        case rt.IntegerMultiply():
            second = _Grid(step.multiplier / 2**32 * scale / first, step.zeros[1])
            zero = min(max(round(level := _level(step.offset)), 0), 255)
            return _Reading([_Grid(first, step.zeros[0]), second], _Grid(scale, zero), level - zero)
        case _:  # The weights' scales and the bias can make up for any grids.
            inputs = [_Grid(first, getattr(step, "zero", zeros[0]))]
            if isinstance(step, rt.ResidualConvolution):
                inputs.append(_Grid(step.addend_multiplier / 2**24 * scale, zeros[1]))
            return _Reading(inputs, _Grid(scale, zeros[-1]))

    # With no bias, the zero points alone must make the offset. Try them all.
    tried = np.indices((256,) * len(gains)).reshape(len(gains), -1)
    levels = _level(step.offset) + np.dot(gains, tried)
    tried = np.vstack([tried, np.rint(levels).clip(0, 255).astype(int)])
    misses = np.abs(levels - tried[-1])
    changes = sum(row != zero for row, zero in zip(tried, known, strict=True) if zero is not None)
    best = np.argmin(misses + (misses > _SLACK) * 4 + changes)
    *inputs, output = map(_Grid, [*np.multiply(gains, scale), scale], tried[:, best].tolist())
    return _Reading(inputs, output, levels[best] - output.zero)


def _level(offset: Array) -> Array:
    """An offset in steps, without the half that makes its shift round to the nearest."""
    return offset / 256 - 0.5


def _requantized(
    step: IntegerPrimitive, graph: OnnxGraph, inputs: list[str], shape: Shape, reading: _Reading
) -> str:
    """A primitive that sums or multiplies, from uint8 to uint8."""
    if isinstance(step, rt.IntegerAveragePool):
        inputs = [_pad(graph, inputs[0], (0, *step.before), (0, *step.after), step.zero)]
    has_rows = isinstance(step, rt.IntegerDense) and len(shape) > 1
    if has_rows:
        inputs = [graph.reshape(inputs[0], shape[-1:])]
    grids, output, rest = reading
    x, *others = (g.apply("DequantizeLinear", graph, v) for g, v in zip(grids, inputs, strict=True))
    match step:
        case rt.IntegerAdd():
            y = graph.add("Add", x, *others)
        case rt.IntegerMultiply():
            y = graph.add("Mul", x, *others)
        case rt.IntegerAveragePool() if step.kernel_size == shape[1:] and not any(
            step.before + step.after
        ):
            y = graph.add("GlobalAveragePool", x)
        case rt.IntegerAveragePool():
            y = graph.add("AveragePool", x, kernel_shape=step.kernel_size, strides=step.stride)
        case rt.ResidualConvolution():
            # Only a sum of two quantized values is fused. The convolution's range is all that some
            # addend can bring between the limits, and so its steps are wider than the output's.
            gain = step.addend_multiplier / 2**24
            added = gain * (np.array([0, 255]) - grids[1].zero) + output.zero
            low, high = min(step.low - added.max(), 0), max(step.high - added.min(), 1)
            middle = _Grid(output.scale * (high - low) / 255, round(255 * low / (low - high)))
            y = _layer(step, graph, x, grids[0], output.scale, output.zero - gain * grids[1].zero)
            y = middle.apply("DequantizeLinear", graph, middle.apply("QuantizeLinear", graph, y))
            y = graph.add("Add", y, *others)
        case rt.IntegerConvolution() | rt.IntegerDense():
            y = _layer(step, graph, x, grids[0], *output)
        case _:
            return convert(step, graph, x, shape)
    if abs(rest) > _SLACK:
        y = graph.add("Add", y, np.float32(rest * output.scale))
    y = output.apply("QuantizeLinear", graph, y)
    if (step.low, step.high) != (0, 255):
        y = graph.add("Clip", y, np.uint8(step.low), np.uint8(step.high))
    return graph.reshape(y, step.output_shape(shape)) if has_rows else y


def _layer(
    step: rt.IntegerConvolution | rt.IntegerDense,
    graph: OnnxGraph,
    x: str,
    grid: _Grid,
    scale: float,
    zero: float,
) -> str:
    """A layer on `x`, which is on `grid`, that gives its steps less `zero` in units of `scale`."""
    gains, rows = step.multiplier / 2**32, step.weight.reshape(len(step.weight), -1)
    levels = _level(step.offset) - zero + gains * grid.zero * rows.sum(axis=1, dtype=np.int64)
    # A bias counts in the units of the sum, and must fit int32 however little those are worth.
    units = np.maximum(np.abs(gains), np.maximum(np.abs(levels), 1) / 2**30)
    weight = np.rint(rows * (gains / units)[:, None]).astype(np.int8).reshape(step.weight.shape)
    scales = np.float32(units * scale / grid.scale)

    # Without VNNI, ONNX Runtime's product of uint8 and int8 saturates, and that of two uint8s does
    # not. It works these three nodes out as it loads the file.
    unsigned = graph.cast(graph.add("Add", graph.cast(weight, np.int32), np.int32(128)), np.uint8)
    w = graph.add("DequantizeLinear", unsigned, scales, np.full(len(rows), 128, np.uint8), axis=0)
    bias = np.rint(levels / units).astype(np.int32)
    b = graph.add("DequantizeLinear", bias, scales * np.float32(grid.scale), axis=0)
    if isinstance(step, rt.IntegerDense):
        return graph.add("Gemm", x, w, b, transB=1)
    window = {"strides": step.stride, "dilations": step.dilation, "pads": step.before + step.after}
    return graph.add("Conv", x, w, b, group=step.groups, kernel_shape=weight.shape[2:], **window)


def _pad(graph: OnnxGraph, x: str, before: Shape, after: Shape, value: int) -> str:
    pads = integers([0, *before, 0, *after])
    return graph.add("Pad", x, pads, np.uint8(value)) if pads.any() else x
