"""Arguments that several commands share: the device, the model, and types of values."""

import argparse
import ast
import os
from pathlib import Path
from typing import Any

from nplayers.artifact import Program, load
from nplayers.kernels.engine import ENGINES, get_engine
from nplayers.layers import Module
from nplayers.training import load_checkpoint, read_checkpoint
from nplayers.training.building import rebuild_model


def add_device_argument(parser: argparse.ArgumentParser, artifacts: bool = False) -> None:
    """Add --device and --engine. A command that runs `artifacts` opens them by `load_program`."""
    parser.set_defaults(runs_artifacts=artifacts)
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda", "auto"),
        default="cpu",
        help="where to compute; auto takes a GPU if there is one (default: cpu)",
    )
    meaning = "c compiles the model first" if artifacts else "auto trains in C if it can be built"
    parser.add_argument(
        "--engine",
        choices=ENGINES,
        help=f"{meaning} (default: NPLAYERS_ENGINE, or else auto)",
    )


def load_program(path: Path, args: argparse.Namespace) -> Program:
    """An artifact on the chosen device; on the CPU, compiled if the engine is c."""
    program = load(path, device=args.device)
    compiled = (args.engine or get_engine()) == "c" and program.device == "cpu"
    return program.compile() if compiled else program


def load_model(checkpoint: str | os.PathLike[str], model: str | None = None) -> Module:
    """A checkpoint's model, in evaluation mode.

    `model` is the `file.py:function` that it was trained from. It is needed only for a user's own
    layers, since a checkpoint holds no code and never causes any to run.
    """
    if model is None:
        return load_checkpoint(checkpoint)
    return load_checkpoint(checkpoint, rebuild_model(model, read_checkpoint(checkpoint)))


def name_outputs(classes: list[str], outputs: int) -> list[str]:
    """`classes`, then numbers: the data may know of fewer classes than a model has outputs."""
    return classes + [str(number) for number in range(len(classes), outputs)]


def positive(text: str) -> int:
    """An argument type: a whole number, 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def key_value(text: str) -> tuple[str, Any]:
    """An argument type: KEY=VALUE, where the value is a Python literal, true, false or text."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    try:
        parsed = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        parsed = value
    return key.replace("-", "_"), parsed
