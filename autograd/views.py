"""Views of a tensor, by a reshape, a permutation or an index, and the in-place ops that they see.

No array is ever written into: a tensor takes a new one, so that the tape and the caller keep
theirs. What shared memory does in PyTorch is done here by links. A change is carried up from a
view to its base, and down to the other views that are still alive.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from numpy.exceptions import AxisError

from .backend import Array, Shape
from .tape import recording

_Tensor = TypeVar("_Tensor")

Index: TypeAlias = tuple[Any, ...]

_PLAIN_PARTS = frozenset([int, slice, type(None), type(...)])

# The methods of `Tensor` that make a view, and what each does to an array.
_ON_ARRAYS: dict[str, Callable[[Array, Any], Array]] = {
    "_reshape": np.reshape,
    "_permute": np.transpose,
    "_index": operator.getitem,
    "_expand": np.broadcast_to,
    "detach": lambda array, _: array,
}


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
        return self._index(parts) if any(map(picks, parts)) else self._as_view("_index", parts)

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
    if not (any(map(picks, parts)) and any(type(part) is int for part in parts)):
        return None, parts
    first: list[Any] = []
    for part in parts:
        if picks(part):
            mask = part if hasattr(part, "dtype") else np.asarray(part)
            first += [slice(None)] * (mask.ndim if mask.dtype == bool else 1)
        else:
            first.append(part)
    rest = (part for part in parts if type(part) is not int)
    return tuple(first), tuple(p if picks(p) or p is ... else slice(None) for p in rest)


def _is_integer(part: Any) -> bool:
    return hasattr(part, "dtype") and part.dtype.kind in "iu" and part.ndim == 0


def picks(part: Any) -> bool:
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


class View(NamedTuple):
    """How a tensor follows from its base, which may be held by a weak reference."""

    base: Any
    method: str
    argument: Any = None


def link_view(result: Any, base: Any, method: str, argument: Any) -> Any:
    """Make `result`, which is `base.method(argument)`, a view."""
    if base.requires_grad and not recording.get():
        base = base.detach()
    return _link(result, View(base, method, argument))


def link_detached(result: Any, source: Any) -> Any:
    """Make `result` share the values of `source`, without keeping its graph alive."""
    if source._node is None:
        return _link(result, View(source, "detach"))
    if (base := _base(source)) is None:
        return _link(result, View(weakref.ref(source), "detach"))
    return _link(result, source._view._replace(base=base.detach()))


def is_contiguous(tensor: Any) -> bool:
    """Whether PyTorch would hold the tensor in C order."""
    return tensor._view is None or bool(_layout(tensor).flags.c_contiguous)


def assign(target: Any, value: Any) -> Any:
    """Give `target`, and all that share its memory, a value that was computed from it."""
    if value.symbolic and not target.symbolic:
        raise value._cannot_replace_constant()
    if value.shape != target.shape:
        raise ValueError(
            f"an in-place operation cannot change shape {target.shape} to {value.shape}: "
            "write `a = a + b` for `a += b`"
        )
    if not np.can_cast(value.dtype, target.dtype, "same_kind"):
        raise TypeError(
            f"an in-place operation cannot store {value.dtype} in {target.dtype}: "
            "write `a = a * b` for `a *= b`"
        )
    value, tracked, changes = value.to(dtype=target.dtype), recording.get(), []
    each = target
    while True:  # Nothing changes until all is known to be allowed.
        if tracked and each.requires_grad and each.is_leaf:
            raise RuntimeError(
                "a leaf that requires a gradient, such as a parameter, cannot be changed in "
                "place while operations are recorded: do it under no_grad(), or on a clone()"
            )
        changes.append((each, value, tracked))
        if not _is_shared(each):
            break
        base, view = _base(each), each._view
        each, value = base, _written_back(base, view, value)
        tracked = tracked and view.method != "detach"
    done = None
    for each, value, tracked in changes:
        each._become(value, tracked)
        refresh_views(each, tracked, done)
        done = each
    return target


def refresh_views(base: Any, tracked: bool = False, done: Any = None) -> None:
    """Carry a new value of `base` down to its views, but for one that is `done`."""
    for each in [reference() for reference in base._views or ()]:
        if each is not None and each is not done and _is_shared(each):
            _, method, argument = each._view
            follows = tracked and method != "detach"
            each._become(base if method == "detach" else getattr(base, method)(argument), follows)
            refresh_views(each, follows)


def _link(result: Any, view: View) -> Any:
    result._view = view
    base = _base(result)
    # A plain list is several times quicker than a weak container. It is pruned as it doubles.
    if (views := base._views) is None:
        views = base._views = []
    elif len(views).bit_count() == 1:
        views[:] = [each for each in views if each() is not None]
    views.append(weakref.ref(result))
    return result


def _base(tensor: Any) -> Any:
    base = None if tensor._view is None else tensor._view.base
    return base() if isinstance(base, weakref.ref) else base


def _layout(tensor: Any) -> Array:
    """An array with the strides that PyTorch would give the tensor. Ours may be channels-last."""
    if (base := _base(tensor)) is None:
        return np.empty(tensor.shape, bool)
    return np.asarray(_ON_ARRAYS[tensor._view.method](_layout(base), tensor._view.argument))


def _is_shared(tensor: Any) -> bool:
    """Whether a tensor is a view. A reshape that has to move elements is a copy."""
    if (base := _base(tensor)) is None:
        return False
    if tensor._view.method != "_reshape":
        return True
    before = _layout(base)
    return np.may_share_memory(before, before.reshape(tensor.shape))


def _written_back(base: Any, view: View, value: Any) -> Any:
    """The value of `base` once its view has `value`."""
    if view.method == "_index":
        return base._put(view.argument, value)
    if view.method == "_permute":
        return value._permute(np.argsort(view.argument).tolist())
    if value.size != base.size:
        raise RuntimeError(
            "an expanded tensor cannot be changed in place, since its elements repeat: "
            "clone() it first"
        )
    return value._reshape(base.shape)
