"""The training loop: steps, epochs, early stopping, and the state that a checkpoint saves."""

import math
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from nplayers.autograd import Parameter
from nplayers.autograd.backend import Array, array_module, to_host
from nplayers.datasets import Dataset
from nplayers.datasets.statistics import listed
from nplayers.kernels import engine
from nplayers.layers import Masked, Module
from nplayers.layers.module import evaluation_mode, hook, preserved

from .batches import FeatureCache, ProgressiveResizing, Sampling, TrainedPart
from .evaluation import model_inputs, outputs_of, score
from .objective import Objective
from .optimizers import Update
from .parallel import Group
from .replay.replayer import Replayer
from .report import Epoch, History, Progress
from .step import CUT_OFF, Step

# Losses stay on the device for this many steps: reading one makes the host wait for a GPU.
LOG_EVERY = 25
# Within a long epoch, a kill loses about this much work at most.
SAVE_EVERY_SECONDS = 300.0
# Short epochs are printed and saved this often at most: a save can take longer than they do.
_REPORT_EVERY_SECONDS = 1.0


@dataclass(frozen=True)
class Stopping:
    """When a round of training ends, or with `max_steps`, pauses."""

    epochs: int
    patience: int | None = None
    max_steps: int | None = None
    short_epochs: bool = False

    def finished(self, history: History) -> bool:
        """Whether every epoch has run, or the validation loss has stopped falling."""
        done, best = len(history.epochs), history.best_epoch
        stalled = self.patience is not None and best is not None and done - best >= self.patience
        return done >= self.epochs or stalled

    def steps_left(self, steps: int) -> float:
        """How many more steps `max_steps` allows."""
        return math.inf if self.max_steps is None else self.max_steps - steps


@dataclass
class Trainer:
    """A model in training, and the parts that decide how. `run` continues from wherever it is."""

    model: Module
    train: Dataset
    validation: Dataset | None
    _: KW_ONLY
    objective: Objective
    sampling: Sampling
    update: Update
    stopping: Stopping
    keep: float | None
    group: Group
    progress: Progress
    on_epoch: Callable[[Epoch], object] | None
    replay: bool | None = None
    resizing: ProgressiveResizing | None = None
    history: History = field(default_factory=History)
    best: dict[str, Array] | None = None

    def __post_init__(self) -> None:
        if self.stopping.patience is not None and self.validation is None:
            raise ValueError("patience needs a validation set to watch")
        if self.keep is not None and not (0 < self.keep <= 1 and _masked_prefixes(self.model)):
            raise ValueError(
                "keep needs a model with masked layers, and a fraction above 0, at most 1"
            )
        if self.resizing is not None:
            self.resizing.check(self.model, self.train.sample_shape)
        self.steps_per_epoch = self.sampling.steps_per_epoch(self.train)
        # The parts that stay in evaluation mode. Any model is in that mode after `fit`, so its
        # being frozen is what tells that the user meant it.
        modules = self.model.named_modules()
        self._held = [name for name, part in modules if not part.training and _is_frozen(part)]
        # The state to rewind to, for as long as the round before pruning lasts.
        self.start = None if self.keep is None else self.state_dict()
        stepped = set(map(id, self.update.parameters))
        self._unreached = [pair for pair in self.model.named_parameters() if id(pair[1]) in stepped]
        self._unread_losses: list[Array] = []
        self._saved_at = self._clock = time.perf_counter()

    def run(self, save: Callable[[], None] | None) -> None:
        """Train until `stopping` says so, calling `save` whenever the state is sound."""
        self._write = save
        callbacks = self.sampling.augment is not None, self.on_epoch is not None
        self._replayer = Replayer(self.replay, self.group, *callbacks)
        self._whole = TrainedPart(self.model, self.train, self.validation)
        is_plain = self.resizing is None and not self.sampling.augments
        self._features = FeatureCache(self._whole, self.group) if is_plain else None
        self._trained: TrainedPart | None = None
        self._step: Step | None = None
        whole = self.stopping.epochs * self.steps_per_epoch
        steps = int(min(whole, self.stopping.steps_left(0)))
        rounds = 2 if self.start is not None and steps == whole else 1
        try:
            with self.progress.bar(self._steps, rounds * steps):
                self._run_round()
                if self.keep and self.start is not None and self.stopping.finished(self.history):
                    self._rewind(self.start, self.keep)
                    self._run_round()
        finally:
            self.history.replayed_steps = self._replayer.replayed
            self._replayer.forget()
            self._free_resident()
            self._features = self._trained = None
            self.model.eval().zero_grad()
        if self.best is not None:
            self.model.load_state_dict(self.best)
            self.progress.say(
                f"kept epoch {self.history.best_epoch}, whose validation loss was lowest"
            )

    def state_dict(self) -> dict[str, Any]:
        """Everything that changes during training, on the host."""
        return {
            "model": self.model.state_dict(),
            "best": self.best,
            "held": self._held,
            **self.update.state_dict(),
            "history": self.history.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back or forward to a `state_dict()`."""
        self.history.load_state_dict(state["history"])
        if self._steps // self.steps_per_epoch != len(self.history.epochs):
            raise ValueError("its counts of steps and of epochs disagree")
        self.model.load_state_dict(state["model"])
        self.best = state["best"]
        self._held = [str(name) for name in state["held"]]
        self.update.load_state_dict(state)

    @property
    def _steps(self) -> int:
        return len(self.history.step_losses) + len(self._unread_losses)

    @property
    def _stopped(self) -> bool:
        return self.stopping.finished(self.history) or self.stopping.steps_left(self._steps) <= 0

    def _run_round(self) -> None:
        self._clock = time.perf_counter()
        self._start_training()
        while not self._stopped:
            # A diverging run is reported once, by its loss, not by every operation it overflows.
            with np.errstate(over="ignore", invalid="ignore"):
                self._take_steps()
                self._check_unreached()
                complete = self._steps % self.steps_per_epoch == 0
                if complete:
                    self._end_epoch()
            hurried = self.stopping.short_epochs and not self._stopped
            due = not hurried or self._unsaved_for(_REPORT_EVERY_SECONDS)
            if due and complete:
                self.progress.epoch(self.history.epochs[-1], self.stopping.epochs)
            if due or self.on_epoch is not None:
                self._save()
            if complete and self.on_epoch is not None:
                self.on_epoch(self.history.epochs[-1])
                self._start_training(again=True)

    def _start_training(self, again: bool = False) -> None:
        """Training mode, but for the held parts. A callback may have thawed or switched them."""
        self._may_have_changed = True
        if not (again and self.model.training):
            hook(self.model, "train")(True)
        for name, part in self.model.named_modules() if self._held else ():
            if name in self._held and part.training == _is_frozen(part):
                hook(part, "train")(not part.training)

    def _rewind(self, start: Mapping[str, Any], keep: float) -> None:
        self.progress.say(
            f"keeping the largest {keep:.0%} of the weights, rewinding, training again"
        )
        trained, seconds = self.best or self.model.state_dict(), self.history.seconds
        self.load_state_dict(start)
        _prune(self.model, trained, keep)
        self.history.seconds, self.start = seconds, None

    def _take_steps(self) -> None:
        """Train to the end of the current epoch, or to `max_steps`."""
        index = self._steps
        epoch, done = divmod(index, self.steps_per_epoch)
        stop = int(min(self.steps_per_epoch, done + self.stopping.steps_left(index)))
        self.progress.title(f"epoch {epoch + 1}/{self.stopping.epochs}")
        step, replayer, resizing = self._begin_steps(), self._replayer, self.resizing
        stream = self.sampling.epoch(step.train, epoch, self.group, step.deferred)
        with closing(stream), closing(replayer):
            for count, batch in enumerate(islice(stream, done, stop), done + 1):
                sides = resizing.sides(step.sample_shape(batch), epoch) if resizing else None
                loss = replayer(step.feed(batch, index, sides))
                self._unread_losses.append(loss)
                index += 1
                if unreached := self._unreached:
                    self._unreached = [pair for pair in unreached if not replayer.reaches(pair[1])]
                self.progress.advance()
                is_bad = type(loss) is float and not math.isfinite(loss)
                if is_bad or (index % LOG_EVERY == 0 and count < stop):
                    self._read_losses()
                    if self._unsaved_for(SAVE_EVERY_SECONDS):
                        self._save()
        self._read_losses()

    def _begin_steps(self) -> Step:
        """The step, as the model and the data now stand."""
        before = self._trained
        self._trained = self._features.trained() if self._features else self._whole
        model, train, _ = self._trained
        has_changed = self._may_have_changed or before is None or before.model is not model
        if has_changed or self._step is None:
            self._free_resident()  # A callback may have changed the samples.
            resident = self.sampling.resident(train, model.device)
        else:
            resident = self._step.resident
        self._may_have_changed = False
        in_c = engine.library() is not None and (model.device, model.dtype) == ("cpu", np.float32)
        deferred = resident is not None or (in_c and self.sampling.can_defer(train))
        parts = self.objective, self.update, self.group, self.sampling
        self._step = Step(model, train, *parts, in_c, deferred, resident)
        self._replayer.begin(self._step, has_changed)
        return self._step

    def _free_resident(self) -> None:
        """Others hold the last step too, and must not keep its samples on the GPU."""
        if self._step is not None:
            self._step.resident = None

    def _read_losses(self) -> None:
        """Bring the unread losses to the host and into the history, and stop at a bad one."""
        losses = self._unread_losses[:]
        if not isinstance(losses[0], float):
            losses = to_host(array_module(losses[0]).stack(losses)).tolist()
        self._unread_losses.clear()
        for loss in losses:
            self.history.step_losses.append(loss)
            self._require_finite("the loss", loss)
        self._count_seconds()
        self.progress.loss(fmean(losses))
        if self.stopping.max_steps is not None:
            self.progress.say(f"step {self._steps}  loss {fmean(losses):.4f}")

    def _end_epoch(self) -> None:
        history, loss, metrics = self.history, None, {}
        model, _, validation = self._trained or self._whole
        if validation is not None:
            size = self.sampling.batch_size
            with evaluation_mode(self.model):  # Once is quicker than once for each batch.
                scores = score(model, validation, self.objective, size, self.group)
            loss, metrics = scores.loss, scores.metrics
            self._require_finite("the validation loss", loss)
        self._count_seconds()
        number = len(history.epochs) + 1
        train_loss = fmean(history.step_losses[-self.steps_per_epoch :])
        if self.stopping.patience is not None and loss is not None and loss < history.lowest_loss:
            history.best_epoch, self.best = number, self.model.state_dict()
        epoch = Epoch(number, self._steps, history.seconds, self.update.lr, train_loss, loss)
        history.epochs.append(epoch.with_metrics(metrics))
        self.update.end_epoch(train_loss if loss is None else loss)

    def _unsaved_for(self, seconds: float) -> bool:
        return self.group.broadcast(self._clock - self._saved_at > seconds)

    def _save(self) -> None:
        for name, array in self.model.state_dict().items():
            self._require_finite(f"the model's {name}", np.abs(array).max(initial=0))
        if self._write is not None:
            self._write()
        self._saved_at = time.perf_counter()

    def _check_unreached(self) -> None:
        """Refuse parameters that shape the outputs and cannot learn. Unused ones do no harm."""
        unreached, self._unreached = {n: p for n, p in self._unreached if p.requires_grad}, []
        if not unreached:
            return
        inputs = self.train.take(slice(2))
        # Training may have skipped a part by chance, which evaluation does not.
        with preserved(self.model), evaluation_mode(self.model):
            outputs = self.model(model_inputs(self.model, inputs))
            if outputs.requires_grad:
                outputs.sum().backward()
        unreached = {name: each for name, each in unreached.items() if each.grad is None}
        self.model.zero_grad()
        if cut := [name for name, each in unreached.items() if _matters(each, self.model, inputs)]:
            raise ValueError(
                f"the outputs depend on {listed(cut)}, which no gradient reaches: {CUT_OFF}. To "
                "train without changing them, call requires_grad_(False) on them"
            )
        if unreached and self.group.rank == 0:
            warnings.warn(f"the model does not use {listed(list(unreached))}", stacklevel=7)

    def _require_finite(self, what: str, value: float) -> None:
        if math.isfinite(value):
            return
        advice = (
            "any checkpoint from before is intact. Try a lower learning rate, and check the data "
            "for NaN"
        )
        if what == "the loss" and self._steps == 1:
            advice = "no weight had changed yet, so check the data for NaN, and the model's depth"
        epoch = math.ceil(self._steps / self.steps_per_epoch)
        raise FloatingPointError(
            f"{what} became {value} at step {self._steps}, in epoch {epoch}; {advice}"
        )

    def _count_seconds(self) -> None:
        now = time.perf_counter()
        self.history.seconds += now - self._clock
        self._clock = now


def _is_frozen(part: Module) -> bool:
    """Whether `part` has parameters, none of them trainable."""
    parameters = part.parameters()
    return bool(parameters) and not any(each.requires_grad for each in parameters)


def _matters(parameter: Parameter, model: Module, inputs: Array) -> bool:
    """Whether the model's outputs change when a parameter becomes NaN."""
    values, outputs = parameter.data, []
    try:
        for parameter.data in values, values * math.nan:
            with preserved(model):
                outputs.append(outputs_of(model, inputs).numpy())
    finally:
        parameter.data = values
    return not np.array_equal(outputs[0], outputs[1], equal_nan=True)


def _masked_prefixes(model: Module) -> list[str]:
    """What the `state_dict` keys of each masked layer start with."""
    names = [name for name, module in model.named_modules() if isinstance(module, Masked)]
    return [f"{name}." if name else "" for name in names]


def _prune(model: Module, trained: Mapping[str, Array], keep: float) -> None:
    """Mask each layer to the fraction `keep` of its weights that are largest in `trained`.

    This is the "large final" criterion of Zhou et al. (2019). A layer keeps one weight at least.
    """
    state = model.state_dict()
    for prefix in _masked_prefixes(model):
        weight, old_mask = trained[f"{prefix}weight"], trained[f"{prefix}mask"]
        largest = np.argsort(-np.abs(weight * old_mask), axis=None, kind="stable")
        mask = np.zeros(weight.shape, old_mask.dtype)
        mask.flat[largest[: max(1, round(keep * weight.size))]] = 1
        state[f"{prefix}mask"] = mask * old_mask
        state[f"{prefix}weight"] *= mask
    model.load_state_dict(state)
