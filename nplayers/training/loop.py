"""The training loop: steps, epochs, early stopping, and the state that a checkpoint saves."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, array_module, to_host
from nplayers.autograd.optim import Optimizer
from nplayers.autograd.schedules import LRScheduler, ReduceLROnPlateau
from nplayers.datasets import Batch, Dataset, batches, count_batches
from nplayers.layers import Module, cross_entropy, training_step

from .evaluation import evaluate, model_inputs
from .history import Epoch, History
from .optimisers import Schedule
from .parallel import Group
from .progress import Progress

# Losses stay on the device for this many steps: reading one makes the host wait for a GPU.
LOG_EVERY = 25
# Within a long epoch, a kill loses about this much work at most.
SAVE_EVERY_SECONDS = 300.0


@dataclass(frozen=True)
class Sampling:
    """What decides the content of each batch, apart from the data."""

    batch_size: int
    seed: int
    crop: int
    flip: bool

    @property
    def min_size(self) -> int:
        """A last batch of one sample, which BatchNorm would refuse, joins the one before."""
        return min(2, self.batch_size)

    def steps_per_epoch(self, train: Dataset) -> int:
        """The number of batches in one pass over `train`."""
        return count_batches(len(train), self.batch_size, self.min_size)


@dataclass
class Trainer:
    """A model in training. Its arguments are `fit`'s; `run` continues from wherever it is."""

    model: Module
    optimizer: Optimizer
    schedule: Schedule | None
    train: Dataset
    validation: Dataset | None
    sampling: Sampling
    epochs: int
    patience: int | None
    max_steps: int | None
    group: Group
    progress: Progress
    on_epoch: Callable[[Epoch], object] | None
    history: History = field(default_factory=History)
    best: dict[str, Array] | None = None

    def __post_init__(self) -> None:
        self._parameters = list(self.model.parameters())
        self._per_epoch = self.sampling.steps_per_epoch(self.train)
        self._pending: list[Array] = []
        self._saved_at = self._clock = time.perf_counter()

    @property
    def finished(self) -> bool:
        """Whether every epoch has run, or the validation loss has stopped falling."""
        done, best = len(self.history.epochs), self.history.best_epoch
        stalled = self.patience is not None and best is not None and done - best >= self.patience
        return done >= self.epochs or stalled

    def run(self, save: Callable[[], None]) -> None:
        """Train until `finished` or `max_steps`, calling `save` whenever the state is sound."""
        self._clock = time.perf_counter()
        self.model.train()
        while not self.finished and (self.max_steps is None or self._steps < self.max_steps):
            # A diverging run is reported once, by _flush, and not by every operation it overflows.
            with np.errstate(over="ignore", invalid="ignore"):
                self._take_steps(save)
                complete = self._steps == (len(self.history.epochs) + 1) * self._per_epoch
                if complete:
                    self._end_epoch()
            self._save(save)
            if complete and self.on_epoch is not None:
                self.on_epoch(self.history.epochs[-1])

    def state_dict(self) -> dict[str, Any]:
        """Everything that changes during training, on the host."""
        return {
            "model": self.model.state_dict(),
            "best": self.best,
            "optimizer": self.optimizer.state_dict(),
            "schedule": None if self.schedule is None else self.schedule.state_dict(),
            "history": self.history.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back or forward to a `state_dict()`."""
        self.history.load_state_dict(state["history"])
        if not 0 <= self._steps - len(self.history.epochs) * self._per_epoch < self._per_epoch:
            raise ValueError("its counts of steps and of epochs disagree")
        self.model.load_state_dict(state["model"])
        self.best = state["best"]
        self.optimizer.load_state_dict(state["optimizer"])
        if self.schedule is not None:
            self.schedule.load_state_dict(state["schedule"])

    @property
    def _steps(self) -> int:
        return len(self.history.step_losses) + len(self._pending)

    def _take_steps(self, save: Callable[[], None]) -> None:
        """Train to the end of the current epoch, or to `max_steps`."""
        epoch, done = divmod(self._steps, self._per_epoch)
        left = math.inf if self.max_steps is None else self.max_steps - self._steps
        stop = int(min(self._per_epoch, done + left))
        stream = batches(
            self.train,
            **vars(self.sampling),
            shuffle=True,
            epoch=epoch,
            rank=self.group.rank,
            ranks=self.group.size,
            min_size=self.sampling.min_size,
        )
        with closing(stream), self.progress.bar(f"epoch {epoch + 1}/{self.epochs}", done, stop):
            for count, batch in enumerate(islice(stream, done, stop), done + 1):
                self._pending.append(self._step(batch))
                self.progress.advance()
                if self._steps % LOG_EVERY == 0 and count < stop:
                    self._flush()
                    if self.group.broadcast(self._clock - self._saved_at > SAVE_EVERY_SECONDS):
                        self._save(save)
        self._flush()

    def _step(self, batch: Batch) -> Array:
        """Update the model from this rank's share of a batch; return the whole batch's loss."""
        self.optimizer.zero_grad()
        with training_step(
            seed=self.sampling.seed,
            index=self._steps,
            offset=batch.offset,
            total=batch.total,
            all_reduce=self.group.sum if self.group.size > 1 else None,
        ):
            logits = self.model(model_inputs(self.model, batch.inputs))
            loss = cross_entropy(logits, batch.labels, reduction="sum") / batch.total
            loss.backward()
        value = loss.data
        if self.group.size > 1:
            trained = [parameter for parameter in self._parameters if parameter.grad is not None]
            *grads, value = self.group.sum_each([*(p.grad for p in trained), value])
            value = value.copy()  # a view would keep the whole buffer alive until the next flush
            for parameter, grad in zip(trained, grads, strict=True):
                parameter.grad = grad
        self.optimizer.step()
        if isinstance(self.schedule, LRScheduler):
            self.schedule.step()
        return value

    def _flush(self) -> None:
        """Bring the pending losses to the host and into the history, and stop at a bad one."""
        losses = to_host(array_module(self._pending[0]).stack(self._pending)).tolist()
        self._pending.clear()
        for loss in losses:
            self.history.step_losses.append(loss)
            self._require_finite("the loss", loss)
        self._tick()
        self.progress.loss(fmean(losses))
        if self.max_steps is not None:
            self.progress.say(f"step {self._steps}  loss {fmean(losses):.4f}")

    def _end_epoch(self) -> None:
        history, loss, accuracy = self.history, None, None
        if self.validation is not None:
            batch_size = self.sampling.batch_size
            scores = evaluate(self.model, self.validation, batch_size, group=self.group)
            loss, accuracy = scores.loss, scores.accuracy
            self._require_finite("the validation loss", loss)
        self._tick()
        number, lr = len(history.epochs) + 1, float(self.optimizer.param_groups[0]["lr"])
        train_loss = fmean(history.step_losses[-self._per_epoch :])
        epoch = Epoch(number, self._steps, history.seconds, lr, train_loss, loss, accuracy)
        earlier = [e.validation_loss for e in history.epochs if e.validation_loss is not None]
        if self.patience is not None and loss is not None and loss < min(earlier, default=math.inf):
            history.best_epoch, self.best = number, self.model.state_dict()
        history.epochs.append(epoch)
        if isinstance(self.schedule, ReduceLROnPlateau):
            self.schedule.step(train_loss if loss is None else loss)
        self.progress.epoch(epoch, self.epochs)

    def _save(self, save: Callable[[], None]) -> None:
        for name, array in self.model.state_dict().items():
            self._require_finite(f"the model's {name}", np.abs(array).max(initial=0))
        save()
        self._saved_at = time.perf_counter()

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            epoch = math.ceil(self._steps / self._per_epoch)
            raise FloatingPointError(
                f"{what} became {value} at step {self._steps}, in epoch {epoch}; any checkpoint "
                "from before is intact. Try a lower learning rate, and check the data for NaN"
            )

    def _tick(self) -> None:
        now = time.perf_counter()
        self.history.seconds += now - self._clock
        self._clock = now
