"""Which array library an array belongs to, moves between devices, and faster kernels.

The devices are "cpu" (NumPy) and "cuda" (CuPy). CuPy is imported only when "cuda" is asked for.

A function that is marked `replaceable` is complete as it stands, and is the reference for its
replacements in `kernels/compiled/` and `kernels/cuda/`.
"""

import contextlib
import functools
import importlib
import itertools
import operator
import os
import sys
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""

Shape: TypeAlias = tuple[int, ...]

_Function = TypeVar("_Function", bound=Callable[..., Any])

_INSTALL = (
    'run pip install "cupy-cuda12x[ctk]" (cupy-cuda13x for CUDA 13), '
    'or in a clone of nplayers, pip install ".[cuda12]"'
)
_OR_THE_CPU = ", or use device cpu"
# A kernel's usual first arguments, which need no look at their device.
_ON_HOST = (np.ndarray, types.FunctionType, types.BuiltinFunctionType)


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Each takes the arguments of the function that it replaces, and may return NotImplemented."""
DEVICE_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""The same, for a first argument that is on a GPU."""
RECORDER: ContextVar[Any] = ContextVar("recorder", default=None)
"""The `Recorder` of `kernels/replay/`, while a step is recorded."""

_capacities: dict[int | None, int] = {}  # What CuPy's pool may grow to, on each GPU.


class Deferred:
    """The base of `Placeholder`, which stands for an array while a step is recorded."""

    __slots__ = ()

    module: Any = np
    """Its `array_module`. On a GPU, that is one which records the calls of CuPy."""

    def as_array(self) -> Array:
        """Itself, or for a NumPy scalar, an array without axes."""
        raise NotImplementedError


class DeviceError(RuntimeError):
    """A device cannot be used, or arrays that must share a device do not."""


def array_module(array: Array) -> Any:
    """`cupy` for a CuPy array, and `numpy` for anything else."""
    if type(array) is not np.ndarray:
        if isinstance(array, Deferred):
            return array.module
        cupy = sys.modules.get("cupy")
        if cupy is not None and isinstance(array, cupy.ndarray):
            return cupy
    return np


def as_array(value: Any) -> Array:
    """`value` as an array of its own device: itself, if it is one."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, Deferred):
        return value.as_array()
    return np.asarray(value) if array_module(value) is np else value


def sparse_module(array: Array) -> Any:
    """The module whose sparse matrices can multiply `array`."""
    on_host = array_module(array) is np
    return importlib.import_module("scipy.sparse" if on_host else "cupyx.scipy.sparse")


def device_of(array: Array) -> str:
    """The name of the device that holds `array`."""
    return "cpu" if type(array) is np.ndarray or array_module(array) is np else "cuda"


def resolve_device(device: str) -> str:
    """Turn "cpu", "cuda" or "auto" into a device that works, or say why there is none.

    A GPU works if a kernel and a matrix product run on it. Where they do not, "auto" gives the
    reason on standard error, once.
    """
    if device not in ("cpu", "cuda", "auto"):
        raise ValueError(f"unknown device {device!r}: choose cpu, cuda or auto")
    if device == "cpu":
        return device
    try:
        cupy = _cupy()
        if checks_gpu():
            _try_kernels(cupy)
    except DeviceError as error:
        if device == "cuda":
            raise
        _notify_once(f"using the CPU, since {str(error).removesuffix(_OR_THE_CPU)}")
        return "cpu"
    return "cuda"


def checks_gpu() -> bool:
    """Whether a GPU's results are checked on first use. `NPLAYERS_CHECK_GPU=0` says no."""
    return os.environ.get("NPLAYERS_CHECK_GPU") != "0"


def to_host(array: Array) -> Array:
    """`array` as a NumPy array. From a GPU this is a copy, and waits for the device."""
    return as_array(array) if array_module(array) is np else array.get()


def to_device(array: Array, device: str) -> Array:
    """`array` on `device`: itself if it is there already, else a copy."""
    if device == device_of(array):
        return as_array(array)
    # An upload must not wait for the device, as trying a kernel would.
    if device != "cuda" and resolve_device(device) == "cpu":
        return to_host(array)
    if isinstance(array, Deferred):
        return RECORDER.get().upload(array)
    return _cupy().asarray(array)


def current_gpu(xp: Any) -> int | None:
    """The number of the GPU on which an array module makes new arrays; None for NumPy."""
    return None if xp is np else int(xp.cuda.runtime.getDevice())


def free_bytes(ask: bool = True) -> int:
    """The memory that new arrays can have on the current GPU.

    The driver may take milliseconds to answer. Without `ask` its last answer is used, with what
    CuPy's pool has lent and got back since.
    """
    cupy = sys.modules["cupy"]
    gpu, pool = current_gpu(cupy), cupy.get_default_memory_pool()
    if ask or gpu not in _capacities:
        _capacities[gpu] = cupy.cuda.runtime.memGetInfo()[0] + pool.total_bytes()
    return int(_capacities[gpu] - pool.used_bytes())


def device_cache(size: int) -> Callable[[_Function], _Function]:
    """As `lru_cache`, for a function that makes arrays of the array module among its arguments.

    An array belongs to one GPU, so each GPU has entries of its own.
    """

    def decorate(function: _Function) -> _Function:
        cached = functools.lru_cache(size)(lambda gpu, *arguments: function(*arguments))

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            cupy = sys.modules.get("cupy")
            if cupy is None or not any(map(_is_cupy, arguments)):
                return cached(None, *arguments)
            # While a step is recorded too, what is cached must be real.
            return cached(current_gpu(cupy), *[cupy if _is_cupy(x) else x for x in arguments])

        vars(call)["cache_clear"] = cached.cache_clear
        return cast(_Function, call)

    return decorate


def _is_cupy(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and value is not np


def fused(function: _Function) -> _Function:
    """Mark an element-wise function, which then runs as one kernel in C and on a GPU.

    Its first argument is an array, and the others are arrays or Python numbers. It takes its
    ufuncs from `ufuncs(first_argument)`, and does not branch on values. Each Python number must
    meet an array directly: before CuPy 14.3, arithmetic on numbers alone runs in half precision.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        xp = array_module(arguments[0])
        if xp is np:
            return compute(function, *arguments)
        if recorder := RECORDER.get():
            return recorder.fused(function, arguments)
        return fused_kernel(function, xp)(*arguments)

    return cast(_Function, call)


@functools.cache
def fused_kernel(function: Callable[..., Any], cupy: Any) -> Any:
    """An element-wise function as one kernel of CuPy's."""
    # Without the prefix, a name such as norm would clash with a function of CUDA's.
    return cupy.fuse(kernel_name=f"nplayers_{function.__name__.lstrip('_')}")(function)


def ufuncs(array: Array) -> Any:
    """The array module inside a `fused` function, where CuPy passes tracers for its arrays."""
    on_host = isinstance(array, np.ndarray | np.generic | NDArrayOperatorsMixin)
    if isinstance(array, Deferred):
        return array.module
    return np if on_host else sys.modules["cupy"]


def notify(line: str) -> None:
    """Say on standard error what was chosen or is being done for the user."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):  # A notice is no reason to stop a run.
            print(f"nplayers: {line}", file=sys.stderr, flush=True)


_notify_once = functools.cache(notify)


def _cupy() -> Any:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(f"device cuda needs CuPy: {_INSTALL}{_OR_THE_CPU}") from error
    try:
        found = cupy.is_available()
    except RuntimeError as error:  # It answers only for the driver's commonest faults.
        raise _unusable(error) from error
    if not found:
        raise DeviceError(
            "device cuda found no GPU: install an NVIDIA driver that suits your CuPy "
            f"(nvidia-smi should list the GPU){_OR_THE_CPU}"
        )
    return cupy


def _try_kernels(cupy: Any) -> None:
    """Counting GPUs takes only a driver. These also take NVRTC, its headers and cuBLAS."""
    try:
        twos = cupy.ones((2, 2), np.float32) + 1
        if (product := (twos @ twos).get().tolist()) != [[8, 8], [8, 8]]:
            raise ArithmeticError(f"a product of twos gave {product}")
    except Exception as error:  # CuPy and the loader of its libraries share no base class.
        raise _unusable(error) from error


def _unusable(error: Exception) -> DeviceError:
    cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
    fix = f"for CUDA's libraries, {_INSTALL}"
    if isinstance(error, MemoryError):
        fix = "free some of the GPU's memory"
    return DeviceError(f"device cuda cannot run a kernel ({cause}): {fix}{_OR_THE_CPU}")


def replaceable(function: _Function) -> _Function:
    """Mark a function whose replacement, if it has one, is tried first."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        replacement = REPLACEMENTS.get(call)
        if recorder := RECORDER.get():
            return recorder.kernel(call, replacement, arguments, options)
        if replacement and arguments and type(arguments[0]) in _ON_HOST:
            result = replacement(*arguments, **options)  # The usual case is spared two calls.
        else:
            result = try_replacement(call, *arguments, **options)
        return function(*arguments, **options) if result is NotImplemented else result

    def unrecorded(*arguments: Any, **options: Any) -> Any:
        result = try_replacement(call, *arguments, **options)
        return function(*arguments, **options) if result is NotImplemented else result

    vars(call)["unrecorded"] = unrecorded  # For the GPU's recorder, which looks inside.
    return cast(_Function, call)


def try_replacement(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """The result of `function`'s replacement, or NotImplemented."""
    on_host = not arguments or array_module(arguments[0]) is np
    replacement = (REPLACEMENTS if on_host else DEVICE_REPLACEMENTS).get(function)
    return NotImplemented if replacement is None else replacement(*arguments, **options)


@replaceable
def compute(function: Callable[..., Any], *arguments: Any) -> Any:
    """An element-wise `function` of arrays and Python numbers, which C runs as one kernel.

    C traces it once and finds it again by identity, so it must not be a new closure at each call.
    It returns arrays of the arguments' broadcast shape, or writes into arguments of that shape.
    On a GPU it returns one array.
    """
    if type(arguments[0]) is np.ndarray or (x := _out_of_order_on_gpu(arguments)) is None:
        return function(*arguments)
    order, undo = memory_order(x.strides)
    moved = [
        each[(None,) * (x.ndim - each.ndim)].transpose(order) if getattr(each, "ndim", 0) else each
        for each in arguments
    ]
    return function(*moved).transpose(undo)


def _out_of_order_on_gpu(arguments: Sequence[Any]) -> Array | None:
    """The largest array, if CuPy would lose its memory order.

    NumPy's results keep it. CuPy's are in C order, which the next convolution would have to copy.
    """
    arrays = [each for each in arguments if getattr(each, "ndim", 0) > 2]
    x = max(arrays, key=lambda each: (each.ndim, each.size), default=None)
    return None if x is None or array_module(x) is np or x.flags.c_contiguous else x


@functools.lru_cache(maxsize=1024)
def memory_order(strides: Shape) -> tuple[Shape, Shape]:
    """The batch axis, then the others from the longest stride to the shortest; and the inverse."""
    order = (0, *sorted(range(1, len(strides)), key=lambda axis: -abs(strides[axis])))
    return order, tuple(sorted(range(len(order)), key=order.__getitem__))


def add(a: Array, b: Any) -> Array:
    """a + b."""
    return compute(operator.add, a, b)


def multiply(a: Array, b: Any) -> Array:
    """a · b."""
    return compute(operator.mul, a, b)


@replaceable
def total(a: Array, axes: Shape) -> Array:
    """The sums over `axes`, which stay."""
    return a.sum(axis=axes, keepdims=True)


@replaceable
def extreme(a: Array, axes: Shape, which: str) -> Array:
    """The "max" or "min" over `axes`, which stay."""
    return getattr(a, which)(axis=axes, keepdims=True)


@replaceable
def matmul(a: Array, b: Array) -> Array:
    """a @ b."""
    return a @ b


@replaceable
def write(target: Array, source: Any) -> None:
    """Fill `target` with a number, or with an array that broadcasts and is converted to fit."""
    target[...] = source


@replaceable
def write_each(*targets: Array, sources: Sequence[Array]) -> tuple[Array, ...]:
    """`write` each source into its target, which a GPU does in one launch. Returns the targets."""
    for target, source in zip(targets, sources, strict=True):
        target[...] = source
    return targets


@replaceable
def filled(like: Array, shape: Shape, value: float) -> Array:
    """An array of one value, with the type and device of `like`."""
    return array_module(like).full(shape, value, like.dtype)


@replaceable
def copied(a: Array) -> Array:
    """A copy in C order."""
    return array_module(a).array(a, order="C")


def as_type(a: Array, dtype: Any) -> Array:
    """`a` itself if it has this type, or else a converted copy."""
    return a if a.dtype == dtype else compute(_converter(dtype), a)


def reshaped(a: Array, shape: Any) -> Array:
    """`a.reshape(shape)`, where a copy, if one is needed, is made by a kernel."""
    if array_module(a) is np and not a.flags.c_contiguous and not _keeps_order(a, shape):
        a = copied(a)
    return a.reshape(shape)


@functools.cache
def _converter(dtype: Any) -> Callable[[Array], Array]:
    return lambda a: a.astype(dtype)


def _keeps_order(a: Array, shape: Any) -> bool:
    """Whether a reshape joins only axes that follow each other in memory, and so gives a view."""
    sizes = np.ndarray(a.shape, bool, b"0", 0, (0,) * a.ndim).reshape(shape).shape
    cuts, before = set(itertools.accumulate(sizes, operator.mul)), 1
    axes = [(size, stride) for size, stride in zip(a.shape, a.strides, strict=True) if size > 1]
    for (size, stride), (inner, step) in itertools.pairwise(axes):
        before *= size
        if stride != inner * step and before not in cuts:
            return False
    return True
