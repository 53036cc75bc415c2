"""Memory order, and the kernels that only move numbers: they copy, join, pad and pick.

Shapes are channels-first in public; strides are whatever is fastest.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module, memory_order, replaceable, write

from .buffers import empty
from .threads import stream_tiles, tiles

# Up to this many innermost elements, one strided copy for each beats NumPy's tiny inner loops.
_FEW = 4


def contiguous(x: Array) -> Array:
    """`x` in C order: itself if it is, else a copy made in parallel."""
    return x if x.flags.c_contiguous else copy(x)


@replaceable
def copy(x: Array) -> Array:
    """A copy in C order of an array that is not empty."""
    out = empty(x.shape, x)
    source, target = _whole_runs(x, out)
    by_element = array_module(x) is np and source.ndim > 2 and source.shape[-1] <= _FEW

    def work(rows: slice) -> None:
        if by_element:
            for last in range(source.shape[-1]):
                target[rows, ..., last] = source[rows, ..., last]
        else:
            target[rows] = source[rows]

    stream_tiles(work, tiles(len(x), x.nbytes // len(x), x), x)
    return out


def reshape(x: Array, sample_shape: Shape) -> Array:
    """Give each sample another shape."""
    return contiguous(x).reshape(len(x), *sample_shape)


def channels_last(x: Array) -> Array:
    """(N, C, *size) as a contiguous (N, *size, C)."""
    return contiguous(x.transpose(0, *range(2, x.ndim), 1))


def channels_first(x: Array) -> Array:
    """A view of (N, *size, C) as (N, C, *size)."""
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def assign(target: Array, source: Array) -> None:
    """`target[...] = source`, for two arrays of one shape whose last axes are contiguous.

    The cost of a strided copy is mostly per element, so a GPU moves 16 bytes as one element.
    """
    if array_module(target) is not np and _packs(target) and _packs(source):
        target, source = target.view(np.complex128), source.view(np.complex128)
    target[...] = source


def strided(x: Array, shape: Shape, steps: Shape) -> Array:
    """A view into the contiguous `x`, with strides counted in elements. It may overlap itself."""
    xp, strides = array_module(x), tuple([step * x.itemsize for step in steps])
    if xp is np:
        return np.ndarray(shape, x.dtype, x, 0, strides)  # Quicker, and it checks the bounds.
    return xp.lib.stride_tricks.as_strided(x, shape, strides)


def gather(x: Array, steps: Shape, out: Array) -> None:
    """Fill the contiguous `out` from `strided(x, out.shape, steps)`, whose last step is 1.

    As in `assign`; the CPU moves each whole run as one element.
    """
    run, itemsize = out.shape[-1], x.dtype.itemsize
    if array_module(x) is np:
        whole = _opaque(run * itemsize)
        source = np.ndarray(out.shape[:-1], whole, x, 0, [s * itemsize for s in steps[:-1]])
        np.ndarray(out.shape[:-1], whole, out)[...] = source
    else:
        assign(out, strided(x, out.shape, steps))


class Rows:
    """Arrays of one shape as matrices of one row per sample, in the memory order of the first.

    Element-wise kernels work on these, so they never reorder memory or meet a short inner loop.
    """

    def __init__(self, x: Array) -> None:
        self.order, self.undo = memory_order(x.strides)
        self.shape: Shape = x.transpose(self.order).shape
        self.width = math.prod(self.shape[1:])

    def of(self, x: Array) -> Array:
        """`x` as a contiguous (N, width) matrix; a view if it has this order already."""
        return contiguous(x.transpose(self.order)).reshape(self.shape[0], self.width)

    def flat(self, x: Array) -> Array:
        """As `of`, as one vector."""
        return contiguous(x.transpose(self.order)).ravel()

    def restore(self, rows: Array) -> Array:
        """The inverse of `of`, as a view."""
        return rows.reshape(self.shape).transpose(self.undo)


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    """Arrays of one type, joined along `axis`, in the memory order of the largest."""
    shape = list(arrays[0].shape)
    shape[axis] = sum(each.shape[axis] for each in arrays)
    out, start = _empty_in_order(tuple(shape), max(arrays, key=lambda each: each.size)), 0
    for each in arrays:
        write(out[(*[slice(None)] * axis, slice(start, start + each.shape[axis]))], each)
        start += each.shape[axis]
    return out


def embed(x: Array, sample_shape: Shape, region: Sequence[slice], value: float = 0.0) -> Array:
    """Larger samples that hold those of `x` in `region`, and `value` elsewhere."""
    out = _empty_in_order((len(x), *sample_shape), x)
    write(out, value)
    write(out[(slice(None), *region)], x)
    return out


@replaceable
def take(x: Array, indices: Array, axis: int) -> Array:
    """The entries at `indices` along `axis`."""
    rows = Rows(x)
    return x.transpose(rows.order).take(indices, axis=rows.undo[axis]).transpose(rows.undo)


@replaceable
def take_transpose(g: Array, indices: Array, axis: int, size: int) -> Array:
    """The transpose of `take` from an axis of `size` entries."""
    out = _empty_in_order((*g.shape[:axis], size, *g.shape[axis + 1 :]), g)
    out[...] = 0
    array_module(g).add.at(out, (*[slice(None)] * axis, indices), g)
    return out


def _whole_runs(x: Array, out: Array) -> tuple[Array, Array]:
    """Views in which, on the CPU, the trailing axes that are contiguous in `x` are one element."""
    axis, run = x.ndim, 1
    while axis > 1 and (x.shape[axis - 1] == 1 or x.strides[axis - 1] == run * x.itemsize):
        axis, run = axis - 1, run * x.shape[axis - 1]
    if run == 1 or array_module(x) is not np:
        return x, out
    whole, shape = _opaque(run * x.itemsize), (*x.shape[:axis], run)
    return x.reshape(shape).view(whole)[..., 0], out.reshape(shape).view(whole)[..., 0]


@functools.lru_cache(maxsize=1024)
def _opaque(size: int) -> Any:
    """The type of an element of so many bytes."""
    return np.dtype((np.void, size))


def _packs(x: Array) -> bool:
    """Whether a GPU array can be seen as one of 16-byte elements."""
    sizes = (x.data.ptr, x.shape[-1] * x.itemsize, *x.strides[:-1])
    return x.size > 0 and x.strides[-1] == x.itemsize and all(size % 16 == 0 for size in sizes)


def _empty_in_order(shape: Shape, like: Array) -> Array:
    rows = Rows(like)
    return empty(tuple(shape[axis] for axis in rows.order), like).transpose(rows.undo)
