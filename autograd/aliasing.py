"""In-place operations, and the views that see them.

No array is ever written into: a tensor takes a new one, so that the tape and the caller keep
theirs. What shared memory does in PyTorch is done here by links. A change is carried up from a
view to its base, and down to the other views that are still alive.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .backend import Array
from .tape import recording

# The methods of `Tensor` that make a view, and what each does to an array.
_ON_ARRAYS: dict[str, Callable[[Array, Any], Array]] = {
    "_reshape": np.reshape,
    "_permute": np.transpose,
    "_index": operator.getitem,
    "_expand": np.broadcast_to,
    "detach": lambda array, _: array,
}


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
