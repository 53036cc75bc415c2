"""Convolutions over one or two axes in C: direct, depthwise or Winograd's."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

from nplayers.autograd.backend import Array, Shape, write
from nplayers.native import geometry
from nplayers.native.geometry import (
    PANEL,
    Geometry,
    Size,
    narrowed_gradient,
    struct,
    widened_filters,
)
from nplayers.native.pointers import Pointer

from .. import convolution
from ..buffers import empty
from ..layout import channels_first, channels_last, concatenate, contiguous
from ..window import Axes, Phase, counts, phases, sizes
from .calling import (
    FLOAT,
    is_array,
    pointer,
    replaces,
    require,
    run,
    steps,
    strided_pointer,
    vector_lanes,
)

# The floats in a window beyond which a few dozen of them would not stay in the cache.
_LONGEST_WINDOW = 4096
# With so few taps, convolving each phase is quicker than NumPy's other ways to a transpose.
_FEW_TAPS = 64

_Filters = struct("filters", data=ctypes.c_void_p, steps=Size * 5)


class _Call:
    """One convolution's kernel, its window, and the shapes of its arrays.

    Filters are views (groups, outputs, channels, *taps), and images are channels-last. Where
    outputs are few, the kernel is widened to compute several neighboring `pixels` as one.
    """

    def __init__(
        self, axes: Axes, images: int, filters: Shape, scatter: Shape | None, lanes: int
    ) -> None:
        groups, outputs, channels = filters
        require(len(axes) <= 2)
        shape = Geometry.over(axes, images, groups * channels, groups * outputs, groups)
        self.input = (images, *sizes(axes), shape.channels)
        self.output = (images, *counts(axes), shape.outputs)
        self.pixels, self.stride = 1 if scatter else shape.widening(lanes), axes[-1].stride
        shape = shape.widened(self.pixels)
        taps = (shape.y[2], shape.x[2])[-len(axes) :]
        self.filters = (groups, outputs * self.pixels, channels, *taps)
        self.kernel, window = geometry.choose_kernel(shape, shape.training_side, scatter or ())
        self.window = ctypes.byref(window)

    def convolve(self, x: Array, filters: Array, bias: Array | None, out: Pointer) -> None:
        """Write the convolution of `x` to `out`."""
        if self.pixels > 1:
            filters = widened_filters(filters[0], self.pixels, self.stride)[None]
            bias = None if bias is None else concatenate([bias] * self.pixels, 0)
        outputs = self.filters[0] * self.filters[1]
        added = None if bias is None else pointer(contiguous(bias), (outputs,))
        weights = _described(filters, self.filters)
        run(self.kernel, self.window, pointer(x, self.input), weights, added, out)

    def gradient(self, x: Array, g: Array, filters: Array) -> None:
        """Write the gradient for the weights into `filters`."""
        wide = empty(self.filters, x) if self.pixels > 1 else filters
        arrays = pointer(x, self.input), pointer(g, self.output)
        run(f"{self.kernel}_gradient", self.window, *arrays, _described(wide, self.filters))
        if self.pixels > 1:
            write(filters[0], narrowed_gradient(wide[0], self.pixels, self.stride))


_cached_call = functools.lru_cache(maxsize=512)(_Call)


def _call_for(axes: Axes, images: int, filters: Array, scatter: Shape | None = None) -> _Call:
    return _cached_call(axes, images, filters.shape[:3], scatter, vector_lanes())


replaces(convolution.held)(convolution.held.__wrapped__)  # type: ignore[attr-defined]


@replaces(convolution.convolve)
def _convolve(x: Array, weight: Array, axes: Axes, groups: int = 1, bias: Array = None) -> Array:
    return _filtered(x, _by_group(weight, groups), axes, bias)


def _filtered(x: Array, filters: Array, axes: Axes, bias: Array | None) -> Array:
    call = _call_for(axes, len(x), filters)
    out = empty(call.output, x)
    call.convolve(channels_last(x), filters, bias, pointer(out, call.output))
    return channels_first(out)


@replaces(convolution.transpose)
def _transpose(g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    filters = _by_group(weight, groups)
    if all(axis.taps == axis.stride == 1 and not axis.start for axis in axes) and sizes(
        axes
    ) == counts(axes):
        return _filtered(g, filters.swapaxes(1, 2), axes, None)  # Its own kind of convolution.
    if not (window := _adding_windows(axes, len(g), filters.shape[:3])):
        is_small = math.prod(axis.taps for axis in axes) <= _FEW_TAPS
        require(len(axes) <= 2 and (is_small or convolution.suits_phases(axes)))
        return convolution.transpose_by_phases(g, weight, axes, groups)  # With `_fill_phases`.
    gradient = pointer(channels_last(g), (len(g), *counts(axes), len(weight)))
    out, taps = empty((len(g), *sizes(axes), weight.shape[1]), g), (axis.taps for axis in axes)
    described = _described(filters, (*filters.shape[:3], *taps))
    run("transposed", window, gradient, described, pointer(out, out.shape))
    return channels_first(out)


@functools.lru_cache(maxsize=512)
def _adding_windows(axes: Axes, images: int, filters: Shape) -> Any:
    """The `window` of transposed.c, or None where convolving each phase is the better way."""
    groups, outputs, channels = filters
    if len(axes) > 2 or groups > 1 or any(axis.dilation > 1 for axis in axes):
        return None
    shape = Geometry.over(axes, images, channels, outputs)
    taps, skips = math.prod(axis.taps for axis in axes), any(axis.stride > 1 for axis in axes)
    fits = taps * channels <= _LONGEST_WINDOW and not shape.suits_winograd
    pays = skips or (taps > 1 and channels < min(PANEL, outputs))
    return ctypes.byref(geometry.plain(shape)) if fits and pays else None


@replaces(convolution.fill_phases)
def _fill_phases(g: Array, weight: Array, found: Sequence[Phase], groups: int, out: Array) -> None:
    swapped = _by_group(weight, groups).swapaxes(1, 2)
    require(out.flags.c_contiguous)
    for places, taps, axes in found:
        target = out[(slice(None), *places)]
        image, *pixel, _ = steps(target)
        scatter = None if target.flags.c_contiguous else (image, *[0, *pixel][-2:])
        call = _call_for(axes, len(g), swapped, scatter)
        call.convolve(g, swapped[(..., *taps)], None, strided_pointer(target, call.output))


@replaces(convolution.weight_gradient)
def _weight_gradient(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    gradient = empty(weight.shape, x)
    filters = _by_group(gradient, groups)
    _call_for(axes, len(x), filters).gradient(channels_last(x), channels_last(g), filters)
    return gradient


@replaces(convolution.gradients)
def _gradients(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> list[Array]:
    """⟨g, convolve(x)⟩ = ⟨x, transpose(g)⟩, so Winograd's transpose can give both."""
    g = channels_first(channels_last(g))  # Reordered once, for both.
    if groups == 1 and all(axis.taps == 3 and axis.stride == 1 for axis in axes):
        ((_, taps, back),), gradient = phases(axes), empty(weight.shape, x)
        filters, wanted = (_by_group(w, 1).swapaxes(1, 2)[(..., *taps)] for w in (weight, gradient))
        call = _call_for(back, len(x), filters)
        if call.kernel == "winograd":
            out, shape = empty(call.output, x), call.filters
            inputs = pointer(channels_last(g), call.input), _described(filters, shape)
            others = pointer(channels_last(x), call.output), _described(wanted, shape)
            run("winograd_with_gradient", call.window, *inputs, pointer(out, out.shape), *others)
            return [channels_first(out), gradient]
    to_weight = convolution.weight_gradient(x, g, weight, axes, groups)
    return [convolution.transpose(g, weight, axes, groups), to_weight]


def _described(filters: Array, shape: Shape) -> Any:
    """The `filters` struct."""
    address, (group, output, channel, *taps) = strided_pointer(filters, shape), steps(filters)
    return ctypes.byref(_Filters(address, (group, output, channel, *[0, *taps][-2:])))


def _by_group(weight: Array, groups: int) -> Array:
    """A view of (O, C / groups, *taps) as (groups, O / groups, C / groups, *taps)."""
    require(is_array(weight) and weight.dtype == FLOAT and weight.size)
    return weight.reshape(groups, -1, *weight.shape[1:])
