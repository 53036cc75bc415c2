"""Arguments that several commands share, and what they load."""

import argparse
import ast
import os
from typing import Any

from nplayers import datasets
from nplayers.layers import Module
from nplayers.training import load_checkpoint, read_checkpoint
from nplayers.training.building import rebuild_model


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --dataset, --data, --image-size and --data-option, which `load_data` reads."""
    group = parser.add_argument_group("data")
    group.add_argument(
        "--dataset",
        metavar="NAME",
        help="cifar10, cifar100, mnist, fashion-mnist, tiny-imagenet, folder (one folder a "
        "class), npz, or shapes (generated)",
    )
    group.add_argument(
        "--data",
        metavar="PATH",
        help="the data's folder, its parent or its archive (default: downloaded to a cache)",
    )
    group.add_argument(
        "--image-size", type=positive, metavar="N", help="resize the images to N×N pixels"
    )
    group.add_argument(
        "--data-option",
        type=key_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of datasets.load; may be repeated",
    )


def data_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `datasets.load` that the command line gives."""
    size = {} if args.image_size is None else {"image_size": args.image_size}
    return size | dict(args.data_option)


def load_data(args: argparse.Namespace, split: str) -> datasets.Dataset:
    """A split of the data set that the arguments of `add_data_arguments` name."""
    if args.dataset is None:
        raise ValueError("say which data to use, with --dataset NAME and perhaps --data PATH")
    return datasets.load(args.dataset, root=args.data, split=split, **data_options(args))


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    """Add --device, for `resolve_device`."""
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda", "auto"),
        default="cpu",
        help="where to compute; auto takes a GPU if there is one (default: cpu)",
    )


def load_model(checkpoint: str | os.PathLike[str], model: str | None = None) -> Module:
    """A checkpoint's model, in evaluation mode.

    `model` is the `file.py:function` that it was trained from. It is needed only for a user's own
    layers, since a checkpoint holds no code and never causes any to run.
    """
    if model is None:
        return load_checkpoint(checkpoint)
    return load_checkpoint(checkpoint, rebuild_model(model, read_checkpoint(checkpoint)))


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
