"""The primitives of an int8 program as calls."""

import dataclasses
import math
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels.window import Axis, counts, with_rank
from nplayers.runtime.affine import Affine, Dense, ScaleShift
from nplayers.runtime.convolution import Convolution, TensorConvolution, TransposedConvolution
from nplayers.runtime.embedding import Embedding
from nplayers.runtime.quantized import (
    Dequantize,
    Int8Weights,
    IntegerAdd,
    IntegerAveragePool,
    IntegerConvolution,
    IntegerDense,
    IntegerMultiply,
    Lookup,
    Quantize,
)
from nplayers.runtime.recurrent import Recurrent
from nplayers.runtime.respro import Collapsed
from nplayers.runtime.shaping import Pad

from . import integer_layers, integer_simd, respro, sequences
from .integer_layers import Layer
from .primitives import emit
from .schedule import Schedule, View


@emit.register
def _quantize(stage: Quantize, schedule: Schedule, x: View) -> View:
    return on_bytes(schedule, "quantize", [x], np.uint8, stage.scale, stage.zero)


@emit.register
def _dequantize(stage: Dequantize, schedule: Schedule, x: View) -> View:
    return on_bytes(schedule, "dequantize", [x], np.float32, stage.scale, stage.zero)


@emit.register
def _lookup(stage: Lookup, schedule: Schedule, x: View) -> View:
    return on_bytes(schedule, "look_up", [x], np.uint8, schedule.weights(stage.table, np.uint8))


@emit.register
def _add(stage: IntegerAdd, schedule: Schedule, *inputs: View) -> View:
    constants = *stage.multipliers, stage.offset, stage.low, stage.high
    return on_bytes(schedule, "add_bytes", list(inputs), np.uint8, *constants)


@emit.register
def _multiply(stage: IntegerMultiply, schedule: Schedule, *inputs: View) -> View:
    constants = *stage.zeros, stage.multiplier, stage.offset, stage.low, stage.high
    return on_bytes(schedule, "multiply_bytes", list(inputs), np.uint8, *constants)


@emit.register
def _dense(stage: IntegerDense, schedule: Schedule, x: View) -> View:
    shape, rows, weight = stage.output_shape(x.shape), math.prod(x.shape[:-1]), stage.weight
    if rows == 1 and not schedule.sharing.repeats:
        # The columns are reordered, so that `x` need not be.
        weight = weight.reshape(-1, *x.sizes).transpose(0, *(axis + 1 for axis in x.order))
        x = dataclasses.replace(x, reshaped_to=None).transposed(x.order)
    x = schedule.arranged(x.reshaped((1, rows, x.size // rows)), range(3))
    axes = with_rank((Axis.of_points(rows),), 2)
    ending = stage.multiplier, stage.offset, stage.low, stage.high
    layer = Layer(weight.reshape(len(weight), -1, 1, 1), axes, 1, 0, *ending, 0)
    return _convolve(schedule, x, layer, None).reshaped(shape)


@emit.register
def _convolution(
    stage: IntegerConvolution, schedule: Schedule, x: View, addend: View | None = None
) -> View:
    axes, weight, groups = stage.axes(x.shape), stage.weight, stage.groups
    size, x = counts(axes), _channels_last(schedule, x)
    if len(axes) > 2:  # All but the last axis: their outputs become rows, and their taps channels.
        x = _unfolded(schedule, x, axes[:-1], groups, stage.zero)
        weight = np.moveaxis(weight, 1, -2).reshape(len(weight), -1, weight.shape[-1])
        axes = (Axis.of_points(x.shape[0]), axes[-1])
    down, across = axes = with_rank(axes, 2)
    x = x.reshaped((down.size, across.size, x.shape[-1]))
    if addend:
        addend = _channels_last(schedule, addend).reshaped((*counts(axes), len(weight)))
    ending = stage.multiplier, stage.offset, stage.low, stage.high
    weight = weight.reshape(*weight.shape[:2], down.taps, across.taps)
    layer = Layer(weight, axes, groups, stage.zero, *ending, getattr(stage, "addend_multiplier", 0))
    return _channels_first(_convolve(schedule, x, layer, addend), size)


@emit.register
def _average_pool(stage: IntegerAveragePool, schedule: Schedule, x: View) -> View:
    axes, channels = stage.axes(x.shape), x.shape[0]
    if len(axes) > 2:
        names = "stride", "before", "after", "zero", "low", "high"
        ones = np.ones((channels, 1, *stage.kernel_size), np.int8)
        arrays = (np.full(channels, each, np.int32) for each in (stage.multiplier, stage.offset))
        shared = {name: getattr(stage, name) for name in names}
        return emit(IntegerConvolution(ones, *arrays, groups=channels, **shared), schedule, x)
    constants = stage.zero, stage.multiplier, stage.offset, stage.low, stage.high
    y = integer_layers.pool(schedule, _channels_last(schedule, x), with_rank(axes, 2), constants)
    return _channels_first(y, counts(axes))


@emit.register
def _int8_weights(stage: Int8Weights, schedule: Schedule, x: View, *pad: Pad) -> View:
    """Where flash counts, the layer runs on its integers, and its values are scaled instead."""
    layer = stage.layer
    if schedule.compact and isinstance(layer, Collapsed):
        return respro.collapse_int8(layer, stage, schedule, x)
    if isinstance(layer, Embedding) and (schedule.compact or not schedule.sharing.varies):
        return sequences.embed(layer, schedule, x, stage)
    if schedule.compact and isinstance(layer, Recurrent):
        return sequences.recur(layer, schedule, x, stage)
    weighted = Dense | Convolution | TransposedConvolution | TensorConvolution
    # A depthwise layer has few weights, and is several times as fast with its own float kernel.
    is_depthwise = isinstance(layer, Convolution) and layer.groups == x.shape[0] > 1
    if not (schedule.compact and isinstance(layer, weighted)) or is_depthwise:
        return emit(layer, schedule, x, *pad)
    scale, whole = stage.scales[0], stage.integers["weight"].astype(np.float32)
    if isinstance(layer, TransposedConvolution):  # Its weight's first axis is that of the input.
        x = emit(ScaleShift(scale), schedule, x)
        scale = np.ones(whole.shape[1] * layer.groups, np.float32)
    with schedule.storing_int8():
        y = emit(dataclasses.replace(layer, weight=whole, bias=None), schedule, x, *pad)
    shape, bias = [1] * len(y.shape), layer.bias
    shape[-1 if isinstance(layer, Dense) else 0] = -1
    y = schedule.arranged(y)
    affine = Affine(scale.reshape(shape), None if bias is None else bias.reshape(shape))
    out = emit(affine, schedule, y)
    schedule.calls[-1].overwrites = y
    return out


def _convolve(schedule: Schedule, x: View, layer: Layer, addend: View | None) -> View:
    """The one place where a kernel is chosen for a layer with weights."""
    convolve = integer_layers.convolve if schedule.compact else integer_simd.convolve
    return convolve(schedule, x, layer, addend)


def on_bytes(
    schedule: Schedule, kernel: str, operands: list[View], dtype: Any, *constants: Array
) -> View:
    """A kernel of bytes.h. Where memory counts, its result takes the place of an input."""
    inputs = [schedule.viewed(each) for each in operands]
    shape = tuple(map(max, zip(*(each.shape for each in inputs), strict=True)))
    first = max(inputs, key=lambda each: (each.size, not each.buffer.shared))
    out = schedule.new(shape, first.order, dtype)
    call = schedule.each(kernel, inputs, out, *constants)
    alone = all(each == first or each.buffer is not first.buffer for each in inputs)
    alike = (first.dtype, first.sizes) == (dtype, shape) and first.lies_in(first.order)
    if schedule.compact and alone and alike:
        call.result, call.overwrites = out, first
    return out


def _channels_last(schedule: Schedule, x: View) -> View:
    rank = len(x.shape)
    return schedule.arranged(schedule.viewed(x).transposed([*range(1, rank), 0]), range(rank))


def _channels_first(y: View, size: Shape) -> View:
    return y.reshaped((*size, y.shape[-1])).transposed([len(size), *range(len(size))])


def _unfolded(schedule: Schedule, x: View, axes: tuple[Axis, ...], groups: int, zero: int) -> View:
    """(*size, columns, channels) as (outputs of `axes`, columns, groups · their taps · depth)."""
    (columns, channels), whole = x.shape[-2:], [slice(None)] * 2
    inputs, places = zip(*(axis.overlap for axis in axes), strict=True)
    shape = (*(axis.extent for axis in axes), columns, channels)
    x = schedule.embedded(x.sliced([*inputs, *whole]), shape, [*places, *whole], zero)
    depth, (*steps, column, channel) = channels // groups, x.steps
    outputs = [(a.count, a.stride * step) for a, step in zip(axes, steps, strict=True)]
    taps = [(a.taps, a.dilation * step) for a, step in zip(axes, steps, strict=True)]
    every = [*outputs, (columns, column), (groups, depth * channel), *taps, (depth, channel)]
    windows = View(x.buffer, tuple(n for n, _ in every), tuple(step for _, step in every))
    rows = math.prod(counts(axes))
    unfolded = schedule.arranged(windows, range(len(every)))
    return unfolded.reshaped((rows, columns, windows.size // (rows * columns)))
