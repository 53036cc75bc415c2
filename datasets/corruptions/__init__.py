"""The 19 common corruptions of CIFAR-10-C (Hendrycks and Dietterich, ICLR 2019).

Each is a function from a batch in 0 to 1, a random generator and one severity's constants to a
batch that is then clipped and truncated to 8 bits.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import camera, weather
from .filters import quantize
from .weather import frost, read_texture, spatter

__all__ = ["CORRUPTIONS", "SEVERITIES", "corrupt"]

# The constants of CIFAR-10-C's generator, for severities 1 to 5.
_CONSTANTS: dict[Callable[..., np.ndarray], list[Any]] = {
    camera.gaussian_noise: [0.04, 0.06, 0.08, 0.09, 0.1],
    camera.shot_noise: [500, 250, 100, 75, 50],
    camera.impulse_noise: [0.01, 0.02, 0.03, 0.05, 0.07],
    camera.defocus_blur: [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    camera.glass_blur: [(0.05, 1), (0.25, 1), (0.4, 1), (0.25, 2), (0.4, 2)],
    camera.motion_blur: [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
    camera.zoom_blur: [7, 12, 16, 21, 26],
    weather.snow: [
        (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
        (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
        (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
    ],
    frost: [(1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45)],
    weather.fog: [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
    camera.brightness: [0.05, 0.1, 0.15, 0.2, 0.3],
    camera.contrast: [0.75, 0.5, 0.4, 0.3, 0.15],
    camera.elastic_transform: [
        (0, 0, 2.56),
        (1.6, 6.4, 2.24),
        (2.56, 1.92, 1.92),
        (3.2, 1.28, 1.6),
        (3.2, 0.96, 0.96),
    ],
    camera.pixelate: [0.95, 0.9, 0.85, 0.75, 0.65],
    camera.jpeg_compression: [80, 65, 58, 50, 40],
    camera.speckle_noise: [0.06, 0.1, 0.12, 0.16, 0.2],
    camera.gaussian_blur: [0.4, 0.6, 0.7, 0.8, 1],
    spatter: [
        (0.62, 0.1, 0.7, 0.7, "water", 0.5),
        (0.65, 0.1, 0.8, 0.7, "water", 0.5),
        (0.65, 0.3, 1, 0.69, "water", 0.5),
        (0.65, 0.1, 0.7, 0.69, "mud", 0.6),
        (0.65, 0.1, 0.5, 0.68, "mud", 0.6),
    ],
    camera.saturate: [(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)],
}
_FUNCTIONS = {function.__name__: function for function in _CONSTANTS}

CORRUPTIONS = tuple(_FUNCTIONS)
"""The names of the corruptions. The first 15 are the benchmark, and the last 4 its extras."""

SEVERITIES = (1, 2, 3, 4, 5)
"""The strengths at which each corruption comes."""

# Pixels corrupted at once: enough to hide Python's overhead, few enough to stay in the cache.
# Changing it changes what a seed draws.
_TILE = 1 << 15


def corrupt(
    images: np.ndarray,
    name: str,
    severity: int,
    seed: int | Sequence[int] = 0,
    *,
    frost_photographs: Sequence[str | os.PathLike[str]] = (),
) -> np.ndarray:
    """Corrupt uint8 images, N×C×H×W or one C×H×W, gray or RGB, into a new array like them.

    `name` is one of `CORRUPTIONS`, and `severity` 1 to 5. The same arguments give the same
    result. Lengths, such as a blur's radius, are CIFAR-10-C's in pixels at every image size.
    Frost is cut from the image files `frost_photographs`, or else from a generated texture.
    """
    check_corruption(name, severity)
    images = np.asarray(images)
    if images.dtype != np.uint8:
        raise ValueError(f"corruptions take uint8 images, not {images.dtype}")
    if images.ndim not in (3, 4) or images.shape[-3] not in (1, 3) or 0 in images.shape[-2:]:
        raise ValueError(
            f"corruptions take N×C×H×W or C×H×W images of 1 or 3 channels, not shape {images.shape}"
        )
    if np.min(seed) < 0:
        raise ValueError(f"a seed cannot be negative: {seed}")

    function = _FUNCTIONS[name]
    constants = _CONSTANTS[function][SEVERITIES.index(severity)]
    constants = constants if isinstance(constants, tuple) else (constants,)
    if function is frost:
        function = functools.partial(frost, textures=[read_texture(p) for p in frost_photographs])
    rng = np.random.default_rng([CORRUPTIONS.index(name), int(severity), *np.ravel(seed)])

    batch = images.reshape(-1, *images.shape[-3:])
    result = np.empty(batch.shape, np.uint8)
    step = max(_TILE // (batch.shape[2] * batch.shape[3]), 1)
    for start in range(0, len(batch), step):
        tile = np.ascontiguousarray(batch[start : start + step]) / 255
        result[start : start + step] = quantize(function(tile, rng, *constants))
    return result.reshape(images.shape)


def check_corruption(name: str, severity: int = 1) -> None:
    """Refuse a name or a severity that CIFAR-10-C does not have."""
    if name not in CORRUPTIONS:
        raise ValueError(f"unknown corruption {name!r}: choose from {', '.join(CORRUPTIONS)}")
    if severity not in SEVERITIES:
        raise ValueError(f"a severity is 1, 2, 3, 4 or 5, not {severity!r}")
