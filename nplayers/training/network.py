"""A run's network: built from its settings, restored from its checkpoint, and folded."""

import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nplayers import models
from nplayers.artifact import Program
from nplayers.autograd.backend import Shape
from nplayers.datasets import Dataset
from nplayers.files import check_replaceable
from nplayers.folding import fold
from nplayers.layers import Module, Normalize, Sequential
from nplayers.models.signals import plain_mlp
from nplayers.models.sound import FOR_REGRESSION
from nplayers.reports import name_outputs

from .checkpoint import load_checkpoint, read_checkpoint
from .evaluation import spread_samples
from .settings import StrPath

# Training samples on which the program is compared with the model. More would only cost time.
_CHECKED = 128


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


def checked_fold(model: Module, train: Dataset) -> Program:
    """`model` as a program, which has been compared with it on training samples."""
    return fold(model, train.sample_shape, check=spread_samples(train, _CHECKED))


def fold_checkpoint(
    path: Path,
    out: Path,
    input_shape: Sequence[int] | None = None,
    builder: str | None = None,
    **options: Any,
) -> Program:
    """Fold the checkpoint `path` into the artifact `out`, as `nplayers fold` does.

    `builder` is the "file.py:function" of a model with layers of your own. `options` go to `fold`.
    """
    checkpoint = read_checkpoint(path)
    check_replaceable(out, "artifact")
    shape = checkpoint.input_shape or tuple(input_shape or ())
    if not shape:
        raise ValueError(f"{path} does not say what it takes: give --input-shape")
    if input_shape and tuple(input_shape) != shape:
        raise ValueError(f"{path} was trained on {shape}, so it takes no --input-shape")
    model = load_model(path, builder)
    try:
        outputs = model.output_shape(shape)
        is_named = checkpoint.classes and len(outputs) <= 1
        classes = name_outputs(checkpoint.classes, math.prod(outputs)) if is_named else None
        preprocessing = checkpoint.preprocessing
        program = fold(model, shape, classes=classes, preprocessing=preprocessing, **options)
    except TypeError as error:  # A forward that cannot be traced.
        raise ValueError(f"cannot fold {path}: {error}") from error
    program.save(out)
    return program
