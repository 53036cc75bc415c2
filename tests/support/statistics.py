"""Models whose running statistics have seen data."""

import numpy as np

from nplayers.autograd.backend import to_device
from tests.support.checks import shaken


def used(model, shape, rng, device="cpu", dtype=np.float64):
    """`model` in evaluation mode, with parameters and statistics as if from training."""
    shaken(model, rng).to(device, dtype)
    for _ in range(2):
        model(to_device(rng.normal(0.3, 1, (6, *shape)).astype(dtype), device))
    return model.eval()
