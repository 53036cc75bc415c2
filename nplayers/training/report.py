"""What `fit` reports: its history, with the learning curves, and its progress."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nplayers.files import printable
from nplayers.plotting import figure
from nplayers.progress import on_terminal, showing_bars

from .metrics.scores import metric_name, worded

# The metrics that an epoch keeps. The first that it has sums it up.
_METRICS = ("rmse", "f1", "iou", "accuracy")

_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{remaining} left, {rate_noinv_fmt}{postfix}]"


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
    validation_iou: float | None = None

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
    the last call ran on, "c" or "numpy", and `replayed_steps` is how many of that call's steps were
    replayed.
    """

    epochs: list[Epoch] = field(default_factory=list)
    step_losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    best_epoch: int | None = None
    engine: str = "numpy"
    replayed_steps: int = 0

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
        """Save the learning curves as an image. `held_out` names the validation set in it."""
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
                    panel.axvline(self.best_epoch, color="gray", ls=":", label="weights kept")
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


class Progress:
    """Prints to stdout, or does nothing unless `shown`."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._bar: Any = None

    def say(self, line: str) -> None:
        """Print a line, above the bar if there is one."""
        if self._shown:
            if self._bar is not None:
                self._bar.clear()
            print(*map(printable, line.split("\n")), sep="\n", flush=True)

    @contextmanager
    def bar(self, done: int, steps: int) -> Iterator[None]:
        """Show a bar for a whole run during the block, which calls `advance` after each step."""
        if not (self._shown and on_terminal()):
            with showing_bars(False):
                yield
            return
        from tqdm import tqdm

        try:
            # Unsmoothed, the time left counts the pauses for validation and for checkpoints too.
            with tqdm(
                initial=done, total=steps, unit="step", leave=False, smoothing=0, bar_format=_BAR
            ) as self._bar:
                yield
        finally:
            self._bar = None

    def title(self, text: str) -> None:
        """Show `text` before the bar."""
        if self._bar is not None:
            self._bar.set_description(text, refresh=False)

    def advance(self) -> None:
        """Count a step."""
        if self._bar is not None:
            self._bar.update()

    def loss(self, value: float) -> None:
        """Show the recent loss beside the bar."""
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {value:.4f}", refresh=False)

    def epoch(self, epoch: Epoch, epochs: int) -> None:
        """Print the line of a finished epoch."""
        line = f"epoch {epoch.epoch:>{len(str(epochs))}}/{epochs}  loss {epoch.train_loss:.4f}"
        if epoch.validation_loss is not None:
            line += f"  validation loss {epoch.validation_loss:.4f}"
        if epoch.metric is not None:
            line += f", {worded(*epoch.metric)}"
        self.say(f"{line}  lr {epoch.lr:.2g}  {epoch.seconds:.0f} s")
