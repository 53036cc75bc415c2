"""Holding out part of a data set."""

import numpy as np
from numpy.typing import NDArray

from .dataset import Data, Dataset, as_dataset


def balanced_split(dataset: Data, size: float, seed: int = 0) -> tuple[Dataset, Dataset]:
    """Split at random into `(train, validation)`, each class in proportion to its size.

    `size` is the number of validation samples, or below 1 their share. Every class keeps a sample
    to train on. Both parts keep their order and share the memory of `dataset`.
    """
    dataset = as_dataset(dataset)
    counts = np.bincount(dataset.labels)
    spare = len(dataset) - np.count_nonzero(counts)
    if 0 < size < 1:
        size = max(1, min(round(size * len(dataset)), int(spare)))
    if not 0 <= size <= spare or size != int(size):
        raise ValueError(
            f"cannot hold out {size} of {len(dataset)} samples and keep one of each class: "
            f"give a share below 1, or a whole number from 0 to {spare}"
        )
    order = np.random.default_rng(seed).permutation(len(dataset))
    order = order[np.argsort(dataset.labels[order], kind="stable")]
    place_in_class = np.arange(len(dataset)) - np.repeat(np.cumsum(counts) - counts, counts)
    held_out = np.zeros(len(dataset), bool)
    held_out[order] = place_in_class < np.repeat(_quotas(counts, int(size)), counts)
    return dataset.subset(~held_out), dataset.subset(held_out)


def _quotas(counts: NDArray[np.intp], size: int) -> NDArray[np.intp]:
    """Share `size` among the classes by largest remainder, never taking a class's last sample."""
    exact = counts * size / max(counts.sum(), 1)
    quotas: NDArray[np.intp] = exact.astype(np.intp)
    for _ in range(size - quotas.sum()):
        quotas[np.where(quotas < counts - 1, exact - quotas, -np.inf).argmax()] += 1
    return quotas
