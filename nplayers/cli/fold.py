"""Fold a checkpoint or an ONNX file into an artifact.

`nplayers train` already does this with the defaults. Use this command for a run that was cut short,
to fold in another way, or to convert a model from elsewhere. A conversion is checked against ONNX
Runtime, where that is installed.

examples:
  nplayers fold run/checkpoint.h5 model.h5
  nplayers fold run/checkpoint.h5 single.h5 --batch-size 1
  nplayers fold run/checkpoint.h5 exact.h5 --strategy collapse --tolerance 0 --max-memory 8G
  nplayers fold keras.onnx model.h5 --pixels 0 255 --channels-last --classes names.txt
"""

import argparse
import math
import re
from pathlib import Path
from typing import Any

from nplayers.artifact import Program
from nplayers.files import check_replaceable, printable
from nplayers.folding import STRATEGIES, fold
from nplayers.training import read_checkpoint

from .arguments_cli import load_model, name_outputs, positive
from .converting import add_onnx_arguments, convert, given_onnx_flags
from .suffixes import check_suffix

_OPTIONS = ("strategy", "tolerance", "batch_size", "max_memory")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT.h5|MODEL.onnx", help="what to fold")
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
    add(
        "--input-shape",
        type=positive,
        nargs="+",
        metavar="N",
        help="one sample's sizes, in the file's own order, where it leaves some free",
    )
    add_onnx_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    is_onnx = args.checkpoint.suffix.lower() == ".onnx"
    if args.out.exists() and args.out.samefile(args.checkpoint):
        source = "ONNX file" if is_onnx else "checkpoint"
        raise FileExistsError(f"{args.out} is the {source}: give the artifact another name")
    check_suffix(
        args.out,
        [".h5", ".hdf5", ".hdf"],
        "fold writes an artifact (.h5), which export turns into ONNX or C",
    )
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    program = convert(args, options) if is_onnx else _fold_checkpoint(args, options)
    program.save(args.out)
    print(program.summary())
    print(f"saved {printable(args.out)} ({args.out.stat().st_size:,} bytes)")


def _fold_checkpoint(args: argparse.Namespace, options: dict[str, Any]) -> Program:
    if flags := given_onnx_flags(args):
        raise ValueError(f"{flags[0]} is for an .onnx file, and {args.checkpoint} is none")
    checkpoint = read_checkpoint(args.checkpoint)
    check_replaceable(args.out, "artifact")
    shape = checkpoint.input_shape or tuple(args.input_shape or ())
    if not shape:
        raise ValueError(f"{args.checkpoint} does not say what it takes: give --input-shape")
    if args.input_shape and tuple(args.input_shape) != shape:
        raise ValueError(f"{args.checkpoint} was trained on {shape}, so it takes no --input-shape")
    model = load_model(args.checkpoint, args.model)
    try:
        outputs = model.output_shape(shape)
        is_named = checkpoint.classes and len(outputs) <= 1
        classes = name_outputs(checkpoint.classes, math.prod(outputs)) if is_named else None
        preprocessing = checkpoint.preprocessing
        return fold(model, shape, classes=classes, preprocessing=preprocessing, **options)
    except TypeError as error:  # A forward that cannot be traced.
        raise ValueError(f"cannot fold {args.checkpoint}: {error}") from error


def _bytes(text: str) -> int:
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(I?)B?", text.upper())):
        raise argparse.ArgumentTypeError(f"expected a size such as 500M or 8G, not {text!r}")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** ["", *"KMGT"].index(size[2]))
