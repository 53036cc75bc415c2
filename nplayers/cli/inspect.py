"""Check an artifact, and list its stages.

Prints each stage's output shape, size and multiply-adds, the multiply-adds before and after
folding, what folding dropped, and which of its rules fired. A damaged file gives an error and a
non-zero exit.

example:
  nplayers inspect run/model.h5
"""

import argparse
from pathlib import Path

from nplayers.runtime import load
from nplayers.runtime.provenance import TrainedOn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("model", type=Path, metavar="MODEL.h5", help="an artifact")


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    program = load(args.model)
    print(f"{args.model}: {args.model.stat().st_size:,} bytes, checksum correct")
    print(program.summary())
    if isinstance(rules := program.report.get("rules"), dict):
        fired = ", ".join(f"{name} ({count})" for name, count in rules.items())
        print(f"rules fired: {fired or 'none'}")
    if (record := TrainedOn.of(program)) is not None:
        print(record.summary())
