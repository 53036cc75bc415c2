"""What a run's settings come to before training: the splits, the model and the loss."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from nplayers import datasets
from nplayers.autograd import manual_seed
from nplayers.datasets import Dataset, MissingSplit
from nplayers.datasets.catalogue import splits_of
from nplayers.datasets.classes import matched
from nplayers.datasets.samples import channels_first
from nplayers.layers import Module
from nplayers.layers.losses import Loss

from .building import check_model, model_of_run
from .checkpoint import Checkpoint
from .fitting import split_off
from .run_loss import run_loss
from .settings import Settings

_VALIDATION_SHARE = 0.2


@dataclass(frozen=True)
class Prepared:
    """The parts of a run. `stored` is what its checkpoint keeps as its `settings`."""

    model: Module
    loss: Loss
    train: Dataset
    validation: Dataset | None
    test: Dataset | None
    stored: dict[str, Any]


def prepare(
    settings: Settings, test: bool, like: Checkpoint | None = None, resuming: bool = False
) -> Prepared:
    """Load the data and build the model. A fault in either shows now, not after training.

    `like` is an earlier run on the same data. When `resuming`, no pretrained weights are read.
    """
    train, validation, test_set = _load_splits(settings, test, like)
    normalize = settings.normalize and not settings.pretrained
    targets = datasets.target_statistics(train) if train.task == "regression" else None
    stored = settings.to_json() | {
        "statistics": datasets.channel_statistics(train) if normalize else None,
        "target_statistics": targets,
    }
    loss = run_loss(settings, train, None if targets is None else targets[1])
    manual_seed(settings.seed)
    weights = False if resuming else settings.pretrained or False
    model = model_of_run(settings.model, train.sample_shape, len(train.classes), stored, weights)
    check_model(model, train)
    return Prepared(model, loss, train, validation, test_set, stored)


def took_channels_last(run: Checkpoint) -> bool:
    """Whether a run took an .npz file's arrays as stored, where a new one would move an axis."""
    if run.settings.get("dataset") != "npz":
        return False
    # A checkpoint without a record does not say its type, and uint8 is moved most readily.
    batch = np.empty((0, *run.input_shape), (run.trained_on and run.trained_on.dtype) or np.uint8)
    return channels_first(batch).shape != batch.shape


def _load_splits(
    settings: Settings, test: bool, like: Checkpoint | None
) -> tuple[Dataset, Dataset | None, Dataset | None]:
    options = settings.data_options
    if like is not None and took_channels_last(like):
        options = options | {"like": like}
    if like is not None and settings.dataset == "folder":  # Releases differ in the default size.
        options = {"image_size": like.input_shape[1:]} | options
    read = splits_of(settings.dataset, settings.data, **options)
    train, test_set = read("train"), None
    held_out: Dataset | float = _VALIDATION_SHARE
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
    return *split_off(train, held_out, settings.seed), scored
