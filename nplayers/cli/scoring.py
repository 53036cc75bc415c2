"""The samples on which a command scores a trained model."""

import argparse
import warnings
from pathlib import Path
from typing import Any

from nplayers import datasets
from nplayers.datasets import Dataset, MissingSplit
from nplayers.datasets.names import SPLIT_NAMES
from nplayers.datasets.trained import Trained
from nplayers.runtime.info import ModelInfo
from nplayers.training.fingerprints import share_trained_on

from .data import data_options

# The options of a model's training run that hold again when the same reader is scored.
_INHERITED = ("labels", "test_size", "white")
# A smaller share of training samples may be rows that a table happens to repeat.
_FLATTERING_SHARE = 0.1


def load_split(args: argparse.Namespace, like: Trained) -> tuple[str, Dataset]:
    """The split to score and its data: `args.split`, or else test, or else val.

    The data is divided as it was for `like`'s training, with a warning if that saw the samples.
    """
    record = ModelInfo.of(like) or ModelInfo()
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
