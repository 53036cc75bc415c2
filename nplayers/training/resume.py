"""A trainer's checkpoint: saving it, and continuing from it only what is the same run."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.artifact.info import ModelInfo
from nplayers.autograd.backend import Array
from nplayers.autograd.schedules import LRScheduler
from nplayers.datasets import Dataset
from nplayers.files import owning
from nplayers.layers.config import config_of
from nplayers.layers.losses import Loss

from .checkpoint import Checkpoint, read_checkpoint, refusing_inconsistent
from .evaluation import outputs_of
from .fingerprints import (
    arguments_of,
    fingerprint,
    forward_of,
    is_library_only,
    layer_change,
    layers_of,
    plain,
)
from .loop import Trainer
from .objective import function_name
from .optimizers import Update, initial_rates
from .parallel import Group
from .settings import FREE_ON_RESUME, StrPath, differences

# The fraction of the largest output by which another device or engine may differ, with a margin.
_ROUNDING = 0.01
_DATA = (
    *("training data", "validation data", "classes"),
    *("the training samples' fingerprint", "the validation samples' fingerprint"),
)


@contextmanager
def locked_checkpoint(
    path: StrPath | None, name: object, refuse: Callable[[], None], group: Group
) -> Iterator[Checkpoint | None]:
    """Hold the lock on `path` during the block, and give every rank the checkpoint there, if any.

    Messages call it `name`. `refuse` raises, under the lock, if what is there must not be resumed.
    """
    with ExitStack() as lock:
        saved = None
        if path is not None and group.rank == 0:
            lock.enter_context(owning(Path(path), name))
            refuse()
            saved = read_checkpoint(path) if Path(path).exists() else None
        if saved is not None and "own_loop" in saved.state:
            raise ValueError(
                f"{path} is from save_checkpoint: load_checkpoint restores it, not fit"
            )
        yield group.broadcast(saved)


class Saver:
    """Writes a trainer's state to `path`, with the plan that a resumed run must share."""

    def __init__(
        self,
        trainer: Trainer,
        path: StrPath,
        record: ModelInfo,
        options: Mapping[str, Any],
        settings: Mapping[str, Any],
    ) -> None:
        self._trainer, self._path, self._record, self._settings = trainer, path, record, settings
        model = trainer.model
        self._layers = layers_of(model)
        self._forward = forward_of(model, record.input_shape)
        self._plan = _plan(trainer, options, record)

    def save(self) -> None:
        """Write the checkpoint."""
        trainer = self._trainer
        if trainer.group.rank > 0:
            return
        state: dict[str, Any] = trainer.state_dict() | {
            "plan": self._plan,
            "layers": self._layers,
            "forward": self._forward,
            "epochs": trainer.stopping.epochs,
            "probe": self._sample_outputs(),
            "start": trainer.start,
            "trained_on": self._record.to_json(),
        }
        # The weights to use are stored once, and `resume` puts them back in their place.
        used = "model" if state["best"] is None else "best"
        Checkpoint(
            config=config_of(trainer.model),
            weights=state.pop(used),
            input_shape=trainer.train.sample_shape,
            classes=trainer.train.classes,
            preprocessing=trainer.train.preprocessing,
            settings=dict(self._settings),
            state=state,
        ).save(self._path)

    def resume(self, saved: Checkpoint) -> None:
        """Put the trainer where `saved` was."""
        trainer, path = self._trainer, self._path
        state = {"model": saved.weights, "best": saved.weights} | saved.state
        self._refuse_another_run(state)
        with refusing_inconsistent(path):
            if (start := state["start"]) is not None:
                trainer.load_state_dict(start)  # so that a bad one is refused now, not hours later
            trainer.load_state_dict(state)
            stored = state["probe"]
            # A layer that is random even in evaluation mode differs from itself, and tells nothing.
            changed = _differ(stored, probe := self._sample_outputs()) and not _differ(
                probe, self._sample_outputs()
            )
            difference = self._change_of_course(state)
        if changed:
            raise ValueError(
                f"cannot resume {path}, whose weights are another network's: the model now gives "
                "other outputs with them, so a forward() of your own has changed"
            )
        trainer.start = start
        if difference and trainer.group.rank == 0:
            warnings.warn(
                f"{difference}, so the result will differ from a run without a stop", stacklevel=5
            )
        trainer.progress.say(f"resuming after step {len(trainer.history.step_losses)}")

    def _refuse_another_run(self, state: Mapping[str, Any]) -> None:
        trainer, path, epochs = self._trainer, self._path, self._trainer.stopping.epochs
        with refusing_inconsistent(path):
            free = _schedule_lengths(trainer.update) if state["epochs"] != epochs else []
            fixed = {key: value for key, value in self._plan.items() if key not in free}
            # What a file does not record, such as a later argument, cannot be compared.
            changes = differences(self._plan | state["plan"], fixed)
            other_data = differences(self._plan | state["plan"], {key: fixed[key] for key in _DATA})
            layer = layer_change(state["layers"] or self._layers, self._layers)
            begun = len(state["history"]["step_losses"]) / trainer.steps_per_epoch
        # The data comes first, since a layer's arguments may be its statistics.
        if other_data:
            raise ValueError(f"cannot resume {path}, since the data has changed: {other_data}")
        if layer:
            raise ValueError(f"cannot resume {path}, whose weights are another network's: {layer}")
        if changes:
            raise ValueError(f"cannot resume {path} with other settings: {changes}")
        if begun > epochs:
            raise ValueError(f"{path} is {begun:.3g} epochs in, which is past epochs={epochs}")

    def _change_of_course(self, state: Mapping[str, Any]) -> str | None:
        """What more epochs change for the trainer, which has loaded `state`."""
        trainer, update = self._trainer, self._trainer.update
        planned, epochs = state["epochs"], trainer.stopping.epochs
        lengths = _schedule_lengths(update)
        is_as_long = lengths and all(state["plan"].get(k) == self._plan[k] for k in lengths)
        is_stretched = isinstance(update.schedule, LRScheduler) and not is_as_long
        if planned != epochs and (is_stretched or trainer.resizing is not None):
            what = "schedule" if is_stretched else "schedule of scales"
            return f"the {what} was laid out for {planned} epochs and now spans {epochs}"
        update.check_rate(state)
        return None

    def _sample_outputs(self) -> Array | None:
        """Two samples' outputs, where the layers' arguments do not tell what they compute."""
        model = self._trainer.model
        if is_library_only(model):
            return None
        return outputs_of(model, self._trainer.train.take(slice(2))).numpy()


def _plan(trainer: Trainer, options: Mapping[str, Any], record: ModelInfo) -> dict[str, Any]:
    """What a resumed run must share with the saved one: `fit`'s `options`, and what they came to.

    Checkpoints hold these keys, and only a key that a file holds is compared. So to rename one,
    rename it in `upgrade` too, or its check is off for stored files.
    """
    model, objective, augment = trainer.model, trainer.objective, trainer.sampling.augment
    own_loss = None if isinstance(objective.loss, Loss) else objective.loss
    given = options["optimizer_options"]
    return {
        **{name: plain(value) for name, value in options.items() if name not in FREE_ON_RESUME},
        "full_batches": options["full_batches"] or None,
        "optimizer_options": repr(sorted(given.items())) if given else None,
        **_plan_of_update(trainer.update),
        "augment": None if augment is None else function_name(augment),
        **arguments_of(augment, "augmentation"),
        "loss": objective.name,
        **arguments_of(own_loss, "loss"),
        "training data": _size_and_labels(trainer.train),
        "validation data": _size_and_labels(trainer.validation),
        "the training samples' fingerprint": record.samples,
        "the validation samples' fingerprint": fingerprint(trainer.validation),
        "classes": record.classes,
        "frozen parameters": [n for n, each in model.named_parameters() if not each.requires_grad],
        "frozen statistics": [n for n, each in model.named_modules() if each.statistics_frozen],
        "early stopping": trainer.stopping.patience is not None,
    }


def _plan_of_update(update: Update) -> dict[str, Any]:
    """The optimizer's and the schedule's arguments, which loading their state would replace."""
    groups, schedule = update.optimizer.param_groups, update.schedule
    scheduled = schedule.options(0) if isinstance(schedule, LRScheduler) else {}
    apart = ("params", "lr", "initial_lr", "weight_decay", *scheduled)
    others = [key for key in groups[0] if key not in apart]
    return {
        "optimizer": type(update.optimizer).__name__,
        "lr": initial_rates(update.optimizer),
        "weight_decay": [float(group.get("weight_decay", 0)) for group in groups],
        "schedule": "constant" if schedule is None else type(schedule).__name__,
        **{f"the optimizer's {key}": [plain(group.get(key)) for group in groups] for key in others},
        **arguments_of(schedule, "schedule"),
    }


def _schedule_lengths(update: Update) -> list[str]:
    """The keys of the plan that count the schedule's steps, and so may grow with the epochs."""
    schedule = update.schedule if isinstance(update.schedule, LRScheduler) else None
    return [key for key, value in arguments_of(schedule, "schedule").items() if type(value) is int]


def _size_and_labels(data: Dataset | None) -> str:
    if data is None:
        return "none"
    checksum = zlib.crc32(data.labels.astype(data.labels.dtype.newbyteorder("<")).tobytes())
    return f"{len(data)} samples of shape {data.sample_shape} with labels {checksum:08x}"


def _differ(saved: Array | None, outputs: Array | None) -> bool:
    if saved is None or outputs is None:
        return False
    return bool(np.abs(outputs - saved).max() > _ROUNDING * np.abs(saved).max())
