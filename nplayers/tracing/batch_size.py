"""Finding the batch sizes at which a `forward` might take another branch.

A symbol's batch size is an integer that remembers the arithmetic done on it. When a user's code
compares it, a size with the other outcome is noted, and the tracer tries that one too.
"""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import functools
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np

from .recording import Origin, is_users

_Formula = Callable[[int], Any]

_SIZES = (*range(1, 4100), *(2**power + 1 for power in range(13, 32)))
# Once it is a plain number the size cannot be followed, so a large batch is tried too. A larger one
# passes more limits, but a `forward` may make arrays of its shape.
_LARGE_ELEMENTS, _LARGE_LEAST, _LARGE_MOST = 2**24, 257, 4099


@dataclasses.dataclass
class _Watch:
    sizes: dict[int, Origin] = dataclasses.field(default_factory=dict)
    has_large: bool = False
    namespaces: list[dict[str, Any]] = dataclasses.field(default_factory=list)


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


@contextlib.contextmanager
def watching() -> Iterator[dict[int, Origin]]:
    """Gather the sizes that are worth a try, each with the line that tells it from the others."""
    token = _watch.set(watch := _Watch())
    try:
        yield watch.sizes
    finally:
        _watch.reset(token)
        for namespace in watch.namespaces:
            namespace.pop("len", None)


@functools.lru_cache(64)
def of(size: int) -> int:
    """A batch size that is watched."""
    return _derived(size, lambda n: n)  # type: ignore[no-any-return]


def note_use(frame: FrameType, sample_size: int) -> None:
    """Note that the code in `frame` asks for the shape or the length of a batch."""
    if (watch := _watcher(frame)) is None:
        return
    if not watch.has_large:
        watch.has_large = True
        _note(min(max(_LARGE_ELEMENTS // (sample_size or 1), _LARGE_LEAST), _LARGE_MOST), watch)
    # Python's `len` gives only plain integers, so it is shadowed in that file for the while.
    if "len" in frame.f_code.co_names and "len" not in frame.f_globals:
        frame.f_globals["len"] = _len
        watch.namespaces.append(frame.f_globals)


def _len(value: Any, /) -> int:
    return value.shape[0] if getattr(type(value), "symbolic", False) else builtins.len(value)


def _watcher(frame: FrameType) -> _Watch | None:
    """The watch, if `frame` is a user's. The library's own checks of shapes are no branches."""
    return _watch.get() if is_users(frame.f_globals.get("__name__", "")) else None


def _note(size: int | None, watch: _Watch) -> None:
    if size is not None:
        watch.sizes.setdefault(size, Origin.here())


def _first_other(formula: _Formula, outcome: Any, sizes: Any) -> int | None:
    for size in sizes:
        with contextlib.suppress(ArithmeticError):
            if formula(size) != outcome:
                return int(size)
    return None


class _Derived:
    """A number that follows from the batch size by `formula`."""

    formula: _Formula
    plain: Any

    def __bool__(self) -> bool:
        if (watch := _watcher(sys._getframe(1))) is not None:
            _note(_first_other(lambda n: bool(self.formula(n)), bool(self.plain), _SIZES), watch)
        return bool(self.plain)

    def __hash__(self) -> int:
        if (watch := _watcher(frame := sys._getframe(1))) is not None:  # As in `size in {8, 16}`.
            for members in frame.f_code.co_consts:
                for each in members if isinstance(members, frozenset) else ():
                    _note(each if type(each) is int and each > 0 else None, watch)
        return hash(self.plain)

    def __reduce__(self) -> Any:
        return type(self.plain), (self.plain,)


class _Whole(_Derived, int):
    pass


class _Fraction(_Derived, float):
    pass


def _derived(value: Any, formula: _Formula) -> Any:
    result = _Whole(value) if isinstance(value, numbers.Integral) else _Fraction(value)
    result.plain, result.formula = value, formula
    return result


def _method(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def apply(own: Any, other: Any) -> Any:
        return operation(other, own) if reflected else operation(own, other)

    def method(self: _Derived, other: Any) -> Any:
        if not isinstance(other, int | float | np.number):
            return NotImplemented
        second: Any = other
        is_derived = isinstance(other, _Derived)
        value = apply(self.plain, plain := second.plain if is_derived else other)

        def formula(n: int) -> Any:
            return apply(self.formula(n), second.formula(n) if is_derived else plain)

        watch, compares = _watcher(sys._getframe(1)), isinstance(value, bool | np.bool_)
        if watch is not None and compares:
            named = [plain] if isinstance(plain, int) and plain > 0 else []
            _note(_first_other(formula, value, [*_SIZES, *named]), watch)
        elif watch is not None and operation in (operator.floordiv, operator.rshift):
            _note(_first_other(formula, value, _SIZES[1:]), watch)  # It is a comparison in steps.
        return value if compares else _derived(value, formula)

    return method


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_Derived, f"__{_name}__", _method(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "rshift", "and"):
    _operation = getattr(operator, f"__{_name}__")
    setattr(_Derived, f"__{_name}__", _method(_operation))
    setattr(_Derived, f"__r{_name}__", _method(_operation, reflected=True))
