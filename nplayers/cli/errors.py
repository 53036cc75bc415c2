"""Mistakes, warnings and stops as one line each, for the commands and the scripts alike."""

import _thread
import contextlib
import io
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from nplayers.autograd.backend import DeviceError
from nplayers.extras import REQUIRED
from nplayers.files import printable
from nplayers.native import BuildError

_EXPECTED = (
    ValueError,
    OSError,
    ImportError,
    MemoryError,
    ArithmeticError,
    DeviceError,
    BuildError,
)


class UsageError(Exception):
    """A command line cannot be parsed."""


def exit_status(work: Callable[[], None], interrupted: str = "interrupted") -> int:
    """Call `work`, and return the status to exit with. `interrupted` is what Ctrl-C prints."""
    _prepare_streams()
    try:
        return _status(work, interrupted)
    finally:
        _settle(sys.stdout)
        _settle(sys.stderr)


def _status(work: Callable[[], None], interrupted: str) -> int:
    status = 0
    try:
        with warnings.catch_warnings(), _no_interrupt_lost():
            warnings.showwarning = lambda message, *_: _tell(f"warning: {message}")
            try:
                work()
            except SystemExit as request:  # --help
                if not isinstance(request.code, int):
                    raise
                status = request.code
        sys.stdout.flush()  # Buffered output meets a full disk or a closed pipe only now.
    except UsageError as error:
        _tell(f"error: {error}")
        return 2
    except KeyboardInterrupt as interrupt:
        _tell(str(interrupt) or interrupted)
        return 130
    except BrokenPipeError:  # The reader (`head`, say) has had enough.
        return 141
    except _EXPECTED as error:
        if os.environ.get("NPLAYERS_TRACEBACK"):
            raise
        _tell(f"error: {_explain(error)}")
        return 1
    return status


def _prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # The shell closed it.
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A formula, a class or a file's name need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")


def _settle(stream: TextIO) -> None:
    """Flush, or else discard what is left, of which Python would complain as it exits."""
    try:
        stream.flush()
    except OSError:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def _no_interrupt_lost() -> Iterator[None]:
    """Python discards a Ctrl-C that lands in a finalizer, and h5py runs many: repeat it."""
    previous, timers = sys.unraisablehook, []

    def repeat(discarded: Any) -> None:
        if discarded.exc_type is KeyboardInterrupt:
            # A little later, or it would land in this hook and be discarded again.
            timers.append(threading.Timer(0.1, _thread.interrupt_main))
            timers[-1].start()
        else:
            previous(discarded)

    sys.unraisablehook = repeat
    try:
        yield
    finally:
        sys.unraisablehook = previous
        for timer in timers:
            timer.cancel()


def _explain(error: Exception) -> str:
    # CuPy's error is a MemoryError, known here by name so that CuPy need not be imported.
    if type(error).__name__ == "OutOfMemoryError":
        return f"the GPU's memory is full: use a smaller --batch-size, or --device cpu ({error})"
    if isinstance(error, MemoryError) and not str(error):
        return "out of memory: use a smaller --batch-size or a smaller model"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ModuleNotFoundError) and error.name in REQUIRED:
        return f"this needs {error.name}: run pip install {REQUIRED[error.name]}"
    if isinstance(error, OverflowError | ZeroDivisionError):
        return f"a number is too large or too small to compute with: {error}"
    return str(error)


def _tell(message: str) -> None:
    with contextlib.suppress(OSError):  # With nowhere to say it, the status still tells.
        print("nplayers:", printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)
