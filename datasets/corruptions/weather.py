"""Snow, fog, frost, and drops of water or mud on the lens."""

import functools
import os
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from ..images.preprocessing import describe_preprocessing, open_image, read_image
from .filters import Array, center_zoom, correlate, gaussian, luma, match_channels, quantize, smear

_SIDE = 256
_GLASS = np.array([0.25, 0.36, 0.47])[:, None, None]
_ICE = np.array([0.92, 0.96, 1.0])[:, None, None]

_WATER = np.reshape([175, 238, 238], (1, 3, 1, 1)) / 255
_MUD = np.reshape([63, 42, 20], (1, 3, 1, 1)) / 255
_BOX = np.ones((3, 3))
_EMBOSS = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])
_SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
_FAR = 20  # pixels from an edge, beyond which water is shaded no further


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
    field = center_zoom(rng.normal(mean, deviation, x[:, :1].shape), zoom)
    flakes = quantize(np.where(field < threshold, 0, field)) / 255
    streaks = smear(flakes, rng.uniform(-135, -45, len(x)), radius, sigma)
    whitened = keep * x + (1 - keep) * np.maximum(x, 1.5 * luma(x) + 0.5)
    return whitened + (streaks + streaks[..., ::-1, ::-1])


def fog(x: Array, rng: Generator, strength: float, decay: float) -> Array:
    """Add a gray cloud, and scale so that nothing is brighter than the image's brightest value."""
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
        centers = noisy_mean(below + np.roll(below, -1, axis=2))
        finer = maps.repeat(2, axis=1).repeat(2, axis=2)
        finer[:, 1::2, 1::2] = centers
        finer[:, ::2, 1::2] = noisy_mean(beside + centers + np.roll(centers, 1, axis=1))
        finer[:, 1::2, ::2] = noisy_mean(below + centers + np.roll(centers, 1, axis=2))
        maps = finer
        amplitude /= decay**2
    maps -= maps.min(axis=(1, 2), keepdims=True)
    maps /= maps.max(axis=(1, 2), keepdims=True)
    return maps


def frost(
    x: Array,
    rng: Generator,
    image_weight: float,
    frost_weight: float,
    textures: Sequence[Array] = (),
) -> Array:
    """Blend with a random patch of one of the textures, each 3×H×W in 0 to 1."""
    height, width = x.shape[2:]
    covers = [_cover(texture, height, width) for texture in textures or [_generated_texture()]]
    patches = np.empty((len(x), 3, height, width))
    for patch, (which, down, across) in zip(patches, rng.random((len(x), 3)), strict=True):
        cover = covers[int(which * len(covers))]
        top = int(down * (cover.shape[1] - height + 1))
        left = int(across * (cover.shape[2] - width + 1))
        patch[...] = cover[:, top : top + height, left : left + width]
    return image_weight * x + frost_weight * match_channels(patches, x)


def read_texture(photograph: str | os.PathLike[str]) -> Array:
    """A photograph of frost, shrunk to a fifth."""
    with open_image(photograph) as image:
        shape = 3, max(image.height // 5, 1), max(image.width // 5, 1)
    return read_image(photograph, describe_preprocessing(shape)) / 255


def _cover(texture: Array, height: int, width: int) -> Array:
    """The texture, mirrored outwards if it is smaller than the images."""
    missing = np.maximum(np.subtract((3, height, width), texture.shape), 0)
    return np.pad(texture, [(0, n) for n in missing], "symmetric") if missing.any() else texture


@functools.cache
def _generated_texture() -> Array:
    """Feathery crystals on misted glass. Like a photograph, it is the same for every seed."""
    rng = np.random.default_rng(0)

    # Places are complex numbers: straight stems, with barbs at 60° that shorten towards the tip.
    count = 220
    roots = rng.uniform(0, _SIDE, (count, 1, 1)) + 1j * rng.uniform(0, _SIDE, (count, 1, 1))
    stems = rng.uniform(15, 50, (count, 1, 1)) * np.exp(2j * np.pi * rng.random((count, 1, 1)))
    along = np.linspace(0, 1, 64)
    forks = rng.random((count, 14, 1))
    turns = np.exp(1j * np.pi / 3 * rng.choice([-1, 1], forks.shape))
    barbs = forks + 0.35 * (1 - forks) * turns * along[::5]
    places = np.concatenate([(roots + stems * part).ravel() for part in (along, barbs)])
    density = np.histogram2d(places.real % _SIDE, places.imag % _SIDE, _SIDE)[0]

    crystals = 1 - np.exp(-0.7 * gaussian(density, 0.5, "wrap"))
    mist = 0.6 * diamond_square(rng, 1, _SIDE, 1.2)[0]
    bare = (1 - crystals) * (1 - mist)
    return bare * _GLASS + (1 - bare) * _ICE


def spatter(
    x: Array,
    rng: Generator,
    mean: float,
    deviation: float,
    sigma: float,
    threshold: float,
    kind: str,
    level: float,
) -> Array:
    """Put drops where a smooth random field passes the threshold: clear water, or opaque mud."""
    field = gaussian(rng.normal(mean, deviation, x[:, 0].shape), sigma)
    wet = field >= threshold
    if kind == "mud":
        opacity = gaussian(wet.astype(float), level)[:, None]
        opacity[opacity < 0.8] = 0
        return (1 - opacity) * x + opacity * match_channels(_MUD, x)
    drops = quantize(field * wet).astype(float)
    shine = (drops * _relief(drops))[:, None]
    peak = np.maximum(shine.max(axis=(2, 3), keepdims=True), 1)  # 0 where there are no drops
    return x + level * shine / peak * match_channels(_WATER, x)


def _relief(drops: Array) -> Array:
    """The distance to the drops' edges, equalized and embossed: N×H×W, in 0 to 255."""
    from scipy.ndimage import distance_transform_edt

    # With the images spaced far apart, one transform serves the batch.
    distance = distance_transform_edt(~_canny(drops, 50, 150), sampling=(_FAR, 1, 1))
    levels = (correlate(np.minimum(distance, _FAR), _BOX) / 9).astype(int)
    embossed = np.clip(correlate(_equalize(levels), _EMBOSS), 0, 255)
    return correlate(embossed, _BOX) / 9


def _equalize(levels: Array) -> Array:
    """Spread each image's whole-number levels over 0 to 255, by their cumulative counts."""
    bins = levels + (_FAR + 1) * np.arange(len(levels))[:, None, None]
    ranks = np.bincount(bins.ravel()).cumsum()[bins]
    ranks -= ranks.min(axis=(1, 2), keepdims=True)
    return 255 * ranks / np.maximum(ranks.max(axis=(1, 2), keepdims=True), 1)


def _canny(x: Array, low: float, high: float) -> Array:
    """Canny's edges: the ridges of the gradient above `low` that somewhere pass `high`."""
    from scipy.ndimage import binary_propagation

    across, down = correlate(x, _SOBEL, "nearest"), correlate(x, _SOBEL.T, "nearest")
    strength = np.abs(across) + np.abs(down)
    direction = np.rint(np.arctan2(down, across) / (np.pi / 4)).astype(int) % 4
    around = np.lib.stride_tricks.sliding_window_view(
        np.pad(strength, [(0, 0), (1, 1), (1, 1)]), (3, 3), axis=(1, 2)
    )
    ridge = np.zeros(x.shape, bool)
    for index, (row, column) in enumerate([(0, 1), (1, 1), (1, 0), (1, -1)]):
        behind, ahead = around[..., 1 - row, 1 - column], around[..., 1 + row, 1 + column]
        ridge |= (direction == index) & (strength > behind) & (strength >= ahead)
    return binary_propagation(ridge & (strength > high), _BOX[None], mask=ridge & (strength > low))
