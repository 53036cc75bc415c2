"""Weights that a downloaded program stores in a smaller form, and computes as it loads."""

import math
from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.native.geometry import PANEL

HEADER = "inference/expanding.h"

# With fewer numbers than this for each of its scales, an array would save little as bytes.
_LEAST_DEPTH = 4
# A scale that is found again from the weights may differ in its last digit.
_ROUNDING = 3e-7


class Expansion(NamedTuple):
    """How to make weights of stored ones, which have the shape (blocks, taps · depth, PANEL).

    Attributes:
        scales: (blocks, PANEL), by which the stored numbers are multiplied.
        transform: (planes, taps), which then mixes the taps of each block.
        steps: The numbers from one plane of the result to the next, and from one block.
    """

    scales: Array
    transform: Array
    steps: tuple[int, int]


def as_int8(weights: Array) -> tuple[Array, Array] | None:
    """Packed weights as (blocks, depth, PANEL) bytes and their scales, if they were quantized.

    An output's weights are then whole multiples of a 127th of the largest. It is a lane of each
    panel in a convolution's weights, and a row in a matrix.
    """
    if weights.ndim < 2 or weights.shape[-1] % PANEL:
        return None
    for count, axes in [(math.prod(weights.shape[:-2]), (1,)), (len(weights), (1, 2))]:
        blocks = weights.reshape(count, -1, PANEL)
        scales = np.abs(blocks).max(axes, keepdims=True) / np.float32(127)
        with np.errstate(invalid="ignore"):
            whole = np.rint(blocks / np.where(scales, scales, 1))
        if blocks.shape[1] >= _LEAST_DEPTH and np.allclose(whole * scales, blocks, _ROUNDING, 0):
            return whole.astype(np.int8), np.broadcast_to(scales[:, 0], (count, PANEL))
    return None
