"""The kernels in C that count or look up: picking, labels, categories and random numbers."""

import ctypes
import math

import numpy as np

from nplayers.autograd.backend import Array, Deferred, Shape, as_type, filled
from nplayers.native.geometry import Size, struct

from .. import layout, random, softmax, tables
from ..buffers import empty
from ..layout import Rows, channels_first, contiguous
from ..softmax import LossOptions
from .calling import DOUBLE, FLOAT, is_array, numbers, pointer, replaces, require, run

_LossOptions = struct(
    "loss_options",
    **dict.fromkeys(("count", "classes", "ignored"), Size),
    smoothing=ctypes.c_double,
    averages=Size,
)


@replaces(layout.take)
def _take(x: Array, indices: Array, axis: int) -> Array:
    require(is_array(indices) and indices.ndim == 1)
    return _along("take", x, indices, axis, x.shape[axis], len(indices))


@replaces(layout.take_transpose)
def _take_transpose(g: Array, indices: Array, axis: int, size: int) -> Array:
    require(is_array(indices) and indices.shape == (g.shape[axis],))
    return _along("take_transpose", g, indices, axis, size, size)


def _along(kernel: str, x: Array, indices: Array, axis: int, size: int, length: int) -> Array:
    """The result has `length` entries along the axis, and the indices point among `size`."""
    rows = Rows(x)
    before, after = rows.shape[: rows.undo[axis]], rows.shape[rows.undo[axis] + 1 :]
    inputs = _whole_numbers(indices), pointer(contiguous(x.transpose(rows.order)), rows.shape)
    sizes = (Size * 4)(math.prod(before), size, len(indices), math.prod(after))
    out = empty((*before, length, *after), x)
    run(kernel, sizes, *inputs, pointer(out, out.shape))
    return out.transpose(rows.undo)


@replaces(softmax.cross_entropy)
def _cross_entropy(logits: Array, labels: Array, by: LossOptions, _: bool) -> tuple[Array, Array]:
    count, classes = logits.shape
    require(labels.shape == (count,))
    if not isinstance(labels, Deferred):  # A replay's labels are checked beforehand, all at once.
        softmax.check_labels(labels, classes, by.ignore_index)
    weights = None if by.weight is None else pointer(by.weight.astype(FLOAT), (classes,))
    inputs = pointer(contiguous(logits), logits.shape), _whole_numbers(labels), weights
    losses, loss, slopes = results = [
        empty(shape, logits) for shape in ((count,), (), logits.shape)
    ]
    options = _LossOptions(count, classes, by.ignore_index, by.smoothing, by.reduction == "mean")
    run("cross_entropy", ctypes.byref(options), *inputs, *(pointer(y, y.shape) for y in results))
    return losses if by.reduction == "none" else loss, slopes


@replaces(random.dropout_factors)
def _dropout_factors(x: Array, p: float, first: int, keys: Array) -> Array:
    return _drawn(x, first, keys, numbers([p], DOUBLE))


@replaces(random.noise)
def _noise(x: Array, first: int, keys: Array) -> Array:
    return _drawn(x, first, keys, None)


def _drawn(x: Array, first: int, keys: Array, probability: object) -> Array:
    """Numbers that are counted in C order, and lie channels-last if those of `x` do."""
    is_last = x.ndim > 2 and x.strides[1] == FLOAT.itemsize and x.shape[1] > 1
    count, width = (len(x), x.size // len(x)) if x.ndim > 1 else (1, x.size)
    pixels = width // x.shape[1] if is_last else 1
    out = empty((count, *x.shape[2:], x.shape[1]) if is_last else x.shape, x)
    sizes = (Size * 6)(count, pixels, width // pixels, 1, pixels, first)
    run("draw", sizes, pointer(keys, (2,), np.uint32), probability, pointer(out, out.shape))
    return channels_first(out) if is_last else out


@replaces(random.deal)
def _deal(x: Array, hands: int, first: int, keys: Array) -> tuple[Array, Array]:
    places, sources = (empty((n,), x, np.int64) for n in (len(x), -(-len(x) // hands) * hands))
    outputs = _whole_numbers(places), _whole_numbers(sources)
    run("deal", pointer(keys, (2,), np.uint32), Size(first), Size(len(x)), Size(hands), *outputs)
    return places, sources


@replaces(tables.find_slots)
def _find_slots(cells: Array, keys: Array) -> Array:
    slots = empty(cells.shape, cells, np.int64)
    inputs = pointer(contiguous(cells), cells.shape), _whole_numbers(keys)
    run("find_slots", *map(Size, (*cells.shape, keys.size)), *inputs, _whole_numbers(slots))
    return slots


@replaces(tables.add_vectors)
def _add_vectors(y: Array, vectors: Array, slots: Array, gains: Array, back: bool = False) -> None:
    columns, features, count = y.shape
    inputs = pointer(slots, (columns, count), np.int64), pointer(contiguous(gains), (columns,))
    arrays = pointer(y, y.shape), pointer(vectors, (len(vectors), features))
    run("add_vectors", (Size * 4)(*y.shape, len(vectors)), Size(back), *inputs, *arrays)


@replaces(tables.vector_gradients)
def _vector_gradients(g: Array, shape: Shape, slots: Array, gains: Array) -> Array:
    _add_vectors(contiguous(g), gradients := filled(g, shape, 0), slots, gains, back=True)
    return gradients


def _whole_numbers(array: Array) -> object:
    require(array.dtype.kind in "iu")
    return pointer(contiguous(as_type(array, np.int64)), array.shape, np.int64)
