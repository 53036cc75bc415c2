"""Batches from a set that lies on the GPU."""

import math

import numpy as np

from nplayers.autograd.backend import Array, Shape, replaceable, to_device

from .. import batches
from ..buffers import empty
from .checking import is_verified, replaces
from .launching import MOST_ELEMENTS, launch, structure


def suits(batch_shape: Shape) -> bool:
    """Whether the kernel can make batches of this shape."""
    fits = len(batch_shape) <= 5 and math.prod(batch_shape) < MOST_ELEMENTS
    return fits and all(batch_shape[1:]) and is_verified(batches.take)


@replaces(batches.take, any_type=True)
def _take(samples: Array, rows: Array | None, picks: Array, reflect: bool) -> Array:
    shape = len(picks), *samples.shape[1:]
    if rows is not None or not (suits(shape) and samples.flags.c_contiguous):
        return NotImplemented
    out = empty(shape, samples)
    if out.size:
        layout = structure("6i", *(1, 1, 1, *shape[1:])[-4:], samples.itemsize, reflect)
        given = to_device(_kernel_picks(picks), "cuda")
        launch("take_batch", out.size, None, layout, out.size, samples, given, out)
    return out


@replaceable  # So that a replay calls it on the host, with each step's picks.
def _kernel_picks(picks: Array) -> Array:
    """The `Pick`s of batches.cu."""
    found, shifts = np.zeros((len(picks), 5), np.int32), picks["shifts"]
    found[:, 0], found[:, 4] = picks["row"], picks["mirrored"]
    found[:, 4 - shifts.shape[1] : 4] = shifts
    return found
