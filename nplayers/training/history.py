"""The record of a training run, and its learning curves."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nplayers.plotting import figure

from .metrics import metric_name

# The metrics that an epoch keeps. The first that it has sums it up.
_METRICS = ("rmse", "f1", "accuracy")


@dataclass(frozen=True)
class Epoch:
    """Where training stood when an epoch ended.

    `epoch` counts from 1, and `step` and `seconds` from the start of training. `train_loss` is the
    mean of the epoch's steps. The validation figures are None without a validation set, and
    where the task has no such metric.
    """

    epoch: int
    step: int
    seconds: float
    lr: float
    train_loss: float
    validation_loss: float | None = None
    validation_accuracy: float | None = None
    validation_f1: float | None = None
    validation_rmse: float | None = None

    @property
    def metric(self) -> tuple[str, float] | None:
        """The name and the value of the validation metric that suits the task."""
        values = ((key, getattr(self, f"validation_{key}")) for key in _METRICS)
        return next(((key, value) for key, value in values if value is not None), None)

    def with_metrics(self, metrics: Mapping[str, float]) -> "Epoch":
        """A copy that has the validation set's `metrics`."""
        known = [key for key in _METRICS if not math.isnan(metrics.get(key, math.nan))]
        figures: dict[str, Any] = {f"validation_{key}": metrics[key] for key in known}
        return replace(self, **figures)


@dataclass
class History:
    """What `fit` did: every finished epoch, every step's loss, and the time that it took.

    With early stopping, `best_epoch` is the epoch whose weights were kept. `engine` is the one that
    the last call ran on, "c" or "numpy".
    """

    epochs: list[Epoch] = field(default_factory=list)
    step_losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    best_epoch: int | None = None
    engine: str = "numpy"

    @property
    def kept(self) -> Epoch | None:
        """The epoch whose weights the model has; None if it stopped within one."""
        if self.best_epoch is not None:
            return self.epochs[self.best_epoch - 1]
        ended = self.epochs and self.epochs[-1].step == len(self.step_losses)
        return self.epochs[-1] if ended else None

    @property
    def lowest_loss(self) -> float:
        """The validation loss of `best_epoch`; infinite until there is one."""
        loss = None if self.best_epoch is None else self.epochs[self.best_epoch - 1].validation_loss
        return math.inf if loss is None else loss

    def plot(self, path: str | os.PathLike[str], held_out: str = "validation") -> None:
        """Save the learning curves as a picture. `held_out` names the validation set in it."""
        validated = [epoch for epoch in self.epochs if epoch.validation_loss is not None]
        scored = {epoch.epoch: epoch.metric for epoch in self.epochs if epoch.metric}
        columns = 2 if scored else 1
        style = "o-" if len(validated) <= 50 else "-"
        with figure(path, ncols=columns, squeeze=False, figsize=(5 * columns, 3.8)) as (_, axes):
            per_epoch = self.epochs[0].step if self.epochs else 1
            unit = "epoch" if self.epochs else "step"
            losses, metric = axes[0, 0], axes[0, -1]
            # Means of runs of steps: at most some 200 points, since more are only noise.
            starts = np.arange(0, len(self.step_losses), max(len(self.step_losses) // 200, 1))
            sizes = np.diff(starts, append=len(self.step_losses))
            means = np.add.reduceat(self.step_losses, starts) / sizes
            losses.plot((starts + (sizes + 1) / 2) / per_epoch, means, lw=1, label="training")
            losses.set(xlabel=unit, ylabel="loss")
            if validated:
                numbers = [epoch.epoch for epoch in validated]
                losses.plot(numbers, [e.validation_loss for e in validated], style, label=held_out)
            if scored:
                (key, *_), values = zip(*scored.values(), strict=True)
                factor, per_cent = (1, "") if key == "rmse" else (100, " (%)")
                metric.plot(list(scored), factor * np.array(values), style, color="C1")
                metric.set(xlabel=unit, ylabel=f"{held_out} {metric_name(key)}{per_cent}")
            for panel in axes[0]:
                panel.locator_params(axis="x", integer=True)
                if self.best_epoch is not None:
                    panel.axvline(self.best_epoch, color="grey", ls=":", label="weights kept")
            losses.legend()

    def state_dict(self) -> dict[str, Any]:
        """The history as a checkpoint holds it."""
        epochs = [{k: v for k, v in vars(e).items() if v is not None} for e in self.epochs]
        return vars(self) | {"epochs": epochs, "step_losses": np.array(self.step_losses)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the place of the history that gave `state_dict()`."""
        self.epochs = [Epoch(**epoch) for epoch in state["epochs"]]
        self.step_losses = [float(loss) for loss in state["step_losses"].tolist()]
        self.seconds, self.best_epoch = float(state["seconds"]), state["best_epoch"]
        figures = [value for epoch in state["epochs"] for value in epoch.values()]
        if not all(isinstance(value, int | float | None) for value in figures):
            raise ValueError("the history holds something other than numbers")
        if self.best_epoch not in (None, *range(1, len(self.epochs) + 1)):
            raise ValueError(f"the best epoch, {self.best_epoch}, is not in the history")
