"""Why a `forward` cannot be traced, and the line of the user's that is the cause."""

from __future__ import annotations

import linecache
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

# Their frames lie between a user's line and the symbol that it uses.
_MACHINERY = ("nplayers.autograd.", "nplayers.layers.", "nplayers.tracing.", "numpy.", "contextlib")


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
            if place is None and not owner.startswith(_MACHINERY):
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
        if code is None or forward.__module__.startswith(_MACHINERY):
            return cls(module, "", 0)
        return cls(module, code.co_filename, code.co_firstlineno)

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}, line {self.line}" + (f": {source}" if source else "")


class TraceError(TypeError, ValueError):
    """A `forward` is not one fixed function of each sample, so no program can stand for it."""


def refusal(reason: str, origin: Origin | None = None) -> TraceError:
    """The error for a `forward` that does what `reason` says, at `origin` or else right now."""
    origin = origin or Origin.here()
    where = f" ({origin})" if origin.file else ""
    return TraceError(f"{origin.module} cannot be folded: its forward {reason}{where}")


def mixing(how: str) -> TraceError:
    """The error for an op through which one sample of a batch would depend on another."""
    return refusal(f"mixes the samples of a batch, as it {how}")
