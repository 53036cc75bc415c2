"""A convolution as one launch that copies its windows, and one product in cuBLAS."""

import math
import weakref
from typing import Any

from nplayers.autograd.backend import Array, array_module, free_bytes

from .. import convolution, threads
from ..buffers import empty
from ..layout import channels_first, channels_last, contiguous
from ..window import Axes, counts, sizes
from . import copies, depthwise
from .checking import replaces
from .launching import Table, launch, window

# Windows are kept for a backward pass while they take at most this fraction of what is still free.
# A larger one spares more copies, and leaves less for the layers that follow.
_KEPT_FRACTION = 0.25

_kept: dict[int, dict[int, Array]] = {}
"""By the id of a held input, the windows of each of its tiles, by the tile's first image."""


class _Windows:
    """The matrix (outputs, taps · C) of some channels-last images."""

    def __init__(self, axes: Axes, channels: int, itemsize: int) -> None:
        self.axes, self.channels = axes, channels
        self.depth = channels * math.prod(axis.taps for axis in axes)
        self.image_bytes = math.prod(counts(axes)) * self.depth * itemsize
        self.pointwise = all(axis == (axis.size, axis.size, 1, 1, 1, 0) for axis in axes)
        # The larger side counts, as a long stride reads only a part of the images.
        self._tile_bytes = max(self.image_bytes, math.prod(sizes(axes)) * channels * itemsize)

    def suit(self, groups: int, *arrays: Array) -> bool:
        """Groups, and images whose windows overfill a tile, have better ways in `convolution`."""
        alike = all(each.size and each.dtype == arrays[0].dtype for each in arrays)
        fits = self.image_bytes > 0 and self._tile_bytes <= threads.GPU_TILE_BYTES
        return groups == 1 and alike and fits and window(self.axes, self.channels) is not None

    def tiles(self, batch: Array) -> list[slice]:
        return threads.tiles(len(batch), self._tile_bytes, batch)

    def of(self, images: Array, also: tuple[Table, int] | None = None) -> Array:
        """The matrix. The same launch can make a copy of `copies.description`."""
        if self.pointwise:
            return images.reshape(-1, self.depth)
        rows = empty((len(images) * math.prod(counts(self.axes)), self.depth), images)
        packs = self.channels * images.itemsize % 16 == images.data.ptr % 16 == 0
        kernel, run = ("unfold_packed", 16 // images.itemsize) if packs else ("unfold", 1)
        geometry, size = window(self.axes, self.channels // run), rows.size // run
        copy, copiers = also or (copies.NO_COPY, 0)
        launch(kernel, max(size, copiers), images, geometry, size, images, rows, copy)
        return rows

    def fold(self, outputs: Array, matrix: Array, out: Array) -> None:
        """The transpose of `of`, applied to a product."""
        dot = array_module(out).dot
        if self.pointwise:
            dot(outputs, matrix, out=_flat(out))
        else:
            geometry, rows = window(self.axes, self.channels), dot(outputs, matrix)
            launch("fold", out.size, rows, geometry, out.size, rows, out)


@replaces(convolution.held)
def _held(x: Array, weight: Array, axes: Axes, groups: int, modes: int | None = None) -> Any:
    """The launch that copies the first windows also reorders the weight."""
    windows, images = _Windows(axes, x.shape[1], x.itemsize), channels_last(x)
    view, size = channels_first(images), len(x) * windows.image_bytes
    if windows.pointwise or not (windows.suit(groups, x, weight) and _can_keep(size)):
        if modes is not None:
            return [view, convolution.image_weight(weight, modes)]
        return [view, _weight(_matrix(weight), weight) if groups == 1 else weight]
    source = convolution.as_kernel(weight) if modes is None else convolution.by_taps(weight, modes)
    kernel = empty((*source.shape[: len(axes)], x.shape[1], weight.size // windows.depth), x)
    if not (copy := copies.description(source, kernel)):
        kernel = contiguous(source).reshape(kernel.shape)
    _kept[id(view)] = {
        part.start: windows.of(images[part], None if part.start else copy)
        for part in windows.tiles(x)
    }
    weakref.finalize(view, _kept.pop, id(view))
    return [view, convolution.as_weight(kernel)]


@replaces(convolution.convolve)
def _convolve(x: Array, weight: Array, axes: Axes, groups: int = 1, bias: Array = None) -> Array:
    if depthwise.suits(weight, axes, groups, x):
        return depthwise.convolve(x, weight, axes, bias)
    windows = _Windows(axes, weight.shape[1], x.itemsize)
    if not windows.suit(groups, x, weight):
        return NotImplemented
    images, matrix, kept = channels_last(x), _matrix(weight), _kept.get(id(x), {})
    out = empty((len(x), *counts(axes), len(weight)), x)
    for part in windows.tiles(x):
        rows = kept[part.start] if part.start in kept else windows.of(images[part])
        array_module(x).dot(rows, matrix, out=_flat(out[part]))
        del rows  # Before the next tile's are made.
    if bias is not None:
        out += bias
    return channels_first(out)


@replaces(convolution.transpose)
def _transpose(g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    if depthwise.suits(weight, axes, groups, g):
        return depthwise.transpose(g, weight, axes)
    windows = _Windows(axes, weight.shape[1], g.itemsize)
    if not (windows.suit(groups, g, weight) and all(sizes(axes))):
        return NotImplemented
    outputs, matrix = channels_last(g), _matrix(weight)
    out = empty((len(g), *sizes(axes), windows.channels), g)
    for part in windows.tiles(g):
        windows.fold(_flat(outputs[part]), matrix.T, out[part])
    return channels_first(out)


@replaces(convolution.weight_gradient)
def _weight_gradient(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    if depthwise.suits(weight, axes, groups, x, g):
        return depthwise.weight_gradient(x, g, weight, axes)
    windows = _Windows(axes, weight.shape[1], x.itemsize)
    if not windows.suit(groups, x, g, weight):
        return NotImplemented
    images, outputs, kept = channels_last(x), channels_last(g), _kept.get(id(x), {})

    def work(part: slice) -> Array:
        rows = kept.pop(part.start) if part.start in kept else windows.of(images[part])
        return array_module(x).dot(rows.T, _flat(outputs[part]))

    return _weight(threads.sum_tiles(work, windows.tiles(x), x), weight)


@replaces(convolution.gradients)
def _gradients(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> list[Array]:
    g = channels_first(channels_last(g))
    # The weight's goes first, so that the input's can have the memory of the kept windows.
    to_weight = convolution.weight_gradient(x, g, weight, axes, groups)
    return [convolution.transpose(g, weight, axes, groups), to_weight]


def _can_keep(size: int) -> bool:
    held = sum(rows.nbytes for each in [*_kept.values()] for rows in [*each.values()])
    return bool(held + size <= _KEPT_FRACTION * free_bytes(ask=False))


def _matrix(weight: Array) -> Array:
    """(taps · C, O). With one tap it is a transpose, which cuBLAS reads as it lies."""
    if weight.flags.c_contiguous and math.prod(weight.shape[2:]) == 1:
        return weight.reshape(weight.shape[:2]).T
    return _flat(contiguous(convolution.as_kernel(weight)))


def _weight(matrix: Array, like: Array) -> Array:
    """The inverse of `_matrix`, as a view."""
    return convolution.as_weight(matrix.reshape(convolution.as_kernel(like).shape))


def _flat(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])
