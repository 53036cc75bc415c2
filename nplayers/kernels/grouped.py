"""Convolutions whose groups have few channels, depthwise ones above all.

There im2col would copy windows a few bytes at a time, for products too thin to pay for it.
Arrays here are channels-last: images (N, *size, C), and kernels (*taps, C / groups, O).
"""

import functools
import math

import numpy as np

from nplayers.autograd.backend import Array, array_module

from .buffers import scratch
from .im2col import Im2col
from .layout import assign, gather, strided
from .threads import map_tiles, sum_tiles, tiles
from .window import Axes, counts

# From this many channels in a group, im2col's runs are long enough as they lie.
_WIDE_GROUP = 16
# With more taps than this, BLAS repays the two transposes that `GroupMajor` costs.
_DIRECT_TAPS = 25


def suits(axes: Axes, channels: int, groups: int) -> bool:
    """Whether this is the way to convolve images of so many channels."""
    pointwise = all(axis.taps == 1 for axis in axes)  # Then im2col copies each number only once.
    return groups > 1 and channels // groups < (2 if pointwise else _WIDE_GROUP)


class Depthwise:
    """One filter for each channel, applied to the windows where they lie.

    A whole line of outputs, with its channels, is one vector for each tap. The kernel is repeated
    along the line to match, so that the inner loop is long however few the channels are.
    """

    def __init__(self, axes: Axes, channels: int) -> None:
        self.padding = Im2col(axes, channels, channels, 1, widen=False)
        *outer, last = axes
        self.taps, self.line = tuple(axis.taps for axis in axes), (last.count, channels)
        self.windows = (*counts(tuple(outer)), *self.taps, math.prod(self.line))

        # A stride breaks a line's vector up, so then it is gathered, once for each of its taps.
        lines = self.padding.padded[:-2]
        self.gathered = (*lines, last.taps, *self.line) if last.stride > 1 else None
        self.gather_steps = tuple(
            step * channels for step in (self.padding.padded[-2], last.dilation, last.stride)
        )
        source = self.gathered or self.padding.padded
        pitch = [math.prod(source[place:]) for place in range(len(axes) + 1)]
        self.steps = (
            pitch[0],
            *(axis.stride * step for axis, step in zip(outer, pitch[1:], strict=False)),
            *(axis.dilation * step for axis, step in zip(outer, pitch[1:], strict=False)),
            pitch[-1] * (1 if self.gathered else last.dilation),
            1,
        )
        self.image_size = pitch[0] + channels * math.prod(counts(axes))
        # The axes of the windows: which line, which tap, and the line itself.
        self.line_axes = list(range(len(axes)))
        self.tap_axes = list(range(len(axes), 2 * len(axes)))

    def prepare(self, kernel: Array) -> Array:
        """The kernel repeated along a line, as (*taps, count · C)."""
        return kernel.repeat(self.line[0], axis=-2).reshape(*self.taps, -1)

    def run(self, x: Array, kernel: Array, bias: Array | None, out: Array) -> None:
        """Write the convolution of `x` into `out`, which may be strided."""
        direct = out.flags.c_contiguous

        def work(images: slice) -> None:
            target = out[images]
            result = target if direct else scratch("result", target.shape, x)
            lines = result.reshape(*result.shape[:-2], -1)
            _contract(self._windows(x[images]), kernel, self.tap_axes, lines)
            if bias is not None:
                result += bias
            if not direct:
                assign(target, result)

        map_tiles(work, self._tiles(x), x)

    def kernel_gradient(self, x: Array, g: Array) -> Array:
        """The gradient of the kernel, for a batch that is not empty."""
        xp, lines = array_module(x), g.reshape(*g.shape[:-2], -1)

        def work(images: slice) -> Array:
            total = xp.empty((*self.taps, lines.shape[-1]), x.dtype)
            _contract(self._windows(x[images]), lines[images], self.line_axes, total)
            return total

        total = sum_tiles(work, self._tiles(x), x)
        return total.reshape(*self.taps, *self.line).sum(axis=-2, keepdims=True)

    def _windows(self, x: Array) -> Array:
        source = self.padding.pad(x)
        if self.gathered:
            padded, source = source, scratch("rows", (len(x), *self.gathered), x)
            gather(padded, (*self.gather_steps, 1), source.reshape(-1, *self.gathered[-3:]))
        return strided(source, (len(x), *self.windows), self.steps)

    def _tiles(self, x: Array) -> list[slice]:
        size = self.image_size if array_module(x) is np else math.prod(self.windows)
        return tiles(len(x), size * x.itemsize, x)


class GroupMajor:
    """Each group's channels moved together, as an image of their own.

    Then a row of a window is one run of memory, and im2col can widen it as for any few channels.
    """

    def __init__(self, axes: Axes, channels: int, outputs: int, groups: int, widen: bool) -> None:
        self.groups = groups
        self.each = Im2col(axes, channels // groups, outputs // groups, 1, widen)

    def prepare(self, kernel: Array) -> Array:
        """The kernel as one matrix (depth, outputs) for each group."""
        by_group = kernel.reshape(*kernel.shape[:-1], self.groups, -1)
        return self.each.prepare(array_module(kernel).moveaxis(by_group, -2, 0))

    def run(self, x: Array, matrices: Array, bias: Array | None, out: Array) -> None:
        """Write the convolution of `x` into `out`, which may be strided."""
        xp = array_module(x)

        def work(images: slice) -> None:
            target = self._by_group(out[images])
            result = scratch("result", target.shape, x)
            products = result.reshape(self.groups, -1, matrices.shape[-1])
            xp.matmul(self._rows(x[images]), matrices, out=products)
            _copy_runs(target, result)
            if bias is not None:
                out[images] += bias

        map_tiles(work, self._tiles(x), x)

    def kernel_gradient(self, x: Array, g: Array) -> Array:
        """The gradient of the kernel, for a batch that is not empty."""

        def work(images: slice) -> Array:
            rows = self._rows(x[images])
            moved = self._moved("result", g[images])
            return rows.swapaxes(1, 2) @ moved.reshape(*rows.shape[:2], -1)

        kernels = self.each.narrow(sum_tiles(work, self._tiles(x), x))
        return array_module(x).moveaxis(kernels, 0, -2).reshape(*kernels.shape[1:-1], -1)

    def _rows(self, x: Array) -> Array:
        moved = self._moved("groups", x)
        rows = self.each.rows(moved.reshape(self.groups * len(x), *moved.shape[2:]))
        return rows.reshape(self.groups, -1, self.each.depth)

    def _moved(self, name: str, x: Array) -> Array:
        source = self._by_group(x)
        moved = scratch(name, source.shape, x)
        _copy_runs(moved, source)
        return moved

    def _by_group(self, x: Array) -> Array:
        """A view of (N, *size, C) as (groups, N, *size, C / groups)."""
        split = x.reshape(*x.shape[:-1], self.groups, x.shape[-1] // self.groups)
        return split.transpose(x.ndim - 1, *range(x.ndim - 1), x.ndim)

    def _tiles(self, x: Array) -> list[slice]:
        return tiles(len(x), self.groups * math.prod(self.each.windows) * x.itemsize, x)


@functools.lru_cache(maxsize=256)
def method_for(
    axes: Axes, channels: int, outputs: int, groups: int, on_host: bool
) -> Depthwise | GroupMajor:
    """The layout for one geometry, worked out once."""
    if channels == outputs == groups and math.prod(axis.taps for axis in axes) <= _DIRECT_TAPS:
        return Depthwise(axes, channels)
    return GroupMajor(axes, channels, outputs, groups, widen=on_host)


def _contract(windows: Array, factor: Array, summed: list[int], out: Array) -> None:
    """Sum `windows · factor` over the axes `summed`, which with the last are those of `factor`."""
    xp, every = array_module(windows), list(range(windows.ndim))
    if xp is np:
        kept = [axis for axis in every if axis not in summed]
        np.einsum(windows, every, factor, [*summed, every[-1]], kept, out=out)
    else:  # CuPy's einsum would make a stack of one-column matrix products of it.
        shape = [n if axis in summed else 1 for axis, n in enumerate(windows.shape[:-1])]
        xp.sum(windows * factor.reshape(*shape, -1), axis=tuple(summed), out=out)


def _copy_runs(target: Array, source: Array) -> None:
    """As `assign`, where the last axis is short: the CPU moves it as one element."""
    if array_module(target) is np and target.shape[-1] > 1:
        run = np.dtype((np.void, target.shape[-1] * target.itemsize))
        target, source = target.view(run), source.view(run)
    assign(target, source)
