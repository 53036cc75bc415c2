"""What the commands that compare several models on one data set share."""

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from nplayers.datasets import Dataset
from nplayers.datasets.trained import Trained
from nplayers.reports import relative

from .arguments import add_data_arguments
from .arguments_cli import positive
from .scoring import load_split


def add_comparison_arguments(parser: argparse.ArgumentParser, out: str) -> None:
    """Add the flags for the data and the report, whose folder is `out` by default."""
    parser.add_argument("--out", type=Path, default=out, metavar="DIR", help=f"(default: {out})")
    parser.add_argument("--split", metavar="NAME", help="(default: test, or else val)")
    parser.add_argument("--limit", type=positive, metavar="N", help="use only N of the images")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    parser.add_argument("--batch-size", type=positive, default=128, metavar="N")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    add_data_arguments(parser)


def name_files(paths: Iterable[Path]) -> dict[str, Path]:
    """Short names for model files: the run's folder, or the file's stem, or else the whole path."""
    files = list({path.resolve(): path for path in paths}.values())
    names = [
        path.absolute().parent.name if path.stem in ("model", "checkpoint") else path.stem
        for path in files
    ]
    wholes = [relative(path) if path.is_relative_to(Path.cwd()) else str(path) for path in files]
    return {
        name if names.count(name) == 1 else whole: path
        for name, whole, path in zip(names, wholes, files, strict=True)
    }


def load_shared_data(
    args: argparse.Namespace, models: Mapping[str, Trained], files: Mapping[str, Path]
) -> Dataset:
    """The data that the arguments name, in the form that all of `models` take. Fills in --split."""
    (first, like), *others = models.items()
    for name, model in others:
        if tuple(model.input_shape) != tuple(like.input_shape):
            raise ValueError(
                f"{name} takes inputs of shape {tuple(model.input_shape)} and {first} of shape "
                f"{tuple(like.input_shape)}, so they cannot be shown the same images"
            )
        if model.classes and like.classes and model.classes != like.classes:
            raise ValueError(f"{name} and {first} have different classes")
    args.split, data = load_split(args, like, files[first], [(m, files[n]) for n, m in others])
    if args.limit is None or args.limit >= len(data):
        return data
    # The first images of a set that is sorted by class, as a folder is, would be of one class.
    if (np.diff(data.labels) >= 0).all():
        return data.subset(np.arange(args.limit) * len(data) // args.limit)
    return data.subset(slice(args.limit))
