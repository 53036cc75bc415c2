"""From settings to the parts of a run: its splits, its model and its loss."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nplayers import datasets
from nplayers.autograd import manual_seed
from nplayers.datasets import Dataset, MissingSplit
from nplayers.datasets.catalogue import OWN_DATA, splits_of
from nplayers.datasets.classes import matched
from nplayers.datasets.splits import BY_POSITION, folds, is_held_out
from nplayers.datasets.statistics import (
    copies_of,
    target_statistics,
    warn_of_copies,
    without_copies,
)
from nplayers.folding.checking import checked_lower
from nplayers.layers import Module
from nplayers.layers.losses import Loss

from .checkpoint import Checkpoint
from .fitting import split_off, train_model, training_set
from .network import model_of_run
from .objective import Objective, run_loss
from .parallel import Group
from .report import Epoch, History, Progress
from .settings import Settings

_VALIDATION_FRACTION = 0.2


@dataclass(frozen=True)
class Prepared:
    """The parts of a run. `stored` is its checkpoint's `settings`, and `folds` are for `cv`."""

    settings: Settings
    model: Module
    loss: Loss
    train: Dataset
    validation: Dataset | None
    test: Dataset | None
    stored: dict[str, Any]
    folds: Sequence[tuple[Dataset, Dataset]] = ()
    test_with_copies: Dataset | None = None

    def fit(
        self,
        device: str,
        group: Group,
        progress: Progress,
        *,
        checkpoint: Path | None = None,
        saved: Checkpoint | None = None,
        on_epoch: Callable[[Epoch], object] | None = None,
    ) -> History:
        """Train the model. The caller holds the lock on `checkpoint`, which held `saved`."""
        train = training_set(self.train, self.model.to(device), saved)
        paths = None if checkpoint is None else self.settings.paths_from(checkpoint.parent)
        return train_model(
            self.model,
            train,
            None if self.validation is None else matched(self.validation, train.classes),
            Objective(self.loss, train.task),
            self.settings.fit_arguments(),
            checkpoint=checkpoint,
            saved=saved,
            settings={} if paths is None else self.stored | paths,
            progress=progress,
            on_epoch=on_epoch,
            group=group,
        )


def prepare(
    settings: Settings, test: bool, like: Checkpoint | None = None, resuming: bool = False
) -> Prepared:
    """Load the data and build the model. A fault in either shows now, not after training.

    `like` is an earlier run on the same data. When `resuming`, no pretrained weights are read.
    """
    train, validation, test_set, whole = _load_splits(settings, test, like)
    pairs = list(folds(whole(), settings.cv, settings.seed)) if settings.cv else []
    return replace(_with_model(settings, train, validation, test_set, resuming), folds=pairs)


def _with_model(
    settings: Settings,
    train: Dataset,
    validation: Dataset | None,
    test_set: Dataset | None,
    resuming: bool = False,
) -> Prepared:
    normalize = settings.normalize and not settings.pretrained
    targets = target_statistics(train) if train.task == "regression" else None
    stored = settings.to_json() | {
        "statistics": datasets.channel_statistics(train) if normalize else None,
        "target_statistics": targets,
        "sample_rate": (train.preprocessing or {}).get("audio", {}).get("sample_rate"),
    }
    loss = run_loss(settings, train, None if targets is None else targets[1])
    manual_seed(settings.seed)
    weights = False if resuming else settings.pretrained or False
    model = model_of_run(settings.model, train.sample_shape, len(train.classes), stored, weights)
    _check_model(model, train)
    return Prepared(settings, model, loss, train, validation, test_set, stored)


def _load_splits(
    settings: Settings, test: bool, like: Checkpoint | None
) -> tuple[Dataset, Dataset | None, Dataset | None, Callable[[], Dataset]]:
    """The three splits, and a way to all the samples but those of the data's own test set."""
    options = settings.data_options
    if like is not None and like.is_of_run:
        options = like.settings["implied_options"] | options
        # A table of a release keeps its columns, and arrays the order of their axes.
        is_old_table = settings.dataset == "table" and options.get("split_by") == BY_POSITION
        if is_old_table or like.settings["channels_last"]:
            options["like"] = like
    read = splits_of(settings.dataset, settings.data, **options)
    train, test_set = read("train"), None
    held_out: Dataset | float = _VALIDATION_FRACTION
    if settings.validation == "test":
        held_out = test_set = read("test")
    elif not isinstance(settings.validation, str):
        held_out = settings.validation
    elif settings.dataset != "tiny-imagenet":  # whose "val" serves as the test set
        with suppress(MissingSplit):
            held_out = read("val")
    if test and test_set is None:
        with suppress(MissingSplit):
            test_set = read("test")
    scored = matched(test_set, train.classes) if test and test_set is not None else None
    is_divided = test_set is not None and is_held_out(test_set)
    return (
        *split_off(train, held_out, settings.seed),
        scored,
        lambda: read("all") if is_divided else train,
    )


def trained_model(
    settings: Settings,
    data: Dataset,
    test: Dataset | None = None,
    device: str = "cpu",
    group: Group | None = None,
) -> Prepared:
    """A run on `data` in memory, which prints and saves nothing."""
    size = _VALIDATION_FRACTION if isinstance(settings.validation, str) else settings.validation
    run = deduplicated(_with_model(settings, *split_off(data, size, settings.seed), test))
    run.fit(device, group or Group(), Progress(False))
    return run


def _check_model(model: Module, train: Dataset) -> None:
    """Refuse now a model that could not be folded after hours of training."""
    try:
        checked_lower(model, train.sample_shape)
    except TypeError as error:
        raise ValueError(f"the model could not be saved as an artifact: {error}") from error
    places = train.labels.shape[1 if train.task == "segmentation" else 2 :]
    wanted = (len(train.classes), *places)
    shape = tuple(model.output_shape(train.sample_shape))
    is_one_score = train.task == "classification" and wanted == (2,) and shape in ((1,), ())
    is_one_score |= train.task == "segmentation" and wanted[0] == 2 and shape == (1, *places)
    if shape != wanted and not is_one_score:
        has = f"targets of shape {wanted}" if train.task == "regression" else f"{wanted[0]} classes"
        has += f" in masks of shape {places}" * (train.task == "segmentation")
        raise ValueError(f"the model's output has shape {shape}, but the data has {has}")


def deduplicated(run: Prepared) -> Prepared:
    """`run` without the held-out samples that are also training samples, which would flatter it.

    A published set stays whole, so that its scores can be compared with other people's.
    """
    if run.settings.dataset not in OWN_DATA:
        return run

    def distinct(data: Dataset | None, split: str) -> Dataset | None:
        if data is None or not (copies := copies_of(run.train, data)).any():
            return data
        if copies.all():
            warn_of_copies(f"{split} samples")
            return data
        return without_copies(data, copies, split)

    # A run of a release goes on with the validation set that it began with.
    is_distinct = run.train.split_by != BY_POSITION
    test = distinct(run.test, "test")
    return replace(
        run,
        test=test,
        test_with_copies=None if test is run.test else run.test,
        validation=distinct(run.validation, "validation") if is_distinct else run.validation,
    )
