"""Which array library an array belongs to, and moves between devices.

The devices are "cpu" (NumPy) and "cuda" (CuPy). CuPy is imported only when "cuda" is asked for.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""

Shape: TypeAlias = tuple[int, ...]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class DeviceError(RuntimeError):
    """A device cannot be used, or arrays that must share a device do not."""


def array_module(array: Array) -> Any:
    """`cupy` for a CuPy array, and `numpy` for anything else."""
    if type(array) is not np.ndarray:
        cupy = sys.modules.get("cupy")
        if cupy is not None and isinstance(array, cupy.ndarray):
            return cupy
    return np


def sparse_module(array: Array) -> Any:
    """The module whose sparse matrices can multiply `array`."""
    on_host = array_module(array) is np
    return importlib.import_module("scipy.sparse" if on_host else "cupyx.scipy.sparse")


def device_of(array: Array) -> str:
    """The name of the device that holds `array`."""
    return "cpu" if array_module(array) is np else "cuda"


def resolve_device(device: str) -> str:
    """Turn "cpu", "cuda" or "auto" into a device that works, or say why there is none."""
    if device not in ("cpu", "cuda", "auto"):
        raise ValueError(f"unknown device {device!r}: choose cpu, cuda or auto")
    if device == "cpu":
        return device
    try:
        _cupy()
    except DeviceError:
        if device == "cuda":
            raise
        return "cpu"
    return "cuda"


def to_host(array: Array) -> Array:
    """`array` as a NumPy array. From a GPU this is a copy, and waits for the device."""
    return np.asarray(array) if array_module(array) is np else array.get()


def to_device(array: Array, device: str) -> Array:
    """`array` on `device`: itself if it is there already, else a copy."""
    if device == device_of(array):
        return np.asarray(array) if device == "cpu" else array
    if resolve_device(device) == "cpu":
        return to_host(array)
    return sys.modules["cupy"].asarray(array)


def fused(function: _Function) -> _Function:
    """Mark an element-wise function, which then runs as one kernel on a GPU.

    Its first argument is an array, and the others are arrays or Python numbers. It takes its
    ufuncs from `ufuncs(first_argument)`, and does not branch on values.
    """
    compiled: dict[Any, Any] = {}

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        xp = array_module(arguments[0])
        if xp is np:
            return function(*arguments)
        if xp not in compiled:
            compiled[xp] = xp.fuse(kernel_name=function.__name__.lstrip("_"))(function)
        return compiled[xp](*arguments)

    return cast(_Function, call)


def ufuncs(array: Array) -> Any:
    """The array module inside a `fused` function, where CuPy passes tracers for its arrays."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["cupy"]


def _cupy() -> Any:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(
            'device cuda needs CuPy: in a clone of nplayers, run pip install ".[cuda12]" '
            '(".[cuda13]" for CUDA 13), or use device cpu'
        ) from error
    if not cupy.is_available():
        raise DeviceError(
            "device cuda found no GPU: install an NVIDIA driver that suits your CuPy "
            "(nvidia-smi should list the GPU), or use device cpu"
        )
    return cupy
