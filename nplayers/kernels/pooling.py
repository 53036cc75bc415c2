"""Average and maximum pooling over any number of axes, for images (N, C, *size)."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module

from .buffers import empty, scratch
from .layout import channels_first, channels_last, gather
from .threads import stream_tiles, tiles
from .window import Axes, Axis, counts, sizes, tap_slices


def average(x: Array, axes: Axes, count_include_pad: bool) -> Array:
    """The mean of each window, summed along one axis after another."""
    divisor = _divisor(axes, count_include_pad, x)

    def work(part: Array, out: Array) -> None:
        for place, axis in enumerate(axes, 1):
            last = place == len(axes)
            total = out if last else scratch(f"pool{place}", _resized(part, place, axis.count), x)
            _sum_windows(part, place, axis, total)
            part = total
        out /= divisor

    return _by_tiles(work, counts(axes), x)


def average_transpose(g: Array, axes: Axes, count_include_pad: bool) -> Array:
    """The transpose of `average`: from an output's gradient to its input's."""
    divisor, xp = _divisor(axes, count_include_pad, g), array_module(g)

    def work(part: Array, out: Array) -> None:
        part = xp.divide(part, divisor, out=scratch("pool0", part.shape, g))
        for place, axis in reversed(list(enumerate(axes, 1))):
            first = place == 1
            spread = out if first else scratch(f"pool{place}", _resized(part, place, axis.size), g)
            _spread_windows(part, place, axis, spread)
            part = spread

    return _by_tiles(work, sizes(axes), g)


def maximum(x: Array, axes: Axes) -> Array:
    """The largest value of each window."""
    xp = array_module(x)

    def work(part: Array, out: Array) -> None:
        out.fill(-np.inf)
        for outputs, inputs in tap_slices(axes):
            best = out[(slice(None), *outputs)]
            xp.maximum(best, part[(slice(None), *inputs)], out=best)

    return _by_tiles(work, counts(axes), x)


def maximum_gradient(x: Array, y: Array, g: Array, axes: Axes) -> Array:
    """The gradient of `y = maximum(x)`. As in PyTorch, the first of equal values gets it."""

    def work(part: Array, best: Array, gradient: Array, out: Array) -> None:
        out.fill(0)
        unclaimed = gradient.copy()
        for outputs, inputs in tap_slices(axes):
            written, read = (slice(None), *outputs), (slice(None), *inputs)
            share = unclaimed[written] * (part[read] == best[written])
            out[read] += share
            unclaimed[written] -= share

    return _by_tiles(work, sizes(axes), x, y, g)


@functools.lru_cache(maxsize=64)
def divisors(axes: Axes, count_include_pad: bool, xp: Any, dtype: Any) -> Array:
    """How many values each window averages, in the output's spatial shape."""
    lengths = []
    for axis in axes:
        margin = -axis.start if count_include_pad else 0
        first = axis.start + axis.stride * np.arange(axis.count)
        lengths.append(np.minimum(first + axis.taps, axis.size + margin) - first.clip(-margin))
    return xp.asarray(functools.reduce(np.multiply.outer, lengths).astype(dtype))


def _divisor(axes: Axes, count_include_pad: bool, like: Array) -> Any:
    """`divisors` for channels-last images: one number where all agree, which is quicker."""
    host = divisors(axes, count_include_pad, np, like.dtype)
    if host.min() == host.max():
        return host.item(0)
    return divisors(axes, count_include_pad, array_module(like), like.dtype)[..., None]


def _by_tiles(work: Callable[..., None], size: Shape, *inputs: Array) -> Array:
    """Call `work` on channels-last tiles of the inputs and of a new output of spatial `size`."""
    arrays = [channels_last(each) for each in inputs]
    x = arrays[0]
    out = empty((len(x), *size, x.shape[-1]), x)
    larger = x if x.size > out.size else out
    parts = tiles(len(x), larger[:1].nbytes, x)
    stream_tiles(
        lambda images: work(*(each[images] for each in arrays), out[images]), parts, larger
    )
    return channels_first(out)


def _sum_windows(x: Array, place: int, axis: Axis, out: Array) -> None:
    before = (slice(None),) * place
    reads = [axis.reads(tap) for tap in range(axis.taps)]
    if axis.taps > 1 and reads[0][0] == reads[1][0] == slice(0, axis.count):
        array_module(x).add(x[(*before, reads[0][1])], x[(*before, reads[1][1])], out=out)
        del reads[:2]
    else:
        out.fill(0)
    for outputs, inputs in reads:
        out[(*before, outputs)] += x[(*before, inputs)]


def _spread_windows(g: Array, place: int, axis: Axis, out: Array) -> None:
    before = (slice(None),) * place
    if axis.start == 0 and axis.stride == axis.taps and axis.extent == axis.size:
        # The windows tile the axis, so each input has exactly one source.
        copies = out.reshape(-1, axis.taps, g[(0,) * (place + 1)].size)
        gather(g, (copies.shape[-1], 0, 1), copies)
        return
    out.fill(0)
    for tap in range(axis.taps):
        outputs, inputs = axis.reads(tap)
        out[(*before, inputs)] += g[(*before, outputs)]


def _resized(x: Array, place: int, size: int) -> Shape:
    return (*x.shape[:place], size, *x.shape[place + 1 :])
