"""Blurs."""

import numpy as np
from numpy.random import Generator

from .filters import centre_zoom, correlate, gather, gaussian, smear
from .pixels import Array, quantise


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
    pixels = quantise(gaussian(x, sigma))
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
    return sum((centre_zoom(x, 1 + step / 100) for step in range(count)), x) / (count + 1)
