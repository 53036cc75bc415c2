"""The ways to rearrange a tensor that follow from a reshape, a permutation and an index."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar, cast

import numpy as np
from numpy.exceptions import AxisError

from .aliasing import link_view
from .backend import Shape

_Tensor = TypeVar("_Tensor")

Index: TypeAlias = tuple[Any, ...]

_PLAIN_PARTS = frozenset([int, slice, type(None), type(...)])


class Shaping(Generic[_Tensor]):
    """A base of `Tensor`. Wherever a method takes `axis`, it takes PyTorch's `dim` for it."""

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        raise NotImplementedError

    def _reshape(self, shape: Any) -> _Tensor:
        raise NotImplementedError

    def _permute(self, order: Sequence[int]) -> _Tensor:
        raise NotImplementedError

    def _index(self, parts: Index) -> _Tensor:
        raise NotImplementedError

    def _as_view(self, method: str, argument: Any) -> _Tensor:
        return cast(_Tensor, link_view(getattr(self, method)(argument), self, method, argument))

    def __getitem__(self, index: Any) -> _Tensor:
        parts = index if isinstance(index, tuple) else (index,)
        if _PLAIN_PARTS.issuperset(map(type, parts)):
            return self._as_view("_index", parts)
        first, parts = split_index(parts)
        if first is not None:
            return cast(Shaping[_Tensor], self._index(first))._index(parts)
        return self._index(parts) if any(map(_picks, parts)) else self._as_view("_index", parts)

    def reshape(self, *shape: Any) -> _Tensor:
        """The same elements in another shape, given as a tuple or as separate sizes."""
        sizes = shape[0] if len(shape) == 1 else shape
        return self._as_view("_reshape", tuple(sizes) if isinstance(sizes, list) else sizes)

    view = reshape

    def permute(self, *axes: Any, dims: Any = None) -> _Tensor:
        """The axes in the given order."""
        return self._as_view("_permute", as_order(either(axes or None, dims, ()), len(self.shape)))

    def transpose(self, *axes: Any, dim0: Any = None, dim1: Any = None) -> _Tensor:
        """Two axes exchanged, as in PyTorch. Given all the axes or none, it is NumPy's."""
        axes += tuple(each for each in (dim0, dim1) if each is not None)
        return self.swapaxes(*axes) if len(axes) == 2 else self.permute(*axes)

    @property
    def T(self) -> _Tensor:
        """The axes reversed."""
        return self.permute()

    def swapaxes(self, first: int, second: int) -> _Tensor:
        """Two axes exchanged."""
        order = list(range(len(self.shape)))
        first, second = as_axis(first, len(order)), as_axis(second, len(order))
        order[first], order[second] = second, first
        return self._as_view("_permute", order)

    def flatten(
        self, start: int = 0, end: int = -1, *, start_dim: Any = None, end_dim: Any = None
    ) -> _Tensor:
        """The axes from `start` to `end` as one, in C order."""
        shape = self.shape or (1,)
        first = as_axis(start if start_dim is None else start_dim, len(shape))
        last = as_axis(end if end_dim is None else end_dim, len(shape))
        if first > last:
            raise ValueError(f"cannot flatten from axis {first} back to axis {last}")
        return self.reshape(
            (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])
        )

    def squeeze(self, axis: Any = None, *, dim: Any = None) -> _Tensor:
        """Without those of the given axes, or of all, that have size 1."""
        axes = as_axes(either(axis, dim), len(self.shape))
        return self.reshape(
            [n for place, n in enumerate(self.shape) if n != 1 or place not in axes]
        )

    def unsqueeze(self, axis: Any = None, *, dim: Any = None) -> _Tensor:
        """With a new axis of size 1."""
        place = as_axis(either(axis, dim), len(self.shape) + 1)
        return self.reshape((*self.shape[:place], 1, *self.shape[place:]))

    def split(
        self, size: int | Sequence[int], axis: Any = None, *, dim: Any = None
    ) -> tuple[_Tensor, ...]:
        """Parts of one `size`, of which the last may fall short, or of each in a list."""
        place = as_axis(either(axis, dim, 0), len(self.shape))
        length = self.shape[place]
        if isinstance(size, Sequence):
            ends = list(itertools.accumulate(size, initial=0))
        else:
            ends = [*range(0, length, max(size, 1)), length] if size > 0 else []
        if ends[-1:] != [length] or ends != sorted(ends):
            raise ValueError(f"cannot split an axis of size {length} into parts of {size}")
        return tuple(
            self[(*[slice(None)] * place, slice(*part))] for part in itertools.pairwise(ends)
        )

    def chunk(self, chunks: int, axis: Any = None, *, dim: Any = None) -> tuple[_Tensor, ...]:
        """At most `chunks` parts of one size, of which the last may fall short."""
        if chunks < 1:
            raise ValueError(f"chunks must be at least 1, not {chunks}")
        place = as_axis(either(axis, dim, 0), len(self.shape))
        return self.split(math.ceil(self.shape[place] / chunks), place)


def split_index(index: Any) -> tuple[Index | None, Index]:
    """An index as two in turn, if it has both integers and lists; or else None and the index.

    PyTorch applies the integers first. NumPy counts them as lists, which can reorder the axes.
    """
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(int(part) if _is_integer(part) else part for part in parts)
    if any(isinstance(part, Shaping) and cast(Any, part).dtype == np.uint8 for part in parts):
        raise TypeError(
            "a uint8 tensor is a mask to PyTorch and a list of indices to NumPy: "
            "index by `tensor != 0` or by `tensor.to(dtype=int)`"
        )
    if not (any(map(_picks, parts)) and any(type(part) is int for part in parts)):
        return None, parts
    first: list[Any] = []
    for part in parts:
        if _picks(part):
            mask = part if hasattr(part, "dtype") else np.asarray(part)
            first += [slice(None)] * (mask.ndim if mask.dtype == bool else 1)
        else:
            first.append(part)
    rest = (part for part in parts if type(part) is not int)
    return tuple(first), tuple(p if _picks(p) or p is ... else slice(None) for p in rest)


def _is_integer(part: Any) -> bool:
    return hasattr(part, "dtype") and part.dtype.kind in "iu" and part.ndim == 0


def _picks(part: Any) -> bool:
    """Whether a part of an index is a list or a mask, which gives a copy and not a view."""
    return type(part) not in _PLAIN_PARTS


def either(axis: Any, dim: Any, default: Any = None) -> Any:
    """The axis that was given under NumPy's name or under PyTorch's."""
    if axis is not None and dim is not None:
        raise TypeError("axis and dim are two names for one argument: give only one")
    return next((each for each in (axis, dim) if each is not None), default)


def as_axis(axis: Any, ndim: int) -> int:
    """An axis counted from the front."""
    if isinstance(axis, bool):
        raise TypeError(f"an axis is a whole number, not {axis}")
    if not -ndim <= operator.index(axis) < ndim:
        raise AxisError(axis, ndim)
    return int(axis) % ndim


def as_axes(axes: Any, ndim: int) -> Shape:
    """One axis, several, or with None all, counted from the front."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple(as_axis(each, ndim) for each in (axes if isinstance(axes, Sequence) else [axes]))
    if len(set(found)) < len(found):
        raise ValueError(f"the axes {axes} name one twice")
    return found


def as_order(axes: Sequence[Any], ndim: int) -> list[int]:
    """The arguments of `permute`, as all the axes, counted from the front."""
    order = [int(axis) for axis in np.ravel(axes)] or list(reversed(range(ndim)))
    if len(order) != ndim:
        raise ValueError(f"expected the order of all {ndim} axes, not {order}")
    return list(as_axes(order, ndim))
