"""Integer convolutions, dense layers and pools as calls, laid out for small processors.

Images here are contiguous bytes of shape (rows, columns, channels).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.kernels.window import Axes, Axis, counts, with_rank
from nplayers.native.geometry import parts, round_up

from .schedule import BYTES, Schedule, Struct, View, padded

_HEADER = "inference/integer_layers.h"
# As in that header.
_TILE, _MOST_TAPS = 4, 128
# Each unrolled step takes about 50 bytes of flash, and a loop takes 7 instructions per round.
# A tile of up to the first many steps has no loop, and a loop has up to the second many.
_MOST_STEPS, _MOST_LOOPED = 18, 12
# The outputs of a depthwise layer whose sums fit the registers, beside its weights.
_BLOCK, _WIDEST_BLOCK = 4, 6


class Layer(NamedTuple):
    """An integer convolution over two axes, whose weight is (outputs, channels / groups, *taps).

    Padding reads as `zero`. The other fields are those of the primitive.
    """

    weight: Array
    axes: Axes
    groups: int
    zero: int
    multiplier: Array
    offset: Array
    low: int
    high: int
    addend_multiplier: int


def convolve(schedule: Schedule, x: View, layer: Layer, addend: View | None) -> View:
    """The layer's output, which may come to lie where its input or its addend did."""
    out = schedule.new((*counts(layer.axes), len(layer.weight)), dtype=np.uint8)
    columns = [layer.multiplier, layer.offset, *([layer.addend_multiplier] if addend else [])]
    constants = np.stack([np.broadcast_to(c, len(layer.weight)) for c in columns], 1)
    is_depthwise = layer.groups == x.shape[-1] > 1 and layer.weight[0].size <= _MOST_TAPS
    (_by_channel if is_depthwise else _by_tile)(schedule, x, layer, constants, addend, out)
    return out


def pool(schedule: Schedule, x: View, axes: Axes, constants: Sequence[int] | None) -> View:
    """The windows' rescaled sums, with the `constants` of a `byte_pooling`; or their maxima."""
    channels = x.shape[-1]
    out = schedule.new((*counts(axes), channels), dtype=np.uint8)
    fields = [*axes, channels, bool(constants), *(constants or [0] * 5)]
    kernel = schedule.specialize("POOL_BYTES", Struct("byte_pooling", fields))
    call = schedule.call(BYTES, kernel, x, out, result=out)
    if schedule.compact:  # A pixel is written while its window is still being read.
        call.trails = x, _lead(x, axes, channels, 1) + channels
    return out


def max_pool(schedule: Schedule, x: View, axes: Axes) -> View:
    """The maxima of (1, *size, channels), over any number of axes."""
    x, shape = schedule.arranged(x, range(len(x.shape))), (1, *counts(axes), x.shape[-1])
    if len(axes) <= 2:
        return pool(schedule, x, with_rank(axes, 2), None).reshaped(shape)
    for place, axis in enumerate(axes):
        outer = math.prod(shape[: place + 1])
        x = x.reshaped((outer, axis.size, x.size // (outer * axis.size)))
        x = pool(schedule, x, (Axis.of_points(outer), axis), None)
    return x.reshaped(shape)


def _lead(x: View, axes: Axes, outputs: int, tile: int) -> int:
    """How far the output must start before `x`, so that no tile overwrites a later one's input."""
    down, across = axes
    rows, columns = ((a.start + a.stride * np.arange(a.count)).clip(0) for a in axes)
    first = np.add.outer(rows * across.size, columns).reshape(-1) * x.shape[-1]
    needed = np.minimum.accumulate(first[::-1])[::-1][tile::tile]
    written = np.arange(tile, down.count * across.count, tile) * outputs
    return int((written - needed).max(initial=0))


def _by_tile(
    schedule: Schedule, x: View, layer: Layer, constants: Array, addend: View | None, out: View
) -> None:
    (down, across), groups = layer.axes, layer.groups
    outputs, depth, pixels = len(layer.weight), layer.weight.shape[1], down.count * across.count
    tile = _TILE if pixels > 2 or schedule.sharing.varies else 1
    pairs = 1 if tile > 1 else min(parts(outputs // groups, 2), _TILE)
    joined = across.taps if groups == across.dilation == 1 else 1
    runs = _in_widened_order(np.moveaxis(layer.weight, 1, -1).reshape(outputs, -1, joined * depth))
    narrow, steps = _fits_24_bits(runs), runs.shape[1] // 2
    rounds = parts(steps, _MOST_LOOPED if tile > 1 else _MOST_LOOPED // 2)
    unrolled = steps if tile > 1 and steps <= _MOST_STEPS else steps // rounds

    ending, apart = [layer.low, layer.high, addend is not None], schedule.sharing.repeats
    tiling = [tile, pairs, narrow, steps, unrolled, outputs // groups, outputs, ending, apart]
    gathering = [down, across, x.shape[-1], depth, joined, tile]
    gather = schedule.specialize("GATHER_WINDOWS", Struct("gathering", gathering))
    multiply = schedule.specialize("MULTIPLY_WINDOWS", Struct("tiling", tiling))
    sizes = [pixels, tile, groups, depth, outputs // groups, tile * steps]
    words, ends = _stream(runs, constants, groups, pairs, narrow)
    step = Struct(
        "tiled_layer", [gather, multiply, *sizes, layer.zero, apart * ends.size // groups]
    )
    stored = (words, ends) if apart else (np.concatenate([words, ends], 1), None)
    weights = (schedule.weights(each, np.uint32) for each in stored)
    spare = tile * outputs * bool(pixels % tile) + joined * depth
    scratch = schedule.new((tile * steps + parts(spare, 4),), dtype=np.uint32)
    call = schedule.call(_HEADER, "convolve_tiles", step, x, *weights, addend, out, scratch)
    call.result = out
    if not addend or addend.buffer is not x.buffer:
        call.overwrites = addend
        if groups == 1:
            call.trails = x, _lead(x, layer.axes, outputs, tile)


def _by_channel(
    schedule: Schedule, x: View, layer: Layer, constants: Array, addend: View | None, out: View
) -> None:
    (down, across), copies = layer.axes, len(layer.weight) // layer.groups
    pitch = parts(across.extent, 2)
    block = across.count if across.count <= _WIDEST_BLOCK else _BLOCK
    ending = [layer.low, layer.high, addend is not None]
    fields = [down, across, layer.groups, copies, pitch, block, ending]
    kernel = schedule.specialize("FILTER_CHANNELS", Struct("channel_layer", fields))
    arrays = schedule.weights(layer.weight, np.int8), schedule.weights(constants, np.int32)
    plane = schedule.new((down.extent * pitch,), dtype=np.uint32)
    call = schedule.call(_HEADER, kernel, x, *arrays, layer.zero, addend, out, plane, result=out)
    if copies == 1 and (not addend or addend.buffer is not x.buffer):
        call.overwrites = x


def _fits_24_bits(rows: Array) -> bool:
    """Whether each output's sum does, for any bytes."""
    return bool(255 * max(rows.clip(0).sum(1).max(), -rows.clip(None, 0).sum(1).min()) < 1 << 23)


def _in_widened_order(runs: Array) -> Array:
    """(outputs, runs, length) as a row for each output, in the order of the header's `widen`."""
    length = runs.shape[-1]
    order = np.arange(round_up(length, 2))
    fours = order[: length - length % 4].reshape(-1, 4)
    fours[:] = fours[:, [0, 2, 1, 3]]
    return padded(runs.astype(np.int64), 2, 2)[..., order].reshape(len(runs), -1)


def _stream(rows: Array, constants: Array, groups: int, pairs: int, narrow: bool) -> list[Array]:
    """With a row for each tile of outputs: the weights as (steps, pairs) int16x2; the constants."""

    def by_tile(array: Array) -> Array:
        grouped = array.reshape(groups, -1, array.shape[1]).astype(np.int64)
        return padded(grouped, 1, 2 * pairs).reshape(-1, pairs, 2, array.shape[1])

    first, second = np.moveaxis(by_tile(rows), 2, 0)
    halves = (256 * second + (first if narrow else first & 0xFF)) & 0xFFFF
    words = (halves[..., ::2] | halves[..., 1::2] << 16).swapaxes(1, 2)
    return [each.reshape(len(words), -1) & 0xFFFFFFFF for each in (words, by_tile(constants))]
