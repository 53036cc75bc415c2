"""Mistakes, warnings and stops as one line each, for the commands and the scripts alike."""

import os
import sys
import warnings
from collections.abc import Callable

from nplayers.autograd.backend import DeviceError

_EXPECTED = (ValueError, OSError, ImportError, MemoryError, FloatingPointError, DeviceError)


class UsageError(Exception):
    """A command line cannot be parsed."""


def exit_status(work: Callable[[], None], interrupted: str = "interrupted") -> int:
    """Call `work`, and return the status to exit with. `interrupted` is what Ctrl-C prints."""
    try:
        with warnings.catch_warnings():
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
