"""How a C kernel is chosen and called. C is given no pointer that was not checked here."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.autograd.dispatch import REPLACEMENTS
from nplayers.native.geometry import Size, struct

from .. import engine
from ..buffers import workspace
from ..threads import free_threads

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])

FLOAT, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)

_Resources = struct(
    "resources",
    threads=Size,
    memory=ctypes.c_void_p,
    size=Size,
    needed=Size,
    scratch=ctypes.c_void_p,
    scratch_each=Size,
)


class NoKernel(Exception):
    """C has no kernel for these arguments, so NumPy takes them."""


class Pointer(ctypes.c_void_p):
    """An address that keeps its array alive."""

    __slots__ = ("array",)
    array: Array


def replaces(function: Callable[..., Any]) -> Callable[[_Kernel], _Kernel]:
    """Offer a kernel for `function`, where that is given float32 on the CPU and C is in use."""

    def offer(kernel: _Kernel) -> _Kernel:
        def attempt(x: Array, *arguments: Any, **options: Any) -> Any:
            if type(x) is np.ndarray and x.dtype == FLOAT and x.size and engine.library():
                try:
                    return kernel(x, *arguments, **options)
                except NoKernel:
                    pass
            return NotImplemented

        REPLACEMENTS[function] = attempt
        return kernel

    return offer


def require(condition: object) -> None:
    """Leave the call to NumPy unless `condition` holds."""
    if not condition:
        raise NoKernel


def strided(array: Array, shape: Shape, dtype: Any = FLOAT) -> Pointer:
    """The address of an array of this shape and type, whose strides are whole elements."""
    if type(array) is not np.ndarray or array.dtype != dtype or array.shape != shape:
        raise NoKernel
    if not (array.flags.aligned and array.size):
        raise NoKernel
    pointer = Pointer(array.ctypes.data)
    pointer.array = array
    return pointer


def dense(array: Array, shape: Shape, dtype: Any = FLOAT) -> Pointer:
    """As `strided`, for an array in C order."""
    pointer = strided(array, shape, dtype)
    require(array.flags.c_contiguous)
    return pointer


def steps(array: Array) -> Shape:
    """The strides of a float32 array, in elements."""
    return tuple([stride // FLOAT.itemsize for stride in array.strides])


def run(name: str, *arguments: Any) -> None:
    """Call an exported function of `native/training/`, with its threads and its memory."""
    function, needed = getattr(engine.library(), name), 0
    while True:
        memory, address = workspace(needed * FLOAT.itemsize)
        call = _Resources(free_threads(), address, memory.size // FLOAT.itemsize)
        function(ctypes.byref(call), *arguments)
        if call.needed <= call.size:
            return
        needed = call.needed
