"""Kernels that join, pad and pick the parts of batches, and keep their memory order."""

from collections.abc import Sequence

from nplayers.autograd.backend import Array, Shape, array_module

from .buffers import empty
from .layout import Rows


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    """Arrays of one type, joined along `axis`, in the memory order of the largest."""
    shape = list(arrays[0].shape)
    shape[axis] = sum(each.shape[axis] for each in arrays)
    out, start = _empty_in_order(tuple(shape), max(arrays, key=lambda each: each.size)), 0
    for each in arrays:
        out[(*[slice(None)] * axis, slice(start, start + each.shape[axis]))] = each
        start += each.shape[axis]
    return out


def embed(x: Array, sample_shape: Shape, region: Sequence[slice], value: float = 0.0) -> Array:
    """Larger samples that hold those of `x` in `region`, and `value` elsewhere."""
    out = _empty_in_order((len(x), *sample_shape), x)
    out[...] = value
    out[(slice(None), *region)] = x
    return out


def take(x: Array, indices: Array, axis: int) -> Array:
    """The entries at `indices` along `axis`."""
    rows = Rows(x)
    return x.transpose(rows.order).take(indices, axis=rows.undo[axis]).transpose(rows.undo)


def take_transpose(g: Array, indices: Array, axis: int, size: int) -> Array:
    """The transpose of `take` from an axis of `size` entries."""
    out = _empty_in_order((*g.shape[:axis], size, *g.shape[axis + 1 :]), g)
    out[...] = 0
    array_module(g).add.at(out, (*[slice(None)] * axis, indices), g)
    return out


def _empty_in_order(shape: Shape, like: Array) -> Array:
    rows = Rows(like)
    return empty(tuple(shape[axis] for axis in rows.order), like).transpose(rows.undo)
