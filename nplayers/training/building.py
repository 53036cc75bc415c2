"""The model of a run: a preset or a user's own function, fitted to the data."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nplayers import models
from nplayers.autograd.backend import Shape
from nplayers.datasets import Dataset
from nplayers.folding.lowering import checked_lower
from nplayers.layers import Module, Normalize, Sequential

from .checkpoint import Checkpoint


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
