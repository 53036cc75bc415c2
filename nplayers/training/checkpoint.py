"""Checkpoints: the file, its upgrade from earlier releases, and saving and loading a model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nplayers.artifact import hdf5
from nplayers.artifact.hdf5 import ArtifactError, Limits
from nplayers.artifact.info import ModelInfo
from nplayers.autograd.backend import Array, Shape
from nplayers.autograd.optim import Optimizer
from nplayers.datasets import Data, Dataset
from nplayers.datasets.catalogue import OWN_DATA
from nplayers.datasets.dataset import as_dataset, channels_first
from nplayers.datasets.splits import BY_POSITION
from nplayers.datasets.targets import check_task
from nplayers.layers import Module, from_config
from nplayers.layers.config import config_of
from nplayers.runtime.primitive import as_shape

from .fingerprints import (
    arguments_of,
    forward_of,
    layer_change,
    layers_of,
    record_training,
)
from .optimizers import Schedule, Update
from .settings import DEFAULTS, FIT_OPTIONS, FREE_ON_RESUME, StrPath, differences, upgrade_settings

_SYMPTOMS = (ValueError, TypeError, AttributeError, IndexError, ArithmeticError, RecursionError)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The content of a checkpoint file. All arrays are NumPy's, wherever the model was trained.

    `config` is the model's `config()` and `weights` its `state_dict()`: the best weights under
    early stopping, else the latest. `input_shape`, `classes` and `preprocessing` describe the
    training data, as `fold` takes them. `settings` are the run's, and `state` is for resuming.
    An empty `input_shape` is one that `save_checkpoint` was not told.
    """

    config: dict[str, Any] = field(repr=False)
    weights: dict[str, Array] = field(repr=False)
    input_shape: Shape
    classes: list[str]
    preprocessing: dict[str, Any] | None
    settings: dict[str, Any]
    state: dict[str, Any] = field(repr=False)

    @property
    def trained_on(self) -> ModelInfo:
        """The record of the training data and the task."""
        return ModelInfo.from_json(self.state["trained_on"])

    @property
    def is_of_run(self) -> bool:
        """Whether `settings` are a run's, and not whatever a caller of `fit` chose to store."""
        return {"model", "dataset", "statistics"} <= self.settings.keys()

    def save(self, path: StrPath) -> None:
        """Write the file atomically: a kill or a full disk leaves the previous one whole."""
        hdf5.write(path, "checkpoint", vars(self))


def save_checkpoint(
    path: StrPath,
    model: Module,
    data: Data | None = None,
    *,
    input_shape: Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
    task: str | None = None,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Save a model from a loop of your own, for `load_checkpoint` and `nplayers fold`.

    `data` is the training set, of which the file then keeps the record that `fit` would. Without
    it, give `input_shape` and `classes`. `settings` is JSON-like data, such as the epoch.
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"save_checkpoint takes a path and then a Module, not {type(model).__name__}"
        )
    check_task(task or "classification")
    record = ModelInfo.of(model)
    if data is not None:
        task = task or record.task
        task = data.task if isinstance(data, Dataset) else task
        record = record_training(model, as_dataset(data, classes, task or "classification"), {})
    shape = input_shape or record.input_shape or getattr(model, "input_shape", None)
    record = replace(
        record,
        task=task or record.task,
        classes=record.classes if classes is None else [str(name) for name in classes],
        input_shape=list(as_shape(shape, "input_shape")) if shape else [],
    )
    parts = {"optimizer": optimizer, "schedule": schedule}
    state: dict[str, Any] = {
        name: None if part is None else part.state_dict() for name, part in parts.items()
    }
    state |= {
        "plan": _plan(optimizer, schedule),
        "layers": layers_of(model),
        "forward": forward_of(model, record.input_shape),
    }
    Checkpoint(
        config=config_of(model),
        weights=model.state_dict(),
        input_shape=tuple(record.input_shape),
        classes=record.classes,
        preprocessing=record.preprocessing,
        settings=dict(settings or {}),
        state=state | {"own_loop": True, "trained_on": record.to_json()},
    ).save(path)


def read_checkpoint(path: StrPath, limits: Limits | None = None) -> Checkpoint:
    """Read a checkpoint without building its model. A bad file raises `ArtifactError`."""
    tree = hdf5.read(path, "checkpoint", limits)
    with refusing_inconsistent(path):
        tree["input_shape"] = tuple(tree["input_shape"])
        checkpoint = Checkpoint(**tree)
        _check(checkpoint, limits or Limits())
        return upgrade(checkpoint)


def upgrade(old: Checkpoint) -> Checkpoint:
    """A checkpoint of any release with all the keys that are read today. Nothing else fills one."""
    state: dict[str, Any] = {
        "trained_on": {"classes": old.classes, "preprocessing": old.preprocessing},
        "layers": None,  # None is what the file did not record.
        "forward": {},
        "probe": None,
        **old.state,
    }
    # Before the record said how it was split, single samples were drawn by their place.
    state["trained_on"] = {"split_by": BY_POSITION} | state["trained_on"]
    if "history" in state:  # `fit` wrote it, and had the default for any option that came later.
        later = {key: DEFAULTS[key] for key in FIT_OPTIONS if key not in FREE_ON_RESUME}
        state["plan"] = later | {"full_batches": None} | state["plan"]
        for each in filter(None, (state, state.get("start"))):
            each.setdefault("held", [])
    else:
        state.setdefault("plan", {})
    state["plan"] = {k.replace("optimiser", "optimizer"): v for k, v in state["plan"].items()}
    new = replace(old, state=state)
    if not new.is_of_run:
        return new
    settings = {"data_path": None} | upgrade_settings(old.settings)
    # A run goes on reading its data as it began to. Releases differ in a folder's default image
    # size, and the first took an .npz file's arrays as stored, where later ones move an axis.
    is_folder = settings["dataset"] == "folder"
    implied: dict[str, Any] = {"image_size": list(old.input_shape[1:])} if is_folder else {}
    if settings["dataset"] in OWN_DATA and new.trained_on.split_by == BY_POSITION:
        implied["split_by"] = BY_POSITION
    settings["implied_options"] = implied
    # A file without a record does not say its type, on which the move depends.
    dtypes = [new.trained_on.dtype] if new.trained_on.dtype else ["uint8", "float32"]
    shape = (0, *old.input_shape)
    is_moved = any(channels_first(np.empty(shape, dtype)).shape != shape for dtype in dtypes)
    settings["channels_last"] = settings["dataset"] == "npz" and is_moved
    return replace(new, settings=settings)


def load_checkpoint(
    path: StrPath,
    model: Module | None = None,
    limits: Limits | None = None,
    *,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
) -> Module:
    """A checkpoint's model, in evaluation mode, with its best weights.

    The library's layers are rebuilt from their `config()`, on the CPU. A model with your own
    layers must be passed in: it takes the weights, and keeps its device and dtype. An `optimizer`
    and a `schedule` of that model take their saved state too. Another network, kind of optimizer
    or schedule than the saved one is refused.
    """
    checkpoint = read_checkpoint(path, limits)
    parts = {"optimizer": optimizer, "schedule": schedule}
    for name, part in parts.items():
        if part is not None and model is None:
            raise ValueError(f"pass the model that the {name} belongs to")
        if part is not None and checkpoint.state.get(name) is None:
            raise ValueError(f"{path} holds no {name}")
    if model is None:
        model = _rebuild(path, checkpoint)
    else:
        _refuse_another_network(path, checkpoint, model)
        given, saved = _plan(optimizer, schedule), checkpoint.state["plan"]
        if changes := differences(given | saved, given):
            raise ValueError(f"{path} was saved with other settings: {changes}")
        model.load_state_dict(checkpoint.weights)
    with refusing_inconsistent(path):
        for name, part in parts.items():
            if part is not None:
                part.load_state_dict(checkpoint.state[name])
        if optimizer is not None and schedule is not None:
            Update(optimizer, schedule).check_rate(checkpoint.state)
    model.trained_on, model.sample_inputs = checkpoint.trained_on, None
    return model.eval()


def _plan(optimizer: Optimizer | None, schedule: Schedule | None) -> dict[str, Any]:
    """What loading their state does not restore, under the keys of `fit`'s plan."""
    parts = {"optimizer": optimizer, "schedule": schedule}
    names = {name: type(part).__name__ for name, part in parts.items() if part is not None}
    return names | arguments_of(schedule, "schedule")


def _refuse_another_network(path: StrPath, checkpoint: Checkpoint, model: Module) -> None:
    given, saved = layers_of(model), checkpoint.state["layers"]
    if saved is None:  # A file that has only the config tells, unless that has the user's layers.
        with suppress(ArtifactError):
            saved = layers_of(_rebuild(path, checkpoint))
    with refusing_inconsistent(path):
        # Dropout has no say in what the weights mean, and fine-tuning may well change it.
        same = {k: v for k, v in given.items() if v.startswith("Dropout(") and k in (saved or {})}
        change = None if saved is None else layer_change(saved | same, given)
        before = dict(checkpoint.state["forward"])
    if not change and before:
        now = before | forward_of(model, checkpoint.input_shape)
        changed = (
            f"its {k} were {old}, not {now[k]}" for k, old in before.items() if old != now[k]
        )
        change = next(changed, None)
    if change:
        raise ValueError(
            f"the weights in {path} are another network's: {change}. To use them all the same, "
            "call model.load_state_dict(nplayers.training.read_checkpoint(path).weights)"
        )


def _rebuild(path: StrPath, checkpoint: Checkpoint) -> Module:
    with refusing_inconsistent(path):
        stored = sum(array.size for array in checkpoint.weights.values())
        model = from_config(checkpoint.config, max_size=stored)
        if not any(array.dtype == np.float32 for array in checkpoint.weights.values()):
            model.to(dtype=np.float64)
        model.load_state_dict(checkpoint.weights)
    return model


@contextmanager
def refusing_inconsistent(path: StrPath) -> Iterator[None]:
    """Turn the errors that inconsistent content causes in the block into an `ArtifactError`."""
    try:
        yield
    except KeyError as error:
        raise ArtifactError(f"{path} is an inconsistent checkpoint: it lacks {error}") from error
    except _SYMPTOMS as error:
        raise ArtifactError(f"cannot use the checkpoint {path}: {error}") from error


def _check(checkpoint: Checkpoint, limits: Limits) -> None:
    for name in ("config", "weights", "settings", "state"):
        if not isinstance(getattr(checkpoint, name), Mapping):
            raise ValueError(f"its {name} is not a mapping")
    if not all(isinstance(array, np.ndarray) for array in checkpoint.weights.values()):
        raise ValueError("its weights are not all arrays")
    shape, classes = checkpoint.input_shape, checkpoint.classes
    if not all(type(size) is int and size > 0 for size in shape):
        raise ValueError(f"its input shape is {shape}")
    if 4 * math.prod(shape) > limits.max_bytes:
        raise ValueError(f"one input of shape {shape} is over max_bytes={limits.max_bytes}")
    if not (isinstance(classes, list) and all(isinstance(name, str) for name in classes)):
        raise ValueError("its class names are not a list of text")
    if not isinstance(checkpoint.preprocessing, Mapping | None):
        raise ValueError("its preprocessing is not a mapping")
    ModelInfo.from_json(checkpoint.state.get("trained_on"))
