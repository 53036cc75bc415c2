"""The part of `nplayers fold` that converts an ONNX file."""

import argparse
import importlib.util
import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from nplayers.artifact import Program
from nplayers.artifact.info import ModelInfo
from nplayers.autograd.backend import Shape
from nplayers.datasets import TASKS
from nplayers.datasets.images.framing import describe_preprocessing, is_picture
from nplayers.datasets.text import read_lines
from nplayers.files import check_replaceable
from nplayers.folding import fold
from nplayers.layers import Flatten, Sequential
from nplayers.onnx import Imported, from_onnx
from nplayers.onnx.checking import RuntimeRefusal, compare_with_runtime
from nplayers.onnx.pictures import PictureInput

_PICTURE_FLAGS = ("pixels", "mean", "std", "channels_last")
_BGR = ("image.bitmappixelformat", "bgr8")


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
