"""The model of a run: a preset or a user's own function, fitted to the data."""

import importlib.util
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nplayers import models
from nplayers.autograd import no_grad
from nplayers.autograd.backend import Shape
from nplayers.datasets import Dataset
from nplayers.folding import fold
from nplayers.layers import Module, Normalize, Sequential, lower

from .checkpoints import Checkpoint
from .evaluation import evaluation_mode, model_inputs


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


def rebuild_model(name: str, checkpoint: Checkpoint) -> Module:
    """Build `name` with the arguments that the checkpoint's run gave it, without its weights."""
    statistics = checkpoint.settings.get("statistics")
    options = checkpoint.settings.get("options")
    return build_model(name, checkpoint.input_shape, len(checkpoint.classes), statistics, options)


def check_model(model: Module, train: Dataset) -> None:
    """Refuse now a model that could not be folded after hours of training."""
    try:
        lower(model, train.sample_shape)
    except TypeError as error:
        raise ValueError(f"the model could not be saved as an artifact: {error}") from error
    if (shape := tuple(model.output_shape(train.sample_shape))) != (len(train.classes),):
        raise ValueError(
            f"the model's output has shape {shape}, but the data has {len(train.classes)} classes"
        )


def compare_with_fold(model: Module, data: Dataset) -> None:
    """Warn if a user's `lower()` describes another function than its `forward`.

    It takes trained weights: the ones and zeros that layers start with hide most such slips.
    """
    inputs = data.take(slice(8))
    with evaluation_mode(model), no_grad():
        expected = model(model_inputs(model, inputs)).numpy()
    error = np.abs(fold(model, data.sample_shape, strategy="layers")(inputs) - expected).max()
    if error > 1e-3 * np.abs(expected).max():
        warnings.warn(
            f"the artifact's logits differ from the model's by up to {error:.2g}: check that each "
            "lower() of your own matches its forward(), then run nplayers fold on the checkpoint",
            stacklevel=3,
        )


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
