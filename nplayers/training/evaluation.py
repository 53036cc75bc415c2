"""Accuracy, loss and confusion of a model or an artifact on a data set."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Array, to_device, to_host
from nplayers.datasets import Data, Dataset, as_dataset, batches
from nplayers.datasets.dataset import has_named_labels
from nplayers.layers import Module, cross_entropy
from nplayers.runtime import Program, as_floats

from .parallel import Group


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The mean cross-entropy, and `confusion[i, j]`: how often class i was taken for class j."""

    loss: float
    confusion: Array

    @property
    def accuracy(self) -> float:
        """The share of samples whose largest logit is their label's."""
        return float(self.confusion.trace() / self.confusion.sum())

    @property
    def class_accuracy(self) -> Array:
        """The accuracy on each class; NaN for a class without samples."""
        counts = self.confusion.sum(axis=1)
        return self.confusion.diagonal() / np.where(counts > 0, counts, np.nan)

    def __repr__(self) -> str:
        return f"Evaluation(accuracy={self.accuracy:.4f}, loss={self.loss:.4f})"


def evaluate(
    model: Module | Program, data: Data, batch_size: int = 128, *, group: Group | None = None
) -> Evaluation:
    """Score a model or a folded program on a data set or an `(inputs, labels)` pair.

    uint8 inputs are divided by 255. A model runs in evaluation mode and is left in the mode it
    had. The ranks of a `group` share each batch, and all get the whole result.
    """
    dataset, group = numbered_for(model, data), group or Group()
    if len(dataset) == 0:
        raise ValueError("there are no samples to evaluate")
    loss, pairs = 0.0, []
    with evaluation_mode(model), no_grad():
        for batch in batches(dataset, batch_size, rank=group.rank, ranks=group.size):
            logits = _logits(model, batch.inputs)
            loss += cross_entropy(Tensor(logits), batch.labels, reduction="sum").item()
            classes = logits.shape[1]
            pairs.append(batch.labels * classes + logits.argmax(axis=1))
    confusion = np.bincount(np.concatenate(pairs), minlength=classes**2).reshape(classes, classes)
    loss = float(group.sum(np.array(loss))) / len(dataset)
    if math.isnan(loss):  # argmax takes a NaN for the largest logit.
        warnings.warn("some outputs are NaN or infinite, so the accuracy is void", stacklevel=2)
    return Evaluation(loss, group.sum(confusion))


def numbered_for(model: Module | Program, data: Data) -> Dataset:
    """`data` as a data set in which labels that are names have the model's class numbers."""
    classes = model.classes if isinstance(model, Program) else None
    dataset = as_dataset(data, classes)
    if classes is None and has_named_labels(data) and len(dataset):
        # Sorted names are numbered as in training only if none is missing.
        with evaluation_mode(model), no_grad():
            outputs = _logits(model, dataset.take([0])).shape[1]
        if len(dataset.classes) != outputs:
            raise ValueError(
                f"the labels name {len(dataset.classes)} classes, but the model has {outputs}: "
                "give them all, as in Dataset(inputs, labels, classes)"
            )
    return dataset


def model_inputs(model: Module, inputs: Array) -> Array:
    """A batch as floats on the model's device. uint8 travels as it is, being 4 times smaller."""
    return as_floats(to_device(inputs, model.device), model.dtype)


def _logits(model: Module | Program, inputs: Array) -> Array:
    if isinstance(model, Module):
        return model(model_inputs(model, inputs)).numpy()
    return to_host(model(inputs))


@contextmanager
def evaluation_mode(model: Module | Program) -> Iterator[None]:
    """Run the block in evaluation mode, then give each layer back the mode that it had."""
    training = [m for m in model.modules() if m.training] if isinstance(model, Module) else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
