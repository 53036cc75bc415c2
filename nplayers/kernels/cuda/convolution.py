"""A convolution as one launch that copies its windows, and one product in cuBLAS."""

import math
import weakref

from nplayers.autograd.backend import Array, array_module, free_bytes

from .. import convolution, threads
from ..buffers import empty
from ..layout import channels_first, channels_last, contiguous
from ..window import Axes, counts, sizes
from .checking import replaces
from .launching import launch, window

# Windows are kept for a backward pass while they take at most this fraction of what is still free.
# A larger one spares more copies, and leaves less for the layers that follow.
_KEPT_FRACTION = 0.25


class _Kept:
    """What the convolution of a held input leaves for its backward pass."""

    def __init__(self) -> None:
        self.windows: dict[int, Array] = {}  # Those of each tile, by its first image.
        self.weight: Array = None
        self.matrix: Array = None


_kept: dict[int, _Kept] = {}  # By the id of the input.


class _Windows:
    """The matrix (outputs, taps · C) of some channels-last images."""

    def __init__(self, axes: Axes, weight: Array) -> None:
        self.axes, self.channels = axes, weight.shape[1]
        self.depth = math.prod(weight.shape[1:])
        self.image_bytes = math.prod(counts(axes)) * self.depth * weight.itemsize
        self.pointwise = all(axis == (axis.size, axis.size, 1, 1, 1, 0) for axis in axes)
        # The larger side counts, as a long stride reads only a part of the images.
        self._tile_bytes = max(
            self.image_bytes, math.prod(sizes(axes)) * self.channels * weight.itemsize
        )

    def suit(self, groups: int, *arrays: Array) -> bool:
        """Groups, and images whose windows overfill a tile, have better ways in `convolution`."""
        alike = all(each.size and each.dtype == arrays[0].dtype for each in arrays)
        fits = self.image_bytes > 0 and self._tile_bytes <= threads.GPU_TILE_BYTES
        return groups == 1 and alike and fits and window(self.axes, self.channels) is not None

    def tiles(self, batch: Array) -> list[slice]:
        return threads.tiles(len(batch), self._tile_bytes, batch)

    def of(self, images: Array) -> Array:
        if self.pointwise:
            return images.reshape(-1, self.depth)
        rows = empty((len(images) * math.prod(counts(self.axes)), self.depth), images)
        packs = self.channels * images.itemsize % 16 == images.data.ptr % 16 == 0
        kernel, run = ("unfold_packed", 16 // images.itemsize) if packs else ("unfold", 1)
        geometry, size = window(self.axes, self.channels // run), rows.size // run
        launch(kernel, size, images, geometry, size, images, rows)
        return rows

    def fold(self, rows: Array, out: Array) -> None:
        """The transpose of `of`."""
        launch("fold", out.size, rows, window(self.axes, self.channels), out.size, rows, out)


@replaces(convolution.held)
def _held(x: Array) -> Array:
    view = channels_first(channels_last(x))
    _kept[id(view)] = _Kept()
    weakref.finalize(view, _kept.pop, id(view))
    return view


@replaces(convolution.convolve)
def _convolve(x: Array, weight: Array, axes: Axes, groups: int = 1, bias: Array = None) -> Array:
    windows = _Windows(axes, weight)
    if not windows.suit(groups, x, weight):
        return NotImplemented
    images, matrix, kept = channels_last(x), _matrix(weight), _kept.get(id(x), _Kept())
    kept.weight, kept.matrix = weight, matrix
    keeps = id(x) in _kept and _can_keep(len(x) * windows.image_bytes)
    out = empty((len(x), *counts(axes), len(weight)), x)
    for part in windows.tiles(x):
        rows = windows.of(images[part])
        array_module(x).dot(rows, matrix, out=_flat(out[part]))
        if keeps:
            kept.windows[part.start] = rows
        del rows  # Before the next tile's are made.
    if bias is not None:
        out += bias
    return channels_first(out)


@replaces(convolution.transpose)
def _transpose(g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    windows = _Windows(axes, weight)
    if not (windows.suit(groups, g, weight) and all(sizes(axes))):
        return NotImplemented
    outputs, matrix = channels_last(g), _matrix(weight)
    out = empty((len(g), *sizes(axes), windows.channels), g)
    for part in windows.tiles(g):
        windows.fold(array_module(g).dot(_flat(outputs[part]), matrix.T), out[part])
    return channels_first(out)


@replaces(convolution.weight_gradient)
def _weight_gradient(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    windows = _Windows(axes, weight)
    if not windows.suit(groups, x, g, weight):
        return NotImplemented
    images, outputs, kept = channels_last(x), channels_last(g), _kept.get(id(x), _Kept()).windows

    def work(part: slice) -> Array:
        rows = kept.pop(part.start) if part.start in kept else windows.of(images[part])
        return array_module(x).dot(rows.T, _flat(outputs[part]))

    total = threads.sum_tiles(work, windows.tiles(x), x)
    return convolution.as_weight(total.reshape(convolution.as_kernel(weight).shape))


@replaces(convolution.gradients)
def _gradients(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> list[Array]:
    g = channels_first(channels_last(g))
    # The weight's goes first, so that the input's can have the memory of the kept windows.
    to_weight = convolution.weight_gradient(x, g, weight, axes, groups)
    if (kept := _kept.get(id(x))) and kept.weight is weight:  # It is reordered only once.
        weight = convolution.as_weight(kept.matrix.reshape(convolution.as_kernel(weight).shape))
    return [convolution.transpose(g, weight, axes, groups), to_weight]


def _can_keep(size: int) -> bool:
    held = sum(rows.nbytes for each in [*_kept.values()] for rows in [*each.windows.values()])
    return bool(held + size <= _KEPT_FRACTION * free_bytes(ask=False))


def _matrix(weight: Array) -> Array:
    return _flat(contiguous(convolution.as_kernel(weight)))


def _flat(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])
