"""What a trace records, and the error for a `forward` that cannot be traced."""

from __future__ import annotations

import dataclasses
import linecache
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

from nplayers.autograd.backend import Shape
from nplayers.runtime import Embedding, Node, Primitive
from nplayers.runtime.graph import needed, splice
from nplayers.runtime.primitive import Stages
from nplayers.runtime.shaping import Selection
from nplayers.runtime.sharing import Pool


def is_library(module_name: str) -> bool:
    """Whether code is this package's and not a user's, by the `__module__` that it names."""
    return module_name.partition(".")[0] == "nplayers"


def is_users(module_name: str) -> bool:
    """Whether code is neither this package's nor what it calls on the way to a symbol."""
    return not (is_library(module_name) or module_name.startswith(("numpy.", "contextlib")))


class Origin(NamedTuple):
    """A line of code, and the module that was running it."""

    module: str
    file: str
    line: int

    @classmethod
    def among(cls, frames: Iterable[tuple[FrameType, int]]) -> Origin:
        """The first of the frames, innermost first, that is a user's; and its module."""
        place, layer = None, "the model"
        for frame, line in frames:
            owner = frame.f_globals.get("__name__", "")
            if owner == f"{__package__}.tracer":
                break
            if place is None and is_users(owner):
                place = frame.f_code.co_filename, line
            if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
                layer = type(frame.f_locals.get(frame.f_code.co_varnames[0])).__name__
                if place is not None:
                    break
        return cls(layer, *(place or ("", 0)))

    @classmethod
    def here(cls) -> Origin:
        """What is running now."""
        return cls.among(traceback.walk_stack(sys._getframe(1)))

    @classmethod
    def of(cls, forward: Callable[..., Any], module: str) -> Origin:
        """The first line of a function, if it is a user's."""
        code = getattr(forward, "__code__", None)
        if code is None or not is_users(forward.__module__):
            return cls(module, "", 0)
        return cls(module, code.co_filename, code.co_firstlineno)

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}, line {self.line}" + (f": {source}" if source else "")


class TraceError(TypeError, ValueError):
    """A `forward` is not one fixed function of each sample, so no program can stand for it."""


_refusals: ContextVar[list[TraceError] | None] = ContextVar("refusals", default=None)


def refusal(reason: str, origin: Origin | None = None) -> TraceError:
    """The error for a `forward` that does what `reason` says, at `origin` or else right now."""
    origin = origin or Origin.here()
    where = f" ({origin})" if origin.file else ""
    return _noted(TraceError(f"{origin.module} cannot be folded: its forward {reason}{where}"))


@contextmanager
def noting_refusals() -> Iterator[list[TraceError]]:
    """Gather the refusals in the block, since a `forward` may catch one and go on without it."""
    token = _refusals.set(refusals := list[TraceError]())
    try:
        yield refusals
    finally:
        _refusals.reset(token)


def _noted(error: TraceError) -> TraceError:
    if (refusals := _refusals.get()) is not None:
        refusals.append(error)
    return error


def mixing(how: str) -> TraceError:
    """The error for an op through which one sample of a batch would depend on another."""
    return refusal(f"mixes the samples of a batch, as it {how}")


@dataclasses.dataclass(eq=False)
class Recording:
    """The nodes so far, numbered as in a `Graph`. Some may turn out not to be needed.

    Attributes:
        batch: The size that the batch axis pretends to have.
        device: Where the model is.
        lowered: What modules' own `lower` gave, which the runs of one trace share.
        pool: Likewise their primitives, so that a weight is one array however often it is used.
        origins: The line that made each node.
        truncated: The values that were cast to integers, each with that type and the line.
        calls: The outermost modules that were called, each with the shape of its input.
    """

    batch: int
    device: str
    lowered: dict[tuple[int, Shape], tuple[Any, Stages]]
    pool: Pool
    nodes: list[Node] = dataclasses.field(default_factory=list)
    origins: list[Origin] = dataclasses.field(default_factory=list)
    calls: list[tuple[Any, Shape]] = dataclasses.field(default_factory=list)
    truncated: dict[int, tuple[str, Origin]] = dataclasses.field(default_factory=dict)

    def chain(self, stages: Stages, value: int) -> int:
        """Apply `stages` to a value, and give the number of the result."""
        value = splice(self.nodes, list(map(self.pool.primitive, stages)), value)
        self._note_origin()
        return value

    def join(self, primitive: Primitive, values: tuple[int, ...]) -> int:
        """Apply a join to several values, and give the number of the result."""
        self.nodes.append(Node(primitive, values))
        self._note_origin()
        return len(self.nodes)

    def leaf(self, module: Any, shape: Shape, lower: Callable[[Any, Shape], Stages]) -> Stages:
        """`lower(module, shape)`, once: it may trace too, and each level would double the runs."""
        key = id(module), shape
        if key not in self.lowered:
            try:
                with noting_refusals():  # A `lower` may catch one, and give other primitives.
                    stages = lower(module, shape)
            except TraceError as error:
                _noted(error)
                raise
            # Holding the module keeps its id its own.
            self.lowered[key] = module, list(map(self.pool.primitive, stages))
        return self.lowered[key][1]

    def check_casts(self, output: int) -> None:
        """Refuse floats that were cast to integers, unless they are only moved and looked up.

        A program does not round them. An embedding refuses a fraction, so it gives no wrong answer.
        """
        rounded, misuses = dict(self.truncated), list[tuple[str, Origin]]()
        for place in needed(self.nodes, output) if rounded else ():
            step, inputs = self.nodes[place]
            for cast in (rounded[value] for value in inputs if value in rounded):
                if isinstance(step, Selection):
                    rounded[place + 1] = cast
                elif not isinstance(step, Embedding):
                    misuses.append(cast)
        if misuse := next(iter(misuses), rounded.get(output)):
            reason = f"rounds to {misuse[0]}, which a program can only look up in an Embedding"
            raise refusal(f"{reason}: do any arithmetic and comparisons on the floats", misuse[1])

    def _note_origin(self) -> None:
        self.origins += [Origin.here()] * (len(self.nodes) - len(self.origins))
