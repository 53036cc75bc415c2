"""Convolutions over one or two axes in C: direct, depthwise or Winograd's."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.native import geometry
from nplayers.native.geometry import Geometry, Size, struct

from .. import convolution
from ..buffers import empty
from ..layout import channels_first, channels_last
from ..phases import Phase, phases
from ..window import Axes, counts, sizes
from .calling import FLOAT, dense, replaces, require, run, steps, strided

_Filters = struct("filters", data=ctypes.c_void_p, steps=Size * 5)


class _Plan:
    """One convolution's kernel, its window, and the shapes of its arrays."""

    def __init__(self, axes: Axes, images: int, filters: Shape, scatter: Shape | None) -> None:
        groups, outputs, channels = filters
        require(len(axes) <= 2)
        shape = Geometry.over(axes, images, groups * channels, groups * outputs, groups)
        self.input = (images, *sizes(axes), shape.channels)
        self.output = (images, *counts(axes), shape.outputs)
        self.filters = (*filters, *(axis.taps for axis in axes))
        if shape.suits_winograd and scatter is None:
            self.kernel, window = "winograd", geometry.blocks(shape)
        else:
            self.kernel = "depthwise" if shape.depthwise else "direct"
            window = geometry.patches(shape, scatter or ())
        self.window = ctypes.byref(window)

    def convolve(self, x: Array, filters: Array, bias: Array | None, out: Any) -> None:
        """Write the convolution of the channels-last `x` to the address `out`."""
        added = None if bias is None else dense(np.ascontiguousarray(bias), self.output[-1:])
        arguments = self.window, dense(x, self.input), self.described(filters), added, out
        run(self.kernel, *arguments, *[None, None] * (self.kernel == "winograd"))

    def described(self, filters: Array) -> Any:
        """The `filters` struct of a view (groups, outputs, channels, *taps)."""
        address, (group, output, channel, *taps) = strided(filters, self.filters), steps(filters)
        return ctypes.byref(_Filters(address, (group, output, channel, *[0, *taps][-2:])))


_plan = functools.lru_cache(maxsize=512)(_Plan)


@replaces(convolution.convolve)
def _convolve(x: Array, weight: Array, axes: Axes, groups: int = 1, bias: Array = None) -> Array:
    filters = _by_group(weight, groups)
    plan = _plan(axes, len(x), filters.shape[:3], None)
    out = empty(plan.output, x)
    plan.convolve(channels_last(x), filters, bias, dense(out, plan.output))
    return channels_first(out)


@replaces(convolution.fill_phases)
def _fill_phases(g: Array, weight: Array, found: Sequence[Phase], groups: int, out: Array) -> None:
    swapped = _by_group(weight, groups).swapaxes(1, 2)
    require(out.flags.c_contiguous)
    for places, taps, axes in found:
        target = out[(slice(None), *places)]
        image, *pixel, _ = steps(target)
        scatter = None if target.flags.c_contiguous else (image, *[0, *pixel][-2:])
        plan = _plan(axes, len(g), swapped.shape[:3], scatter)
        plan.convolve(g, swapped[(..., *taps)], None, strided(target, plan.output))


@replaces(convolution.weight_gradient)
def _weight_gradient(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    gradient = empty(weight.shape, x)
    filters = _by_group(gradient, groups)
    plan = _plan(axes, len(x), filters.shape[:3], None)
    inputs = plan.window, dense(channels_last(x), plan.input)
    outputs = dense(channels_last(g), plan.output), plan.described(filters)
    if plan.kernel == "winograd":
        run("winograd", *inputs, None, None, None, *outputs)
    else:
        run(f"{plan.kernel}_gradient", *inputs, *outputs)
    return gradient


@replaces(convolution.gradients)
def _gradients(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> list[Array]:
    """⟨g, convolve(x)⟩ = ⟨x, transpose(g)⟩, so Winograd's transpose can give both."""
    g = channels_first(channels_last(g))  # Reordered once, for both.
    if groups == 1 and all(axis.taps == 3 and axis.stride == 1 for axis in axes):
        ((_, taps, back),), gradient = phases(axes), empty(weight.shape, x)
        filters, wanted = (_by_group(w, 1).swapaxes(1, 2)[(..., *taps)] for w in (weight, gradient))
        plan = _plan(back, len(x), filters.shape[:3], None)
        if plan.kernel == "winograd":
            out = empty(plan.output, x)
            inputs = plan.window, dense(channels_last(g), plan.input), plan.described(filters), None
            others = dense(channels_last(x), plan.output), plan.described(wanted)
            run("winograd", *inputs, dense(out, plan.output), *others)
            return [channels_first(out), gradient]
    to_weight = convolution.weight_gradient(x, g, weight, axes, groups)
    return [convolution.transpose(g, weight, axes, groups), to_weight]


def _by_group(weight: Array, groups: int) -> Array:
    """A view of (O, C / groups, *taps) as (groups, O / groups, C / groups, *taps)."""
    require(type(weight) is np.ndarray and weight.dtype == FLOAT and weight.size)
    return weight.reshape(groups, -1, *weight.shape[1:])
