"""Checkpoints: a model, what it was trained on, and all that is needed to train on exactly."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nplayers import storage
from nplayers.autograd.backend import Array, Shape
from nplayers.layers import Module, from_config
from nplayers.storage import ArtifactError, Limits

StrPath = str | os.PathLike[str]
_SYMPTOMS = (ValueError, TypeError, AttributeError, IndexError, ArithmeticError, RecursionError)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The content of a checkpoint file. All arrays are NumPy's, wherever the model was trained.

    `config` is the model's `config()` and `weights` its `state_dict()`: the best weights under
    early stopping, else the latest. `input_shape`, `classes` and `preprocessing` describe the
    training data, as `fold` takes them. `settings` are the run's, and `state` is for resuming.
    """

    config: dict[str, Any] = field(repr=False)
    weights: dict[str, Array] = field(repr=False)
    input_shape: Shape
    classes: list[str]
    preprocessing: dict[str, Any] | None
    settings: dict[str, Any]
    state: dict[str, Any] = field(repr=False)

    def save(self, path: StrPath) -> None:
        """Write the file atomically: a kill or a full disk leaves the previous one whole."""
        storage.write(path, "checkpoint", vars(self))


def read_checkpoint(path: StrPath, limits: Limits | None = None) -> Checkpoint:
    """Read a checkpoint without building its model. A bad file raises `ArtifactError`."""
    tree = storage.read(path, "checkpoint", limits)
    with blaming(path):
        tree["input_shape"] = tuple(tree["input_shape"])
        checkpoint = Checkpoint(**tree)
        _check(checkpoint, limits or Limits())
    return checkpoint


def load_checkpoint(
    path: StrPath, model: Module | None = None, limits: Limits | None = None
) -> Module:
    """A checkpoint's model, in evaluation mode, with its best weights.

    The library's layers are rebuilt from their `config()`, on the CPU. A model with your own
    layers must be passed in: it takes the weights, and keeps its device and dtype.
    """
    checkpoint = read_checkpoint(path, limits)
    if model is not None:
        model.load_state_dict(checkpoint.weights)
        return model.eval()
    with blaming(path):
        stored = sum(array.size for array in checkpoint.weights.values())
        model = from_config(checkpoint.config, max_size=stored)
        if not any(array.dtype == np.float32 for array in checkpoint.weights.values()):
            model.to(dtype=np.float64)
        model.load_state_dict(checkpoint.weights)
    return model.eval()


@contextmanager
def blaming(path: StrPath) -> Iterator[None]:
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
    if not shape or not all(type(size) is int and size > 0 for size in shape):
        raise ValueError(f"its input shape is {shape}")
    if 4 * math.prod(shape) > limits.max_bytes:
        raise ValueError(f"one input of shape {shape} is over max_bytes={limits.max_bytes}")
    if not (isinstance(classes, list) and all(isinstance(name, str) for name in classes)):
        raise ValueError("its class names are not a list of text")
    if not isinstance(checkpoint.preprocessing, Mapping | None):
        raise ValueError("its preprocessing is not a mapping")
