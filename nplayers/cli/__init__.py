"""Train a small network on your own files, get an honest score, and ship it to a small device.

examples:
  nplayers train --data recordings --out run    # also images, tables or sound
  nplayers quantize run/model.h5 small.h5
  nplayers export small.h5 net.c --compact

`nplayers COMMAND --help` has each command's flags and more examples.
"""

import argparse
import contextlib
import glob
import importlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from nplayers.kernels import get_engine, set_engine
from nplayers.progress import showing_bars
from nplayers.version import __version__

from .errors import UsageError, exit_status

__all__ = ["main"]

# Each is a module here: its docstring is the help, and it has add_arguments(parser) and run(args).
_COMMANDS = (
    "train",
    "sweep",
    "predict",
    "evaluate",
    "fold",
    "quantize",
    "inspect",
    "export",
    "robustness",
    "attack",
)


class _CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class _Help(argparse.RawDescriptionHelpFormatter):
    def add_usage(
        self, usage: str | None, actions: Iterable[argparse.Action], *_: Any, **__: Any
    ) -> None:
        """Name only the positional arguments, since the flags would fill a screen."""
        required = [each for each in actions if not each.option_strings]
        names = [f"{each.metavar}{'...' * (each.nargs == '+')}" for each in required]
        super().add_usage(" ".join(["%(prog)s", *names, "[options]"]), [], [])


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, `sys.argv[1:]` by default, and return its exit status.

    A mistake gets one line on stderr. Set NPLAYERS_TRACEBACK=1 to see where it was raised.
    """
    argv = _arguments() if argv is None else argv
    return exit_status(lambda: _run(argv))


def _arguments() -> list[str]:
    """Those of the process. Windows' shells leave it to the program to expand `*.jpg`."""
    if sys.platform != "win32":
        return sys.argv[1:]
    words = []
    for word in sys.argv[1:]:
        pattern = word.replace("[", "[[]")  # Brackets are a part of the name there.
        words += sorted(glob.glob(pattern)) or [word]  # noqa: PTH207 (it may be absolute)
    return words


def _run(argv: Sequence[str]) -> None:
    args = _parser(argv).parse_args(argv or ["--help"])
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(showing_bars(not getattr(args, "quiet", False)))
        engine = getattr(args, "engine", None)
        # A compiled artifact has kernels of its own, so those for training need not be built.
        if engine and not (engine == "c" and args.runs_artifacts):
            cleanup.callback(set_engine, get_engine())
            set_engine(engine)
        args.run(args)


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = _CommandParser(
        prog="nplayers",
        description=__doc__,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"nplayers {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # A command starts sooner when the others are not imported.
    for name in argv[:1] if argv and argv[0] in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            allow_abbrev=False,
            formatter_class=_Help,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
