"""What the corruptions share: color spaces, filters and resampling. Batches are N×C×H×W."""

from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Array: TypeAlias = Any
"""A NumPy array, whose arithmetic its type stubs leave untyped."""


def quantize(x: Array) -> Array:
    """From the 0 to 1 scale to uint8. This truncates, as CIFAR-10-C's generator does."""
    return np.clip(x * 255, 0, 255).astype(np.uint8)


def luma(x: Array) -> Array:
    """The gray levels of RGB or gray images, as one channel."""
    if x.shape[1] == 1:
        return x
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def match_channels(rgb: Array, x: Array) -> Array:
    """A batch of RGB colors as they appear in the images `x`, which may be gray."""
    return rgb if x.shape[1] == 3 else luma(rgb)


# The order of the operations in the two conversions decides which way a value is truncated.
# This one reproduces the official files byte for byte.


def rgb_to_hsv(x: Array) -> tuple[Array, Array, Array]:
    """Hue, saturation and value, each N×H×W and in 0 to 1. Gray has hue 0."""
    red, green, blue = x.swapaxes(0, 1)
    value = x.max(axis=1)
    chroma = value - x.min(axis=1)
    gray = chroma == 0
    largest = [gray, blue == value, green == value]
    sector = np.select(largest, [0, 4, 2], 0)
    lean = np.select(largest, [0, red - green, blue - red], green - blue)
    hue = (sector + lean / np.where(gray, 1, chroma)) / 6
    return hue + (hue < 0), chroma / np.where(gray, 1, value), value


def hsv_to_rgb(hue: Array, saturation: Array, value: Array) -> Array:
    """The inverse of `rgb_to_hsv`."""
    sector = (hue * 6).astype(np.uint8)
    progress = hue * 6 - sector
    # How much saturation a channel loses, sector by sector, starting at its own hue.
    loss = [0, progress, 1, 1, 1 - progress, 0]
    channels = [np.choose((sector + start) % 6, loss) for start in (0, 4, 2)]
    return np.stack([value * (1 - lost * saturation) for lost in channels], axis=1)


def gaussian(x: Array, sigma: float, mode: str = "nearest", cut: float = 4) -> Array:
    """A Gaussian filter, cut off at `cut` times sigma. By default the edge pixels repeat."""
    from scipy.ndimage import gaussian_filter

    return gaussian_filter(x, sigma, mode=mode, truncate=cut, axes=(-2, -1))


def correlate(x: Array, kernel: Array, mode: str = "mirror") -> Array:
    """Slide a 2-D kernel over each plane. By default the border mirrors about the edge pixel."""
    from scipy import ndimage

    weights = kernel.reshape((1,) * (x.ndim - 2) + kernel.shape)
    return ndimage.correlate(x, weights, mode=mode)


def center_zoom(x: Array, factor: float) -> Array:
    """Enlarge about the center, bilinearly, and keep the size."""
    height, width = x.shape[-2:]
    wide = x.reshape(-1, width) @ _zoom_matrix(width, factor, x.dtype).T
    return _zoom_matrix(height, factor, x.dtype) @ wide.reshape(x.shape)


def _zoom_matrix(side: int, factor: float, dtype: np.dtype[Any]) -> Array:
    kept = int(np.ceil(side / factor))
    sources = (side - kept) // 2 + np.linspace(0, kept - 1, round(kept * factor))
    trim = (len(sources) - side) // 2
    distances = np.abs(sources[trim : trim + side, None] - np.arange(side))
    return np.maximum(1 - distances, 0).astype(dtype)


def smear(x: Array, degrees: Array, radius: int, sigma: float) -> Array:
    """Blur each image along its own angle, with 2 × radius + 1 one-sided Gaussian taps."""
    reach = 2 * radius
    taps = np.arange(reach + 1)
    weights = np.exp(-0.5 * (taps / sigma) ** 2)
    padded = np.pad(x.astype(np.float32), [(0, 0), (0, 0), (reach, reach), (reach, reach)], "edge")
    shifted = sliding_window_view(padded, x.shape[2:], axis=(2, 3))
    angles = np.radians(degrees)
    shifts = np.rint(taps[:, None] * [[np.sin(angles)], [np.cos(angles)]])
    rows, columns = reach + shifts.astype(int)
    total = np.zeros(x.shape, np.float32)
    for weight, row, column in zip(weights / weights.sum(), rows, columns, strict=True):
        total += float(weight) * shifted[np.arange(len(x)), :, row, column]
    return total


def gather(x: Array, rows: Array, columns: Array) -> Array:
    """The pixels of each image at its own whole-number coordinates, which are N×H×W."""
    count, channels, height, width = x.shape
    planes = np.arange(count * channels).reshape(count, channels, 1, 1) * (height * width)
    return x.take(planes + (rows * width + columns)[:, None])


def resample(x: Array, rows: Array, columns: Array, mode: str) -> Array:
    """Like `gather`, bilinearly, at any coordinates. `mode` is `numpy.pad`'s for the borders."""
    above, below, down = _neighbours(rows, x.shape[2], mode)
    left, right, across = _neighbours(columns, x.shape[3], mode)

    def line(row: Array) -> Array:
        start = gather(x, row, left)
        return start + across * (gather(x, row, right) - start)

    top = line(above)
    return top + down * (line(below) - top)


def _neighbours(places: Array, side: int, mode: Any) -> tuple[Array, ...]:
    """The pixels on either side of each place, and how far it lies from the first."""
    before = np.floor(places).astype(int)
    margin = int(np.abs(before).max()) + 1
    inside = np.pad(np.arange(side), margin, mode)
    return inside[before + margin], inside[before + margin + 1], (places - before)[:, None]
