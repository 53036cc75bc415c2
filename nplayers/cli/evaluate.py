"""Score an artifact on labeled data, as a whole and for each class or target.

Prints the scores, and writes evaluation.md, evaluation.json and, for a classifier, confusion.png
into --out; a second model there gets evaluation-2.md and so on. Data is prepared and divided as in
training, and classes are matched by name. Without --data or --dataset, it is the run's own data.

examples:
  nplayers evaluate run/model.h5
  nplayers evaluate run/model.h5 --dataset cifar10 --data data
  nplayers evaluate run/model.h5 --dataset folder --data new-photos --split all
"""

import argparse
from pathlib import Path

from nplayers.scoring.evaluation_report import report_evaluation

from .arguments import add_data_arguments, add_device_argument, given_source, load_program, positive
from .hints import next_step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("model", type=Path, metavar="MODEL.h5", help="an artifact")
    add_data_arguments(parser)
    parser.add_argument(
        "--split",
        choices=("train", "val", "test", "all"),
        help="(default: test, or else val; all of a folder that is itself named for a split)",
    )
    parser.add_argument(
        "--out", type=Path, default="evaluation", metavar="DIR", help="(default: evaluation)"
    )
    parser.add_argument(
        "--batch-size", type=positive, default=128, metavar="N", help="(default: 128)"
    )
    add_device_argument(parser, artifacts=True)


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    program = load_program(args.model, args)
    report_evaluation(program, args.model, given_source(args), args.out, args.batch_size)
    print(next_step(program, args.model))
