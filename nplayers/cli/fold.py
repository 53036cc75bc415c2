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
import re
from pathlib import Path

from nplayers.datasets.targets import TASKS
from nplayers.files import printable
from nplayers.folding.pipeline import STRATEGIES
from nplayers.onnx.converting import convert_onnx
from nplayers.training.network import fold_checkpoint

from .arguments import check_suffix, positive
from .hints import next_step

_OPTIONS = ("strategy", "tolerance", "batch_size", "max_memory")

_ONNX_OPTIONS = (
    "pixels",
    "mean",
    "std",
    "channels_last",
    "classes",
    "task",
    "output",
    "per_sample",
)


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
    add(
        "--tolerance", type=float, metavar="X", help="fraction of Q to drop at most (default: 1e-4)"
    )
    add(
        "--batch-size",
        type=positive,
        metavar="N",
        help="the batch size that auto optimizes for (default: 64)",
    )
    add(
        "--max-memory",
        type=_bytes,
        metavar="SIZE",
        help="the most that folding may use, such as 500M or 8G",
    )
    add("--model", metavar="FILE.py:FUNCTION", help="what built it, if it has layers of your own")
    add(
        "--input-shape",
        type=positive,
        nargs="+",
        metavar="N",
        help="one sample's sizes, in the file's own order, where some are dynamic",
    )
    _add_onnx_arguments(parser)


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
    for_onnx = {name: value for name in _ONNX_OPTIONS if (value := getattr(args, name))}
    if is_onnx:
        if args.model:
            raise ValueError("--model is for a checkpoint: an ONNX file describes its own network")
        options |= for_onnx | {"check": not args.no_check}
        program = convert_onnx(args.checkpoint, args.out, args.input_shape, **options)
    elif for_onnx or args.no_check:
        flag = next(iter(for_onnx), "no_check").replace("_", "-")
        raise ValueError(f"--{flag} is for an .onnx file, and {args.checkpoint} is none")
    else:
        program = fold_checkpoint(
            args.checkpoint, args.out, args.input_shape, args.model, **options
        )
    print(program.summary())
    print(f"saved {printable(args.out)} ({args.out.stat().st_size:,} bytes)")
    print(next_step(program, args.out))


def _bytes(text: str) -> int:
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(I?)B?", text.upper())):
        raise argparse.ArgumentTypeError(f"expected a size such as 500M or 8G, not {text!r}")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** ["", *"KMGT"].index(size[2]))


def _add_onnx_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that only an ONNX file takes."""
    add = parser.add_argument_group("for an ONNX file").add_argument
    add(
        "--pixels",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="the values that the file expects for black and white, such as 0 255 or -1 1; the "
        "artifact then takes images, uint8, or floats from 0 to 1",
    )
    add("--mean", type=float, nargs="+", metavar="X", help="each channel's mean, to subtract next")
    add("--std", type=float, nargs="+", metavar="X", help="each channel's standard deviation")
    add(
        "--channels-last",
        action="store_true",
        help="the file takes (H, W, C); the artifact takes (C, H, W), as images are read",
    )
    add("--classes", type=Path, metavar="FILE", help="the outputs' names, one per line")
    add(
        "--task",
        choices=TASKS,
        help="what the outputs are (default: regression for one output, multilabel after a "
        "sigmoid, or else classification)",
    )
    add("--output", metavar="NAME", help="which output to keep, or which inner value")
    add(
        "--per-sample",
        action="store_true",
        help="take a dynamic batch size to be 1, for a file that moves its batch axis",
    )
    add("--no-check", action="store_true", help="do not compare with ONNX Runtime")
