"""Shifts and mirror images of many samples at once."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


def cropped(samples: NDArray[Any], corners: NDArray[Any], padding: int) -> NDArray[Any]:
    """Pad (N, C, *size) with zeros, and cut sample i back to `size` from `corners[i]` onwards."""
    size = samples.shape[2:]
    padded = np.zeros((*samples.shape[:2], *(side + 2 * padding for side in size)), samples.dtype)
    padded[:, :, *(slice(padding, padding + side) for side in size)] = samples
    windows = sliding_window_view(padded, (samples.shape[1], *size), tuple(range(1, samples.ndim)))
    return np.asarray(windows[np.arange(len(samples)), 0, *corners.T])


def mirror(samples: NDArray[Any], chosen: NDArray[np.bool_]) -> None:
    """Reverse the last axis of the chosen samples, in place."""
    samples[chosen] = samples[chosen][..., ::-1]
