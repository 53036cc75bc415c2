"""The samples that a saved model is scored on: its data's split, less its training samples."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nplayers import datasets
from nplayers.artifact import Program
from nplayers.artifact.hdf5 import ArtifactError
from nplayers.artifact.info import ModelInfo, signature_of
from nplayers.autograd.backend import notify
from nplayers.datasets import Dataset, MissingSplit
from nplayers.datasets.catalogue import OWN_DATA
from nplayers.datasets.dataset import Trained
from nplayers.datasets.paths import SPLIT_NAMES
from nplayers.datasets.splits import BY_POSITION, is_held_out
from nplayers.datasets.statistics import repeats_by_chance, sample_hashes, warn_of_copies
from nplayers.files import printable
from nplayers.options import DATA_OPTIONS
from nplayers.training.checkpoint import Checkpoint, read_checkpoint
from nplayers.training.fingerprints import trained_on_already
from nplayers.training.run_folder import CHECKPOINT

# The options of a model's training run that hold again when the same reader is scored.
_INHERITED = [name for name, option in DATA_OPTIONS.items() if option.inherited]
# Fewer unknown training samples than this fraction are within the estimate's own error.
_FLATTERING_FRACTION = 0.1


@dataclass(frozen=True)
class Source:
    """The data to score on, as `datasets.load` takes it. What is None is chosen by `load_split`."""

    dataset: str | None = None
    data: str | None = None
    split: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


def load_split(
    source: Source, like: Trained, path: Path, others: Iterable[tuple[Trained, Path]] = ()
) -> tuple[Source, Dataset]:
    """`source` with its reader and its split (by default test, or else val), and those samples.

    `like` is the model in the file `path`. If that lies in or beside its run's folder, the data is
    divided as it was for training, and training samples are left out of a held-out split. So are
    those of the `others`, which are more models with their files.
    """
    task = ModelInfo.of(like).task
    if isinstance(like, Program):
        task, like = like.trained_on.task_for(like.output_shape), _run_near(like, path) or like
    record = ModelInfo.of(like)
    dataset = source.dataset
    if dataset is None and source.data:
        dataset = datasets.detect(source.data, record.dataset)
    if dataset is None:
        raise ValueError("say which data to use, with --data PATH or --dataset NAME")
    inherited = record.options if record.dataset == dataset else {}
    options = {key: inherited[key] for key in _INHERITED if key in inherited}
    if dataset in ("folder", "audio") and "target" in inherited:  # A table's schema has its own.
        options["target"] = inherited["target"]
    # A record that has hashes, or no type, and does not say how it was split is of a release.
    is_old = record.split_by is None and (record.sketch or record.dtype is None)
    if dataset in OWN_DATA and (is_old or record.split_by == BY_POSITION):
        options["split_by"] = BY_POSITION
    elif source.split == "all":  # A new file need not have the column.
        options.pop("split_by", None)
    if task not in (None, "classification"):
        options["task"] = task
    if record.normal:
        options["normal"] = record.normal
    split, data = _find_split(dataset, source, options | {"like": like})
    found = replace(source, dataset=dataset, split=split)
    is_official = dataset not in OWN_DATA and record.dataset in (None, dataset)
    if source.split in ("train", "all") or is_official:
        return found, data
    for other, file in others:
        run = _run_near(other, file) if isinstance(other, Program) else other
        if (theirs := ModelInfo.of(run or other)).sketch:
            data = _unseen(data, theirs)
    if record.sketch:
        return found, _unseen(data, record)
    if record.dtype is not None and "test_size" not in source.options and is_held_out(data):
        notify(
            f"{printable(path.name)} is not in its run's folder, so the default fifth is scored: "
            "give the run's --test-size and --split-by if it had any, or --split all for new data"
        )
    return found, data


def load_shared_data(
    source: Source, models: Mapping[str, Trained], files: Mapping[str, Path], limit: int | None
) -> tuple[Source, Dataset]:
    """`load_split` for several models, which must take the same inputs. Keeps `limit` samples."""
    (first, like), *others = models.items()
    for name, model in others:
        if tuple(model.input_shape) != tuple(like.input_shape):
            raise ValueError(
                f"{name} takes inputs of shape {tuple(model.input_shape)} and {first} of shape "
                f"{tuple(like.input_shape)}, so they cannot be shown the same images"
            )
        if model.classes and like.classes and model.classes != like.classes:
            raise ValueError(f"{name} and {first} have different classes")
    source, data = load_split(source, like, files[first], [(m, files[n]) for n, m in others])
    if limit is None or limit >= len(data):
        return source, data
    # The first images of a set that is sorted by class, as a folder is, would be of one class.
    if (np.diff(data.labels) >= 0).all():
        return source, data.subset(np.arange(limit) * len(data) // limit)
    return source, data.subset(slice(limit))


def run_of(model: Program, path: Path) -> Checkpoint | None:
    """The checkpoint beside an artifact, if that was folded from it."""
    if (signature := model.trained_on.signature) is None:
        return None
    try:
        run = read_checkpoint(path.resolve().with_name(CHECKPOINT))
    except (OSError, ArtifactError):
        return None
    return run if signature in map(signature_of, reversed(run.weights.values())) else None


def _run_near(model: Program, path: Path) -> Checkpoint | None:
    """`run_of`, or else the run in a folder beside the artifact, as with run/ and small.h5."""
    runs = path.resolve().parent.glob(f"*/{CHECKPOINT}")
    latest_first = sorted(filter(Path.is_file, runs), key=lambda run: -run.stat().st_mtime)
    return next(filter(None, (run_of(model, each) for each in (path, *latest_first))), None)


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


def _find_split(dataset: str, source: Source, options: dict[str, Any]) -> tuple[str, Dataset]:
    def load(split: str) -> Dataset:
        return datasets.load(dataset, source.data, split, **options | dict(source.options))

    split = source.split
    if not split and dataset in OWN_DATA and source.data:
        data = Path(source.data).expanduser().resolve()
        # A table that is named for a split has the others beside it.
        is_one_split = data.stem.lower() in SPLIT_NAMES and (dataset != "table" or data.is_dir())
        split = "all" if is_one_split else None
    if split:
        return split, load(split)
    # Where training held nothing out, there is nothing to set apart now.
    whole = ["all"] if "test_size" not in source.options and options.get("test_size") == 0 else []
    missing = []
    for split in ("test", "val", *whole):
        try:
            return split, load(split)
        except MissingSplit as error:
            missing.append(error)
    raise ValueError(f"{missing[0]}: --split all scores everything") from missing[0]
