"""Noise, drawn independently for every channel value."""

import numpy as np
from numpy.random import Generator

from .pixels import Array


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
