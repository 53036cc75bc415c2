"""What a run's settings come to before training: the splits, the model and the loss."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nplayers import datasets
from nplayers.autograd import manual_seed
from nplayers.datasets import Dataset, MissingSplit
from nplayers.layers import Module
from nplayers.layers.losses import Loss

from .building import check_model, model_of_run
from .checkpoints import Checkpoint
from .fitting import split_off
from .matching import matched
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


def prepare(settings: Settings, test: bool, resumed: Checkpoint | None = None) -> Prepared:
    """Load the data and build the model. A fault in either shows now, not after training."""
    train, validation, test_set = _load_splits(settings, test, resumed)
    normalize = settings.normalize and not settings.pretrained
    targets = datasets.target_statistics(train) if train.task == "regression" else None
    stored = settings.to_json() | {
        "statistics": datasets.channel_statistics(train) if normalize else None,
        "target_statistics": targets,
        # So that the run resumes from any folder.
        "data_path": None
        if settings.data is None
        else str(Path(settings.data).expanduser().absolute()),
    }
    loss = run_loss(settings, train, None if targets is None else targets[1])
    manual_seed(settings.seed)
    weights = False if resumed else settings.pretrained or False
    model = model_of_run(settings.model, train.sample_shape, len(train.classes), stored, weights)
    check_model(model, train)
    return Prepared(model, loss, train, validation, test_set, stored)


def _load_splits(
    settings: Settings, test: bool, resumed: Checkpoint | None
) -> tuple[Dataset, Dataset | None, Dataset | None]:
    options = settings.data_options
    # A run that took arrays with their channels last goes on so, though a new one would move them.
    spatial = resumed and len(resumed.input_shape) > 2 and resumed.preprocessing is None
    if spatial and settings.dataset == "npz":
        options = options | {"like": resumed}

    def read(split: str) -> Dataset:
        return datasets.load(settings.dataset, settings.data, split, **options)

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
