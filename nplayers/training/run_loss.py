"""The loss of a whole run, from its settings and its training set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd import Tensor
from nplayers.datasets import Dataset
from nplayers.datasets.statistics import class_counts
from nplayers.layers.losses import Loss
from nplayers.models import PRESETS

from .objective import LOSSES, TASKS
from .settings import Settings


class Standardised(Loss):
    """A regression's loss in units of each target's standard deviation, so that all weigh alike."""

    task = "regression"

    def __init__(self, loss: Loss, deviations: Sequence[float]) -> None:
        super().__init__()
        self.loss, self._deviations = loss, np.array(deviations)

    def __call__(self, input: Any, target: Any) -> Tensor:
        units = self._deviations.reshape(-1, *[1] * (input.ndim - 2))
        unit = Tensor(units).to(input.device, input.dtype)
        return self.loss(input / unit, Tensor(target) / unit)

    def __repr__(self) -> str:
        return f"Standardised({self.loss!r})"


def run_loss(settings: Settings, train: Dataset, deviations: Sequence[float] | None) -> Loss:
    """The loss that `settings` name. `deviations` are those of a regression's targets."""
    name = settings.loss or TASKS[train.task].loss
    if name not in LOSSES or LOSSES[name].task != train.task:
        suited = [key for key, loss in LOSSES.items() if loss.task == train.task]
        raise ValueError(f"the loss for {train.task} is {' or '.join(suited)}, not {name}")
    options: dict[str, Any] = {}
    # A recipe's own smoothing does not bar its network from other tasks.
    usual = PRESETS[settings.model].recipe.label_smoothing if settings.model in PRESETS else 0
    if train.task == "classification":
        options["label_smoothing"] = settings.label_smoothing
    elif settings.label_smoothing not in (0, usual):
        raise ValueError(f"label smoothing is for classification, and the task is {train.task}")
    if settings.class_weights is not None:
        key = "weight" if train.task == "classification" else "pos_weight"
        options[key] = _class_weights(settings.class_weights, train)
    loss = LOSSES[name](**options)
    return loss if deviations is None else Standardised(loss, deviations)


def _class_weights(text: str, train: Dataset) -> np.ndarray:
    if train.task == "regression":
        raise ValueError("a regression has no classes to weigh")
    if text == "balanced":
        counts = np.maximum(list(class_counts(train).values()), 1)
        if train.task == "multilabel":
            return np.asarray(np.maximum(len(train) - counts, 1) / counts)
        return np.asarray(len(train) / len(counts) / counts)
    try:
        weights = np.array(text.split(","), float)
    except ValueError:
        weights = np.empty(0)
    if len(weights) != len(train.classes):
        raise ValueError(
            f"the class weights are balanced, or {len(train.classes)} numbers with commas between "
            f"them, not {text!r}"
        )
    return weights
