"""Average and maximum pooling over any number of axes, for images (N, C, *size)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module, device_cache, replaceable

from . import sliding
from .buffers import empty, scratch
from .layout import channels_first, channels_last, gather
from .threads import serial_blas, stream_tiles, tiles
from .window import Axes, Axis, counts, sizes, tap_slices

# Up to this many numbers in a window, a matrix product sums them sooner than NumPy's short loops.
_SHORT_RUN = 32
# Up to this many taps, along an axis and in a whole window, one pass for each beats `sliding`.
_FEW_ALONG = 8
_FEW_IN_ALL = 27


@replaceable
def average(x: Array, axes: Axes, count_include_pad: bool) -> Array:
    """The mean of each window, summed along one axis after another."""
    xp, channels = array_module(x), x.shape[1]
    factor = _factor(axes, count_include_pad, xp, x.dtype)
    short = _tiled(axes[-1]) and channels * axes[-1].taps <= _SHORT_RUN
    by_product = xp is np and short and isinstance(factor, float)

    def work(part: Array, out: Array) -> None:
        for place, axis in enumerate(axes[:-1], 1):
            total = scratch(f"pool{place}", _resized(part, place, axis.count), x)
            _sum_windows(part, place, axis, total)
            part = total
        if by_product:
            matrix = _averaging_matrix(axes[-1].taps, channels, factor, x.dtype)
            np.matmul(part.reshape(-1, len(matrix)), matrix, out=out.reshape(-1, channels))
        else:
            _sum_windows(part, len(axes), axes[-1], out)
            out *= factor

    return _by_tiles(work, counts(axes), x)


@replaceable
def average_transpose(g: Array, axes: Axes, count_include_pad: bool) -> Array:
    """The transpose of `average`: from an output's gradient to its input's."""
    xp = array_module(g)
    factor = _factor(axes, count_include_pad, xp, g.dtype)

    def work(part: Array, out: Array) -> None:
        part = xp.multiply(part, factor, out=scratch("pool0", part.shape, g))
        for place, axis in reversed(list(enumerate(axes, 1))):
            first = place == 1
            spread = out if first else scratch(f"pool{place}", _resized(part, place, axis.size), g)
            _spread_windows(part, place, axis, spread)
            part = spread

    return _by_tiles(work, sizes(axes), g)


@replaceable
def maximum(x: Array, axes: Axes) -> Array:
    """The largest value of each window, or NaN if it holds one."""
    xp = array_module(x)

    def work(part: Array, out: Array) -> None:
        if not _few_taps(axes):
            out[...] = sliding.maxima(part, axes)
            return
        out.fill(-np.inf)
        for outputs, inputs in tap_slices(axes):
            best = out[(slice(None), *outputs)]
            xp.maximum(best, part[(slice(None), *inputs)], out=best)

    return _by_tiles(work, counts(axes), x)


@replaceable
def maximum_gradient(x: Array, y: Array, g: Array, axes: Axes) -> Array:
    """The gradient of `y = maximum(x)`.

    As in PyTorch, the first of equal values gets it, or the last NaN.
    """
    xp = array_module(x)

    def by_taps(part: Array, best: Array, gradient: Array, out: Array) -> None:
        out.fill(0)
        # As integers, since an infinite gradient times False would be NaN.
        unclaimed = gradient.view(f"i{gradient.itemsize}").copy()
        taps = [((slice(None), *to), (slice(None), *at)) for to, at in tap_slices(axes)]

        def claim(written: Any, read: Any, wins: Array) -> None:
            claimed = unclaimed[written] * wins
            out[read] += claimed.view(gradient.dtype)
            unclaimed[written] -= claimed

        for written, read in taps:
            claim(written, read, part[read] == best[written])
        if xp is not np or np.isnan(best.max(initial=0)):  # Asking would make a GPU wait.
            for written, read in reversed(taps):
                claim(written, read, xp.isnan(part[read]))

    def by_places(part: Array, gradient: Array, out: Array) -> None:
        total = xp.zeros(out.size + 1, out.dtype)  # The last is for windows of padding alone.
        xp.add.at(total, sliding.places_of_maxima(part, axes).ravel(), gradient.ravel())
        out[...] = total[:-1].reshape(out.shape)

    if _few_taps(axes):
        return _by_tiles(by_taps, sizes(axes), x, y, g)
    return _by_tiles(by_places, sizes(axes), x, g)


@device_cache(64)
def divisors(axes: Axes, count_include_pad: bool, xp: Any, dtype: Any) -> Array:
    """How many values each window averages, in the output's spatial shape."""
    lengths = []
    for axis in axes:
        margin = -axis.start if count_include_pad else 0
        first = axis.start + axis.stride * np.arange(axis.count)
        lengths.append(np.minimum(first + axis.taps, axis.size + margin) - first.clip(-margin))
    return xp.asarray(functools.reduce(np.multiply.outer, lengths).astype(dtype))


@device_cache(64)
def _factor(axes: Axes, count_include_pad: bool, xp: Any, dtype: Any) -> Any:
    """1 / `divisors` for channels-last images: one number where all agree, which is quicker."""
    factors = 1 / divisors(axes, count_include_pad, np, dtype)
    return factors.item(0) if factors.min() == factors.max() else xp.asarray(factors[..., None])


def _by_tiles(work: Callable[..., None], size: Shape, *inputs: Array) -> Array:
    """Call `work` on channels-last tiles of the inputs and of a new output of spatial `size`."""
    arrays = [channels_last(each) for each in inputs]
    x = arrays[0]
    out = empty((len(x), *size, x.shape[-1]), x)
    larger = x if x.size > out.size else out
    parts = tiles(len(x), larger[:1].nbytes, x)
    with serial_blas:
        stream_tiles(lambda part: work(*(each[part] for each in arrays), out[part]), parts, larger)
    return channels_first(out)


def _few_taps(axes: Axes) -> bool:
    return math.prod(axis.taps for axis in axes) <= _FEW_IN_ALL


def _sum_windows(x: Array, place: int, axis: Axis, out: Array) -> None:
    if axis.taps > _FEW_ALONG:
        out[...] = sliding.sums(x, place, axis)
        return
    xp, before = array_module(x), (slice(None),) * place
    reads = [axis.reads(tap) for tap in range(axis.taps)]
    if axis.taps > 1 and reads[0][0] == reads[1][0] == slice(0, axis.count):
        xp.add(x[(*before, reads[0][1])], x[(*before, reads[1][1])], out=out)
        del reads[:2]
    else:
        out.fill(0)
    for outputs, inputs in reads:
        out[(*before, outputs)] += x[(*before, inputs)]


def _spread_windows(g: Array, place: int, axis: Axis, out: Array) -> None:
    if _tiled(axis):
        run = math.prod(g.shape[place + 1 :])
        gather(g, (run, 0, 1), out.reshape(-1, axis.taps, run))
        return
    if axis.taps > _FEW_ALONG:
        out[...] = sliding.spread(g, place, axis)
        return
    before = (slice(None),) * place
    out.fill(0)
    for tap in range(axis.taps):
        outputs, inputs = axis.reads(tap)
        out[(*before, inputs)] += g[(*before, outputs)]


def _tiled(axis: Axis) -> bool:
    """Whether each input lies in exactly one window."""
    return axis.start == 0 and axis.stride == axis.taps and axis.extent == axis.size


@functools.lru_cache(maxsize=64)
def _averaging_matrix(taps: int, channels: int, factor: float, dtype: Any) -> Array:
    return np.tile(factor * np.eye(channels, dtype=dtype), (taps, 1))


def _resized(x: Array, place: int, size: int) -> Shape:
    return (*x.shape[:place], size, *x.shape[place + 1 :])
