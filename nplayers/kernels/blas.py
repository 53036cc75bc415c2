"""BLAS held to one thread while the kernels run, and the user's setting put back afterwards.

OpenBLAS and BLIS have one setting for the process, which the last thread to leave restores.
MKL, Accelerate and an OpenBLAS built on OpenMP have one for each thread.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# A fork waits this long for other threads to leave BLAS, whose own locks a child would inherit.
_FORK_PATIENCE_SECONDS = 1.0
_ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"


class Setting(NamedTuple):
    """A library's thread limit. 1 means one thread; other values are only ever handed back."""

    get: Callable[[], int]
    set: Callable[[int], object]
    per_thread: bool


_Saved = list[tuple[Setting, int]]


@functools.cache
def settings() -> list[Setting] | None:
    """Those of the loaded libraries; None without threadpoolctl, when BLAS keeps its threads."""
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:
        return None
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [*map(_setting, libraries), *_accelerate()]


def _setting(library: Any) -> Setting:
    """threadpoolctl finds the library, but its setters cannot always undo what they did."""
    if library.internal_api == "mkl":
        # The local limit is 0 while a thread follows the global one, and only the setter tells.
        swap = library.dynlib.MKL_Set_Num_Threads_Local

        def local_limit() -> int:
            swap(limit := swap(1))
            return int(limit)

        return Setting(local_limit, swap, per_thread=True)
    on_openmp = getattr(library, "threading_layer", None) == "openmp"
    if library.internal_api == "openblas" and not on_openmp:
        # From 3.8, threadpoolctl ignores every thread but the first that set OpenBLAS's limit.
        getter = next(name for name in library.check_symbols if hasattr(library.dynlib, name))
        setter = getattr(library.dynlib, getter.replace("_get_", "_set_"))
        return Setting(getattr(library.dynlib, getter), setter, per_thread=False)
    return Setting(
        library.get_num_threads, library.set_num_threads, library.internal_api == "openblas"
    )


def _accelerate() -> list[Setting]:
    """Apple's BLAS, which threadpoolctl does not know. It has a setting from macOS 15."""
    library: Any = ctypes.CDLL(_ACCELERATE) if sys.platform == "darwin" else None
    if not hasattr(library, "BLASSetThreading"):
        return []
    return [Setting(library.BLASGetThreading, library.BLASSetThreading, per_thread=True)]


def _limit(per_thread: bool) -> _Saved:
    limits = [(each, each.get()) for each in settings() or [] if each.per_thread == per_thread]
    saved = [(setting, limit) for setting, limit in limits if limit != 1]
    for setting, _ in saved:
        setting.set(1)
    return saved


def _restore(saved: _Saved) -> None:
    while saved:
        setting, limit = saved.pop()
        if setting.get() == 1:  # Otherwise the user has chosen anew meanwhile.
            setting.set(limit)


class _Thread(threading.local):
    depth = 0
    saved: _Saved


class _SerialBlas:
    """A context inside which BLAS runs on one thread. It nests, and any thread may enter it."""

    def __init__(self) -> None:
        self._entrance, self._lock = threading.RLock(), threading.RLock()
        self._inside: set[int] = set()
        self._saved: _Saved = []
        self._thread = _Thread()

    def __enter__(self) -> None:
        thread = self._thread
        if not thread.depth:
            with self._entrance, self._lock:
                if not self._inside:
                    self._saved += _limit(per_thread=False)
                self._inside.add(threading.get_ident())
            thread.saved = _limit(per_thread=True)
        thread.depth += 1

    def __exit__(self, *error: object) -> None:
        thread = self._thread
        thread.depth -= 1
        if not thread.depth:
            _restore(thread.saved)
            with self._lock:
                self._inside.discard(threading.get_ident())
                if not self._inside:
                    _restore(self._saved)

    @contextlib.contextmanager
    def helping(self) -> Iterator[None]:
        """For a thread that works for one inside, and so must not queue behind a fork."""
        saved = _limit(per_thread=True)
        self._thread.depth += 1
        try:
            yield
        finally:
            self._thread.depth -= 1
            _restore(saved)

    def before_fork(self) -> None:
        """Let no thread in, and give those inside the time to finish."""
        self._entrance.acquire()
        deadline = time.monotonic() + _FORK_PATIENCE_SECONDS
        try:
            while self._inside - {threading.get_ident()} and time.monotonic() < deadline:
                time.sleep(0.001)
        finally:
            self._lock.acquire()

    def after_fork(self) -> None:
        """Let threads in again."""
        self._lock.release()
        self._entrance.release()

    def in_child(self) -> None:
        """Leave on behalf of the threads that the fork did not copy."""
        self._entrance, self._lock = threading.RLock(), threading.RLock()
        self._inside &= {threading.get_ident()}
        if not self._inside:
            _restore(self._saved)


serial_blas = _SerialBlas()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=serial_blas.before_fork,
        after_in_parent=serial_blas.after_fork,
        after_in_child=serial_blas.in_child,
    )
