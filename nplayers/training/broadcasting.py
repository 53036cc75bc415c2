"""Finding out, from its values alone, whether a loss of the user's own broadcasts its targets."""

import math
from collections.abc import Callable

import numpy as np

from nplayers.autograd.backend import Array, Shape


def broadcasts(loss: Callable[[Array, Array], float], outputs: Shape, targets: Shape) -> bool:
    """Whether `loss` pairs each output with several targets, or each target with several outputs.

    The shapes are one sample's. Such a loss cannot tell the order of what it stretches over, while
    one that gives each column a meaning of its own, such as a mean and a variance, can.
    """
    x = np.linspace(0.2, 0.7, 2 * math.prod(outputs)).reshape(2, *outputs)
    y = (np.arange(2 * math.prod(targets)) % 2).reshape(2, *targets)
    if len(outputs) == len(targets):
        pairs = enumerate(zip(outputs, targets, strict=True), 1)
        axes = tuple(axis for axis, (one, other) in pairs if one != other)
        if not axes or any(min(x.shape[axis], y.shape[axis]) > 1 for axis in axes):
            return False
        reordered = np.roll(x, 1, axes), np.roll(y, 1, axes)
    elif math.prod(outputs) == math.prod(targets) == 1:  # Every sample meets every other's target.
        reordered = x, np.roll(y, 1, 0)
    else:
        return False
    value = loss(x, y)
    reads_targets = not math.isclose(value, loss(x, np.zeros_like(y)), rel_tol=1e-5)
    return reads_targets and math.isclose(value, loss(*reordered), rel_tol=1e-5)
