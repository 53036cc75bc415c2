"""Where a CUDA kernel is used: only once it has agreed with CuPy's plain operations on this GPU.

The comparison runs on first use, and its outcome is cached for each card and set of versions.
"""

import contextlib
import contextvars
import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.autograd.backend import (
    DEVICE_REPLACEMENTS,
    Array,
    checks_gpu,
    current_gpu,
    notify,
    to_host,
)
from nplayers.files import cache_folder, writing
from nplayers.version import __version__

from .launching import MOST_ELEMENTS, REALS, can_launch, sources
from .probes import Probe, probes

_Function = Callable[..., Any]

_FLOAT = np.dtype(np.float32)
# Of a result's largest value. A wrong kernel is far off, and TF32 keeps only 10 bits.
_TOLERANCE, _TF32_TOLERANCE = 1e-4, 1e-2

# While a probe runs, the only functions that are replaced.
_on_trial: contextvars.ContextVar[Sequence[_Function] | None] = contextvars.ContextVar(
    "on_trial", default=None
)


def replaces(function: _Function, any_type: bool = False) -> Callable[[_Function], None]:
    """Offer a kernel for `function`, where that is given floats on a GPU. It needs a probe.

    The kernel may still return NotImplemented, which leaves the call to CuPy's own functions. With
    `any_type`, it alone decides which first arguments it takes.
    """

    def offer(kernel: _Function) -> None:
        def attempt(x: Array, *arguments: Any, **options: Any) -> Any:
            suits = any_type or (x.dtype in REALS and 0 < x.size < MOST_ELEMENTS)
            if suits and is_verified(function, _FLOAT if any_type else x.dtype):
                return kernel(x, *arguments, **options)
            return NotImplemented

        DEVICE_REPLACEMENTS[function] = attempt

    return offer


def is_verified(function: _Function, dtype: Any = _FLOAT) -> bool:
    """Whether the kernel for `function` may run on the current GPU."""
    if (tried := _on_trial.get()) is not None:
        return function in tried
    cupy = sys.modules["cupy"]
    return function not in _faulty(cupy, current_gpu(cupy), dtype)


def faults(dtype: Any) -> dict[str, str]:
    """Compare all kernels on the current GPU. For each function whose kernel fails, the cause."""
    found = {}
    # Each side has arrays of its own, since some kernels write into theirs.
    for (function, ours), plain in zip(probes(dtype).items(), probes(dtype).values(), strict=True):
        wanted = _results(plain, [])
        try:
            cause = _difference(_results(ours, [function]), wanted)
        except MemoryError:  # That is no fault of the kernel's, and must not be remembered.
            raise
        except Exception as error:  # CuPy's errors share no base class.
            cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        if cause:
            found[_name(function)] = cause
    return found


def card_name() -> str:
    """That of the current GPU."""
    runtime = sys.modules["cupy"].cuda.runtime
    return str(runtime.getDeviceProperties(runtime.getDevice())["name"].decode())


@functools.cache
def _faulty(cupy: Any, gpu: int, dtype: Any) -> frozenset[_Function]:
    if not can_launch():
        return frozenset(DEVICE_REPLACEMENTS)
    if not checks_gpu():
        return frozenset()
    path = _record_path(cupy, dtype)
    try:
        found = dict(json.loads(path.read_text("utf-8")))
    except (OSError, TypeError, ValueError):
        found = faults(dtype)
        with contextlib.suppress(OSError), writing(path, "text") as temporary:
            temporary.write_text(json.dumps(found), "utf-8")
    if found:
        notify(
            f"on this {card_name()}, the {dtype} CUDA kernels for {', '.join(found)} failed their "
            f"check ({next(iter(found.values()))}), so CuPy's slower plain operations replace them"
        )
    return frozenset(each for each in DEVICE_REPLACEMENTS if _name(each) in found)


def _record_path(cupy: Any, dtype: Any) -> Path:
    runtime = cupy.cuda.runtime
    versions = (
        __version__,
        cupy.__version__,
        runtime.driverGetVersion(),
        runtime.runtimeGetVersion(),
    )
    identity = repr([card_name(), versions, sorted(sources(REALS[dtype]).items())])
    return cache_folder() / "gpu" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.txt"


def _results(probe: Probe, replaced: Sequence[_Function]) -> list[Array]:
    """In a context of its own, since first use may fall within a step or its recording."""
    context = contextvars.Context()
    context.run(_on_trial.set, replaced)
    return [to_host(each) for each in context.run(probe)]


def _difference(found: Sequence[Array], wanted: Sequence[Array]) -> str | None:
    tolerance = _TF32_TOLERANCE if os.environ.get("CUPY_TF32", "0") != "0" else _TOLERANCE
    for ours, plain in zip(found, wanted, strict=True):
        if ours.shape != plain.shape:
            return f"a result has shape {ours.shape}, not {plain.shape}"
        error = np.abs(np.subtract(ours, plain, dtype=np.float64)).max()
        if not error <= tolerance * np.abs(plain).max():
            return f"a result is off by {error:.2g}"
    return None


def _name(function: _Function) -> str:
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
