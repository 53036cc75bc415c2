"""`fit`: sets up the training loop, and ties it to a checkpoint."""

import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.autograd.optim import Optimizer
from nplayers.autograd.random import generator
from nplayers.autograd.schedules import LRScheduler
from nplayers.datasets import Data, Dataset, as_dataset, balanced_split
from nplayers.kernels import release_buffers
from nplayers.layers import Module

from .checkpoints import Checkpoint, StrPath, blaming, read_checkpoint
from .history import Epoch, History
from .loop import Sampling, Trainer
from .optimisers import Schedule, initial_rates, make_optimizer, make_schedule
from .parallel import Group
from .progress import Progress
from .pruning import masked_prefixes, prune
from .settings import differences


def fit(
    model: Module,
    train: Data,
    validation: Data | float | None = None,
    *,
    epochs: int = 10,
    batch_size: int = 64,
    optimizer: str | Optimizer = "adam",
    lr: float | None = None,
    weight_decay: float | None = None,
    momentum: float | None = None,
    schedule: str | Schedule = "constant",
    crop: int = 0,
    flip: bool = False,
    patience: int | None = None,
    max_steps: int | None = None,
    keep: float | None = None,
    seed: int | None = None,
    checkpoint: StrPath | None = None,
    resume: bool = False,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    on_epoch: Callable[[Epoch], object] | None = None,
    group: Group | None = None,
) -> History:
    """Train a classifier by cross-entropy on its own device, and leave it in evaluation mode.

    Args:
        train: A data set, or an `(inputs, labels)` pair. uint8 inputs are divided by 255.
        validation: The same, or a count or a fraction of `train` to hold out, balanced by class.
        epochs: Passes over `train` in all, those before a resume included.
        optimizer: An `Optimizer`, or "adam", "adamw", "sgd" (with momentum 0.9) or "rmsprop",
            which take `lr`, `weight_decay` and `momentum` where those are given.
        schedule: "constant", "cosine", "one-cycle" (which peaks at `lr`) or "plateau"; or a
            schedule of `optimizer`, stepped after each batch (a plateau: after each epoch).
        crop: Shift each training image at random, by up to this many pixels each way.
        flip: Mirror half of the training images.
        patience: Stop after this many epochs without a new lowest validation loss, and keep the
            weights of the lowest. Without it, the last weights are kept.
        max_steps: Stop at this step, even within an epoch. The schedule still spans `epochs`.
        keep: For a model with masked layers: train, keep this share of each one's weights (those
            that ended largest), rewind, and train again. The history is the second round's.
        seed: Decides the split, the order, the augmentation and dropout. By default it is drawn
            from the generator that `manual_seed` sets.
        checkpoint: A file to save to after each epoch, and every five minutes within one.
        resume: Continue from `checkpoint` if it exists, exactly as if there had been no stop.
        settings: JSON-like data to store in the checkpoint, as its `settings`.
        progress: Print a line for each epoch, and show a bar on a terminal.
        on_epoch: Called with each finished `Epoch`, once it is saved.
        group: The processes that share each batch, from `mpi_group`.

    Raises:
        FloatingPointError: The loss or a weight became NaN or infinite.
    """
    if not isinstance(model, Module):
        raise TypeError(f"fit trains a Module, not a {type(model).__name__}: see load_checkpoint")
    group = group or Group()
    saved = group.broadcast(_find_checkpoint(checkpoint, resume) if group.rank == 0 else None)
    if seed is None:
        seed = group.broadcast(int(generator().integers(2**31)))
        if saved is not None:
            with blaming(str(checkpoint)):
                seed = int(saved.state["plan"]["seed"])
    if seed < 0:
        raise ValueError(f"seed must be 0 or more; got {seed}")
    _check_counts(epochs=epochs, batch_size=batch_size, patience=patience, max_steps=max_steps)
    train, validation = split_off(as_dataset(train), validation, seed)
    if patience is not None and validation is None:
        raise ValueError("patience needs a validation set to watch")
    if keep is not None and not (0 < keep <= 1 and masked_prefixes(model)):
        raise ValueError("keep needs a model with masked layers, and a share above 0, at most 1")

    sampling = Sampling(batch_size, seed, crop, flip)
    optimizer = make_optimizer(
        optimizer, model, lr=lr, weight_decay=weight_decay, momentum=momentum
    )
    scheduler = make_schedule(schedule, optimizer, epochs * sampling.steps_per_epoch(train))
    if group.size > 1:
        model.load_state_dict(group.broadcast(model.state_dict()))
    shown = Progress(progress and group.rank == 0)
    trainer = Trainer(
        model, optimizer, scheduler, train, validation, sampling, epochs, patience, max_steps,
        group, shown, on_epoch,
    )  # fmt: skip
    # What a resumed run must share with the saved one.
    plan = vars(sampling) | {
        "training data": _fingerprint(train),
        "validation data": _fingerprint(validation),
        "optimizer": type(optimizer).__name__,
        "lr": initial_rates(optimizer),
        "weight_decay": [float(g.get("weight_decay", 0)) for g in optimizer.param_groups],
        "momentum": momentum,
        "schedule": "constant" if scheduler is None else type(scheduler).__name__,
        "early stopping": patience is not None,
        "keep": keep,
    }
    # The state to rewind to, for as long as the round before pruning lasts.
    start = None if keep is None else trainer.state_dict()

    def save() -> None:
        if checkpoint is not None and group.rank == 0:
            state = trainer.state_dict() | {"plan": plan, "epochs": epochs, "start": start}
            _checkpoint(model, train, settings, state).save(checkpoint)

    if saved is not None:
        start = _resume(trainer, saved, plan, str(checkpoint))
    try:
        trainer.run(save)
        if keep is not None and start is not None and trainer.finished:
            shown.say(f"keeping the largest {keep:.0%} of the weights, rewinding, training again")
            _rewind(trainer, start, keep)
            start = None
            trainer.run(save)
    finally:
        model.eval().zero_grad()
        release_buffers()
    if trainer.best is not None:
        model.load_state_dict(trainer.best)
        shown.say(f"kept epoch {trainer.history.best_epoch}, whose validation loss was lowest")
    return trainer.history


def split_off(
    train: Dataset, validation: Data | float | None, seed: int
) -> tuple[Dataset, Dataset | None]:
    """The training and validation sets that `fit`'s first arguments stand for."""
    if len(train) == 0:
        raise ValueError("there are no samples to train on")
    if validation is None:
        return train, None
    if isinstance(validation, int | float | np.integer):
        return balanced_split(train, validation, seed) if validation else (train, None)
    held_out = as_dataset(validation, train.classes)
    if len(held_out) == 0 or held_out.sample_shape != train.sample_shape:
        raise ValueError(
            f"the validation set needs samples of shape {train.sample_shape}, like the training "
            f"set's, but has {len(held_out)} of shape {held_out.sample_shape}"
        )
    return train, held_out


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ValueError(f"{name} must be at least 1; got {count}")


def _find_checkpoint(path: StrPath | None, resume: bool) -> Checkpoint | None:
    if path is None and resume:
        raise ValueError("resume needs the checkpoint to resume from")
    if path is None or not Path(path).exists():
        return None
    if not resume:
        raise FileExistsError(f"{path} exists: pass resume=True to continue it, or another path")
    return read_checkpoint(path)


def _fingerprint(data: Dataset | None) -> str:
    if data is None:
        return "none"
    checksum = zlib.crc32(data.labels.astype("<i8").tobytes())
    return f"{len(data)} samples of shape {data.sample_shape} with labels {checksum:08x}"


def _checkpoint(
    model: Module, train: Dataset, settings: Mapping[str, Any] | None, state: dict[str, Any]
) -> Checkpoint:
    # The weights to use are stored once, and `_resume` puts them back in their place.
    used = "model" if state["best"] is None else "best"
    return Checkpoint(
        config=model.config(),
        weights=state.pop(used),
        input_shape=train.sample_shape,
        classes=train.classes,
        preprocessing=train.preprocessing,
        settings=dict(settings or {}),
        state=state,
    )


def _resume(trainer: Trainer, saved: Checkpoint, plan: Mapping[str, Any], path: str) -> Any:
    """Put the trainer where `saved` was, and return the state to rewind to, if any."""
    with blaming(path):
        state = {"model": saved.weights, "best": saved.weights} | saved.state
        old, epochs, start = state["plan"], state["epochs"], state["start"]
        changes = differences({key: old[key] for key in plan}, plan)
        steps = len(state["history"]["step_losses"])
    begun = steps / trainer.sampling.steps_per_epoch(trainer.train)
    if changes:
        raise ValueError(f"cannot resume {path} with other settings: {changes}")
    if begun > trainer.epochs:
        raise ValueError(f"{path} is {begun:.3g} epochs in, which is past epochs={trainer.epochs}")
    with blaming(path):
        if start is not None:
            trainer.load_state_dict(start)  # so that a bad one is refused now, not hours later
        trainer.load_state_dict(state)
    if (
        isinstance(trainer.schedule, LRScheduler)
        and epochs != trainer.epochs
        and trainer.group.rank == 0
    ):
        warnings.warn(
            f"the schedule was laid out for {epochs} epochs and now spans {trainer.epochs}, so "
            "the result will differ from a run without a stop",
            stacklevel=3,
        )
    trainer.progress.say(f"resuming after step {len(trainer.history.step_losses)}")
    return start


def _rewind(trainer: Trainer, start: Mapping[str, Any], keep: float) -> None:
    trained, seconds = trainer.best or trainer.model.state_dict(), trainer.history.seconds
    trainer.load_state_dict(start)
    prune(trainer.model, trained, keep)
    trainer.history.seconds = seconds
