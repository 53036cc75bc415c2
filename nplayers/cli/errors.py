"""Mistakes, warnings and stops as one line each, for the commands and the scripts alike."""

import _thread
import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from nplayers.autograd.backend import DeviceError

_EXPECTED = (ValueError, OSError, ImportError, MemoryError, FloatingPointError, DeviceError)


class UsageError(Exception):
    """A command line cannot be parsed."""


def exit_status(work: Callable[[], None], interrupted: str = "interrupted") -> int:
    """Call `work`, and return the status to exit with. `interrupted` is what Ctrl-C prints."""
    try:
        with warnings.catch_warnings(), _no_interrupt_lost():
            warnings.showwarning = lambda message, *_: _tell(f"warning: {message}")
            work()
    except SystemExit as request:  # --help
        if not isinstance(request.code, int):
            raise
        return request.code
    except UsageError as error:
        _tell(f"error: {error}")
        return 2
    except KeyboardInterrupt as interrupt:
        _tell(str(interrupt) or interrupted)
        return 130
    except BrokenPipeError:
        # The reader (`head`, say) has had enough; Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _EXPECTED as error:
        if os.environ.get("NPLAYERS_TRACEBACK"):
            raise
        _tell(f"error: {_explain(error)}")
        return 1
    return 0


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
    return str(error)


def _tell(message: str) -> None:
    print("nplayers:", " ".join(message.splitlines()), file=sys.stderr, flush=True)
