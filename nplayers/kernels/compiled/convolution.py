"""Convolutions over one or two axes in C: direct, depthwise or Winograd's."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.native import geometry
from nplayers.native.geometry import PANEL, Geometry, Size, struct
from nplayers.native.pointers import Pointer

from .. import convolution
from ..buffers import empty
from ..layout import channels_first, channels_last
from ..phases import Phase, phases
from ..window import Axes, counts, sizes
from .calling import FLOAT, dense, replaces, require, run, steps, strided, vector_lanes

# The floats in a window beyond which a few dozen of them would not stay in the cache.
_LONGEST_WINDOW = 4096

_Filters = struct("filters", data=ctypes.c_void_p, steps=Size * 5)


class _Plan:
    """One convolution's kernel, its window, and the shapes of its arrays.

    Filters are views (groups, outputs, channels, *taps), and images are channels-last.
    """

    def __init__(
        self, axes: Axes, images: int, filters: Shape, scatter: Shape | None, lanes: int
    ) -> None:
        groups, outputs, channels = filters
        require(len(axes) <= 2)
        shape = Geometry.over(axes, images, groups * channels, groups * outputs, groups)
        self.input = (images, *sizes(axes), shape.channels)
        self.output = (images, *counts(axes), shape.outputs)
        self.filters = (*filters, *(axis.taps for axis in axes))
        self._parts: list[Any] = []
        if (pixels := 1 if scatter else shape.widening(lanes)) > 1:
            shape, (_, _, taps, stride, _, _) = shape.widened(pixels), axes[-1]
            self.filters = (1, shape.outputs, *self.filters[2:-1], shape.x[2])
            self._parts = [
                np.s_[:, n * outputs : (n + 1) * outputs, ..., n * stride : n * stride + taps]
                for n in range(pixels)
            ]
        if shape.suits_winograd and not (scatter or self._parts):
            self.kernel, window = "winograd", geometry.blocks(shape)
        else:
            self.kernel = "depthwise" if shape.depthwise else "direct"
            window = geometry.patches(shape, scatter or ())
        self.window = ctypes.byref(window)

    def convolve(self, x: Array, filters: Array, bias: Array | None, out: Pointer) -> None:
        """Write the convolution of `x` to `out`."""
        if self._parts:
            narrow, filters = filters, np.zeros(self.filters, FLOAT)
            for part in self._parts:
                filters[part] = narrow
            bias = None if bias is None else np.concatenate([bias] * len(self._parts))
        outputs = self.filters[0] * self.filters[1]
        added = None if bias is None else dense(np.ascontiguousarray(bias), (outputs,))
        arguments = self.window, dense(x, self.input), self.described(filters), added, out
        run(self.kernel, *arguments, *[None, None] * (self.kernel == "winograd"))

    def gradient(self, x: Array, g: Array, filters: Array) -> None:
        """Write the gradient for the weights into `filters`."""
        wide = np.empty(self.filters, FLOAT) if self._parts else filters
        inputs = self.window, dense(x, self.input)
        outputs = dense(g, self.output), self.described(wide)
        if self.kernel == "winograd":
            run("winograd", *inputs, None, None, None, *outputs)
        else:
            run(f"{self.kernel}_gradient", *inputs, *outputs)
        if self._parts:
            filters[...] = sum(wide[part] for part in self._parts)

    def described(self, filters: Array) -> Any:
        """The `filters` struct."""
        return _described(filters, self.filters)


_cached_plan = functools.lru_cache(maxsize=512)(_Plan)


def _plan(axes: Axes, images: int, filters: Array, scatter: Shape | None = None) -> _Plan:
    return _cached_plan(axes, images, filters.shape[:3], scatter, vector_lanes())


@replaces(convolution.convolve)
def _convolve(x: Array, weight: Array, axes: Axes, groups: int = 1, bias: Array = None) -> Array:
    return _filtered(x, _by_group(weight, groups), axes, bias)


def _filtered(x: Array, filters: Array, axes: Axes, bias: Array | None) -> Array:
    plan = _plan(axes, len(x), filters)
    out = empty(plan.output, x)
    plan.convolve(channels_last(x), filters, bias, dense(out, plan.output))
    return channels_first(out)


@replaces(convolution.transpose)
def _transpose(g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    filters = _by_group(weight, groups)
    if all(axis.taps == axis.stride == 1 and not axis.start for axis in axes):
        require(sizes(axes) == counts(axes))
        return _filtered(g, filters.swapaxes(1, 2), axes, None)  # Its own kind of convolution.
    window, shape = _adding_windows(axes, len(g), filters.shape[:3])
    gradient = dense(channels_last(g), (len(g), *counts(axes), len(weight)))
    out, taps = empty(shape, g), (axis.taps for axis in axes)
    described = _described(filters, (*filters.shape[:3], *taps))
    run("transposed", window, gradient, described, dense(out, shape))
    return channels_first(out)


@functools.lru_cache(maxsize=512)
def _adding_windows(axes: Axes, images: int, filters: Shape) -> tuple[Any, Shape]:
    """The window and the result's shape, where adding windows beats convolving each phase."""
    groups, outputs, channels = filters
    require(len(axes) <= 2 and groups == 1 and all(axis.dilation == 1 for axis in axes))
    shape = Geometry.over(axes, images, channels, outputs)
    taps, skips = math.prod(axis.taps for axis in axes), any(axis.stride > 1 for axis in axes)
    require(taps * channels <= _LONGEST_WINDOW and not shape.suits_winograd)
    require(skips or (taps > 1 and channels < min(PANEL, outputs)))
    return ctypes.byref(geometry.plain(shape)), (images, *sizes(axes), channels)


@replaces(convolution.fill_phases)
def _fill_phases(g: Array, weight: Array, found: Sequence[Phase], groups: int, out: Array) -> None:
    swapped = _by_group(weight, groups).swapaxes(1, 2)
    require(out.flags.c_contiguous)
    for places, taps, axes in found:
        target = out[(slice(None), *places)]
        image, *pixel, _ = steps(target)
        scatter = None if target.flags.c_contiguous else (image, *[0, *pixel][-2:])
        plan = _plan(axes, len(g), swapped, scatter)
        plan.convolve(g, swapped[(..., *taps)], None, strided(target, plan.output))


@replaces(convolution.weight_gradient)
def _weight_gradient(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    gradient = empty(weight.shape, x)
    filters = _by_group(gradient, groups)
    _plan(axes, len(x), filters).gradient(channels_last(x), channels_last(g), filters)
    return gradient


@replaces(convolution.gradients)
def _gradients(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> list[Array]:
    """⟨g, convolve(x)⟩ = ⟨x, transpose(g)⟩, so Winograd's transpose can give both."""
    g = channels_first(channels_last(g))  # Reordered once, for both.
    if groups == 1 and all(axis.taps == 3 and axis.stride == 1 for axis in axes):
        ((_, taps, back),), gradient = phases(axes), empty(weight.shape, x)
        filters, wanted = (_by_group(w, 1).swapaxes(1, 2)[(..., *taps)] for w in (weight, gradient))
        plan = _plan(back, len(x), filters)
        if plan.kernel == "winograd":
            out = empty(plan.output, x)
            inputs = plan.window, dense(channels_last(g), plan.input), plan.described(filters), None
            others = dense(channels_last(x), plan.output), plan.described(wanted)
            run("winograd", *inputs, dense(out, plan.output), *others)
            return [channels_first(out), gradient]
    to_weight = convolution.weight_gradient(x, g, weight, axes, groups)
    return [convolution.transpose(g, weight, axes, groups), to_weight]


def _described(filters: Array, shape: Shape) -> Any:
    address, (group, output, channel, *taps) = strided(filters, shape), steps(filters)
    return ctypes.byref(_Filters(address, (group, output, channel, *[0, *taps][-2:])))


def _by_group(weight: Array, groups: int) -> Array:
    """A view of (O, C / groups, *taps) as (groups, O / groups, C / groups, *taps)."""
    require(type(weight) is np.ndarray and weight.dtype == FLOAT and weight.size)
    return weight.reshape(groups, -1, *weight.shape[1:])
