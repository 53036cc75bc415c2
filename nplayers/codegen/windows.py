"""Convolutions, poolings and dense layers as calls.

Images here are (images, *size, channels), and so are the values that these functions return.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host
from nplayers.kernels.pooling import divisors
from nplayers.kernels.window import Axes, Axis, counts, with_rank
from nplayers.native import geometry
from nplayers.native.geometry import PANEL, Geometry, round_up, widened_filters

from .schedule import Schedule, Struct, View, Word, no_activation, padded

_HEADER = "inference/convolving.h"
# One sample uses each weight so few times that reading it counts. These are the multiply-adds that
# take as long as reading one weight, and as transforming one number of a tile.
_WEIGHT_COST, _TRANSFORM_COST = 6, 8
# The floats of a convolution that wait for its pooling at a time.
_BAND_FLOATS = 1 << 14
# As in int8_weights.h.
_MIXED_TILE = 8
# As in planar.h.
_PLANAR_OUTPUTS = 6
# Its kernel must cut the arithmetic to this fraction, to repay reordering its results.
_PLANAR_GAIN = 0.8
# A matrix of this many numbers outgrows the fastest cache, so samples gain by sharing its reading.
_SHARED_MATRIX = 1 << 13


class Filters(NamedTuple):
    """A convolution: its weight (outputs, channels / groups, *taps), its bias and its window."""

    weight: Array
    bias: Array | None
    axes: Axes
    groups: int = 1


class _Arguments(NamedTuple):
    """Those of convolving.h's `convolve`, into which a later sum or pooling may be fused."""

    step: Struct
    kernel: Word
    source: View
    packed: View | None
    bias: View | None
    addend: View | None
    out: View
    scratch: View


def convolve(schedule: Schedule, x: View, filters: Filters) -> View:
    """The convolution of images."""
    weight, bias, axes, groups = filters._replace(weight=to_host(filters.weight))
    if len(axes) > 2:
        return _convolve_slabs(schedule, x, filters._replace(weight=weight))
    images, outputs = x.shape[0], len(weight)
    shape = (images, *counts(axes), outputs)
    if schedule.int8_weights:
        return _convolve_mixed(schedule, x, weight, axes, groups).reshaped(shape)
    is_global = all(axis.is_global for axis in axes)
    if images == groups == 1 and is_global and not schedule.sharing.varies:
        matrix = np.moveaxis(weight, 1, -1).reshape(outputs, -1)
        return dense(schedule, x, matrix, bias).reshaped(shape)

    sizes = Geometry.over(axes, images, x.shape[-1], outputs, groups)
    weight = weight.reshape(*weight.shape[:2], sizes.y[2], sizes.x[2])
    is_plain = schedule.compact or schedule.sharing.varies
    if not is_plain and _suits_planar(sizes) and not x.reshaped_to and x.steps[-2] == 1:
        return _convolve_planar(schedule, x, weight, bias, sizes).reshaped(shape)
    if not is_plain and (pixels := sizes.widening(PANEL)) > 1:
        weight, sizes = widened_filters(weight, pixels, sizes.x[3]), sizes.widened(pixels)
        bias, outputs = None if bias is None else np.tile(to_host(bias), pixels), len(weight)
    side = 0 if is_plain else _winograd_side(sizes)
    method, window = geometry.choose_kernel(sizes, side, tasks=1)
    if method == "winograd":
        kernel, packed = f"winograd_{side}_block", _winograd_planes(schedule, weight, side)
    elif method == "depthwise":
        kernel = "depthwise_patch"
        packed = schedule.weights(padded(weight.reshape(outputs, -1).T, 1, PANEL))
    else:
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).transpose(0, 3, 4, 2, 1)
        kernel = "direct_patch"
        packed = schedule.weights(panels(by_group.reshape(groups, -1, outputs // groups)))
        window.scratch *= sizes.padded  # Without padding, inputs are read in place.
    schedule.headers[f"{method}.h"] = None
    x = schedule.arranged(x, range(len(shape)))
    return _call_kernel(schedule, kernel, window, side, x, packed, bias, shape)


def _call_kernel(
    schedule: Schedule,
    kernel: str,
    window: Any,
    side: int,
    x: View,
    packed: View | None,
    bias: Array | None,
    shape: Shape,
) -> View:
    out, then = schedule.new(shape), no_activation()
    added = None if bias is None else np.pad(to_host(bias), (0, PANEL))
    arguments = _Arguments(
        step=Struct("convolution", [_fields(window), side, then]),
        kernel=Word(kernel),
        source=x,
        packed=packed,
        bias=schedule.weights(added),
        addend=None,
        out=out,
        scratch=schedule.new((window.scratch,)),
    )
    call = schedule.call(_HEADER, "convolve", *arguments, result=out, activation=then)
    call.arguments = arguments  # With their names, by which a later step knows this call.
    return out


def add_in_convolution(schedule: Schedule, x: View, addend: View) -> bool:
    """Have the convolution that makes `x` add `addend`, if it still can."""
    call = schedule.open_call(x)
    if not (call and isinstance(call.arguments, _Arguments) and call.activation):
        return False
    fits = x.sizes == addend.sizes and addend.lies_in(x.order) and x.lies_in(x.order)
    if not fits or x.size < x.buffer.size or addend.buffer is x.buffer or call.arguments.addend:
        return False
    call.arguments = call.arguments._replace(addend=addend)
    return True


def dense(schedule: Schedule, x: View, matrix: Array, bias: Array | None) -> View:
    """A matrix times all of `x`. The columns are reordered, so that `x` need not be."""
    if schedule.sharing.repeats:
        x = schedule.arranged(x, range(len(x.shape)))
    matrix = to_host(matrix).reshape(len(matrix), *x.sizes)
    matrix = matrix.transpose(0, *(axis + 1 for axis in x.order)).reshape(len(matrix), -1)
    x = schedule.arranged(dataclasses.replace(x, reshaped_to=None), x.order)
    if schedule.int8_weights:
        row = x.transposed(x.order).reshaped((1, 1, x.size))
        return _convolve_mixed(schedule, row, matrix, (), 1)
    out, then = schedule.new((len(matrix),)), no_activation()
    arrays = x, schedule.weights(padded(matrix, 1, PANEL)), schedule.weights(bias), out
    layer = Struct("dense_layer", [*matrix.shape, then])
    call = schedule.call("inference/dense.h", "dense", layer, *arrays, result=out, activation=then)
    if x.buffer.working and matrix.size >= _SHARED_MATRIX:
        call.for_group = "inference/dense_group.h", "dense_group({}, {}, {}, {}, {}, {samples});"
    return out


def pool(schedule: Schedule, x: View, axes: Axes, count_include_pad: bool | None) -> View:
    """The means of the windows of images; or, without `count_include_pad`, their maxima."""
    x = schedule.arranged(x, range(len(x.shape)))
    images, channels = x.shape[0], x.shape[-1]
    shape = (images, *counts(axes), channels)
    if len(axes) > 2:  # Both poolings are separable.
        slabs = x.reshaped((images * axes[0].size, *x.shape[2:]))
        slabs = pool(schedule, slabs, axes[1:], count_include_pad)
        lines = slabs.reshaped((images, axes[0].size, math.prod(shape[2:])))
        return pool(schedule, lines, axes[:1], count_include_pad).reshaped(shape)

    factors = None
    if count_include_pad is not None:
        factors = schedule.weights(1 / divisors(axes, count_include_pad, np, np.float64))
    window = geometry.plain(Geometry.over(axes, images, channels, channels))
    out = schedule.new(shape)
    if not _pool_in_convolution(schedule, x, window, factors, out):
        schedule.call(_HEADER, "pool", Struct("window", _fields(window)), x, factors, out)
    return out


def _pool_in_convolution(
    schedule: Schedule, x: View, window: Any, factors: View | None, out: View
) -> bool:
    call = schedule.open_call(x)
    if not (call and isinstance(call.arguments, _Arguments) and call.result == x):
        return False
    given = call.arguments
    _, side, _ = given.step.fields
    down, row = Axis(*window.y), window.x[0] * window.channels
    if given.addend or window.images > 1 or down.dilation > 1 or (side and down.taps > down.stride):
        return False
    whole_tiles = math.lcm(side or 1, down.stride) // down.stride
    rows = round_up(max(_BAND_FLOATS // (row * down.stride), 4), whole_tiles)
    window.patch[1] = rows
    band = schedule.new((min(down._replace(count=rows).extent, down.size) * row,))
    convolving = given.step, given.kernel, given.source, given.packed, given.bias
    pooling = Struct("window", _fields(window)), factors, out, band, given.scratch
    schedule.calls.pop()
    schedule.call(_HEADER, "convolve_and_pool", *convolving, *pooling)
    return True


def _suits_planar(sizes: Geometry) -> bool:
    """Whether vectors of pixels would take clearly fewer multiply-adds than vectors of outputs."""
    y, x = Axis(*sizes.y), Axis(*sizes.x)
    is_plain = sizes.images == sizes.groups == y.stride == x.stride == y.dilation == x.dilation == 1
    if not is_plain or x.count < PANEL or sizes.outputs >= PANEL:
        return False
    wide = sizes.widened(sizes.widening(PANEL))
    usual = wide.x[1] * wide.x[2] * round_up(wide.outputs, PANEL // 2)
    planar = round_up(x.count, PANEL) * x.taps * round_up(sizes.outputs, _PLANAR_OUTPUTS)
    return planar <= _PLANAR_GAIN * usual


def _convolve_planar(
    schedule: Schedule, x: View, weight: Array, bias: Array | None, sizes: Geometry
) -> View:
    """That of an image whose channels lie apart, as those of a program's input do."""
    rows, columns = Axis(*sizes.y), Axis(*sizes.x)
    x = x.reshaped((rows.size, columns.size, sizes.channels)).transposed([2, 0, 1])
    if sizes.padded:
        inputs, places = zip((slice(None),) * 2, rows.overlap, columns.overlap, strict=True)
        x = schedule.embedded(
            x.sliced(inputs), (sizes.channels, rows.extent, columns.extent), places
        )
        rows, columns = (each._replace(size=each.extent, start=0) for each in (rows, columns))
    window = geometry.plain(sizes._replace(y=rows, x=columns))
    whole = padded(weight.reshape(len(weight), -1), 0, _PLANAR_OUTPUTS)
    window.patch[:], window.scratch = (1, rows.count, columns.count), len(whole) * columns.count
    packed = schedule.weights(whole.reshape(-1, _PLANAR_OUTPUTS, whole.shape[1]).swapaxes(1, 2))
    schedule.headers["inference/planar.h"] = None
    x, shape = schedule.arranged(x, range(3)), (1, rows.count, columns.count, len(weight))
    return _call_kernel(schedule, "planar_patch", window, 0, x, packed, bias, shape)


def _convolve_mixed(schedule: Schedule, x: View, weight: Array, axes: Axes, groups: int) -> View:
    """With weights that are stored as int8, and no bias. The result is flat."""
    pixels, outputs = x.shape[0] * math.prod(counts(axes)), len(weight)
    tile = _MIXED_TILE if pixels > 2 else 1
    sizes = [x.shape[0], groups, weight.shape[1], outputs // groups, tile]
    x, out = schedule.arranged(x, range(len(x.shape))), schedule.new((pixels * outputs,))
    step = Struct("mixed_layer", [*with_rank(axes, 2), *sizes])
    arrays = x, schedule.weights(np.moveaxis(weight, 1, -1), np.int8), out
    scratch = schedule.new((tile * weight[0].size,))
    schedule.call("inference/int8_weights.h", "convolve_mixed", step, *arrays, scratch)
    return out


def _convolve_slabs(schedule: Schedule, x: View, filters: Filters) -> View:
    """One axis fewer: the first one's outputs become images, and its taps channels."""
    weight, bias, (first, *rest), groups = filters
    images, _, *size, channels = x.shape
    inputs, places = first.overlap
    whole = [slice(None)] * (len(size) + 1)
    x = schedule.viewed(x).sliced([slice(None), inputs, *whole])
    x = schedule.embedded(x, (images, first.extent, *size, channels), [slice(None), places, *whole])
    (image, slab, *pixel, channel), each = x.steps, channels // groups
    windows = View(
        x.buffer,
        (images, first.count, *size, groups, first.taps, each),
        (image, first.stride * slab, *pixel, each * channel, first.dilation * slab, channel),
    )
    slabs = schedule.arranged(windows, range(len(windows.sizes)))
    slabs = slabs.reshaped((images * first.count, *size, first.taps * channels))
    merged = weight.swapaxes(1, 2).reshape(len(weight), -1, *weight.shape[3:])
    out = convolve(schedule, slabs, Filters(merged, bias, tuple(rest), groups))
    return out.reshaped((images, first.count, *out.shape[1:]))


def _winograd_side(sizes: Geometry) -> int:
    """The side of the tiles with which Winograd's method is quickest, or 0 if the direct one is."""
    pairs, widths = sizes.channels * sizes.outputs, sizes.channels + sizes.outputs
    costs = {0: 9 * pairs * (sizes.tiles(1) + _WEIGHT_COST)}
    for side in (2, 4) if sizes.suits_winograd else ():
        tiles = round_up(sizes.tiles(side), 2)
        each_plane = pairs * (tiles + _WEIGHT_COST) + tiles * widths * _TRANSFORM_COST
        costs[side] = (side + 2) ** 2 * each_plane
    return min(costs, key=costs.__getitem__)


def _winograd_planes(schedule: Schedule, weight: Array, side: int) -> View | None:
    """G k Gᵀ, packed as winograd.h takes it."""
    points = np.array([0, 1, -1] if side == 2 else [0, 0.625, -0.625, 1.5, -1.5])
    distances = (points[:, None] - points + np.eye(len(points))).prod(axis=1)
    if side == 2:
        distances = np.abs(distances)  # There the sign is in Bᵀ.
    g = np.vstack([np.vander(points, 3, increasing=True) / distances[:, None], [0, 0, 1]])
    if schedule.downloaded:
        taps = panels(weight.transpose(2, 3, 1, 0).reshape(1, -1, len(weight)))[0]
        step = taps.size // 9 + PANEL
        return schedule.expanded(taps, np.kron(g, g), len(g) ** 2 * step, step)
    planes = np.ascontiguousarray(weight.transpose(3, 2, 1, 0))
    for _ in range(2):  # Not by BLAS, whose rounding differs between machines.
        first, second, third = (np.multiply.outer(g[:, tap], planes[tap]) for tap in range(3))
        planes = (first + second + third).swapaxes(0, 1)
    planes = planes.swapaxes(0, 1).astype(np.float32).reshape(-1, weight.shape[1], len(weight))
    return schedule.weights(np.pad(panels(planes).reshape(len(planes), -1), [(0, 0), (0, PANEL)]))


def panels(matrices: Array) -> Array:
    """(count, depth, columns) as (count, panels, depth, PANEL)."""
    count, depth, _ = matrices.shape
    return padded(matrices, 2, PANEL).reshape(count, depth, -1, PANEL).swapaxes(1, 2)


def _fields(struct: Any) -> list[Any]:
    values = (getattr(struct, name) for name, _ in struct._fields_)
    return [value if isinstance(value, int) else list(value) for value in values]
