"""The flags that name a data set."""

import argparse
from typing import Any

from nplayers import datasets

from .arguments_cli import positive

_DATA_OPTIONS = (
    *("image_size", "channels", "resize", "white", "labels", "test_size", "skip_unreadable"),
    *("task", "target", "ignore", "window", "hop", "encoding", "sheet", "decimal"),
)


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --dataset, --data and the readers' options, which `load_split` reads."""
    group = parser.add_argument_group("data")
    group.add_argument(
        "--dataset",
        choices=datasets.NAMES,
        metavar="NAME",
        help=f"{', '.join(datasets.NAMES)} (default: what --data holds); shapes is generated",
    )
    group.add_argument(
        "--data",
        metavar="PATH",
        help="the data's file, folder or archive (default: a published set is downloaded)",
    )
    group.add_argument(
        "--image-size", type=_image_size, metavar="N|HxW", help="resize images to N×N or H×W"
    )
    group.add_argument("--channels", type=int, choices=(1, 3), help="make images grey or colour")
    group.add_argument(
        "--resize", choices=("crop", "pad", "stretch"), help="how to change an image's proportions"
    )
    group.add_argument(
        "--white",
        type=float,
        metavar="VALUE",
        help="what stands for white in 16- and 32-bit images",
    )
    group.add_argument(
        "--labels",
        choices=("fine", "coarse", "folders"),
        help="CIFAR-100's 100 or 20 classes; or for images, their folders' names, despite a table",
    )
    group.add_argument(
        "--test-size",
        type=float,
        metavar="SHARE",
        help="of a folder, npz or table without splits, to hold out for testing (default: 0.2)",
    )
    group.add_argument(
        "--skip-unreadable",
        action="store_true",
        default=None,
        help="leave out and count the images that cannot be read",
    )
    group.add_argument(
        "--task",
        choices=datasets.TASKS,
        help="one class a sample, several labels, or quantities (default: what the data says)",
    )
    tables = parser.add_argument_group("tables")
    for flag, meaning in (("--target", "to predict"), ("--ignore", "that are not inputs")):
        tables.add_argument(
            flag, nargs="+", action="extend", metavar="COLUMN", help=f"the columns {meaning}"
        )
    tables.add_argument(
        "--window",
        type=positive,
        metavar="STEPS",
        help="cut a recording into samples of this length",
    )
    tables.add_argument("--hop", type=positive, metavar="STEPS", help="from one window to the next")
    add_table_arguments(tables)


def add_table_arguments(group: argparse._ArgumentGroup) -> None:
    """Add the flags that say how a table's file is written."""
    group.add_argument(
        "--encoding", metavar="NAME", help="of text, such as cp1252 (default: UTF-8)"
    )
    group.add_argument("--sheet", metavar="NAME", help="of an .xlsx file")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="a point or a comma")


def data_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `datasets.load` that the command line gives."""
    return {key: getattr(args, key) for key in _DATA_OPTIONS if getattr(args, key) is not None}


def _image_size(text: str) -> int | tuple[int, int]:
    height, cross, width = text.lower().partition("x")
    return (positive(height), positive(width)) if cross else positive(text)
