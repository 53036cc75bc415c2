"""NumPy's indexing, as primitives."""

import operator
from typing import Any

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Shape
from nplayers.autograd.shaping import Index
from nplayers.runtime import Primitive, Slice, Take

from .recording import mixing, refusal


def lower(index: Index, shape: Shape, batch_axis: int) -> tuple[list[Primitive], Shape]:
    """The stages that pick what `index` picks from a batch, and the shape that it gives them."""
    parts = list(plain(index))
    lists = [part for part in parts if isinstance(part, np.ndarray)]
    if lists and (lists[0].ndim != 1 or sum(isinstance(p, int | np.ndarray) for p in parts) > 1):
        raise refusal("indexes several axes at once by a list: index one axis at a time")
    # Asking NumPy checks the index, in its words; this array takes no memory.
    after = np.broadcast_to(False, shape)[tuple(parts)].shape
    if 0 in after:
        raise refusal("takes an empty slice")

    parts = _for_each_axis(parts, len(shape))
    if not _is_whole(parts.pop(batch_axis), shape[batch_axis]):
        raise mixing("indexes the batch axis")
    sizes = (*shape[:batch_axis], *shape[batch_axis + 1 :])
    spans, takes = [range(size) for size in sizes], list[Primitive]()
    for axis, (part, size) in enumerate(zip(parts, sizes, strict=True)):
        if isinstance(part, int):
            spans[axis] = range(part % size, part % size + 1)
        elif isinstance(part, slice) and range(size)[part].step > 0:
            spans[axis] = range(size)[part]
        else:
            takes.append(Take(axis, tuple(np.arange(size)[part].tolist())))
    if tuple(map(len, spans)) == sizes:
        return takes, after
    start, stop, step = zip(*((each.start, each.stop, each.step) for each in spans), strict=True)
    return [Slice(start, stop, step), *takes], after


def plain(index: Index) -> Index:
    """An index without tensors."""
    return tuple(map(_plain, index))


def _plain(part: Any) -> Any:
    """A part of an index as None, an ellipsis, a slice, an integer or a NumPy array."""
    if part is None or part is ... or isinstance(part, slice):
        return part
    array = Tensor(part).numpy()
    return operator.index(array) if array.ndim == 0 and array.dtype != bool else array


def _for_each_axis(parts: list[Any], ndim: int) -> list[Any]:
    """Without the new axes, and with a whole slice for each axis that was left out."""
    given = [part for part in parts if part is not None]
    place = next((place for place, part in enumerate(given) if part is ...), len(given))
    named = [part for part in given if part is not ...]
    return [*named[:place], *[slice(None)] * (ndim - len(named)), *named[place:]]


def _is_whole(part: Any, size: int) -> bool:
    """Whether `part` keeps all of an axis, and would also if the axis were longer."""
    if not isinstance(part, slice):
        return False
    return part.start in (None, 0) and part.stop in (None, size) and part.step in (None, 1)
