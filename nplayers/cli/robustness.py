"""Score artifacts on common corruptions: errors, mCE and relative mCE.

The 19 corruptions of CIFAR-10-C are generated from any image data set, or read from the official
files. Only scores on those compare with published ones. Writes robustness.md, robustness.json and
robustness.png into --out.

examples:
  nplayers robustness run/model.h5 --limit 1000
  nplayers robustness relu/model.h5 respro/model.h5 --dataset shapes
  nplayers robustness run/model.h5 --baseline lenet/model.h5 --data data --official CIFAR-10-C
"""

import argparse
from pathlib import Path

from nplayers.datasets import CORRUPTIONS
from nplayers.reports import name_files
from nplayers.robustness.corruption_report import report_corruptions

from .arguments import add_comparison_arguments, add_device_argument, given_source, load_program
from .hints import after_robustness

_GROUPS = {"15": CORRUPTIONS[:15], "19": CORRUPTIONS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("artifacts", nargs="+", type=Path, metavar="MODEL.h5")
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="MODEL.h5",
        help="the model that mCE is measured against (default: the first, if there are several)",
    )
    parser.add_argument(
        "--corruptions",
        nargs="+",
        choices=[*_GROUPS, *CORRUPTIONS],
        metavar="NAME",
        help=f"15 for the benchmark without its extras, or any of {', '.join(CORRUPTIONS)} "
        "(default: all)",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--official",
        metavar="PATH",
        help="the CIFAR-10-C folder or archive to read, instead of generating the corruptions",
    )
    source.add_argument(
        "--frost",
        nargs="+",
        default=(),
        metavar="PHOTO",
        help="photographs of frost (default: a generated texture)",
    )
    add_comparison_arguments(parser, out="robustness")
    add_device_argument(parser, artifacts=True)


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    files = name_files(([args.baseline] if args.baseline else []) + args.artifacts)
    baseline = next(iter(files)) if args.baseline or len(files) > 1 else None
    programs = {name: load_program(path, args) for name, path in files.items()}
    corruptions = args.corruptions and [c for g in args.corruptions for c in _GROUPS.get(g, [g])]
    report_corruptions(
        programs,
        files,
        given_source(args),
        args.out,
        baseline=baseline,
        corruptions=corruptions,
        official=args.official,
        frost=args.frost,
        limit=args.limit,
        seed=args.seed,
        batch_size=args.batch_size,
        progress=not args.quiet,
    )
    last = list(files)[-1]
    print(after_robustness(programs[last], files[last]))
