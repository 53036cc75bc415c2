"""Noise, blur, and changes of color, geometry and encoding."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from .filters import (
    Array,
    center_zoom,
    correlate,
    gather,
    gaussian,
    hsv_to_rgb,
    quantize,
    resample,
    rgb_to_hsv,
    smear,
)


def gaussian_noise(x: Array, rng: Generator, sigma: float) -> Array:
    """Add normal noise."""
    return x + rng.normal(0, sigma, x.shape)


def shot_noise(x: Array, rng: Generator, count: int) -> Array:
    """Count photons, of which white gets `count` on average."""
    return rng.poisson(x * count) / count


def impulse_noise(x: Array, rng: Generator, probability: float) -> Array:
    """Set some values to 0 or 1, equally often."""
    draws = rng.random(x.shape)
    return np.where(draws < probability, draws < probability / 2, x)


def speckle_noise(x: Array, rng: Generator, sigma: float) -> Array:
    """Multiply by one plus normal noise."""
    return x * rng.normal(1, sigma, x.shape)


def gaussian_blur(x: Array, rng: Generator, sigma: float) -> Array:
    """A Gaussian filter."""
    return gaussian(x, sigma)


def defocus_blur(x: Array, rng: Generator, radius: float, sigma: float) -> Array:
    """Average over a flat disc, softened by a 3×3 Gaussian."""
    rows, columns = np.ogrid[-2:3, -2:3]
    disc = rows**2 + columns**2 <= radius**2
    return correlate(x, gaussian(disc / disc.sum(), sigma, "constant", cut=1 / sigma))


def glass_blur(x: Array, rng: Generator, sigma: float, passes: int) -> Array:
    """Between two blurs, let pixels copy a neighbour above or to the left, at random."""
    pixels = quantize(gaussian(x, sigma))
    for _ in range(passes):
        # CIFAR-10-C visits the pixels one by one from the bottom right. None copies one that was
        # visited before it, so all can move at once.
        sources = np.indices(x[:, 0].shape)[1:]
        moving = sources[..., 2:, 2:]
        moving -= rng.integers(2, size=moving.shape)
        pixels = gather(pixels, *sources)
    return gaussian(pixels / 255, sigma)


def motion_blur(x: Array, rng: Generator, radius: int, sigma: float) -> Array:
    """Smear along a line within 45° of the horizontal."""
    return smear(x, rng.uniform(-45, 45, len(x)), radius, sigma)


def zoom_blur(x: Array, rng: Generator, count: int) -> Array:
    """Average the image with `count` zooms, by 1.00, 1.01 and so on."""
    x = x.astype(np.float32)
    return sum((center_zoom(x, 1 + step / 100) for step in range(count)), x) / (count + 1)


if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage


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

    def round_trip(image: "PillowImage") -> "PillowImage":
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        return Image.open(file, formats=["JPEG"])

    return _through_pillow(x, round_trip)


def _through_pillow(x: Array, change: Callable[["PillowImage"], "PillowImage"]) -> Array:
    from PIL import Image

    pixels = quantize(x).transpose(0, 2, 3, 1).copy()
    for image in pixels[..., 0] if x.shape[1] == 1 else pixels:
        image[...] = change(Image.fromarray(image))
    return pixels.transpose(0, 3, 1, 2) / 255
