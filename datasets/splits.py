"""Where a split comes from, and holding out part of a data set."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .dataset import Data, Dataset, MissingSplit, as_dataset

Mask: TypeAlias = NDArray[np.bool_]


class Plan(NamedTuple):
    """Where a split comes from.

    Attributes:
        parts: The stored splits to read.
        is_divided: Whether they are to be divided into training and test samples.
        name: What reports call the result.
    """

    parts: list[str]
    is_divided: bool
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
    name = os.fsencode(path.resolve().name).decode(errors="backslashreplace")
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
    to train on. Both parts keep their order and share the memory of `dataset`. Windows over a
    recording are split by time instead, and those that overlap a held-out one are dropped.
    """
    dataset = as_dataset(dataset)
    groups = dataset.labels if dataset.task == "classification" else np.zeros(len(dataset), int)
    counts = np.bincount(groups)
    spare = len(dataset) - np.count_nonzero(counts)
    if 0 < size < 1:
        size = max(1, min(round(size * len(dataset)), int(spare)))
    if not 0 <= size <= spare or size != int(size):
        raise ValueError(
            f"cannot hold out {size} of {len(dataset)} samples and keep one of each class: "
            f"give a share below 1, or a whole number from 0 to {spare}"
        )
    if dataset.spans is None or not size:
        order = np.random.default_rng(seed).permutation(len(dataset))
        held_out = _first_of_each(groups, order, int(size))
        return dataset.subset(~held_out), dataset.subset(held_out)
    kept, held_out = _split_by_time(dataset.spans, groups, int(size))
    return dataset.subset(kept), dataset.subset(held_out)


def held_out_by_name(paths: Iterable[str], folder: Path, test_size: float) -> Callable[[str], bool]:
    """Tells which of a class's pictures are for testing.

    Files are ranked by a hash of their names, so the split is the same on every machine, and a new
    file moves at most one other across.
    """

    def rank(path: str) -> int:
        name = path.removeprefix(str(folder)).replace(os.sep, "/")
        return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8])

    ranks = np.sort(np.fromiter(map(rank, paths), np.uint64))
    first_kept = int(ranks[min(max(1, round(test_size * len(ranks))), len(ranks) - 1)])
    return lambda path: rank(path) < first_kept


def _split_by_time(spans: NDArray[np.intp], groups: NDArray[Any], size: int) -> tuple[Mask, Mask]:
    """Hold out the end of a recording, or that of each class if a side would then lack one."""
    latest_first = np.argsort(-spans[:, 0], kind="stable")
    for strata in (np.zeros_like(groups), groups):
        held_out = _first_of_each(strata, latest_first, size)
        starts, ends = np.sort(spans[held_out], axis=0).T
        # A window is clear if every held-out one that starts before its end has ended by its start.
        kept = np.searchsorted(starts, spans[:, 1]) == np.searchsorted(ends, spans[:, 0], "right")
        if set(groups[kept].tolist()) == set(groups[held_out].tolist()) == set(groups.tolist()):
            break
    if not kept.any():
        raise ValueError(
            f"the {len(spans)} windows overlap too much to be split by time: shorten them"
        )
    return kept, held_out


def _first_of_each(groups: NDArray[Any], order: NDArray[Any], size: int) -> Mask:
    """`size` samples: from each group its share, taken in `order`."""
    counts = np.bincount(groups)
    order = order[np.argsort(groups[order], kind="stable")]
    place_in_group = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    chosen = np.zeros(len(groups), bool)
    chosen[order] = place_in_group < np.repeat(_quotas(counts, size), counts)
    return chosen


def _quotas(counts: NDArray[np.intp], size: int) -> NDArray[np.intp]:
    """Share `size` among the classes by largest remainder, never taking a class's last sample."""
    exact = counts * size / max(counts.sum(), 1)
    quotas: NDArray[np.intp] = exact.astype(np.intp)
    while missing := size - quotas.sum():
        able = np.flatnonzero(quotas < counts - 1)
        quotas[able[np.argsort((quotas - exact)[able], kind="stable")[:missing]]] += 1
    return quotas
