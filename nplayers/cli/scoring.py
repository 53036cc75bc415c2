"""The samples on which a command scores a trained model."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nplayers import datasets
from nplayers.artifact import Program
from nplayers.artifact.hdf5 import ArtifactError
from nplayers.artifact.info import ModelInfo
from nplayers.autograd.backend import notify
from nplayers.datasets import Dataset, MissingSplit
from nplayers.datasets.catalogue import OWN_DATA
from nplayers.datasets.names import SPLIT_NAMES
from nplayers.datasets.statistics import repeats_by_chance, sample_hashes, warn_of_copies
from nplayers.datasets.trained import Trained
from nplayers.files import printable
from nplayers.training import Checkpoint, read_checkpoint
from nplayers.training.fingerprints import trained_on_already
from nplayers.training.run import CHECKPOINT

from .arguments import data_options

# The options of a model's training run that hold again when the same reader is scored.
_INHERITED = ("labels", "test_size", "white")
# Fewer unknown training samples than this fraction are within the estimate's own error.
_FLATTERING_FRACTION = 0.1


def load_split(
    args: argparse.Namespace, like: Trained, path: Path, others: Iterable[tuple[Trained, Path]] = ()
) -> tuple[str, Dataset]:
    """The split to score and its data: `args.split`, or else test, or else val.

    `like` is the model in the file `path`. If that lies in its run's folder, the data is divided as
    it was for training, and training samples are left out of a held-out split. So are those of
    the `others`, which are more models with their files.
    """
    task = ModelInfo.of(like).task
    if isinstance(like, Program):
        task, like = like.trained_on.task_for(like.output_shape), _run_of(like, path) or like
    record = ModelInfo.of(like)
    if args.dataset is None and args.data:
        args.dataset = datasets.detect(args.data, record.dataset)
    if args.dataset is None:
        raise ValueError("say which data to use, with --data PATH or --dataset NAME")
    inherited = record.options if record.dataset == args.dataset else {}
    options = {key: inherited[key] for key in _INHERITED if key in inherited}
    if record.dataset == "folder" and "target" in inherited:  # A table's schema has its own.
        options["target"] = inherited["target"]
    if task not in (None, "classification"):
        options["task"] = task
    split, data = _find_split(args, options | {"like": like})
    is_official = args.dataset not in OWN_DATA and record.dataset in (None, args.dataset)
    if args.split in ("train", "all") or is_official:
        return split, data
    for other, file in others:
        run = _run_of(other, file) if isinstance(other, Program) else other
        if (theirs := ModelInfo.of(run or other)).sketch:
            data = _unseen(data, theirs)
    if record.sketch:
        return split, _unseen(data, record)
    if record.dtype is not None and args.test_size is None and "(held-out" in data.name:
        notify(
            f"{printable(path.name)} is not in its run's folder, so the default fifth is scored: "
            "give the run's --test-size if it had one, or --split all for new data"
        )
    return split, data


def _run_of(model: Program, path: Path) -> Checkpoint | None:
    """The checkpoint beside an artifact, if it describes the same training."""
    try:
        run = read_checkpoint(path.resolve().with_name(CHECKPOINT))
    except (OSError, ArtifactError):
        return None
    ours, theirs = model.trained_on.shipped(), run.trained_on.shipped()
    same = ("task", "names", "input_shape", "dtype", "preprocessing", "range")
    return run if all(getattr(ours, key) == getattr(theirs, key) for key in same) else None


def _unseen(data: Dataset, record: ModelInfo) -> Dataset:
    """`data` without the model's training samples, unless equal samples come by chance."""
    if repeats_by_chance(data, len(record.sketch) // 16):
        return data
    known, unknown = trained_on_already(data, record)
    if known.all() and 2 * len(np.unique(sample_hashes(data))) <= len(data):
        warn_of_copies("these samples")
        return data
    if known.all() or unknown >= _FLATTERING_FRACTION:
        fraction = known.mean() + unknown * (1 - known.mean())
        raise ValueError(
            f"about {fraction:.0%} of these samples were among the model's training samples, so "
            "they are not held-out data: --split all scores them all the same"
        )
    if known.any():
        notify(f"left out {known.sum():,} of {len(data):,} samples, which the model was trained on")
    return data.subset(~known)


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
