"""The record of operations, and the walk back over it."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from .backend import Array, Shape, add, as_type, reshaped, total

Backward: TypeAlias = Callable[[Array], Sequence[Array | None]]
"""From an output's gradient to one gradient, or None, for each input."""

recording: ContextVar[bool] = ContextVar("recording", default=True)
_clock = itertools.count()

BEFORE_BACKWARD: list[Callable[[Array], None]] = []
"""Each is shown the gradient from which a backward pass is about to start."""


@contextmanager
def no_grad() -> Iterator[None]:
    """Record nothing in this thread while the block runs. Also works as a decorator."""
    token = recording.set(False)
    try:
        yield
    finally:
        recording.reset(token)


class Node:
    """One recorded value: an operation's result, or a leaf, which has no parents.

    A node holds no array, so an intermediate result lives only while a closure needs it.
    """

    __slots__ = ("backward", "dtype", "leaf", "parents", "shape", "time")

    def __init__(
        self,
        array: Array,
        parents: Sequence["Node | None"] = (),
        backward: Backward | None = None,
        leaf: Any = None,
    ) -> None:
        self.shape: Shape = array.shape
        self.dtype = array.dtype
        self.parents = parents
        self.backward = backward
        self.leaf = leaf
        self.time = next(_clock)


def walk_back(root: Node, gradient: Array, retain: bool) -> Iterator[tuple[Node, Array]]:
    """Yield each node behind `root` with its whole gradient, freeing the tape unless `retain`.

    A node is younger than its parents, so youngest first is a topological order.
    """
    for listener in BEFORE_BACKWARD:
        listener(gradient)
    pending = {root: gradient}
    queue = [(-root.time, root)]
    while queue:
        _, node = heapq.heappop(queue)
        gradient = pending.pop(node)
        yield node, gradient
        if not node.parents:
            continue
        if node.backward is None:
            raise RuntimeError(
                "this graph was freed by an earlier backward pass: "
                "run the forward pass again, or pass retain_graph=True to the earlier one"
            )
        gradients = node.backward(gradient)
        if not retain:
            node.backward = None
        if len(gradients) != len(node.parents):
            raise ValueError(
                f"an op with {len(node.parents)} inputs returned {len(gradients)} gradients"
            )
        for parent, part in zip(node.parents, gradients, strict=True):
            if parent is None or part is None:
                continue
            part = _conform(part, parent)
            if parent in pending:
                pending[parent] = add(pending[parent], part)
            else:
                pending[parent] = part
                heapq.heappush(queue, (-parent.time, parent))


def _conform(gradient: Array, node: Node) -> Array:
    """Give a gradient its value's shape and type, by summing over what was broadcast."""
    if gradient.shape != node.shape:
        extra = gradient.ndim - len(node.shape)
        padded = (1,) * extra + node.shape
        if extra < 0 or any(n not in (1, m) for n, m in zip(padded, gradient.shape, strict=True)):
            raise ValueError(
                f"an op returned a gradient of shape {gradient.shape} "
                f"for an input of shape {node.shape}"
            )
        axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
        gradient = reshaped(total(gradient, axes), node.shape)
    return as_type(gradient, node.dtype)
