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
import importlib.util
import math
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from nplayers.artifact import Program
from nplayers.artifact.info import ModelInfo
from nplayers.autograd.backend import Shape
from nplayers.datasets import TASKS
from nplayers.datasets.images.preprocessing import describe_preprocessing, is_picture
from nplayers.datasets.paths import read_lines
from nplayers.files import check_replaceable, printable
from nplayers.folding import STRATEGIES, fold
from nplayers.layers import Flatten, Sequential
from nplayers.onnx import Imported, from_onnx
from nplayers.onnx.checking import RuntimeRefusal, compare_with_runtime
from nplayers.onnx.network import PictureInput
from nplayers.training import read_checkpoint
from nplayers.training.checkpoint import load_model

from .arguments import check_suffix, name_outputs, positive

_OPTIONS = ("strategy", "tolerance", "batch_size", "max_memory")

_PICTURE_FLAGS = ("pixels", "mean", "std", "channels_last")
_BGR = ("image.bitmappixelformat", "bgr8")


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


def add_onnx_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that only an ONNX file takes."""
    add = parser.add_argument_group("for an ONNX file").add_argument
    add(
        "--pixels",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="the values that the file expects for black and white, such as 0 255 or -1 1; the "
        "artifact then takes pictures, uint8, or floats from 0 to 1",
    )
    add("--mean", type=float, nargs="+", metavar="X", help="to subtract then, from each channel")
    add("--std", type=float, nargs="+", metavar="X", help="to divide each channel by after that")
    add(
        "--channels-last",
        action="store_true",
        help="the file takes (H, W, C); the artifact takes (C, H, W), as pictures are read",
    )
    add("--classes", type=Path, metavar="FILE", help="the outputs' names, one on each line")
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
        help="take a free batch size to be 1, for a file that moves its batch axis",
    )
    add("--no-check", action="store_true", help="do not compare with ONNX Runtime")


def given_onnx_flags(args: argparse.Namespace) -> list[str]:
    """Those of the flags that the command line has."""
    names = (*_PICTURE_FLAGS, "classes", "task", "output", "per_sample", "no_check")
    return [f"--{name.replace('_', '-')}" for name in names if getattr(args, name)]


def convert(args: argparse.Namespace, options: dict[str, Any]) -> Program:
    """The program for the ONNX file that `args` name. `options` go to `fold`."""
    if args.model:
        raise ValueError("--model is for a checkpoint: an ONNX file describes its own network")
    check_replaceable(args.out, "artifact")
    model = from_onnx(
        args.checkpoint, args.input_shape, output=args.output, per_sample=args.per_sample
    )
    given = {name: value for name in _PICTURE_FLAGS if (value := getattr(args, name))}
    has_bgr = any((key.lower(), value.lower()) == _BGR for key, value in model.metadata.items())
    front = PictureInput(model.input_shape, **given, bgr=has_bgr and bool(args.pixels))
    shape, outputs = front.input_shape, model.output_shape(model.input_shape)
    if args.pixels and front.hint:
        raise ValueError(f"--pixels is for images, and these have the shape {shape}{front.hint}")
    is_vector = len(outputs) > 1 and math.prod(outputs) in outputs
    flatten = [Flatten()] if (args.pixels or args.classes) and is_vector else []
    whole = Sequential(front.to(dtype=model.dtype), model, *flatten)
    whole.trained_on = info = _described(model, shape, math.prod(outputs), args)
    program = fold(whole, shape, classes=info.classes or None, **options)
    if info.guessed_scale and (front.hint or is_picture(shape)):
        last = " and --channels-last" if front.hint else ""
        print(f"It takes floats as the file does. For pictures, add --pixels BLACK WHITE{last}.")
    if not args.no_check:
        _check(program, front, args)
    return program


def _described(model: Imported, shape: Shape, outputs: int, args: argparse.Namespace) -> ModelInfo:
    """What the file says of itself, with what the flags say."""
    info = ModelInfo.of(model)
    classes, task = (
        read_lines(args.classes) if args.classes else info.classes,
        args.task or info.task,
    )
    if outputs == 1 and args.task == "classification":
        classes = classes or ["0", "1"]
    described = ModelInfo(task, classes, guessed_scale=not args.pixels)
    if args.pixels:
        resize = (info.preprocessing or {}).get("resize", "crop")
        steps = describe_preprocessing(shape, resize) if is_picture(shape) else None
        return replace(described, preprocessing=steps, low=0.0, high=1.0)
    is_unchanged = not any(getattr(args, name) for name in _PICTURE_FLAGS)
    return replace(info, task=task, classes=classes) if is_unchanged else described


def _check(program: Program, front: PictureInput, args: argparse.Namespace) -> None:
    path = args.checkpoint
    if importlib.util.find_spec("onnxruntime") is None:
        print("not checked against ONNX Runtime: pip install onnxruntime for that")
        return
    try:
        difference = compare_with_runtime(program, path, front, args.output, args.per_sample)
    except RuntimeRefusal as error:
        warnings.warn(f"not checked, since ONNX Runtime cannot run {path}: {error}", stacklevel=2)
        return
    if not difference.acceptable:
        raise ValueError(
            f"the converted model differs from ONNX Runtime by {difference}, so it was not saved; "
            "--no-check saves it anyway"
        )
    print(f"largest difference from ONNX Runtime on random inputs: {difference}")
