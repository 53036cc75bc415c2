"""Copies of many arrays, such as a step's gradients, in one launch; and of small ones."""

import functools
from collections.abc import Sequence

from nplayers.autograd import backend
from nplayers.autograd.backend import Array, Shape

from .. import layout
from ..buffers import empty
from .checking import replaces
from .launching import MOST_ELEMENTS, Entry, Table, launch, structure, tables

# As in copies.cu and threads.cu.
_MOST_COPIES, _MOST_AXES, _WORD = 56, 6, 4
# A copy of up to so many elements takes longer to launch than to run, and CuPy's launch is slower.
_SMALL = 1 << 18

NO_COPY = structure(f"2P{2 + 2 * _MOST_AXES}i", *[0] * (4 + 2 * _MOST_AXES))
"""A `Copy` of nothing."""


def description(x: Array, out: Array) -> tuple[Table, int] | None:
    """The `Copy` of `x` into the contiguous `out` and its threads, if a `Copy` can describe it."""
    if not (axes := _axes(x.shape, x.strides, x.itemsize)):
        return None
    ((table, _, threads),) = tables([Entry((out, x), out.nbytes // _WORD, axes)], 1)
    return table, threads


@replaces(layout.copy)
def _copy(x: Array) -> Array:
    if x.size > _SMALL or not (found := description(x, out := empty(x.shape, x))):
        return NotImplemented
    launch("copy_small", found[1], None, found[0])
    return out


@replaces(backend.write_each, any_type=True)
def _write_each(*targets: Array, sources: Sequence[Array]) -> tuple[Array, ...]:
    entries = []
    for target, source in zip(targets, sources, strict=True):
        axes = _axes(source.shape, source.strides, source.itemsize)
        alike = (target.shape, target.dtype) == (source.shape, source.dtype)
        if axes and alike and target.flags.c_contiguous:
            entries.append(Entry((target, source), target.nbytes // _WORD, axes))
        else:
            target[...] = source
    for table, some, threads in tables(entries, _MOST_COPIES):
        launch("copy_each", threads, None, table, len(entries[some]))
    return targets


@functools.lru_cache(maxsize=1024)
def _axes(shape: Shape, strides: Shape, itemsize: int) -> Shape | None:
    """The `lengths` and `steps` of a `Copy`, if it can describe this source."""
    if itemsize % _WORD or 0 in shape:
        return None
    lengths: list[int] = []
    steps: list[int] = []
    size, reach = 1, 0
    for length, stride in [
        (itemsize // _WORD, _WORD),
        *zip(shape[::-1], strides[::-1], strict=True),
    ]:
        if length == 1:
            continue
        step = stride // _WORD
        size, reach = size * length, reach + (length - 1) * abs(step)
        if steps and step == steps[-1] * lengths[-1]:
            lengths[-1] *= length
        else:
            lengths.append(length)
            steps.append(step)
    unused = [1] * (_MOST_AXES - len(lengths))
    fits = len(lengths) <= _MOST_AXES and max(size, reach) < MOST_ELEMENTS
    return (*lengths, *unused, *steps, *unused) if fits else None
