"""A long recording, cut into windows."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


def windows(recording: NDArray[Any], window: int, hop: int) -> NDArray[Any]:
    """(rows, channels) as (windows, channels, steps): a view, however much they overlap."""
    return sliding_window_view(recording, window, axis=0)[::hop]


def window_targets(labels: NDArray[Any], task: str, window: int, hop: int) -> NDArray[Any]:
    """Each window's commonest class, the labels on half of its rows, or its last row's values."""
    starts = np.arange(0, len(labels) - window + 1, hop)
    last = starts + window - 1
    if task == "regression":
        return np.asarray(labels[last])
    if task == "multilabel":
        sums = np.cumsum(labels, axis=0, dtype=np.float64)
        return np.asarray(2 * (sums[last] - sums[starts] + labels[starts]) >= window, np.float32)
    targets = labels[starts]
    changes = np.cumsum(np.diff(labels, prepend=labels[0]) != 0)
    for index in np.flatnonzero(changes[last] != changes[starts]):
        targets[index] = np.bincount(labels[starts[index] : last[index] + 1]).argmax()
    return np.asarray(targets)
