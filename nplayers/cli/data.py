"""The flags that name a data set, and the split that they give."""

import argparse
import warnings
from pathlib import Path
from typing import Any

from nplayers import datasets
from nplayers.datasets import Dataset, MissingSplit
from nplayers.datasets.names import SPLIT_NAMES
from nplayers.datasets.trained import Trained
from nplayers.runtime.provenance import TrainedOn
from nplayers.training.fingerprints import share_trained_on

from .arguments import positive

_DATA_OPTIONS = (
    *("image_size", "channels", "resize", "white", "labels", "test_size", "skip_unreadable"),
    *("task", "target", "ignore", "window", "hop", "encoding", "sheet", "decimal"),
)
# The options of a model's training run that hold again when the same reader is scored.
_INHERITED = ("labels", "test_size", "white")
# A smaller share of training samples may be rows that a table happens to repeat.
_FLATTERING_SHARE = 0.1


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --dataset, --data and the readers' options, which `load_split` reads."""
    group = parser.add_argument_group("data")
    group.add_argument(
        "--dataset",
        choices=datasets.NAMES,
        metavar="NAME",
        help=f"{', '.join(datasets.NAMES)}; folder has one folder a class, and shapes is generated",
    )
    group.add_argument(
        "--data",
        metavar="PATH",
        help="the data's folder, its parent or its archive (default: downloaded to a cache)",
    )
    group.add_argument(
        "--image-size", type=_image_size, metavar="N|HxW", help="resize the images to this size"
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
    group.add_argument("--labels", choices=("fine", "coarse"), help="CIFAR-100's 100 or 20 classes")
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


def load_split(args: argparse.Namespace, like: Trained) -> tuple[str, Dataset]:
    """The split to score and its data: `args.split`, or else test, or else val.

    The data is divided as it was for `like`'s training, with a warning if that saw the samples.
    """
    record = TrainedOn.of(like) or TrainedOn()
    if args.dataset is None and args.data and record.dataset in ("folder", "npz", "table"):
        args.dataset = record.dataset
    if args.dataset is None:
        raise ValueError("say which data to use, with --dataset NAME and perhaps --data PATH")
    inherited = record.options if record.dataset == args.dataset else {}
    options = {key: inherited[key] for key in _INHERITED if key in inherited}
    if record.dataset == "folder" and "target" in inherited:  # A table's schema has its own.
        options["target"] = inherited["target"]
    if record.task != "classification":
        options["task"] = record.task
    split, data = _find_split(args, options | {"like": like})
    if split != "train" and (share := share_trained_on(data, record)) >= _FLATTERING_SHARE:
        warnings.warn(
            f"about {share:.0%} of these samples were among the model's training samples, so the "
            "score is not that of held-out data",
            stacklevel=2,
        )
    return split, data


def _find_split(args: argparse.Namespace, options: dict[str, Any]) -> tuple[str, Dataset]:
    def load(split: str) -> Dataset:
        return datasets.load(args.dataset, args.data, split, **options | data_options(args))

    split = args.split
    if not split and args.dataset in ("folder", "npz") and args.data:
        split = "all" if Path(args.data).resolve().stem.lower() in SPLIT_NAMES else None
    if split:
        return split, load(split)
    # Where training held nothing out, there is no share to set apart now.
    whole = ["all"] if args.test_size is None and options.get("test_size") == 0 else []
    missing = []
    for split in ("test", "val", *whole):
        try:
            return split, load(split)
        except MissingSplit as error:
            missing.append(error)
    raise ValueError(f"{missing[0]}: --split all scores everything") from missing[0]


def _image_size(text: str) -> int | tuple[int, int]:
    height, cross, width = text.lower().partition("x")
    return (positive(height), positive(width)) if cross else positive(text)
