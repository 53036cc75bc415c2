"""Integer convolutions and dense layers as calls of simd_layers.h, for application processors.

Images here are contiguous bytes of shape (rows, columns, channels).
"""

from typing import Any

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.kernels.window import Axis, counts, with_rank
from nplayers.native.geometry import PANEL, parts, round_up

from .integer_layers import Layer
from .schedule import Schedule, Struct, View, padded

_HEADER = "inference/simd_layers.h"
# As in that header.
_PIXELS, _DENSE_RUN = 4, 8
# The staged rows should stay in the first cache, but each band of them reads all the weights again.
_BAND_BYTES, _BAND_PIXELS = 24 << 10, 256
# Winograd's tiles are taken a few at a time, or more where the weights outgrow the first cache.
_TILES, _MANY_TILES, _CACHED_BYTES = 4, 16, 128 << 10
# The multiply-adds that take as long as reading one weight, and as transforming one number.
_WEIGHT_COST, _TRANSFORM_COST = 1, 8
# For each side of a tile: Winograd's G in whole numbers, and the power of 2 left in the results.
_WINOGRAD = {
    2: ([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], 4),
    4: ([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]], 64),
}


def convolve(schedule: Schedule, x: View, layer: Layer, addend: View | None) -> View:
    """The layer's output, by the kernel that suits its shape."""
    outputs, depth = layer.weight.shape[:2]
    out = schedule.new((*counts(layer.axes), outputs), dtype=np.uint8)
    is_global = all(axis.is_global for axis in layer.axes)
    if is_global and layer.groups == 1 and addend is None and not schedule.sharing.varies:
        _dense(schedule, x, layer, out)
    elif depth == 1 < layer.groups == outputs:
        _depthwise(schedule, x, layer, addend, out)
    else:
        _convolution(schedule, x, layer, addend, out)
    return out


def _dense(schedule: Schedule, x: View, layer: Layer, out: View) -> None:
    matrix = np.moveaxis(layer.weight, 1, -1).reshape(1, len(layer.weight), -1)
    matrix = padded(matrix, 2, 4 * _DENSE_RUN)
    flat = layer._replace(axes=with_rank((), 2))
    step, _ = _step(flat, x.size, matrix.shape[2] // 4)
    arrays = _quads(schedule, matrix), _scales(schedule, layer), out
    schedule.call(_HEADER, "simd_dense", step, x, *arrays, _scratch(schedule, 2 * matrix.shape[2]))


def _depthwise(schedule: Schedule, x: View, layer: Layer, addend: View | None, out: View) -> None:
    channels, across = layer.groups, layer.axes[1]
    spans = [n for n in range(1, PANEL + 1) if across.count % n == 0 and 1 in (n, across.stride)]
    span = min(
        [1] if schedule.sharing.varies else spans, key=lambda n: round_up(n * channels, PANEL) / n
    )
    places = padded(_taps(layer, channels).reshape(-1), 0, 2)
    step, room = _step(layer, channels, len(places), span=span)
    filters = padded(np.tile(layer.weight.reshape(channels, -1), (span, 1)), 1, 2)
    packed = padded(filters, 0, PANEL).reshape(-1, PANEL, len(places)).swapaxes(1, 2)
    arrays = schedule.weights(places, np.int32), schedule.weights(packed, np.int16)
    rest = _scales(schedule, layer._replace(groups=1), span), addend, out, _scratch(schedule, room)
    schedule.call(_HEADER, "simd_depthwise", step, x, *arrays, *rest)


def _convolution(schedule: Schedule, x: View, layer: Layer, addend: View | None, out: View) -> None:
    """A window is read in runs of neighboring bytes, each in steps of four."""
    (outputs, depth), channels, across = layer.weight.shape[:2], x.shape[-1], layer.axes[1]
    joined = across.taps if layer.groups == across.dilation == 1 else 1
    runs = padded(np.moveaxis(layer.weight, 1, -1).reshape(outputs, -1, joined * depth), 2, 4)
    side = 0 if schedule.sharing.varies else _winograd_side(layer)
    starts = _taps(layer, channels, side or 1)[:, ::joined]
    places = np.add.outer(starts, np.arange(0, runs.shape[2], 4)).reshape(-1)
    quads = _quads(schedule, runs.reshape(layer.groups, outputs // layer.groups, -1))
    arrays = x, schedule.weights(places, np.int32), quads, _scales(schedule, layer), addend, out
    if not side:
        step, room = _step(layer, channels, len(places))
        scratch = _scratch(schedule, room + 8 * PANEL * len(places))
        schedule.call(_HEADER, "simd_direct", step, *arrays, scratch)
        return
    planes = _winograd_planes(schedule, layer.weight, side)
    assert planes
    tiles = _TILES if planes.buffer.bytes <= _CACHED_BYTES else _MANY_TILES
    step, room = _step(layer, channels, len(places), side, tiles)
    transformed = (side + 2) ** 2 * tiles * (2 * round_up(channels, PANEL) + 4 * PANEL)
    rest = _scratch(schedule, room + transformed), planes, side
    schedule.call("inference/simd_winograd.h", "simd_winograd", step, *arrays, *rest)


def _winograd_side(layer: Layer) -> int:
    """The side of the quickest tiles whose results fit int32, or 0 for the direct kernel."""
    if layer.groups > 1 or any((a.taps, a.stride, a.dilation) != (3, 1, 1) for a in layer.axes):
        return 0
    (outputs, channels), (rows, columns) = layer.weight.shape[:2], counts(layer.axes)
    largest = 255 * int(np.abs(layer.weight).sum((1, 2, 3), np.int64).max())
    outputs, widths = round_up(outputs, PANEL), round_up(channels, PANEL) + round_up(outputs, PANEL)
    costs = {0: 3 * round_up(3 * channels, 4) * outputs * (rows * columns + _WEIGHT_COST)}
    for side, (_, factor) in _WINOGRAD.items():
        if largest * factor < 1 << 31:
            tiles = round_up(parts(rows, side) * parts(columns, side), _PIXELS)
            products = round_up(channels, 4) * outputs * (tiles + _WEIGHT_COST)
            costs[side] = (side + 2) ** 2 * (products + tiles * widths * _TRANSFORM_COST)
    return min(costs, key=costs.__getitem__)


def _winograd_planes(schedule: Schedule, weight: Array, side: int) -> View | None:
    """G k Gᵀ, packed as simd_winograd.h takes it. No entry is beyond 12 · 12 · 127."""
    g, weight = np.array(_WINOGRAD[side][0]), padded(padded(weight, 0, PANEL), 1, 4)

    def packed(planes: Array) -> Array:
        panels, count = len(planes) // PANEL, planes[0, 0].size
        pairs = planes.reshape(panels, PANEL, -1, 2, count).transpose(0, 4, 2, 1, 3)
        return pairs.reshape(panels, count, -1)

    if schedule.downloaded:
        taps = packed(weight).astype(np.int8)
        return schedule.expanded(taps, np.kron(g, g), weight.size // 9 * len(g) ** 2)
    return schedule.weights(packed((g @ weight @ g.T).astype(np.int16)), np.int16)


def _width(across: Axis, side: int) -> int:
    """The pixels of a staged row, for whole tiles."""
    return across._replace(count=round_up(across.count, side)).extent


def _taps(layer: Layer, channels: int, side: int = 1) -> Array:
    """Where each tap lies in the staged rows, from its window's corner."""
    rows, columns = (np.arange(a.taps) * a.dilation for a in layer.axes)
    return np.add.outer(rows * _width(layer.axes[1], side), columns) * channels


def _step(
    layer: Layer, channels: int, steps: int, side: int = 1, span: int = 1
) -> tuple[Struct, int]:
    """A `simd_layer`, and the bytes for its staged rows as int16, with a strip to spare."""
    down, across = layer.axes
    width = _width(across, side)
    row = 2 * width * channels
    most = max(_BAND_BYTES // (row * down.stride), parts(_BAND_PIXELS, across.count))
    band = round_up(parts(down.count, parts(down.count, most)), side)
    room = round_up(down._replace(count=band).extent * row + 2 * PANEL, 4 * PANEL)
    sizes = [channels, len(layer.weight), layer.groups, band, width, steps, span, room]
    return Struct("simd_layer", [down, across, *sizes, layer.zero, layer.low, layer.high]), room


def _scratch(schedule: Schedule, size: int) -> View:
    return schedule.new((size,), dtype=np.uint8)


def _quads(schedule: Schedule, rows: Array) -> View | None:
    """(groups, outputs, 4 · steps) as (groups, panels, steps, PANEL, 4)."""
    panels = padded(rows, 1, PANEL).reshape(-1, PANEL, rows.shape[2] // 4, 4)
    return schedule.weights(panels.swapaxes(1, 2), np.int8)


def _scales(schedule: Schedule, layer: Layer, span: int = 1) -> View | None:
    """The `simd_scales` of each group's panels, for `span` pixels."""
    totals = layer.weight.sum((1, 2, 3), np.int64)
    given: list[Any] = [layer.multiplier, layer.offset, layer.addend_multiplier or 0, totals]
    table = np.tile(np.broadcast_arrays(*given), span).reshape(len(given), layer.groups, -1)
    panels = padded(table, 2, PANEL).reshape(len(given), -1, PANEL)
    return schedule.weights(panels.swapaxes(0, 1), np.int32)
