"""Snow and fog."""

import numpy as np
from numpy.random import Generator

from .filters import centre_zoom, smear
from .pixels import Array, luma, quantise


def snow(
    x: Array,
    rng: Generator,
    mean: float,
    deviation: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    keep: float,
) -> Array:
    """Whiten the image, and add streaks of flakes and their half-turn."""
    field = centre_zoom(rng.normal(mean, deviation, x[:, :1].shape), zoom)
    flakes = quantise(np.where(field < threshold, 0, field)) / 255
    streaks = smear(flakes, rng.uniform(-135, -45, len(x)), radius, sigma)
    whitened = keep * x + (1 - keep) * np.maximum(x, 1.5 * luma(x) + 0.5)
    return whitened + (streaks + streaks[..., ::-1, ::-1])


def fog(x: Array, rng: Generator, strength: float, decay: float) -> Array:
    """Add a grey cloud, and scale so that nothing is brighter than the image's brightest value."""
    count, _, height, width = x.shape
    cloud = diamond_square(rng, count, max(height, width), decay)[:, None, :height, :width]
    peak = x.max(axis=(1, 2, 3), keepdims=True)
    return (x + strength * cloud) * (peak / (peak + strength))


def diamond_square(rng: Generator, count: int, side: int, decay: float) -> Array:
    """`count` square fractal maps that wrap around and span 0 to 1, of at least the given side.

    The noise shrinks by `decay` squared each time the resolution doubles.
    """
    maps = np.zeros((count, 1, 1))
    amplitude = 1.0

    def noisy_mean(of_four: Array) -> Array:
        return of_four / 4 + rng.uniform(-amplitude, amplitude, of_four.shape)

    while maps.shape[1] < max(side, 2):
        below = maps + np.roll(maps, -1, axis=1)
        beside = maps + np.roll(maps, -1, axis=2)
        centres = noisy_mean(below + np.roll(below, -1, axis=2))
        finer = maps.repeat(2, axis=1).repeat(2, axis=2)
        finer[:, 1::2, 1::2] = centres
        finer[:, ::2, 1::2] = noisy_mean(beside + centres + np.roll(centres, 1, axis=1))
        finer[:, 1::2, ::2] = noisy_mean(below + centres + np.roll(centres, 1, axis=2))
        maps = finer
        amplitude /= decay**2
    maps -= maps.min(axis=(1, 2), keepdims=True)
    maps /= maps.max(axis=(1, 2), keepdims=True)
    return maps
