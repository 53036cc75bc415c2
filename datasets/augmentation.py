"""Shifts and mirror images of many samples at once."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


def cropped(
    samples: NDArray[Any], corners: NDArray[Any], padding: int, reflect: bool = False
) -> NDArray[Any]:
    """Pad (N, C, *size), and cut sample i back to `size` from `corners[i]` onwards.

    The padding is zeros, or with `reflect` the sample mirrored about its edge.
    """
    size = samples.shape[2:]
    widths = [(0, 0)] * 2 + [(padding, padding)] * len(size)
    padded = np.pad(samples, widths, "reflect" if reflect else "constant")
    windows = sliding_window_view(padded, (samples.shape[1], *size), tuple(range(1, samples.ndim)))
    return np.asarray(windows[np.arange(len(samples)), 0, *corners.T])


def mirror(samples: NDArray[Any], chosen: NDArray[np.bool_]) -> None:
    """Reverse the last axis of the chosen samples, in place."""
    samples[chosen] = samples[chosen][..., ::-1]
