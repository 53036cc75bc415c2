"""What a step sees of CuPy while it is recorded: placeholders for arrays, and for the module."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array

from .placeholder import (
    FUNCTIONS,
    Memory,
    Placeholder,
    View,
    current_recorder,
    extent_of,
    layout_of,
)

ALIGNMENT = 512
"""That of CuPy's pool. cuBLAS chooses its kernels, and so its rounding, by alignment."""

# Beyond NumPy's: these too give shapes that depend on no values.
_MORE = """
    arange array as_strided asarray ascontiguousarray empty eye full irfft ones repeat rfft zeros
"""
_FUNCTIONS = FUNCTIONS.union(_MORE.split())


class GpuMemory(Memory):
    """A `Memory` on the GPU. It has `span` bytes, which begin `lead` before its array does."""

    __slots__ = ("lead", "span")

    def __init__(self, dummy: Array, source: Callable[[], Array] | None, written: bool) -> None:
        self.lead, self.span = extent_of(dummy)
        self.start, self.layout = dummy.data.ptr - self.lead, layout_of(dummy)
        self.size = (self.span // ALIGNMENT + 1) * ALIGNMENT if written else 0
        self.source, self.may_replace = source, ()

    def holds(self, array: Array) -> bool:
        """Whether `array` is a view of the dummy, which must still be alive."""
        return bool(array.size and self.start <= array.data.ptr < self.start + self.span)

    def _fits(self, array: Array) -> bool:
        return super()._fits(array) and not (array.data.ptr - self.lead - self.start) % 16


class _Module(types.ModuleType):
    """CuPy, or a part of it, with each function recorded."""

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        value = operator.attrgetter(path.removeprefix("cupy."))(sys.modules["cupy"])
        if name == "cuda" or isinstance(value, type) or name.startswith("_"):
            return value
        if isinstance(value, types.ModuleType):
            return _Module(path)
        if not callable(value):
            return value
        if isinstance(ufunc := getattr(np, name, None), np.ufunc):
            return _Ufunc(ufunc)
        if name not in _FUNCTIONS:
            current_recorder().refuse(f"calls {path}")
        return lambda *given, **options: current_recorder().function(name, value, given, options)


class _Ufunc:
    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return current_recorder().ufunc(self._ufunc.__name__, arguments, options)

    def at(self, *arguments: Any) -> None:
        function = getattr(sys.modules["cupy"], self._ufunc.__name__).at
        current_recorder().function("at", function, arguments, {})


class GpuPlaceholder(Placeholder):
    """A `Placeholder` whose dummy is a CuPy array."""

    __slots__ = ()
    __array_priority__ = 101  # A CuPy array on an operator's left lets this one answer.

    module = _Module("cupy")
    data: Any = property(operator.attrgetter("dummy.data"))

    def transpose(self, *axes: Any) -> Placeholder:
        return GpuPlaceholder(self.memory, self.dummy.transpose(*axes))

    def as_view(self) -> View:
        array = self.dummy
        offset = array.data.ptr - self.memory.start if array.size else 0
        return View(self.memory, offset, array.shape, array.strides, array.dtype, False)

    def repeat(self, repeats: int, axis: int | None = None) -> Array:
        """Each element so many times."""
        return self.module.repeat(self, operator.index(repeats), axis)

    def get(self) -> Array:
        """There are no values to download."""
        self.tolist()

    def __getitem__(self, index: Any) -> Any:
        return current_recorder().function("getitem", operator.getitem, (self, index), {})


@functools.cache
def writing_into(function: Callable[..., Any], count: int) -> Callable[..., None]:
    """An element-wise function of `count` results, as one that takes arrays for them at its end."""

    def into(*arguments: Any) -> None:
        results = function(*arguments[:-count])
        listed = results if isinstance(results, tuple) else [results]
        for target, result in zip(arguments[-count:], listed, strict=True):
            target[...] = result

    into.__name__ = f"{function.__name__}_into"
    return into
