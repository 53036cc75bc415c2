"""Gathering and shrinking a batch, and a step's random words, in C."""

import functools
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.native.geometry import Size
from nplayers.native.pointers import Pointer

from .. import batches
from ..buffers import empty
from ..layout import contiguous
from .calling import FLOAT, pointer, replaces, require, run, strided_pointer

_PIXEL = np.dtype(np.uint8)


@replaces(batches.take, dtype=None)
def _take(samples: Array, rows: Array | None, picks: Array, reflect: bool) -> Array:
    """The picks are those of `datasets.batches`, whose rows and shifts are within bounds."""
    shape, moved = samples.shape[1:], samples.ndim - 2
    require(len(shape) <= 4 and picks.itemsize == (1 + moved) * np.dtype(np.intp).itemsize + 1)
    sizes, steps = (1, 1, 1, *shape)[-4:], (0, 0, 0, *samples.strides[1:])[-4:]
    head = len(picks), samples.itemsize, moved, reflect, samples.strides[0]
    out = empty((len(picks), *shape), samples)
    run(
        "take_batch",
        (Size * 13)(*head, *sizes, *steps),
        strided_pointer(samples, samples.shape, samples.dtype),
        None if rows is None else pointer(rows, rows.shape, np.intp),
        pointer(picks, picks.shape, picks.dtype),
        pointer(out, out.shape, out.dtype),
    )
    return out


@replaces(batches.from_pixels, dtype=_PIXEL)
def _from_pixels(x: Array, dtype: Any) -> Array:
    require(dtype == FLOAT)
    given, out = pointer(x, x.shape, _PIXEL), empty(x.shape, x, FLOAT)
    run("from_pixels", Size(x.size), given, pointer(out, x.shape))
    return out


@replaces(batches.shrunk, dtype=None)
def _shrunk(x: Array, sides: Shape) -> Array:
    require(x.dtype in (FLOAT, _PIXEL) and len(sides) <= 2)
    before, after = (1, *x.shape[2:])[-2:], (1, *sides)[-2:]
    sizes = (Size * 6)(x.shape[0] * x.shape[1], *before, *after, x.dtype == _PIXEL)
    given, out = pointer(contiguous(x), x.shape, x.dtype), empty((*x.shape[:2], *sides), x)
    axes = *_axis(before[0], after[0]), *_axis(before[1], after[1])
    run("shrink", sizes, given, *axes, pointer(out, out.shape, x.dtype))
    return out


@replaces(batches.random_words, dtype=np.int64)
def _random_words(index: Array, seed: int, draw: int) -> Array:
    require(seed < 2**32)
    out, given = empty((2,), index, np.uint32), pointer(index, (), np.int64)
    run("random_words", Size(seed), given, Size(draw), pointer(out, (2,), np.uint32))
    return out


@functools.lru_cache(maxsize=16)
def _axis(before: int, after: int) -> tuple[Pointer, Pointer]:
    """The `spans` and the `means` of one axis."""
    means = batches.area_means(before, after, FLOAT, np)
    spans = np.stack([(means > 0).argmax(1), before - (means[:, ::-1] > 0).argmax(1)], 1)
    return pointer(spans, spans.shape, np.intp), pointer(means, means.shape)
