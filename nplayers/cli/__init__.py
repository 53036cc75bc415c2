"""Train small classifiers, fold them into HDF5 artifacts, and run and test those."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from nplayers.autograd.backend import DeviceError

__all__ = ["main"]

# Each is a module here: its docstring is the help, and it has add_arguments(parser) and run(args).
_COMMANDS = (
    "train",
    "sweep",
    "predict",
    "evaluate",
    "fold",
    "inspect",
    "export",
    "robustness",
    "attack",
)
_EXPECTED = (ValueError, OSError, ImportError, MemoryError, FloatingPointError, DeviceError)


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, `sys.argv[1:]` by default, and return its exit status.

    A mistake gets one line on stderr. Set NPLAYERS_TRACEBACK=1 to see where it was raised.
    """
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class or file name need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parser(argv).parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _tell(f"warning: {message}")
            args.run(args)
    except SystemExit as request:  # --help
        if not isinstance(request.code, int):
            raise
        return request.code
    except _UsageError as error:
        _tell(f"error: {error}")
        return 2
    except KeyboardInterrupt as interrupt:
        _tell(str(interrupt) or "interrupted")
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


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="nplayers", description=__doc__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # A command starts sooner when the others are not imported.
    for name in argv[:1] if argv and argv[0] in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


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
