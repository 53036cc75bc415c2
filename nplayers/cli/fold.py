"""Fold a checkpoint into an artifact.

`nplayers train` already does this with the defaults. Use this command for a run that was cut short,
or to fold in another way.

examples:
  nplayers fold run/checkpoint.h5 model.h5
  nplayers fold run/checkpoint.h5 single.h5 --batch-size 1
  nplayers fold run/checkpoint.h5 exact.h5 --strategy collapse --tolerance 0 --max-memory 8G
"""

import argparse
import math
import re
from pathlib import Path

from nplayers.folding import STRATEGIES, fold
from nplayers.training import read_checkpoint

from .arguments import load_model, name_outputs, positive

_OPTIONS = ("strategy", "tolerance", "batch_size", "max_memory")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT.h5", help="from nplayers train, or from fit")
    add("out", type=Path, metavar="MODEL.h5", help="the artifact to write")
    add(
        "--strategy",
        choices=STRATEGIES,
        help="how ReSPro blocks run; auto (default) takes the cheaper way for each",
    )
    add("--tolerance", type=float, metavar="X", help="share of Q to drop at most (default: 1e-4)")
    add("--batch-size", type=positive, metavar="N", help="what auto plans for (default: 64)")
    add("--max-memory", type=_bytes, metavar="SIZE", help="for folding, such as 500M or 8G")
    add("--model", metavar="FILE.py:FUNCTION", help="what built it, if it has layers of your own")


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    checkpoint = read_checkpoint(args.checkpoint)
    if args.out.exists() and args.out.samefile(args.checkpoint):
        raise FileExistsError(f"{args.out} is the checkpoint: give the artifact another name")
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    model = load_model(args.checkpoint, args.model)
    try:
        outputs = math.prod(model.output_shape(checkpoint.input_shape))
        program = fold(
            model,
            checkpoint.input_shape,
            classes=name_outputs(checkpoint.classes, outputs),
            preprocessing=checkpoint.preprocessing,
            **options,
        )
    except TypeError as error:  # A layer without lower().
        raise ValueError(f"cannot fold {args.checkpoint}: {error}") from error
    program.save(args.out)
    print(program.summary())
    print(f"saved {args.out} ({args.out.stat().st_size:,} bytes)")


def _bytes(text: str) -> int:
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(I?)B?", text.upper())):
        raise argparse.ArgumentTypeError(f"expected a size such as 500M or 8G, not {text!r}")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** ["", *"KMGT"].index(size[2]))
