"""Cross-entropy, in one launch for each pass."""

from typing import Any

import numpy as np

from nplayers.autograd.backend import Array

from .. import softmax
from ..buffers import empty
from ..layout import contiguous
from .launching import launch, replaces

# One thread reads a sample's logits. For more, CuPy's reductions are worth their launches.
_MOST_CLASSES = 256


@replaces(softmax.label_losses)
def _label_losses(logits: Array, labels: Array) -> Any:
    if logits.shape[1] > _MOST_CLASSES or labels.dtype != np.int64:
        return NotImplemented
    results = empty(labels.shape, logits), empty(logits.shape, logits)
    inputs = map(contiguous, (logits, labels))
    launch("label_losses", len(logits), logits, *logits.shape, *inputs, *results)
    return results


@replaces(softmax.label_gradient)
def _label_gradient(log_odds: Array, labels: Array, on_all: Array, on_label: Array) -> Array:
    if labels.dtype != np.int64 or not log_odds.dtype == on_all.dtype == on_label.dtype:
        return NotImplemented
    out = empty(log_odds.shape, log_odds)
    inputs = map(contiguous, (log_odds, labels, on_all, on_label))
    launch("label_gradient", out.size, out, out.size, out.shape[1], *inputs, out)
    return out
