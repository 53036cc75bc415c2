"""The filters of a `Geometry.widened`, which computes neighboring pixels as the channels of one.

Filters are (outputs, channels, *taps), and `stride` is the last axis's before widening.
"""

from typing import Any

import numpy as np

from nplayers.autograd.backend import Array


def widened_filters(filters: Array, pixels: int, stride: int) -> Array:
    """A copy of the filters for each pixel, each one stride further along the last axis."""
    outputs, *middle, taps = filters.shape
    wide = np.zeros((pixels * outputs, *middle, taps + (pixels - 1) * stride), filters.dtype)
    for copy in _copies(outputs, taps, pixels, stride):
        wide[copy] = filters
    return wide


def narrowed_gradient(wide: Array, pixels: int, stride: int) -> Array:
    """The transpose of `widened_filters`: the sum over the copies."""
    outputs, taps = len(wide) // pixels, wide.shape[-1] - (pixels - 1) * stride
    return sum(wide[copy] for copy in _copies(outputs, taps, pixels, stride))


def _copies(outputs: int, taps: int, pixels: int, stride: int) -> list[Any]:
    return [
        np.s_[n * outputs : (n + 1) * outputs, ..., n * stride : n * stride + taps]
        for n in range(pixels)
    ]
