"""Search for the best optimizer, learning rate and batch size.

A Bayesian search with Hyperband stopping, judged on the validation set. Run the same command again
to resume it, or several times at once to share the work. It ends by printing the best run's
`nplayers train` command. --epochs is the longest trial: by default, --min-epochs × η².

example:
  nplayers sweep --model lenet-cl --dataset shapes --trials 12 --min-epochs 1 --out sweep
"""

import argparse
from pathlib import Path

from nplayers.files import printable
from nplayers.reports import command_line
from nplayers.training import Search, run_sweep
from nplayers.training.metrics.scores import worded
from nplayers.training.optimizers import OPTIMIZERS
from nplayers.training.report import Progress
from nplayers.training.run import new_settings
from nplayers.training.settings import OPTIONS

from .arguments import add_run_arguments, given_settings, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("--out", type=Path, default="sweep", metavar="DIR", help="(default: sweep)")
    group, default = parser.add_argument_group("search"), "(default: %(default)s)"
    group.add_argument(
        "--trials", type=positive, default=40, metavar="N", help=f"over all workers {default}"
    )
    group.add_argument(
        "--optimizers", nargs="+", choices=OPTIMIZERS, default=Search.optimizers, help=default
    )
    group.add_argument(
        "--lr-range",
        nargs=2,
        type=float,
        default=Search.lr_range,
        metavar=("LOW", "HIGH"),
        help=default,
    )
    group.add_argument(
        "--batch-sizes",
        nargs="+",
        type=positive,
        default=Search.batch_sizes,
        metavar="N",
        help=default,
    )
    group.add_argument(
        "--min-epochs",
        type=positive,
        default=Search.min_epochs,
        metavar="N",
        help=f"before a trial may be stopped {default}",
    )
    group.add_argument(
        "--reduction-factor",
        "--eta",
        type=positive,
        default=Search.reduction_factor,
        metavar="N",
        help=f"Hyperband's η: one trial in N passes each comparison {default}",
    )
    group.add_argument(
        "--storage", metavar="URL", help="a database that workers share (default: OUT/study.db)"
    )
    group.add_argument(
        "--study", default="sweep", metavar="NAME", help=f"in the database {default}"
    )
    add_run_arguments(parser, {name: each for name, each in OPTIONS.items() if each.in_sweep})


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    low, high = args.lr_range
    search = Search(
        args.optimizers, (low, high), args.batch_sizes, args.min_epochs, args.reduction_factor
    )
    given = given_settings(args)
    given.setdefault("epochs", search.min_epochs * search.reduction_factor**2)
    best = run_sweep(
        new_settings(given, Progress(not args.quiet)),
        args.out,
        search,
        trials=args.trials,
        storage=args.storage,
        study=args.study,
        device=args.device,
        threads=args.threads,
        progress=not args.quiet,
    )
    score = "" if best.metric is None else f", validation {worded(*best.metric)}"
    print(printable(f"best: {best.folder}{score}. To repeat it:"))
    device = [] if args.device == "cpu" else ["--device", args.device]
    engine = ["--engine", args.engine] if args.engine else []
    out = ["--out", str(args.out / "best")]
    command = ["nplayers", "train", *best.settings.flags(), *device, *engine, *out]
    print(printable(command_line(command)))
