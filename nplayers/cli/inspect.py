"""Check an artifact, and list its stages.

Prints each stage's output shape, size and multiply-adds, the multiply-adds before and after
folding, what folding dropped, which of its rules fired, and the memory that it needs as C. A
damaged file gives an error and a non-zero exit.

example:
  nplayers inspect run/model.h5
"""

import argparse
from pathlib import Path

from nplayers.artifact import Program, load
from nplayers.export import describe_memory
from nplayers.files import printable

from .hints import next_step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("model", type=Path, metavar="MODEL.h5", help="an artifact")


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    program = load(args.model)
    print(f"{printable(args.model)}: {args.model.stat().st_size:,} bytes, checksum correct")
    print(program.summary())
    if isinstance(rules := program.report.get("rules"), dict):
        fired = ", ".join(f"{name} ({count})" for name, count in rules.items())
        print(f"rules fired: {printable(fired) or 'none'}")
    print(printable(program.trained_on.summary(program.output_shape)))
    print(_memory_in_c(program))
    print(next_step(program, args.model))


def _memory_in_c(program: Program) -> str:
    try:
        fast, compact = (describe_memory(program, each) for each in (False, True))
    except ValueError as error:
        return f"in C: {error}"
    return f"in C: {fast}\nwith --compact: {compact}"
