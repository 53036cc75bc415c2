"""Checkpoints: the file, its upgrade from earlier releases, and the model that it describes."""

import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nplayers import models
from nplayers.artifact import hdf5
from nplayers.artifact.hdf5 import ArtifactError, Limits
from nplayers.artifact.info import ModelInfo
from nplayers.autograd.backend import Array, Shape
from nplayers.autograd.optim import Optimizer
from nplayers.datasets import Data, Dataset
from nplayers.datasets.catalogue import OWN_DATA
from nplayers.datasets.dataset import as_dataset, channels_first, check_task
from nplayers.datasets.splits import BY_POSITION
from nplayers.layers import Module, Normalize, Sequential, from_config
from nplayers.layers.config import config_of
from nplayers.models.signals import plain_mlp
from nplayers.models.sound import FOR_REGRESSION
from nplayers.runtime.primitive import as_shape

from .fingerprints import (
    activations_of,
    arguments_of,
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
        "activations": activations_of(model, record.input_shape),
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
        "activations": None,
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
    # A file without a record does not say its type, and uint8 is moved most readily.
    batch = np.empty((0, *old.input_shape), new.trained_on.dtype or np.uint8)
    is_moved = channels_first(batch).shape != batch.shape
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


def load_model(checkpoint: StrPath, model: str | None = None) -> Module:
    """A checkpoint's model, in evaluation mode.

    `model` is the `file.py:function` that it was trained from. It is needed only for a user's own
    layers, since a checkpoint holds no code and never causes any to run.
    """
    if model is None:
        return load_checkpoint(checkpoint)
    saved = read_checkpoint(checkpoint)
    built = model_of_run(model, saved.input_shape, len(saved.classes), saved.settings)
    return load_checkpoint(checkpoint, built)


def model_of_run(
    name: str,
    input_shape: Shape,
    outputs: int,
    settings: Mapping[str, Any],
    weights: bool | str = False,
) -> Module:
    """Build `name` as a run's stored `settings` say. `weights` are the pretrained ones to read.

    A regression's model ends with a layer that undoes the standardization of its targets.
    """
    if settings.get("pretrained"):
        unfreeze = bool(settings.get("unfreeze"))
        model = models.for_fine_tuning(name, outputs, input_shape, weights, unfreeze)
    else:
        statistics, options = settings.get("statistics"), settings.get("options")
        if name == "mlp" and settings.get("plain_mlp"):
            first = [] if statistics is None else [Normalize(*statistics)]
            model = Sequential(*first, *plain_mlp(input_shape, outputs, **options or {}))
        else:
            if name == "cnn-audio" and settings.get("target_statistics") is not None:
                options = FOR_REGRESSION | (options or {})
            rate = settings.get("sample_rate")
            model = _build_model(name, input_shape, outputs, statistics, options, rate)
    if settings.get("target_statistics") is None:
        return model
    mean, std = np.array(settings["target_statistics"])
    return Sequential(model, Normalize(-mean / std, 1 / std))


def _build_model(
    name: str,
    input_shape: Shape,
    num_classes: int,
    normalize: Sequence[Sequence[float]] | None = None,
    options: Mapping[str, Any] | None = None,
    sample_rate: int | None = None,
) -> Module:
    """Build a preset, or call "file.py:function"; `normalize=(mean, std)` adds a first layer.

    The function gets `options`, and `num_classes`, `input_shape` and a sound's `sample_rate` if it
    has such parameters.
    """
    of_sound = {"sample_rate": sample_rate} if sample_rate else {}
    facts = {"num_classes": num_classes, "input_shape": input_shape, **of_sound}
    options = dict(options or {})
    if fixed := sorted(options.keys() & {*facts, "normalize"}):
        raise ValueError(f"{fixed[0]} comes from the data, and cannot be given as an option")
    if ":" not in name:
        if name in models.PRESETS and "sample_rate" in models.PRESETS[name].options:
            options |= of_sound
        statistics = None if normalize is None else (normalize[0], normalize[1])
        return models.build(name, num_classes, input_shape, statistics, **options)
    function = _import_function(name)
    signature = inspect.signature(function)
    options |= {k: v for k, v in facts.items() if k in signature.parameters}
    try:
        signature.bind(**options)
    except TypeError as error:
        raise ValueError(f"cannot call {name}: {error}") from None
    model = function(**options)
    if not isinstance(model, Module):
        raise ValueError(f"{name} must return a Module, not {type(model).__name__}")
    return model if normalize is None else Sequential(Normalize(*normalize), model)


def _import_function(name: str) -> Callable[..., Any]:
    file, _, attribute = name.rpartition(":")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(f"nplayers_model_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError(f"there is no Python file {file}; a model is file.py:function")
    # As when the file is run as a script, it may import its neighbors.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        raise ValueError(f"{file} has no function named {attribute!r}")
    return function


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
    before = checkpoint.state["activations"]
    if not change and before is not None:
        now = activations_of(model, checkpoint.input_shape)
        change = None if now in (None, before) else f"its activations were {before}, not {now}"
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
