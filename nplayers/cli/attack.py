"""Attack checkpoints with FGSM and PGD, and report accuracy against ε.

Each model is attacked with its own gradients (white-box), and with --source also by transfer
(black-box). An artifact, such as a quantized one, has no gradients and so needs --source. Writes
attack.md, attack.json, attack.png and examples.png into --out.

examples:
  nplayers attack run/checkpoint.h5 --limit 1000 --epsilons 0 2/255 4/255 8/255
  nplayers attack a/checkpoint.h5 b/checkpoint.h5 --source c/checkpoint.h5 --dataset mnist
  nplayers attack small.h5 --source run/checkpoint.h5 --data photos
"""

import argparse
from fractions import Fraction
from pathlib import Path

from nplayers.robustness.attack_report import report_attacks

from .arguments import add_comparison_arguments, add_device_argument, given_source, positive
from .hints import after_attack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("checkpoints", nargs="+", type=Path, metavar="CHECKPOINT.h5")
    parser.add_argument(
        "--epsilons",
        nargs="+",
        type=_epsilon,
        default=[0, 0.01, 0.03, 0.1, 0.3],
        metavar="EPSILON",
        help="the most that a pixel in 0 to 1 may change, such as 0.1 or 8/255 "
        "(default: 0 0.01 0.03 0.1 0.3)",
    )
    parser.add_argument(
        "--attacks",
        nargs="+",
        choices=("fgsm", "pgd"),
        default=["fgsm", "pgd"],
        help="(default: both)",
    )
    parser.add_argument("--steps", type=positive, default=20, help="PGD's iterations (default: 20)")
    parser.add_argument(
        "--source",
        type=Path,
        metavar="CHECKPOINT.h5",
        help="also attack with the images that this model's gradients give",
    )
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="FILE.py:FUNCTION",
        help="for a checkpoint with your own layers, the --model that it was trained with; "
        "may be repeated",
    )
    add_comparison_arguments(parser, out="attack")
    add_device_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    report_attacks(
        args.checkpoints,
        given_source(args),
        args.out,
        epsilons=args.epsilons,
        attacks=args.attacks,
        steps=args.steps,
        surrogate=args.source,
        builders=args.model,
        limit=args.limit,
        seed=args.seed,
        batch_size=args.batch_size,
        device=args.device,
        progress=not args.quiet,
    )
    print(after_attack(args.checkpoints[0]))


def _epsilon(text: str) -> float:
    try:
        value = Fraction(text)
    except (ValueError, ZeroDivisionError):
        value = None
    if value is None or not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"expected 0 to 1, such as 0.1 or 8/255, not {text!r}")
    return float(value)
