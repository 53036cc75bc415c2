"""How a C kernel is chosen and called. C is given no pointer that was not checked here."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from nplayers.autograd.backend import RECORDER, REPLACEMENTS, Array, Deferred, Shape
from nplayers.native.geometry import Size, struct
from nplayers.native.pointers import ALIGNED_IN_C_ORDER, Pointer, pointer_to

from .. import engine
from ..buffers import aligned, thread_buffers
from ..layout import Rows, contiguous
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


def replaces(function: Callable[..., Any], dtype: Any = FLOAT) -> Callable[[_Kernel], _Kernel]:
    """Offer a kernel for `function`, where C is in use and the first argument is on the CPU.

    That argument is an array of `dtype`, or with None of any type, and is not empty.
    """

    def offer(kernel: _Kernel) -> _Kernel:
        def attempt(x: Array, *arguments: Any, **options: Any) -> Any:
            if is_array(x) and (dtype is None or x.dtype == dtype) and x.size and engine.library():
                try:
                    return kernel(x, *arguments, **options)
                except NoKernel:
                    pass
            return NotImplemented

        REPLACEMENTS[function] = attempt
        return kernel

    return offer


def is_array(value: Any) -> bool:
    """Whether C can be given its address."""
    return type(value) is np.ndarray or (isinstance(value, Deferred) and value.as_array() is value)


def require(condition: object) -> None:
    """Leave the call to NumPy unless `condition` holds."""
    if not condition:
        raise NoKernel


def strided_pointer(array: Array, shape: Shape, dtype: Any = FLOAT) -> Pointer:
    """The address of an array of this shape and type, whose strides are whole elements."""
    fits = is_array(array) and array.dtype == dtype and array.shape == shape
    if not (fits and array.flags.aligned and array.size):
        raise NoKernel
    return recorder.pointer(array) if (recorder := RECORDER.get()) else pointer_to(array)


def pointer(array: Array, shape: Shape, dtype: Any = FLOAT) -> Pointer:
    """As `strided_pointer`, for an array in C order."""
    fits = is_array(array) and array.dtype == dtype and array.shape == shape
    if not (fits and array.flags.num & ALIGNED_IN_C_ORDER == ALIGNED_IN_C_ORDER and array.size):
        raise NoKernel
    return recorder.pointer(array) if (recorder := RECORDER.get()) else pointer_to(array)


def numbers(values: Sequence[float], dtype: Any = FLOAT) -> Any:
    """The address of a few Python numbers, as float32 or float64. C takes none by value."""
    return ((ctypes.c_float if dtype == FLOAT else ctypes.c_double) * len(values))(*values)


def in_one_order(*arrays: Array) -> tuple[Rows, list[Pointer]]:
    """The addresses of arrays of one shape, all in the memory order of the first."""
    first = arrays[0]
    for each in arrays:
        if not (is_array(each) and each.ndim and each.shape == first.shape):
            raise NoKernel
    rows = Rows(arrays[-1] if 0 in first.strides else first)  # A broadcast has no order of its own.
    return rows, [pointer(contiguous(each.transpose(rows.order)), rows.shape) for each in arrays]


def steps(array: Array) -> Shape:
    """The strides of a float32 array, in elements."""
    return tuple([stride // FLOAT.itemsize for stride in array.strides])


def upper_limit(high: float) -> float:
    """To C, a limit of NaN is none. One of infinity would stop the gradient at infinity."""
    return math.nan if high == math.inf else high


def vector_lanes() -> int:
    """How many floats the library's vectors hold."""
    library: Any = engine.library()
    return int(library.vector_lanes())


def run(name: str, *arguments: Any) -> None:
    """Call an exported function of `native/training/`, with its threads and its memory.

    So that a step can be replayed, each argument is a `Size`, a pointer, a struct or an array of
    ctypes, or None; and whatever C writes into is an argument of the kernel, or comes from `empty`.
    """
    if recorder := RECORDER.get():
        recorder.call(name, arguments)
        return
    function, call = getattr(engine.library(), name), resources()
    while True:
        call.threads, call.needed = free_threads(), 0
        function(ctypes.byref(call), *arguments)
        if call.needed <= call.size:
            return
        provide_memory(call)


def allow_in_place(out: Array, inputs: Sequence[Array]) -> None:
    """The kernel just `run` reads each element of `inputs` before it writes that of the new `out`.

    So a replay, which knows when an input is no longer needed, may write over it.
    """
    if recorder := RECORDER.get():
        recorder.allow_in_place(out, inputs)


def resources() -> Any:
    """This thread's `resources` struct of team.h."""
    kept = thread_buffers()
    return kept.get("resources") or kept.setdefault("resources", _Resources())


def provide_memory(call: Any) -> None:
    """Give `resources` the memory that the last kernel has asked for, if it is short of that."""
    if call.needed > call.size:
        call.size, call.array = 0, None
        call.array = aligned(call.needed * FLOAT.itemsize)
        call.memory, call.size = call.array.ctypes.data, call.needed
