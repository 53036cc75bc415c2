"""Setting a model's whitening layers from its training set."""

import math

import numpy as np

from nplayers.datasets import Dataset
from nplayers.layers import Module, Whitening2d

from .inference import outputs_of

# How many input values to look at: about 500 pictures of 32×32, or the least number of large ones.
_VALUES, _LEAST_SAMPLES = 1_500_000, 64


def fit_whitening(model: Module, train: Dataset) -> None:
    """Fit each `Whitening2d` that is still random, in order, to samples from all over `train`."""
    layers = [m for m in model.modules() if isinstance(m, Whitening2d) and not m.fitted.numpy()]
    if not layers:
        return
    wanted = max(_LEAST_SAMPLES, _VALUES // math.prod(train.sample_shape))
    rows = np.linspace(0, len(train) - 1, min(wanted, len(train))).astype(np.intp)
    samples = train.take(rows)
    for layer in layers:
        layer.whiten_within(lambda: outputs_of(model, samples))
