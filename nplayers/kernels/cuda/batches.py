"""Batches from a set that lies on the GPU."""

import math

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module

from ..buffers import empty
from .launching import MOST_ELEMENTS, launch, structure


def suits(batch_shape: Shape) -> bool:
    """Whether `take` can make batches of this shape."""
    return len(batch_shape) <= 5 and 0 < math.prod(batch_shape) < MOST_ELEMENTS


def take(samples: Array, rows: Array, shifts: Array, mirrored: Array, reflect: bool) -> Array:
    """samples[rows], each read `shifts` places ahead, then perhaps reversed along the last axis.

    The last three arrays are on the host. Beyond a sample's edge lie zeros, or its mirror image.
    """
    out = empty((len(rows), *samples.shape[1:]), samples)
    if out.size:
        picks = np.zeros((len(rows), 5), np.int32)
        picks[:, 0], picks[:, 4 - shifts.shape[1] : 4], picks[:, 4] = rows, shifts, mirrored
        shape = (1, 1, 1, 1, *samples.shape[1:])[-4:]
        layout = structure("6i", *shape, samples.itemsize, reflect)
        picks = array_module(samples).asarray(picks)
        launch("take_batch", out.size, samples, layout, out.size, samples, picks, out)
    return out
