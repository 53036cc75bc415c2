"""`fit`: turns its arguments into the parts of a training loop, and runs that."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.artifact.info import ModelInfo
from nplayers.artifact.predicting import check_scale
from nplayers.autograd.optim import Optimizer
from nplayers.autograd.parameter import generator
from nplayers.datasets import Data, Dataset, as_dataset, balanced_split, check_classes
from nplayers.datasets.classes import matched, places_of
from nplayers.files import owning
from nplayers.kernels import engine, release_buffers
from nplayers.layers import Module, Whitening2d

from .batches import Augmentation, Sampling, Shrinking
from .checkpoint import Checkpoint, StrPath, refusing_inconsistent
from .checks import check_gaps, check_uses_input, output_kind, outputs_of, spread_samples, traced
from .fingerprints import record_training
from .loop import Stopping, Trainer
from .objective import LossFunction, Objective
from .optimizers import Schedule, Update, make_optimizer, make_schedule
from .parallel import Group
from .report import Epoch, History, Progress
from .resume import Saver, find_checkpoint

# The training samples that stay with the model, for `fold` to check itself on.
_KEPT_SAMPLES = 32

# How many input values to look at: about 500 pictures of 32×32, or the least number of large ones.
_VALUES, _LEAST_SAMPLES = 1_500_000, 64


def fit(
    model: Module,
    train: Data,
    validation: Data | float | None = None,
    *,
    loss: str | LossFunction | None = None,
    task: str | None = None,
    epochs: int = 10,
    min_steps: int = 0,
    batch_size: int = 64,
    full_batches: bool = False,
    optimizer: str | Optimizer = "adam",
    lr: float | None = None,
    weight_decay: float | None = None,
    momentum: float | None = None,
    optimizer_options: Mapping[str, Any] | None = None,
    schedule: str | Schedule = "constant",
    clip_grad_norm: float | None = None,
    crop: int = 0,
    flip: bool = False,
    reflect: bool = False,
    alternate: bool = False,
    augment: Augmentation | None = None,
    scales: Sequence[float] | None = None,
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
    """Train a model on its own device, and leave it in evaluation mode with its `trained_on` set.

    Args:
        train: A data set, or an `(inputs, targets)` pair. uint8 inputs are divided by 255.
        validation: The same, or a count or a fraction of `train` to hold out, balanced by class.
        loss: A loss such as `MSELoss()`, its name, or any function from a batch's outputs and
            targets to their mean loss. By default, the usual one for the task.
        task: For a pair: "classification", "multilabel" or "regression". By default the loss
            tells, or for one of your own, the targets' type and shape.
        epochs: Passes over `train` in all, those before a resume included.
        min_steps: Add epochs until the run has this many steps. It then prints and saves about
            once a second, not after each epoch.
        full_batches: An epoch's last batch, if it is short, joins the one before.
        optimizer: An `Optimizer`, or "adam", "adamw", "sgd" (with momentum 0.9), "rmsprop",
            "muon" or "adam-tune" (for fine-tuning: all but the last layer at a hundredth of `lr`),
            which take `lr`, `weight_decay`, `momentum` and any `optimizer_options`.
        schedule: "constant", "linear" or "cosine" (to 0), "one-cycle" (which peaks at `lr`) or
            "plateau"; or a schedule of `optimizer`, stepped after each batch (a plateau: after
            each epoch).
        clip_grad_norm: Scale each step's gradients down to this norm at most.
        crop: Shift each training image at random, by up to this many pixels each way. The gap is
            filled with zeros, or with `reflect`, with the image's mirror image.
        flip: Mirror half of the training images: at random, or with `alternate`, each image in
            every other epoch.
        augment: A function from a batch of inputs and a NumPy generator to the batch to train on.
        scales: Factors for the images' sides in equal parts of the run, such as (0.75, 1).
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
        FloatingPointError: The loss or a weight became NaN or infinite, or the run finished with
            outputs that ignore the input.
    """
    if not isinstance(model, Module):
        raise TypeError(f"fit trains a Module, not a {type(model).__name__}: see load_checkpoint")
    if checkpoint is None and resume:
        raise ValueError("resume needs the checkpoint to resume from")
    _check_counts(epochs=epochs, batch_size=batch_size, patience=patience, max_steps=max_steps)
    group = group or Group()
    with ExitStack() as cleanup:
        saved = None
        if checkpoint is not None and group.rank == 0:
            cleanup.enter_context(owning(Path(checkpoint), checkpoint))
            saved = find_checkpoint(checkpoint, resume)
        saved = group.broadcast(saved)
        seed = _choose_seed(seed, saved, str(checkpoint), group)

        objective = Objective.of(train, loss, task)
        whole = _numbered_as_before(objective.dataset(train), model, saved)
        check_gaps(model, whole, "training set")
        train, held_out = split_off(whole, validation, seed)
        record = record_training(model, train, settings or {})
        if held_out is not None and not isinstance(validation, int | float | np.integer):
            check_gaps(model, held_out, "validation set")
            check_scale(spread_samples(held_out, _KEPT_SAMPLES), record)
        if group.rank == 0:
            check_classes(train)
        if crop or flip:
            _refuse_spatial_targets(train)
        shifts = {"crop": crop, "flip": flip, "reflect": reflect, "alternate": alternate}
        sampling = Sampling(batch_size, seed, shifts, augment, full_batches)
        per_epoch = sampling.steps_per_epoch(train)
        enough = math.ceil(min_steps / per_epoch)
        stopping = Stopping(max(epochs, enough), patience, max_steps, short_epochs=enough > epochs)
        usual = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        if twice := [key for key in optimizer_options or () if usual.get(key) is not None]:
            raise ValueError(f"{twice[0]} is a setting of its own, not one of optimizer_options")
        optimizer = make_optimizer(optimizer, model, **usual | dict(optimizer_options or {}))
        scheduler = make_schedule(schedule, optimizer, stopping.epochs * per_epoch)
        fit_whitening(model, train)
        if group.size > 1:
            model.load_state_dict(group.broadcast(model.state_dict()))
        trainer = Trainer(
            model,
            train,
            held_out,
            objective=objective,
            sampling=sampling,
            update=Update(optimizer, scheduler, momentum, clip_grad_norm, optimizer_options),
            stopping=stopping,
            keep=keep,
            group=group,
            progress=Progress(progress and group.rank == 0),
            on_epoch=on_epoch,
            shrinking=None if scales is None else Shrinking(scales, stopping.epochs),
        )

        saver = None if checkpoint is None else Saver(trainer, checkpoint, record, settings or {})
        if saver is not None and saved is not None:
            saver.resume(saved)
        objective.outputs = output_kind(model, train)
        model.trained_on = replace(record, outputs=objective.outputs)
        model.sample_inputs = spread_samples(train, _KEPT_SAMPLES)
        cleanup.callback(release_buffers)
        has_kernels = model.device == "cpu" and model.dtype == np.float32
        trainer.history.engine = cleanup.enter_context(engine.training(has_kernels, group.rank > 0))
        trainer.run(None if saver is None else saver.save)
        if stopping.finished(trainer.history):
            check_uses_input(model, train, objective.outputs)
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
    held_out = as_dataset(validation, train.classes, train.task)
    if len(held_out) == 0 or held_out.sample_shape != train.sample_shape:
        raise ValueError(
            f"the validation set needs samples of shape {train.sample_shape}, like the training "
            f"set's, but has {len(held_out)} of shape {held_out.sample_shape}"
        )
    if held_out.task != train.task:
        raise ValueError(f"the validation set is for {held_out.task}, not {train.task}")
    if isinstance(validation, Dataset):
        held_out = matched(held_out, train.classes)
    if held_out.labels.shape[1:] != train.labels.shape[1:]:
        raise ValueError(
            f"the validation set needs targets of shape {train.labels.shape[1:]}, like the "
            f"training set's, but has {held_out.labels.shape[1:]}"
        )
    return train, held_out


def _numbered_as_before(train: Dataset, model: Module, saved: Checkpoint | None) -> Dataset:
    """`train` with the class numbers that the model has learnt, if it has only those classes."""
    info = ModelInfo.of(saved or model)
    if not (train.named and info.task == train.task and info.classes != train.classes):
        return train
    if len(places_of(train.classes, info.classes)) < len(train.classes):
        return train  # Another problem, whose classes take the outputs over.
    graph = traced(model, train.sample_shape)
    has_new_head = graph is not None and not info.names_fit(graph.output_shape(train.sample_shape))
    return train if has_new_head else matched(train, info.classes)


def _refuse_spatial_targets(train: Dataset) -> None:
    shape, targets = train.sample_shape, train.labels.shape[1:]
    if len(targets) > 1 or (targets and targets[0] in (math.prod(shape), math.prod(shape[1:]))):
        raise ValueError(
            f"crop and flip would move the inputs but not their targets, whose shape is {targets}: "
            "leave them out (--crop 0 --no-flip), or add moved copies of both to the data"
        )


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ValueError(f"{name} must be at least 1; got {count}")


def _choose_seed(seed: int | None, saved: Checkpoint | None, path: str, group: Group) -> int:
    if seed is None:
        seed = group.broadcast(int(generator().integers(2**31)))
        if saved is not None:
            with refusing_inconsistent(path):
                seed = int(saved.state["plan"]["seed"])
    if seed < 0:
        raise ValueError(f"seed must be 0 or more; got {seed}")
    return seed


def fit_whitening(model: Module, train: Dataset) -> None:
    """Fit each `Whitening2d` that is still random, in order, to samples from all over `train`."""
    layers = [m for m in model.modules() if isinstance(m, Whitening2d) and not m.fitted.numpy()]
    if not layers:
        return
    wanted = max(_LEAST_SAMPLES, _VALUES // math.prod(train.sample_shape))
    rows = np.linspace(0, len(train) - 1, min(wanted, len(train))).astype(np.intp)
    samples = train.take(rows)
    for layer in layers:
        layer.whiten_within(lambda: outputs_of(model, samples))
