"""Drops of water or mud on the lens."""

import numpy as np
from numpy.random import Generator

from .filters import correlate, gaussian
from .pixels import Array, match_channels, quantise

_WATER = np.reshape([175, 238, 238], (1, 3, 1, 1)) / 255
_MUD = np.reshape([63, 42, 20], (1, 3, 1, 1)) / 255
_BOX = np.ones((3, 3))
_EMBOSS = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])
_SOBEL = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
_FAR = 20  # pixels from an edge, beyond which water is shaded no further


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
    drops = quantise(field * wet).astype(float)
    shine = (drops * _relief(drops))[:, None]
    peak = np.maximum(shine.max(axis=(2, 3), keepdims=True), 1)  # 0 where there are no drops
    return x + level * shine / peak * match_channels(_WATER, x)


def _relief(drops: Array) -> Array:
    """The distance to the drops' edges, equalised and embossed: N×H×W, in 0 to 255."""
    from scipy.ndimage import distance_transform_edt

    # With the images spaced far apart, one transform serves the batch.
    distance = distance_transform_edt(~_canny(drops, 50, 150), sampling=(_FAR, 1, 1))
    levels = (correlate(np.minimum(distance, _FAR), _BOX) / 9).astype(int)
    embossed = np.clip(correlate(_equalise(levels), _EMBOSS), 0, 255)
    return correlate(embossed, _BOX) / 9


def _equalise(levels: Array) -> Array:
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
