"""Moves between 8-bit pixels, the 0 to 1 scale and colour spaces. Batches are N×C×H×W."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array, whose arithmetic its type stubs leave untyped."""


def quantise(x: Array) -> Array:
    """From the 0 to 1 scale to uint8. This truncates, as CIFAR-10-C's generator does."""
    return np.clip(x * 255, 0, 255).astype(np.uint8)


def luma(x: Array) -> Array:
    """The grey levels of RGB or grey images, as one channel."""
    if x.shape[1] == 1:
        return x
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def match_channels(rgb: Array, x: Array) -> Array:
    """A batch of RGB colours as they appear in the images `x`, which may be grey."""
    return rgb if x.shape[1] == 3 else luma(rgb)


# The order of the operations in the two conversions decides which way a value is truncated.
# This one reproduces the official files byte for byte.


def rgb_to_hsv(x: Array) -> tuple[Array, Array, Array]:
    """Hue, saturation and value, each N×H×W and in 0 to 1. Grey has hue 0."""
    red, green, blue = x.swapaxes(0, 1)
    value = x.max(axis=1)
    chroma = value - x.min(axis=1)
    grey = chroma == 0
    largest = [grey, blue == value, green == value]
    sector = np.select(largest, [0, 4, 2], 0)
    lean = np.select(largest, [0, red - green, blue - red], green - blue)
    hue = (sector + lean / np.where(grey, 1, chroma)) / 6
    return hue + (hue < 0), chroma / np.where(grey, 1, value), value


def hsv_to_rgb(hue: Array, saturation: Array, value: Array) -> Array:
    """The inverse of `rgb_to_hsv`."""
    sector = (hue * 6).astype(np.uint8)
    progress = hue * 6 - sector
    # The share of the saturation that a channel loses, sector by sector, starting at its own hue.
    loss = [0, progress, 1, 1, 1 - progress, 0]
    channels = [np.choose((sector + start) % 6, loss) for start in (0, 4, 2)]
    return np.stack([value * (1 - share * saturation) for share in channels], axis=1)
