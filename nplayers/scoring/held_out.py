"""The samples that a saved model is scored on: its data's split, less its training samples."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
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
from nplayers.datasets.catalogue import OWN_DATA, splits_of
from nplayers.datasets.dataset import Trained
from nplayers.datasets.paths import SPLIT_NAMES, existing
from nplayers.datasets.splits import BY_POSITION, is_held_out
from nplayers.datasets.statistics import repeats_by_chance, sample_hashes, warn_of_copies
from nplayers.files import printable
from nplayers.options import DATA_OPTIONS
from nplayers.training.checkpoint import Checkpoint, read_checkpoint, refusing_inconsistent
from nplayers.training.fingerprints import trained_on_already
from nplayers.training.run_folder import CHECKPOINT
from nplayers.training.settings import Settings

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
    by default the run's, is divided as it was for training, and training samples are left out of a
    held-out split. So are those of the `others`, which are more models with their files.
    """
    return ModelData(source, like, path).load(source.split, others)


class ModelData:
    """`load_split` for several splits, whose files are parsed once."""

    def __init__(self, source: Source, like: Trained, path: Path) -> None:
        task, (run, folder) = ModelInfo.of(like).task, find_run(like, path)
        if isinstance(like, Program):
            task = like.trained_on.task_for(like.output_shape)
        if not (source.data or source.dataset):
            if run is None or not run.is_of_run:
                raise ValueError(
                    f"{path} has no run's folder to name its data: say which data to use, with "
                    "--data PATH or --dataset NAME"
                )
            with refusing_inconsistent(folder):
                settings = Settings.from_stored(run.settings, folder)
            options = settings.data_options | dict(source.options)
            source = Source(settings.dataset, settings.data, source.split, options)
        self._like, self._task, self._path = run or like, task, path
        self._record = ModelInfo.of(self._like)
        self._dataset = source.dataset or datasets.detect(
            existing(source.data, "a file or a folder"), self._record.dataset
        )
        self._source = replace(source, dataset=self._dataset)
        self._readers: dict[bool, Callable[[str], Dataset]] = {}

    def load(
        self, split: str | None, others: Iterable[tuple[Trained, Path]] = ()
    ) -> tuple[Source, Dataset]:
        """What `load_split` gives for this split."""
        record, source = self._record, self._source
        name, data = self._find(split)
        found = replace(source, split=name)
        is_official = self._dataset not in OWN_DATA and record.dataset in (None, self._dataset)
        if split in ("train", "all") or is_official:
            return found, data
        for other, file in others:
            if (theirs := ModelInfo.of(find_run(other, file)[0] or other)).sketch:
                data = _unseen(data, theirs)
        if record.sketch:
            return found, _unseen(data, record)
        if record.dtype is not None and "test_size" not in source.options and is_held_out(data):
            notify(
                f"{printable(self._path.name)} is not in its run's folder, so the default fifth is "
                "scored: give the run's --test-size and --split-by if it had any, or --split all "
                "for new data"
            )
        return found, data

    def _options(self, is_all: bool) -> dict[str, Any]:
        """The reader's options that follow from the model."""
        record, dataset = self._record, self._dataset
        inherited = record.options if record.dataset == dataset else {}
        options = {key: inherited[key] for key in _INHERITED if key in inherited}
        # A table's schema has its own target.
        if dataset in ("folder", "audio") and "target" in inherited:
            options["target"] = inherited["target"]
        # A record that has hashes, or no type, and does not say how it was split is of a release.
        is_old = record.split_by is None and (record.sketch or record.dtype is None)
        if dataset in OWN_DATA and (is_old or record.split_by == BY_POSITION):
            options["split_by"] = BY_POSITION
        elif is_all:  # A new file need not have the column.
            options.pop("split_by", None)
        if self._task not in (None, "classification"):
            options["task"] = self._task
        if record.normal:
            options["normal"] = record.normal
        return options | {"like": self._like}

    def _find(self, split: str | None) -> tuple[str, Dataset]:
        source, dataset, is_all = self._source, self._dataset, split == "all"
        options = self._options(is_all)
        if is_all not in self._readers:
            self._readers[is_all] = splits_of(
                dataset, source.data, **options | dict(source.options)
            )
        read = self._readers[is_all]
        if not split and dataset in OWN_DATA and source.data:
            data = Path(source.data).expanduser().resolve()
            # A table that is named for a split has the others beside it.
            if data.stem.lower() in SPLIT_NAMES and (dataset != "table" or data.is_dir()):
                split = "all"
        if split:
            return split, read(split)
        # Where training held nothing out, there is nothing to set apart now.
        is_whole = "test_size" not in source.options and options.get("test_size") == 0
        missing = []
        for split in ("test", "val", *["all"] * is_whole):
            try:
                return split, read(split)
            except MissingSplit as error:
                missing.append(error)
        raise ValueError(f"{missing[0]}: --split all scores everything") from missing[0]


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


def find_run(model: Trained, path: Path) -> tuple[Checkpoint | None, Path]:
    """The checkpoint that the model in `path` is, or was folded from, and that one's folder.

    An artifact may lie in its run's folder or beside it, as with run/ and small.h5.
    """
    home = path.resolve().parent
    if isinstance(model, Checkpoint):
        return model, home
    if (signature := ModelInfo.of(model).signature) is not None:
        beside = filter(Path.is_file, home.glob(f"*/{CHECKPOINT}"))
        for file in (home / CHECKPOINT, *sorted(beside, key=lambda run: -run.stat().st_mtime)):
            with suppress(OSError, ArtifactError):
                run = read_checkpoint(file)
                if signature in map(signature_of, reversed(run.weights.values())):
                    return run, file.parent
    return None, home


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
