"""The samples on which a command scores one trained model, or compares several."""

import argparse
from collections.abc import Iterable, Mapping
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
from nplayers.datasets.dataset import Trained
from nplayers.datasets.paths import SPLIT_NAMES
from nplayers.datasets.statistics import repeats_by_chance, sample_hashes, warn_of_copies
from nplayers.files import printable
from nplayers.reports import relative
from nplayers.training import Checkpoint, read_checkpoint
from nplayers.training.fingerprints import trained_on_already
from nplayers.training.run import CHECKPOINT
from nplayers.training.settings import DATA_OPTIONS

from .arguments import add_data_arguments, given_options, positive

# The options of a model's training run that hold again when the same reader is scored.
_INHERITED = [name for name, option in DATA_OPTIONS.items() if option.inherited]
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
        return datasets.load(
            args.dataset, args.data, split, **options | given_options(args, DATA_OPTIONS)
        )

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
