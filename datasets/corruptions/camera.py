"""Changes of colour, geometry and encoding."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from .filters import gaussian, resample
from .pixels import Array, hsv_to_rgb, quantise, rgb_to_hsv

if TYPE_CHECKING:
    from PIL.Image import Image as Picture


def brightness(x: Array, rng: Generator, offset: float) -> Array:
    """Add to the value of HSV."""
    if x.shape[1] == 1:
        return x + offset
    hue, saturation, value = rgb_to_hsv(x)
    return hsv_to_rgb(hue, saturation, np.minimum(value + offset, 1))


def saturate(x: Array, rng: Generator, factor: float, offset: float) -> Array:
    """Scale and shift the saturation of HSV. One-channel images have none, and stay as they are."""
    if x.shape[1] == 1:
        return x
    hue, saturation, value = rgb_to_hsv(x)
    return hsv_to_rgb(hue, np.minimum(saturation * factor + offset, 1), value)


def contrast(x: Array, rng: Generator, factor: float) -> Array:
    """Scale each value's distance from the mean of its image's channel."""
    mean = x.mean(axis=(2, 3), keepdims=True)
    return (x - mean) * factor + mean


def elastic_transform(
    x: Array, rng: Generator, amplitude: float, sigma: float, jitter: float
) -> Array:
    """A random affine warp, then a smooth random displacement of each pixel."""
    count, _, height, width = x.shape
    grid = np.indices((height, width))
    # The triangle is never smaller than at 32×32, or the jitter could turn it over.
    reach = max(min(height, width) // 3, 10)
    corners = np.array([height // 2, width // 2]) + reach * np.array([[1, 1], [-1, 1], [-1, -1]])
    moved = np.ones((count, 3, 3))
    moved[..., :2] = corners + rng.uniform(-jitter, jitter, (count, 3, 2))
    back = np.linalg.solve(moved, corners).transpose(2, 0, 1)
    rows, columns = np.tensordot(back, [*grid, np.ones((height, width))], axes=1)
    x = resample(x, rows, columns, "reflect")
    if amplitude == 0:
        return x
    field = gaussian(rng.uniform(-1, 1, (2, count, height, width)), sigma, "reflect", cut=3)
    rows, columns = grid[:, None] + amplitude * field
    return resample(x, rows, columns, "symmetric")


def pixelate(x: Array, rng: Generator, scale: float) -> Array:
    """Shrink and enlarge again, with a box filter both ways."""
    from PIL.Image import Resampling

    height, width = x.shape[2:]
    small = max(int(width * scale), 1), max(int(height * scale), 1)
    return _through_pillow(
        x, lambda image: image.resize(small, Resampling.BOX).resize(image.size, Resampling.BOX)
    )


def jpeg_compression(x: Array, rng: Generator, quality: int) -> Array:
    """Encode as JPEG, and decode."""
    from PIL import Image

    def round_trip(image: "Picture") -> "Picture":
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        return Image.open(file, formats=["JPEG"])

    return _through_pillow(x, round_trip)


def _through_pillow(x: Array, change: Callable[["Picture"], "Picture"]) -> Array:
    from PIL import Image

    pixels = quantise(x).transpose(0, 2, 3, 1).copy()
    for image in pixels[..., 0] if x.shape[1] == 1 else pixels:
        image[...] = change(Image.fromarray(image))
    return pixels.transpose(0, 3, 1, 2) / 255
