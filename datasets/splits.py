"""Holding out part of a data set."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dataset import Data, Dataset, MissingSplit, as_dataset

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
"""The split that each usual name of a folder or an array stands for."""


class Plan(NamedTuple):
    """The stored parts that make a split, whether it is one side of them, and what to call it."""

    parts: list[str]
    divided: bool
    name: str


def check_split(name: str, split: str, *present: str) -> None:
    """Refuse a split that the published set `name` does not have."""
    if split not in present:
        raise MissingSplit(
            f"{name} has the splits {', '.join(present[:-1])} and {present[-1]}, not {split}"
        )


def plan_split(path: Path, present: Collection[str], split: str, test_size: float) -> Plan:
    """Where a split of a user's data comes from. Training data that is alone gives up a share."""
    if not (isinstance(test_size, int | float) and 0 <= test_size < 1):
        raise ValueError(f"test_size must be a share, at least 0 and below 1, not {test_size!r}")
    name = path.resolve().name
    if split == "all":
        return Plan(list(present), False, name)
    if list(present) == ["train"] and test_size and split in ("train", "test"):
        return Plan(["train"], True, name + f" (held-out {test_size:.0%})" * (split == "test"))
    if split not in present:
        raise MissingSplit(f"{path} has no {split} split, only {' and '.join(present)}")
    return Plan([split], False, name)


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
