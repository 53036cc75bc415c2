"""Cross-entropy and its gradient, in one launch and a sum."""

from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, replaceable, to_device, total

from .. import softmax
from ..buffers import empty
from ..layout import contiguous
from .checking import replaces
from .launching import by_value, launch

# One thread reads a sample's logits. For more, CuPy's reductions are worth their launches.
_MOST_CLASSES = 256


@replaces(softmax.cross_entropy)
def _cross_entropy(logits: Array, labels: Array, by: softmax.LossOptions, learns: bool) -> Any:
    count, classes = logits.shape
    if classes > _MOST_CLASSES or labels.dtype != np.int64:
        return NotImplemented
    mass = by_value(_checked_mass(labels, classes, by))
    weights = None if by.weight is None else to_device(by.weight.astype(logits.dtype), "cuda")
    inputs = contiguous(logits), contiguous(to_device(labels, "cuda")), np.int64(by.ignore_index)
    losses, slopes = empty((count,), logits), empty(logits.shape, logits) if learns else None
    options = weights, by.smoothing, mass
    launch("cross_entropy", count, logits, count, classes, *inputs, *options, losses, slopes)
    return losses if by.reduction == "none" else total(losses, (0,)).reshape(()), slopes


@replaceable  # So that a replay calls it on the host, with each step's labels.
def _checked_mass(labels: Array, classes: int, by: softmax.LossOptions) -> Array:
    """The `Mass` of losses.cu. The kernel indexes by the labels, so they must be in range."""
    counted = labels
    if 0 <= by.ignore_index < classes or labels.view(np.uint64).max() >= classes:
        softmax.check_labels(labels, classes, by.ignore_index)
        counted = labels[labels != by.ignore_index]
    mass = len(counted) if by.weight is None else by.weight[counted].sum()
    return np.array([mass if by.reduction == "mean" else 1], np.float64)
