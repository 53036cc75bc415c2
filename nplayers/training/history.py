"""The record of a training run, and its learning curves."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from nplayers.plotting import figure


@dataclass(frozen=True)
class Epoch:
    """Where training stood when an epoch ended.

    `epoch` counts from 1, and `step` and `seconds` from the start of training. `train_loss` is the
    mean of the epoch's steps. The validation figures are None without a validation set.
    """

    epoch: int
    step: int
    seconds: float
    lr: float
    train_loss: float
    validation_loss: float | None = None
    validation_accuracy: float | None = None


@dataclass
class History:
    """What `fit` did: every finished epoch, every step's loss, and the time that it took.

    With early stopping, `best_epoch` is the epoch whose weights were kept.
    """

    epochs: list[Epoch] = field(default_factory=list)
    step_losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    best_epoch: int | None = None

    @property
    def kept(self) -> Epoch | None:
        """The epoch whose weights the model has; None if it stopped within one."""
        if self.best_epoch is not None:
            return self.epochs[self.best_epoch - 1]
        ended = self.epochs and self.epochs[-1].step == len(self.step_losses)
        return self.epochs[-1] if ended else None

    def plot(self, path: str | os.PathLike[str], held_out: str = "validation") -> None:
        """Save the learning curves as a picture. `held_out` names the validation set in it."""
        validated = [epoch for epoch in self.epochs if epoch.validation_loss is not None]
        columns = 2 if validated else 1
        with figure(path, ncols=columns, squeeze=False, figsize=(5 * columns, 3.8)) as (_, axes):
            per_epoch = self.epochs[0].step if self.epochs else 1
            unit = "epoch" if self.epochs else "step"
            losses, accuracy = axes[0, 0], axes[0, -1]
            # Means of runs of steps: at most some 200 points, since more are only noise.
            starts = np.arange(0, len(self.step_losses), max(len(self.step_losses) // 200, 1))
            sizes = np.diff(starts, append=len(self.step_losses))
            means = np.add.reduceat(self.step_losses, starts) / sizes
            losses.plot((starts + (sizes + 1) / 2) / per_epoch, means, lw=1, label="training")
            losses.set(xlabel=unit, ylabel="cross-entropy")
            if validated:
                numbers = [epoch.epoch for epoch in validated]
                losses.plot(numbers, [e.validation_loss for e in validated], "o-", label=held_out)
                shares = np.array([epoch.validation_accuracy for epoch in validated])
                accuracy.plot(numbers, 100 * shares, "o-", color="C1")
                accuracy.set(xlabel=unit, ylabel=f"{held_out} accuracy (%)")
            for panel in axes[0]:
                panel.locator_params(axis="x", integer=True)
                if self.best_epoch is not None:
                    panel.axvline(self.best_epoch, color="grey", ls=":", label="weights kept")
            losses.legend()

    def state_dict(self) -> dict[str, Any]:
        """The history as a checkpoint holds it."""
        epochs = [asdict(epoch) for epoch in self.epochs]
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
