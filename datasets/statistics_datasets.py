"""The statistics that normalise a data set."""

import math

import numpy as np

from .dataset import Data, Dataset, as_dataset

# Numbers read at a time: their float64 copy stays in the processor's cache.
_CHUNK = 1 << 17


def channel_statistics(dataset: Data) -> tuple[list[float], list[float]]:
    """The mean and standard deviation of each channel (axis 1), as a model sees them.

    uint8 is on the scale 0 to 1. A constant channel gets a deviation of 1, so that it can be
    divided by. The data is read once, a little at a time.
    """
    dataset = as_dataset(dataset)
    if not len(dataset):
        raise ValueError("an empty data set has no statistics")
    channels, size = dataset.sample_shape[0], math.prod(dataset.sample_shape)
    # Sums about a typical value do not cancel when the mean dwarfs the deviation.
    origin = dataset.take([0]).reshape(channels, -1)[:, :1].astype(np.float64)
    sums, squares = np.zeros(channels), np.zeros(channels)
    step = max(1, _CHUNK // size)
    for start in range(0, len(dataset), step):
        chunk = dataset.take(slice(start, start + step))
        centred = chunk.reshape(len(chunk), channels, -1).astype(np.float64)
        centred -= origin
        sums += np.einsum("nci->c", centred)
        squares += np.einsum("nci,nci->c", centred, centred)
    count = len(dataset) * size // channels
    scale = 255 if dataset.dtype == np.uint8 else 1
    mean = (origin[:, 0] + sums / count) / scale
    std = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0)) / scale
    return mean.tolist(), np.where(std == 0, 1, std).tolist()


def target_statistics(dataset: Dataset) -> tuple[list[float], list[float]]:
    """The mean and standard deviation of each target of a regression, as `channel_statistics`."""
    return channel_statistics((dataset.labels, np.zeros(len(dataset), int)))
