"""Train a model, fold it into an artifact, and test that.

Writes model.h5, checkpoint.h5, metrics.json and, if matplotlib is installed, curves.png into --out.
A setting that is not given comes from the preset's recipe, or with --resume, from the checkpoint.
Under mpiexec, each batch is divided among the processes.

examples:
  nplayers train --data recordings
  nplayers train --data houses.csv --target price --task regression --out prices
  nplayers train --data photos --pretrained --out tuned
  nplayers train --data fan --task anomaly --normal normal --out detector
  nplayers train --model dk-cl --dataset shapes --epochs 3
  nplayers train --model mine.py:build --data photos --image-size 64
  nplayers train --out run --resume --epochs 6
"""

import argparse
from pathlib import Path

from nplayers.training import mpi_group, run_experiment
from nplayers.training.settings import OPTIONS

from .arguments import add_run_arguments, given_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument(
        "--out", type=Path, default="run", metavar="DIR", help="the run's folder (default: run)"
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, if any")
    add_run_arguments(parser, OPTIONS)


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    with mpi_group() as group:
        try:
            run_experiment(
                given_settings(args),
                args.out,
                resume=args.resume,
                device=args.device,
                threads=args.threads,
                progress=not args.quiet,
                group=group,
            )
        except KeyboardInterrupt:
            raise KeyboardInterrupt("interrupted: add --resume to continue") from None
