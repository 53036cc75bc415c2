"""`fit`, and `train_model`, which makes a training loop of its options or of a run's settings."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np

from nplayers.artifact.info import ModelInfo
from nplayers.artifact.inputs import check_scale
from nplayers.autograd.optim import Optimizer
from nplayers.autograd.parameter import generator
from nplayers.datasets import Data, Dataset, balanced_split, check_classes
from nplayers.datasets.classes import check_columns, matched, places_of
from nplayers.datasets.dataset import as_dataset
from nplayers.datasets.splits import BY_POSITION
from nplayers.datasets.statistics import listed
from nplayers.datasets.tables.frames import frame_dataset, has_frame
from nplayers.kernels import engine, release_buffers
from nplayers.layers import DenseEnsemble, Module
from nplayers.models.signals import MLP

from .batches import WARPS, Augmentation, ProgressiveResizing, Sampling, batch_size_for
from .checkpoint import Checkpoint, refusing_inconsistent
from .evaluation import (
    check_gaps,
    check_uses_input,
    objective_for,
    output_kind,
    spread_samples,
    traced,
    training_output_kind,
)
from .fingerprints import fingerprint, record_training
from .initialization import adapt_to_table, fit_whitening
from .loop import Stopping, Trainer
from .objective import LossFunction, Objective
from .optimizers import Schedule, Update, make_optimizer, make_schedule
from .parallel import Group
from .report import Epoch, History, Progress
from .resume import Saver, locked_checkpoint
from .settings import FIT_OPTIONS, OPTIONS, StrPath

# The training samples that stay with the model, for `fold` to check itself on.
_KEPT_SAMPLES = 32

# Each default that `mlp`'s recipe changes, and the argument which, if given, leaves it as it was.
_MLP_DEFAULTS = {
    "epochs": "epochs",
    "min_steps": "epochs",
    "batch_size": "batch_size",
    "optimizer": "optimizer",
    "lr": "optimizer",
    "weight_decay": "optimizer",
    "schedule": "optimizer",
}

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _with_mlp_defaults(fit: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`fit`, whose defaults for a model with a `DenseEnsemble` are those of the command.

    Only a wrapper can tell an argument that was left out from one that equals its default.
    """

    @functools.wraps(fit)
    def call(*arguments: _Arguments.args, **given: _Arguments.kwargs) -> _Result:
        model = arguments[0] if arguments else given.get("model")
        if isinstance(model, Module) and any(isinstance(m, DenseEnsemble) for m in model.modules()):
            for name in [name for name, unless in _MLP_DEFAULTS.items() if unless not in given]:
                given.setdefault(name, getattr(MLP, name))
        return fit(*arguments, **given)

    return call


@_with_mlp_defaults
def fit(
    model: Module,
    train: Data,
    validation: Data | float | None = None,
    *,
    loss: str | LossFunction | None = None,
    task: str | None = None,
    epochs: int = 10,
    min_steps: int = 0,
    batch_size: int | None = 64,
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
    rotate: float = 0.0,
    zoom: float = 0.0,
    elastic: float = 0.0,
    augment: Augmentation | None = None,
    scales: Sequence[float] | None = None,
    patience: int | None = None,
    max_steps: int | None = None,
    keep: float | None = None,
    seed: int | None = None,
    replay: bool | None = None,
    checkpoint: StrPath | None = None,
    resume: bool = False,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    on_epoch: Callable[[Epoch], object] | None = None,
    group: Group | None = None,
) -> History:
    """Train a model on its own device, and leave it in evaluation mode with its `trained_on` set.

    For the preset `mlp`, the defaults of the epochs, batches and optimizer are its recipe's.

    Args:
        train: A data set, or an `(inputs, targets)` pair. uint8 inputs are divided by 255. The
            inputs may be a data frame of pandas or Polars.
        validation: The same, or a count or a fraction of `train` for `balanced_split` to hold out.
        loss: A loss such as `MSELoss()`, its name, or any function from a batch's outputs and
            targets to their mean loss. By default, the usual one for the task.
        task: For a pair: "classification", "multilabel", "regression" or "segmentation". By
            default it is the loss's, or without a loss, the targets are classes or masks. With a
            loss of your own, the targets' type and shape tell.
        epochs: Passes over `train` in all, those before a resume included.
        min_steps: Add epochs until the run has this many steps. It then prints and saves about
            once a second, not after each epoch.
        batch_size: With None, a tenth of `train`, but from 16 to 128.
        full_batches: An epoch's last batch, if it is short, joins the one before.
        optimizer: An `Optimizer`, or "adam", "adamw", "sgd" (with momentum 0.9), "rmsprop",
            "muon" or "adam-tune" (for fine-tuning: all but the last layer at a hundredth of `lr`),
            which take `lr`, `weight_decay`, `momentum` and any `optimizer_options`.
        schedule: "constant", "linear" or "cosine" (to 0), "one-cycle" (which peaks at `lr`) or
            "plateau"; or a schedule of `optimizer`, stepped after each batch (a plateau: after
            each epoch).
        clip_grad_norm: Scale each step's gradients down to this norm at most.
        crop: Random crop: shift each training image by up to this many pixels each way. It is
            padded with zeros, or with `reflect`, by reflection.
        flip: Flip half of the training images horizontally: at random, or with `alternate`, each
            image in every other epoch.
        rotate: Turn each training image by up to this many degrees either way.
        zoom: Scale each training image by a factor from 1 − zoom to 1 + zoom.
        elastic: Distort each training image by a smooth random field, whose standard deviation
            is this many pixels.
        augment: A function from a batch of inputs and a NumPy generator to the batch to train on.
            For segmentation, the batch is the pair (images, masks).
        scales: Factors for the images' sides in equal parts of the run, such as (0.75, 1).
        patience: Stop after this many epochs without a new lowest validation loss, and keep the
            weights of the lowest. Without it, the last weights are kept.
        max_steps: Stop at this step, even within an epoch. The schedule still spans `epochs`.
        keep: For a model with masked layers: train, keep this fraction of each one's weights (those
            that ended largest), rewind, and train again. The history is the second round's.
        seed: Decides the split, the order, the augmentation and dropout. By default it is drawn
            from the generator that `manual_seed` sets.
        replay: Record a step once and replay it, with the same results. None does so if all
            the step's code is the library's. True extends it to yours, or says why it cannot.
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
    given = locals()
    options = {name: given[name] for name in FIT_OPTIONS}
    if not isinstance(model, Module):
        raise TypeError(f"fit trains a Module, not a {type(model).__name__}: see load_checkpoint")
    if checkpoint is None and resume:
        raise ValueError("resume needs the checkpoint to resume from")
    group = group or Group()

    def refuse() -> None:
        if not resume and Path(checkpoint or "").exists():
            raise FileExistsError(
                f"{checkpoint} exists: pass resume=True to continue it, or another path"
            )

    with locked_checkpoint(checkpoint, checkpoint, refuse, group) as saved:
        options["seed"] = _choose_seed(seed, saved, str(checkpoint), group)
        objective = objective_for(model, train, loss, task)
        if has_frame(train):
            train = frame_for_training(*train, objective.task, ModelInfo.of(saved or model), model)
        whole = training_set(objective.dataset(train), model, saved)
        if saved is not None and saved.trained_on.split_by == BY_POSITION:
            whole = whole.subset(slice(None))
            whole.split_by, whole.groups, whole.times = BY_POSITION, None, None
        return train_model(
            model,
            *split_off(whole, validation, options["seed"]),
            objective,
            options,
            augment=augment,
            checkpoint=checkpoint,
            saved=saved,
            settings=settings or {},
            progress=Progress(progress and group.rank == 0),
            on_epoch=on_epoch,
            group=group,
        )


def train_model(
    model: Module,
    train: Dataset,
    validation: Dataset | None,
    objective: Objective,
    options: Mapping[str, Any],
    *,
    augment: Augmentation | None = None,
    checkpoint: StrPath | None,
    saved: Checkpoint | None,
    settings: Mapping[str, Any],
    progress: Progress,
    on_epoch: Callable[[Epoch], object] | None,
    group: Group,
) -> History:
    """Train on data that is already split, for `fit` and `run_experiment` alike.

    `options` has a value for each of `FIT_OPTIONS`. The caller holds the lock on `checkpoint`, and
    `saved` is what that file held.
    """
    for name in FIT_OPTIONS:
        if OPTIONS[name].kind == "count" and options[name] is not None and options[name] < 1:
            raise ValueError(f"{name} must be at least 1; got {options[name]}")
    if train.task == "segmentation":
        if options["scales"] is not None:
            raise ValueError("scales would shrink the images but not their masks: leave it out")
        train = objective.dataset(train)
        validation = None if validation is None else objective.dataset(validation)
    record = record_training(model, train, settings)
    if validation is not None:
        check_gaps(model, validation, "validation set")
        check_scale(spread_samples(validation, _KEPT_SAMPLES), record)
    if group.size > 1 and (
        others := group.ranks_unlike_first((record.samples, fingerprint(validation)))
    ):
        raise ValueError(
            f"rank {others[0]} has other data than rank 0, or the same in another order: every "
            "machine needs the same files, and the same versions of the packages that read them"
        )
    if group.rank == 0:
        check_classes(train)

    crops = {name: options[name] for name in ("crop", "flip", "reflect", "alternate", *WARPS)}
    sampling = Sampling(
        options["batch_size"] or batch_size_for(train),
        options["seed"],
        crops,
        augment,
        options["full_batches"],
    )
    per_epoch = sampling.steps_per_epoch(train)
    epochs = max(options["epochs"], math.ceil(options["min_steps"] / per_epoch))
    stopping = Stopping(
        epochs, options["patience"], options["max_steps"], epochs > options["epochs"]
    )
    update = _make_update(model, options, epochs * per_epoch)
    with engine.not_training():  # The first weights must not depend on an earlier loop.
        fit_whitening(model, train)
        adapt_to_table(model, train, objective)
    if group.size > 1:
        model.load_state_dict(group.broadcast(model.state_dict()))
    scales = options["scales"]
    trainer = Trainer(
        model,
        train,
        validation,
        objective=objective,
        sampling=sampling,
        update=update,
        stopping=stopping,
        keep=options["keep"],
        group=group,
        progress=progress,
        on_epoch=on_epoch,
        replay=options["replay"],
        resizing=None if scales is None else ProgressiveResizing(scales, epochs),
    )

    saver = None if checkpoint is None else Saver(trainer, checkpoint, record, options, settings)
    if saver is not None and saved is not None:
        saver.resume(saved)
    objective.outputs = output_kind(model, train)
    objective.training_outputs = training_output_kind(model, train, objective.outputs)
    model.trained_on = replace(record, outputs=objective.outputs)
    model.sample_inputs = spread_samples(train, _KEPT_SAMPLES)
    with ExitStack() as cleanup:
        cleanup.callback(release_buffers)
        has_kernels = model.device == "cpu" and model.dtype == np.float32
        trainer.history.engine = cleanup.enter_context(engine.training(has_kernels, group.rank > 0))
        trainer.run(None if saver is None else saver.save)
        if stopping.finished(trainer.history):
            check_uses_input(model, train, objective.outputs)
    return trainer.history


def frame_for_training(
    frame: Any, targets: Any, task: str, info: ModelInfo, model: Module | None = None
) -> Dataset:
    """A data frame as a training set, whose subjects or times then decide any split.

    A trained model keeps its columns and categories. Otherwise every column is an input, unless
    `model` was built for those that are left when ids and dates are not.
    """
    names = [str(name).strip() for name in frame.columns]
    if info.columns and set(info.columns) <= set(names):
        return frame_dataset(frame, targets, task=task, like=info.preprocessing)
    split_by = None
    with suppress(ValueError):  # What the rule for files leaves open, the caller has settled.
        by_role = frame_dataset(frame, targets, task=task)
        takes_all = model is None or traced(model, (len(names),)) is not None
        if by_role.sample_shape == (len(names),) or not takes_all:
            return by_role
        split_by = by_role.split_by
    return frame_dataset(frame, targets, task=task, include=names, split_by=split_by)


def training_set(data: Dataset, model: Module, saved: Checkpoint | None) -> Dataset:
    """`data` with the class numbers that `model` has learnt. Gaps that it leaves are refused."""
    data = _numbered_as_before(data, model, saved)
    check_gaps(model, data, "training set")
    return data


def split_off(
    train: Dataset, validation: Data | float | None, seed: int
) -> tuple[Dataset, Dataset | None]:
    """The training set, and a validation set: one that is given, or a part held out of `train`."""
    if len(train) == 0:
        raise ValueError("there are no samples to train on")
    if validation is None:
        return train, None
    if isinstance(validation, int | float | np.integer):
        return balanced_split(train, validation, seed) if validation else (train, None)
    if has_frame(validation) and train.columns:
        validation = frame_dataset(*validation, None, train.task, like=train.preprocessing)
    held_out = as_dataset(validation, train.classes, train.task)
    check_columns(held_out, train.preprocessing)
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
    places = places_of(train.classes, info.classes)
    graph = traced(model, train.sample_shape) if places else None
    if not places or (graph and not info.names_fit(graph.output_shape(train.sample_shape))):
        return train  # Another problem, whose classes take the outputs over, or a new head.
    if len(places) == len(train.classes):
        return matched(train, info.classes)
    if moved := [name for name, place in places.items() if place != train.classes.index(name)]:
        raise ValueError(
            f"the data has new classes, and would move {moved[0]!r} to another of the model's "
            f"outputs, which are {listed(info.classes)}: list its classes in that order, as "
            "Dataset(inputs, labels, classes), or to number them anew, set model.trained_on = None"
        )
    return train


def _make_update(model: Module, options: Mapping[str, Any], steps: int) -> Update:
    usual = {name: options[name] for name in ("lr", "weight_decay", "momentum")}
    others = dict(options["optimizer_options"] or {})
    if twice := [key for key in others if usual.get(key) is not None]:
        raise ValueError(f"{twice[0]} is a setting of its own, not one of optimizer_options")
    optimizer = make_optimizer(options["optimizer"], model, **usual | others)
    schedule = make_schedule(options["schedule"], optimizer, steps)
    return Update(optimizer, schedule, options["clip_grad_norm"])


def _choose_seed(seed: int | None, saved: Checkpoint | None, path: str, group: Group) -> int:
    if seed is None:
        seed = group.broadcast(int(generator().integers(2**31)))
        if saved is not None:
            with refusing_inconsistent(path):
                seed = int(saved.state["plan"]["seed"])
    if seed < 0:
        raise ValueError(f"seed must be 0 or more; got {seed}")
    return seed
