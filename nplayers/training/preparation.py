"""What a run's settings come to before training: the splits, the model and the loss."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nplayers import datasets, models
from nplayers.autograd import Tensor, manual_seed
from nplayers.autograd.backend import Shape
from nplayers.datasets import Dataset, MissingSplit
from nplayers.datasets.catalogue import splits_of
from nplayers.datasets.classes import matched
from nplayers.datasets.dataset import channels_first
from nplayers.datasets.statistics import class_counts
from nplayers.folding.checking import checked_lower
from nplayers.layers import Module, Normalize, Sequential
from nplayers.layers.losses import Loss
from nplayers.models import PRESETS

from .checkpoint import Checkpoint
from .fitting import split_off
from .objective import LOSSES, TASKS
from .settings import Settings

_VALIDATION_SHARE = 0.2


def build_model(
    name: str,
    input_shape: Shape,
    num_classes: int,
    normalize: Sequence[Sequence[float]] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Module:
    """Build a preset, or call "file.py:function"; `normalize=(mean, std)` adds a first layer.

    The function gets `options`, and `num_classes` and `input_shape` if it has such parameters.
    """
    facts = {"num_classes": num_classes, "input_shape": input_shape}
    options = dict(options or {})
    if fixed := sorted(options.keys() & {*facts, "normalize"}):
        raise ValueError(f"{fixed[0]} comes from the data, and cannot be given as an option")
    if ":" not in name:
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


def model_of_run(
    name: str,
    input_shape: Shape,
    outputs: int,
    settings: Mapping[str, Any],
    weights: bool | str = False,
) -> Module:
    """Build `name` as a run's stored `settings` say. `weights` are the pretrained ones to read.

    A regression's model ends with a layer that gives its outputs the targets' mean and deviation.
    """
    if settings.get("pretrained"):
        unfreeze = bool(settings.get("unfreeze"))
        model = models.for_fine_tuning(name, outputs, input_shape, weights, unfreeze)
    else:
        statistics, options = settings.get("statistics"), settings.get("options")
        model = build_model(name, input_shape, outputs, statistics, options)
    if settings.get("target_statistics") is None:
        return model
    mean, deviation = np.array(settings["target_statistics"])
    return Sequential(model, Normalize(-mean / deviation, 1 / deviation))


def rebuild_model(name: str, checkpoint: Checkpoint) -> Module:
    """Build `name` with the arguments that the checkpoint's run gave it, without its weights."""
    return model_of_run(name, checkpoint.input_shape, len(checkpoint.classes), checkpoint.settings)


def check_model(model: Module, train: Dataset) -> None:
    """Refuse now a model that could not be folded after hours of training."""
    try:
        checked_lower(model, train.sample_shape)
    except TypeError as error:
        raise ValueError(f"the model could not be saved as an artifact: {error}") from error
    wanted = (len(train.classes), *train.labels.shape[2:])
    shape = tuple(model.output_shape(train.sample_shape))
    is_one_score = train.task == "classification" and wanted == (2,) and shape in ((1,), ())
    if shape != wanted and not is_one_score:
        has = f"targets of shape {wanted}" if train.task == "regression" else f"{wanted[0]} classes"
        raise ValueError(f"the model's output has shape {shape}, but the data has {has}")


def _import_function(name: str) -> Callable[..., Any]:
    file, _, attribute = name.rpartition(":")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(f"nplayers_model_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError(f"there is no Python file {file}; a model is file.py:function")
    # As when the file is run as a script, it may import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        raise ValueError(f"{file} has no function named {attribute!r}")
    return function


class Standardised(Loss):
    """A regression's loss in units of each target's standard deviation, so that all weigh alike."""

    task = "regression"

    def __init__(self, loss: Loss, deviations: Sequence[float]) -> None:
        super().__init__()
        self.loss, self._deviations = loss, np.array(deviations)

    def __call__(self, input: Any, target: Any) -> Tensor:
        units = self._deviations.reshape(-1, *[1] * (input.ndim - 2))
        unit = Tensor(units).to(input.device, input.dtype)
        return self.loss(input / unit, Tensor(target) / unit)

    def __repr__(self) -> str:
        return f"Standardised({self.loss!r})"


def run_loss(settings: Settings, train: Dataset, deviations: Sequence[float] | None) -> Loss:
    """The loss that `settings` name. `deviations` are those of a regression's targets."""
    name = settings.loss or TASKS[train.task].loss
    if name not in LOSSES or LOSSES[name].task != train.task:
        suited = [key for key, loss in LOSSES.items() if loss.task == train.task]
        raise ValueError(f"the loss for {train.task} is {' or '.join(suited)}, not {name}")
    options: dict[str, Any] = {}
    # A recipe's own smoothing does not bar its network from other tasks.
    usual = PRESETS[settings.model].recipe.label_smoothing if settings.model in PRESETS else 0
    if train.task == "classification":
        options["label_smoothing"] = settings.label_smoothing
    elif settings.label_smoothing not in (0, usual):
        raise ValueError(f"label smoothing is for classification, and the task is {train.task}")
    if settings.class_weights is not None:
        key = "weight" if train.task == "classification" else "pos_weight"
        options[key] = _class_weights(settings.class_weights, train)
    loss = LOSSES[name](**options)
    return loss if deviations is None else Standardised(loss, deviations)


def _class_weights(text: str, train: Dataset) -> np.ndarray:
    if train.task == "regression":
        raise ValueError("a regression has no classes to weigh")
    if text == "balanced":
        counts = np.maximum(list(class_counts(train).values()), 1)
        if train.task == "multilabel":
            return np.asarray(np.maximum(len(train) - counts, 1) / counts)
        return np.asarray(len(train) / len(counts) / counts)
    try:
        weights = np.array(text.split(","), float)
    except ValueError:
        weights = np.empty(0)
    if len(weights) != len(train.classes):
        raise ValueError(
            f"the class weights are balanced, or {len(train.classes)} numbers with commas between "
            f"them, not {text!r}"
        )
    return weights


@dataclass(frozen=True)
class Prepared:
    """The parts of a run. `stored` is what its checkpoint keeps as its `settings`."""

    model: Module
    loss: Loss
    train: Dataset
    validation: Dataset | None
    test: Dataset | None
    stored: dict[str, Any]


def prepare(
    settings: Settings, test: bool, like: Checkpoint | None = None, resuming: bool = False
) -> Prepared:
    """Load the data and build the model. A fault in either shows now, not after training.

    `like` is an earlier run on the same data. When `resuming`, no pretrained weights are read.
    """
    train, validation, test_set = _load_splits(settings, test, like)
    normalize = settings.normalize and not settings.pretrained
    targets = datasets.target_statistics(train) if train.task == "regression" else None
    stored = settings.to_json() | {
        "statistics": datasets.channel_statistics(train) if normalize else None,
        "target_statistics": targets,
    }
    loss = run_loss(settings, train, None if targets is None else targets[1])
    manual_seed(settings.seed)
    weights = False if resuming else settings.pretrained or False
    model = model_of_run(settings.model, train.sample_shape, len(train.classes), stored, weights)
    check_model(model, train)
    return Prepared(model, loss, train, validation, test_set, stored)


def took_channels_last(run: Checkpoint) -> bool:
    """Whether a run took an .npz file's arrays as stored, where a new one would move an axis."""
    if run.settings.get("dataset") != "npz":
        return False
    # A checkpoint without a record does not say its type, and uint8 is moved most readily.
    batch = np.empty((0, *run.input_shape), (run.trained_on and run.trained_on.dtype) or np.uint8)
    return channels_first(batch).shape != batch.shape


def _load_splits(
    settings: Settings, test: bool, like: Checkpoint | None
) -> tuple[Dataset, Dataset | None, Dataset | None]:
    options = settings.data_options
    if like is not None and took_channels_last(like):
        options = options | {"like": like}
    if like is not None and settings.dataset == "folder":  # Releases differ in the default size.
        options = {"image_size": like.input_shape[1:]} | options
    read = splits_of(settings.dataset, settings.data, **options)
    train, test_set = read("train"), None
    held_out: Dataset | float = _VALIDATION_SHARE
    if settings.validation == "test":
        held_out = test_set = read("test")
    elif not isinstance(settings.validation, str):
        held_out = settings.validation
    elif settings.dataset != "tiny-imagenet":  # whose "val" serves as the test set
        with suppress(MissingSplit):
            held_out = read("val")
    if test and test_set is None:
        with suppress(MissingSplit):
            test_set = read("test")
    scored = matched(test_set, train.classes) if test and test_set is not None else None
    return *split_off(train, held_out, settings.seed), scored
