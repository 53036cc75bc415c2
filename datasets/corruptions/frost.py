"""Frost, from photographs or from a generated texture."""

import functools
import os
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from ..images.framing import describe_preprocessing
from ..images.preprocessing import open_image, read_image
from .filters import gaussian
from .pixels import Array, match_channels
from .weather_corruptions import diamond_square

_SIDE = 256
_GLASS = np.array([0.25, 0.36, 0.47])[:, None, None]
_ICE = np.array([0.92, 0.96, 1.0])[:, None, None]


def frost(
    x: Array,
    rng: Generator,
    image_weight: float,
    frost_weight: float,
    textures: Sequence[Array] = (),
) -> Array:
    """Blend with a random patch of one of the textures, each 3×H×W in 0 to 1."""
    height, width = x.shape[2:]
    sheets = [_cover(texture, height, width) for texture in textures or [_generated_texture()]]
    patches = np.empty((len(x), 3, height, width))
    for patch, (which, down, across) in zip(patches, rng.random((len(x), 3)), strict=True):
        sheet = sheets[int(which * len(sheets))]
        top = int(down * (sheet.shape[1] - height + 1))
        left = int(across * (sheet.shape[2] - width + 1))
        patch[...] = sheet[:, top : top + height, left : left + width]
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
