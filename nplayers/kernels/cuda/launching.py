"""How a CUDA kernel is chosen, compiled and launched."""

import functools
import struct
from collections.abc import Callable
from importlib import resources
from typing import Any

import numpy as np

from nplayers.autograd.backend import DEVICE_REPLACEMENTS, Array, array_module

from ..window import Axes, Axis

BLOCK = 256
"""The threads of a block."""
MOST_ELEMENTS = 1 << 30
"""Kernels index with 32 bits, since a GPU divides those several times faster than 64."""
REALS = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}

_FILES = ("threads", "windows", "channels", "samples", "dropout", "updates", "losses", "batches")
_NO_AXIS = Axis(1, 1, 1, 1, 1, 0)


def replaces(function: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    """Offer a kernel for `function`, where that is given floats on a GPU.

    The kernel may still return NotImplemented, which leaves the call to CuPy's own functions.
    """

    def offer(kernel: Callable[..., Any]) -> None:
        def attempt(x: Array, *arguments: Any, **options: Any) -> Any:
            suits = x.dtype in REALS and 0 < x.size < MOST_ELEMENTS and can_launch(array_module(x))
            return kernel(x, *arguments, **options) if suits else NotImplemented

        DEVICE_REPLACEMENTS[function] = attempt

    return offer


def can_launch(xp: Any) -> bool:
    """Whether an array library compiles CUDA source."""
    return hasattr(xp, "RawKernel")


def launch(name: str, threads: int, like: Array, *arguments: Any) -> None:
    """Run a kernel, whose `real` is the type of `like`, on at least `threads` threads.

    Arrays must be contiguous. An int, a float and None become an int, a double and a null pointer.
    """
    kernel = _kernel(name, REALS.get(like.dtype, "float"), array_module(like))
    kernel((-(-threads // BLOCK),), (BLOCK,), tuple(map(_argument, arguments)))


def structure(layout: str, *fields: float) -> Array:
    """A C structure to pass by value, from a format of the `struct` module."""
    packed = struct.pack(layout, *fields)
    return np.frombuffer(packed, [("bytes", np.uint8, len(packed))])


@functools.lru_cache(maxsize=1024)
def window(axes: Axes, channels: int) -> Array | None:
    """The `Window` of windows.cu, if it can describe these axes."""
    reaches = (abs(n) for axis in axes for n in (*axis, axis.extent))
    if len(axes) > 3 or max(reaches) >= MOST_ELEMENTS // 2:
        return None
    three = (*[_NO_AXIS] * (3 - len(axes)), *axes)
    return structure("19i", *(number for axis in three for number in axis), channels)


@functools.cache
def source(real: str) -> str:
    """All the kernels, for "float" or "double"."""
    folder = resources.files(__package__)
    texts = (folder.joinpath(f"{name}.cu").read_text("utf-8") for name in _FILES)
    return "\n".join([f"typedef {real} real;", *texts])


@functools.cache  # A RawKernel keeps a binary for each GPU by itself.
def _kernel(name: str, real: str, xp: Any) -> Any:
    return xp.RawKernel(source(real), name)


def _argument(value: Any) -> Any:
    if value is None:
        return np.uint64(0)
    if isinstance(value, int):
        return np.int32(value)
    return np.float64(value) if isinstance(value, float) else value
