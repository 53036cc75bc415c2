"""The primitives of an int8 program as calls, and the way in for an image's bytes."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.kernels.window import Axis, counts
from nplayers.runtime.affine import Affine, Dense, ScaleShift
from nplayers.runtime.convolution import Convolution, TensorConvolution, TransposedConvolution
from nplayers.runtime.embedding import Embedding
from nplayers.runtime.graph import Graph
from nplayers.runtime.primitive import Primitive, as_floats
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
from nplayers.runtime.shaping import Pad, Reshape, Selection, Transpose

from . import attention, integer_layers, integer_simd, recurrent, respro
from .integer_layers import Layer, planar
from .primitives import emit
from .schedule import Buffer, Schedule, View


@emit.register
def _quantize(stage: Quantize, schedule: Schedule, x: View) -> View:
    return _elementwise(schedule, "quantize", [x], np.uint8, stage.scale, stage.zero)


@emit.register
def _dequantize(stage: Dequantize, schedule: Schedule, x: View) -> View:
    return _elementwise(schedule, "dequantize", [x], np.float32, stage.scale, stage.zero)


@emit.register
def _lookup(stage: Lookup, schedule: Schedule, x: View) -> View:
    return _elementwise(schedule, "look_up", [x], np.uint8, schedule.weights(stage.table, np.uint8))


@emit.register
def _add(stage: IntegerAdd, schedule: Schedule, *inputs: View) -> View:
    constants = *stage.multipliers, stage.offset, stage.low, stage.high
    return _elementwise(schedule, "add_bytes", list(inputs), np.uint8, *constants)


@emit.register
def _multiply(stage: IntegerMultiply, schedule: Schedule, *inputs: View) -> View:
    constants = *stage.zeros, stage.multiplier, stage.offset, stage.low, stage.high
    return _elementwise(schedule, "multiply_bytes", list(inputs), np.uint8, *constants)


@emit.register
def _dense(stage: IntegerDense, schedule: Schedule, x: View) -> View:
    shape, rows, weight = stage.output_shape(x.shape), math.prod(x.shape[:-1]), stage.weight
    if rows == 1 and not schedule.sharing.repeats:
        # The columns are reordered, so that `x` need not be.
        weight = weight.reshape(-1, *x.sizes).transpose(0, *(axis + 1 for axis in x.order))
        x = dataclasses.replace(x, reshaped_to=None).transposed(x.order)
    x = schedule.arranged(x.reshaped((1, rows, x.size // rows)), range(3))
    axes = planar([Axis(rows, rows, 1, 1, 1, 0)])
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
        axes = (Axis(x.shape[0], x.shape[0], 1, 1, 1, 0), axes[-1])
    down, across = axes = planar(axes)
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
    y = integer_layers.pool(schedule, _channels_last(schedule, x), planar(axes), constants)
    return _channels_first(y, counts(axes))


@emit.register
def _int8_weights(stage: Int8Weights, schedule: Schedule, x: View, *pad: Pad) -> View:
    """Where flash counts, the layer runs on its integers, and its values are scaled instead."""
    layer = stage.layer
    if schedule.compact and isinstance(layer, Collapsed):
        return respro.collapse_int8(layer, stage, schedule, x)
    if isinstance(layer, Embedding) and (schedule.compact or not schedule.sharing.varies):
        return attention.embed(layer, schedule, x, stage)
    if schedule.compact and isinstance(layer, Recurrent):
        return recurrent.recur(layer, schedule, x, stage)
    weighted = Dense | Convolution | TransposedConvolution | TensorConvolution
    # A depthwise layer has few weights, and is several times as fast with its own float kernel.
    is_depthwise = isinstance(layer, Convolution) and layer.groups == x.shape[0] > 1
    if not (schedule.compact and isinstance(layer, weighted)) or is_depthwise:
        return emit(layer, schedule, x, *pad)
    scale, whole = stage.scales[0], stage.integers["weight"].astype(np.float32)
    if isinstance(layer, TransposedConvolution):  # Its weight's first axis is that of the input.
        x, scale = (
            emit(ScaleShift(scale), schedule, x),
            np.ones(whole.shape[1] * layer.groups, np.float32),
        )
    with schedule.storing_int8():
        y = emit(dataclasses.replace(layer, weight=whole, bias=None), schedule, x, *pad)
    shape, bias = [1] * len(y.shape), layer.bias
    shape[-1 if isinstance(layer, Dense) else 0] = -1
    y = schedule.arranged(y)
    affine = Affine(scale.reshape(shape), None if bias is None else bias.reshape(shape))
    out = emit(affine, schedule, y)
    schedule.calls[-1].overwrites = y
    return out


class Image(NamedTuple):
    """A program that takes pixels, split where they have become integers.

    Attributes:
        shape, order: The input's, and its axes as a camera has them: rows, columns, channels.
        moves: The steps before `quantize` that only pick or pad, as they apply to bytes.
        normalization: What is done to each channel before that, if anything.
    """

    shape: Shape
    order: Shape
    moves: list[Primitive]
    normalization: Affine | None
    quantize: Quantize | None
    rest: Graph

    @classmethod
    def of(cls, graph: Graph, shape: Shape) -> "Image":
        """With no `quantize`, and all of `graph` as the rest, if other float steps come first."""
        channels_first = len(shape) == 3 and (shape[0] <= 4 or shape[-1] > 4)
        order = (1, 2, 0) if channels_first else tuple(range(len(shape)))
        x, channels = View.of(Buffer(0), shape, order), shape[order[-1]] if len(shape) == 3 else 1
        moves, normalization = list[Primitive](), None
        is_whole = True  # Whether `x` is still the pixels themselves.
        for place, (stage, _) in enumerate(graph.nodes):
            if tuple(graph.last_uses[place]) != (place,):
                break
            if isinstance(stage, Quantize):
                moves = [_on_bytes(each, stage) for each in moves]
                return cls(shape, order, moves, normalization, stage, graph.after(place))
            if isinstance(stage, Selection | Pad):
                moves.append(stage)
                is_whole &= isinstance(stage, Transpose | Reshape) and x.reshaped_to is None
                x = emit(stage, Schedule(True), x) if is_whole else x
            elif is_whole and not normalization and (found := _by_channel(stage, x, channels)):
                normalization = found
            else:
                break
        return cls(shape, order, [], None, None, graph)

    def pixels(self, schedule: Schedule) -> View:
        """Room for the bytes."""
        return schedule.new(self.shape, self.order, np.uint8)

    def from_pixels(self, schedule: Schedule, pixels: View) -> View:
        """The input of `rest`. A table for each channel does all that comes before it."""
        if not self.quantize:
            return _elementwise(schedule, "pixels_to_floats", [pixels], np.float32)
        levels = np.arange(256, dtype=np.uint8)[:, None]
        floats = as_floats(levels, np.float32)
        tables = self.quantize.run(self.normalization.run(floats) if self.normalization else floats)
        if (tables != levels).any():
            for table, plane in zip(tables.T, self._planes(pixels, len(tables.T)), strict=True):
                schedule.each("look_up", [plane], plane, schedule.weights(table, np.uint8))
        return self._moved(schedule, pixels)

    def from_floats(self, schedule: Schedule, x: View) -> View:
        """The same from `NAME_run`'s input, with no image of floats in the workspace."""
        if not self.quantize:
            return x
        pixels, (scale, zero) = self.pixels(schedule), (self.quantize.scale, self.quantize.zero)
        if not (affine := self.normalization):
            schedule.each("quantize", [x], pixels, scale, zero)
            return self._moved(schedule, pixels)
        pairs = np.broadcast(affine.scale, 0.0 if affine.bias is None else affine.bias)
        planes = (self._planes(each, pairs.size) for each in (x, pixels))
        for pair, source, target in zip(pairs, *planes, strict=True):
            schedule.each(
                "normalize_and_quantize", [source], target, *map(float, pair), scale, zero
            )
        return self._moved(schedule, pixels)

    def _planes(self, x: View, count: int) -> list[View]:
        x, whole = x.transposed(self.order), slice(None)
        return (
            [x.sliced([whole, whole, slice(c, c + 1)]) for c in range(count)] if count > 1 else [x]
        )

    def _moved(self, schedule: Schedule, x: View) -> View:
        for stage in self.moves:
            x = emit(stage, schedule, x)
        return x


def _on_bytes(move: Primitive, quantize: Quantize) -> Primitive:
    if not isinstance(move, Pad):
        return move
    return dataclasses.replace(
        move, value=float(quantize.run(np.full(1, move.value, np.float32))[0])
    )


def _by_channel(stage: object, x: View, channels: int) -> Affine | None:
    """`stage` as a map of one pixel, if it is the same for every pixel of `x`."""
    if not isinstance(stage, ScaleShift | Affine) or x.reshaped_to is not None:
        return None
    arrays = [None if each is None else to_host(each) for each in (stage.scale, stage.bias)]
    for array in arrays:
        for axis, size in enumerate(() if array is None else array.shape):
            if size > 1 and (size, x.sizes[axis], x.steps[axis]) != (channels, channels, 1):
                return None
    scale, bias = (None if each is None else each.astype(np.float32).ravel() for each in arrays)
    return Affine(scale, bias)


def _convolve(schedule: Schedule, x: View, layer: Layer, addend: View | None) -> View:
    """The one place where a kernel is chosen for a layer with weights."""
    convolve = integer_layers.convolve if schedule.compact else integer_simd.convolve
    return convolve(schedule, x, layer, addend)


def _elementwise(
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
