"""Where a split comes from, and holding out part of a data set."""

import hashlib
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .dataset import Data, Dataset, MissingSplit, as_dataset
from .statistics import chunks, hashes_of, repeats_by_chance

Mask: TypeAlias = NDArray[np.bool_]

_HELD_OUT = " (held-out"
# More stretches of time give a steadier interval, but shorter ones are less independent.
_STRETCHES = 10

BY_POSITION = "random rows"
"""The `split_by` that draws single samples by their place, whatever they hold.

Published sets are split so, and runs that began before samples were grouped go on so.
"""

BY_RECORDING = "recording"
"""The `split_by` of samples whose groups, if they have any, are their recordings."""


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
    """Where a split of a user's data comes from. A lone training set gives up a part."""
    if not (isinstance(test_size, int | float) and 0 <= test_size < 1):
        raise ValueError(f"test_size must be a fraction, at least 0 and below 1, not {test_size!r}")
    name = os.fsencode(path.resolve().name).decode(errors="backslashreplace")
    if split == "all":
        return Plan(list(present), False, name)
    if list(present) == ["train"] and test_size and split in ("train", "test"):
        return Plan(["train"], True, name + f"{_HELD_OUT} {test_size:.0%})" * (split == "test"))
    if split not in present:
        raise MissingSplit(f"{path} has no {split} split, only {' and '.join(present)}")
    return Plan([split], False, name)


def is_held_out(data: Dataset) -> bool:
    """Whether a reader cut this split from the training data, which had no test set of its own."""
    return _HELD_OUT in data.name


def split_kind(train: Dataset, test: Dataset | None) -> str | None:
    """What kept the test set apart: a column, "random", "time", or "given" by the data itself."""
    if test is not None and not is_held_out(test):
        return "given"
    if train.groups is None and train.spans is not None:
        return "time"
    return "random" if train.split_by in (None, BY_POSITION) else train.split_by


def balanced_split(dataset: Data, size: float, seed: int = 0) -> tuple[Dataset, Dataset]:
    """Split into `(train, validation)` without a leak, and with the classes in proportion.

    `size` is the number of validation samples, or below 1 their fraction. Groups stay whole, and
    so do samples with equal inputs. With times, or windows over a recording, the latest are held
    out. Both parts keep their order and share the memory of `dataset`.
    """
    dataset = as_dataset(dataset)
    strata = _strata(dataset)
    spare = len(dataset) - len(np.unique(strata))
    if 0 < size < 1:
        size = max(1, min(round(size * len(dataset)), spare))
    if not 0 <= size <= spare or size != int(size):
        raise ValueError(
            f"cannot hold out {size} of {len(dataset)} samples and keep one of each class: "
            f"give a fraction below 1, or a whole number from 0 to {spare}"
        )
    if not size:
        held_out = np.zeros(len(dataset), bool)
    elif dataset.spans is not None and (dataset.groups is None or len(set(dataset.groups)) == 1):
        kept, held_out = _split_windows(dataset.spans, strata, int(size))
        return dataset.subset(kept), dataset.subset(held_out)
    elif dataset.spans is not None and dataset.split_by == BY_RECORDING:
        units = _units(dataset, seed, at_least=0)
        kept, held_out = _split_recordings(units, dataset.spans, strata, int(size))
        return dataset.subset(kept), dataset.subset(held_out)
    elif dataset.groups is None and dataset.times is not None:
        held_out = _latest(dataset, dataset.times, int(size))
    elif dataset.split_by == BY_POSITION:
        order = np.random.default_rng(seed).permutation(len(dataset))
        held_out = _first_of_each(strata, order, int(size))
    else:
        held_out = _drawn(dataset, strata, int(size), seed)
    return dataset.subset(~held_out), dataset.subset(held_out)


def folds(dataset: Dataset, count: int, seed: int = 0) -> Iterator[tuple[Dataset, Dataset]]:
    """The `(train, test)` pairs of a cross-validation, by the rules of `balanced_split`.

    Each sample is tested once. With times, the samples are cut into one part more, and each part
    but the first is tested after training on those before it.
    """
    if not 2 <= count <= len(dataset):
        raise ValueError(f"--cv takes from 2 to {len(dataset):,} folds here, not {count}")
    is_ordered = dataset.times is not None or dataset.spans is not None
    if is_ordered and (dataset.groups is None or _has_lone_recording(dataset)):
        pairs, size = [], max(1, len(dataset) // (count + 1))
        for _ in range(count):
            pairs.append(balanced_split(dataset, size))
            dataset = pairs[-1][0]
        yield from reversed(pairs)
        return
    strata, units = _strata(dataset), _units(dataset, seed, at_least=count)
    if (distinct := len(np.unique(units))) < count:
        raise ValueError(_too_few(dataset, f"{distinct} groups, too few for {count} folds"))
    rest = np.arange(len(dataset))
    for left in range(count, 0, -1):
        quotas = np.bincount(strata[rest]) / left
        chosen = _nearest(units[rest], strata[rest], quotas, left - 1) if left > 1 else rest >= 0
        tested = np.isin(np.arange(len(dataset)), rest[chosen])
        yield dataset.subset(~tested), dataset.subset(tested)
        rest = rest[~chosen]


def independent_units(dataset: Dataset) -> NDArray[Any] | None:
    """For each sample, its group, or else its stretch of time. None if each sample stands alone.

    Neighbors in time are alike, and so are their errors. A stretch is no shorter than a window.
    """
    moments: NDArray[Any] | None = dataset.times
    count = _STRETCHES
    if dataset.groups is not None or not len(dataset):
        return dataset.groups
    if dataset.spans is not None:
        starts, ends = np.sort(dataset.spans, axis=0).T
        rows = (ends - np.maximum(starts, np.r_[starts[0], ends[:-1]])).sum()
        moments, count = dataset.spans[:, 0], min(count, rows // (ends - starts).max())
    if moments is None:
        return None
    return np.asarray(np.searchsorted(np.sort(moments), moments) * count // len(moments))


def _strata(dataset: Dataset) -> NDArray[np.intp]:
    return dataset.labels if dataset.task == "classification" else np.zeros(len(dataset), np.intp)


def _has_lone_recording(dataset: Dataset) -> bool:
    """Whether all windows of some class are from one recording."""
    if dataset.split_by != BY_RECORDING or dataset.groups is None:
        return False
    pairs = set(zip(_strata(dataset).tolist(), dataset.groups.tolist(), strict=True))
    return 1 in Counter(stratum for stratum, _ in pairs).values()


def _drawn(dataset: Dataset, strata: NDArray[np.intp], size: int, seed: int) -> Mask:
    """Whole units, as near to each class's part of `size` as they allow."""
    quotas = _quotas(np.bincount(strata), size)
    units = _units(dataset, seed, at_least=2 * len(np.unique(strata)))
    held_out = _nearest(units, strata, quotas, 1, keep_classes=True)
    if not held_out.any():
        problem = "too few to hold one out and still train on every class"
        raise ValueError(_too_few(dataset, f"{len(np.unique(units))} group(s), {problem}"))
    return held_out


def _too_few(dataset: Dataset, problem: str) -> str:
    if dataset.groups is None:
        return f"{dataset.name} has equal samples in {problem}"
    return (
        f"by {dataset.split_by}, the samples of {dataset.name} are in {problem}: hold out less "
        "(--validation 0), or if samples of one group may be on both sides, give --split-by random"
    )


def _units(dataset: Dataset, seed: int, at_least: int) -> NDArray[np.uint64]:
    """For each sample, a seeded hash of the unit that it belongs to. The rows' order has no say.

    A unit is a group, or else all samples with equal inputs. Where those come by chance, or make
    fewer than `at_least` units, it is one sample.
    """
    if dataset.groups is not None:
        names, places = np.unique(dataset.groups.astype(str), return_inverse=True)
        return _mixed(hashes_of(name.encode(errors="replace") for name in names)[places], seed)
    # A table's columns are taken in the order of their names, so that moving one changes nothing.
    order: Any = slice(None) if dataset.columns is None else np.argsort(dataset.columns)
    parts = (np.ascontiguousarray(chunk[:, order]) for chunk in chunks(dataset))
    hashes = hashes_of(sample for part in parts for sample in part)
    distinct, places = np.unique(hashes, return_inverse=True)
    if len(distinct) < len(hashes) and (
        len(distinct) < at_least or repeats_by_chance(dataset, len(dataset))
    ):
        targets = np.ascontiguousarray(dataset.labels).reshape(len(dataset), -1)
        hashes = hashes ^ hashes_of(targets)
        return _mixed(_mixed(hashes, seed) + _places_among_equals(hashes).astype(np.uint64), seed)
    if dataset.keys is not None:
        distinct = np.full(len(distinct), np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(distinct, places, dataset.keys)
    return _mixed(distinct[places], seed)


def _mixed(hashes: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """Other hashes for each seed, by SplitMix64's finalizer. Distinct ones stay distinct."""
    x = hashes + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> np.uint64(31))


def _places_among_equals(values: NDArray[Any]) -> NDArray[np.intp]:
    """How many equal values come before each."""
    order = np.argsort(values, kind="stable")
    places = np.empty(len(values), np.intp)
    places[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return places


def _nearest(
    units: NDArray[np.uint64],
    strata: NDArray[np.intp],
    quotas: NDArray[Any],
    spared: int,
    keep_classes: bool = False,
) -> Mask:
    """Visit the units in order, and hold one out if that brings the classes nearer to `quotas`.

    At least `spared` units stay, and with `keep_classes`, a sample of every class. If no unit is an
    improvement, the one that does least harm is held out.
    """
    places, totals = np.unique(units, return_inverse=True)[1], np.bincount(strata).tolist()
    cells, counts = np.unique(places * len(totals) + strata, return_counts=True)
    starts = np.flatnonzero(np.diff(cells // len(totals), prepend=-1, append=-1)).tolist()
    classes, sizes = (cells % len(totals)).tolist(), counts.tolist()
    lacking, left = quotas.tolist(), totals.copy()
    chosen, best = np.zeros(len(starts) - 1, bool), (math.inf, 0)
    allowed = len(chosen) - spared
    for unit, (start, stop) in enumerate(itertools.pairwise(starts)):
        members = list(zip(classes[start:stop], sizes[start:stop], strict=True))
        if allowed <= 0 or (keep_classes and any(size == left[c] for c, size in members)):
            continue
        # The change in each class's squared distance from its quota, over the class's size.
        harm = sum(size * (size - 2 * lacking[c]) / totals[c] for c, size in members)
        best = min(best, (harm, unit))
        if harm < 0:
            chosen[unit], allowed = True, allowed - 1
            for c, size in members:
                lacking[c], left[c] = lacking[c] - size, left[c] - size
    chosen[best[1]] = best[0] < math.inf
    return chosen[places]


def _latest(dataset: Dataset, times: NDArray[np.float64], size: int) -> Mask:
    """About `size` samples, all later than the others. Those with no time count as the earliest."""
    moments, counts = np.unique(np.nan_to_num(times, nan=-np.inf), return_counts=True)
    if len(moments) < 2:
        raise ValueError(
            f"the samples of {dataset.name} share one {dataset.split_by}, so none is later than "
            "the others: hold out less (--validation 0), or give --split-by random"
        )
    later = len(times) - np.cumsum(counts)[:-1]
    return np.asarray(times > moments[np.abs(later - size).argmin()])


def held_out_by_name(paths: Iterable[str], folder: Path, test_size: float) -> Callable[[str], bool]:
    """Tells which of a class's images are for testing.

    Files are ranked by a hash of their names, so the split is the same on every machine, and a new
    file moves at most one other across.
    """

    def rank(path: str) -> int:
        name = path.removeprefix(str(folder)).replace(os.sep, "/")
        return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8])

    ranks = np.sort(np.fromiter(map(rank, paths), np.uint64))
    first_kept = int(ranks[min(max(1, round(test_size * len(ranks))), len(ranks) - 1)])
    return lambda path: rank(path) < first_kept


def _split_windows(spans: NDArray[np.intp], strata: NDArray[Any], size: int) -> tuple[Mask, Mask]:
    """Hold out the end of a recording, or that of each class if a side would then lack one."""
    latest_first = np.argsort(-spans[:, 0], kind="stable")
    for each in (np.zeros_like(strata), strata):
        held_out = _first_of_each(each, latest_first, size)
        kept = clear_of(spans, held_out)
        if set(strata[kept].tolist()) == set(strata[held_out].tolist()) == set(strata.tolist()):
            break
    if not kept.any():
        raise ValueError(
            f"the {len(spans)} windows overlap too much to be split by time: shorten them"
        )
    return kept, held_out


def _split_recordings(
    units: NDArray[np.uint64], spans: NDArray[np.intp], strata: NDArray[np.intp], size: int
) -> tuple[Mask, Mask]:
    """Hold out whole recordings of every class, or the end of one that a class cannot spare."""
    quotas, classes = _quotas(np.bincount(strata), size), np.unique(strata)
    held_out = _nearest(units, strata, quotas, 1, keep_classes=True)
    for stratum in classes:
        for unit in np.unique(units[strata == stratum]):
            if stratum in strata[held_out]:
                break
            if np.isin(classes, strata[~held_out & (units != unit)]).all():
                held_out |= units == unit
    ends = _first_of_each(strata, np.argsort(-spans[:, 0], kind="stable"), size)
    held_out |= ends & ~np.isin(strata, strata[held_out])
    return clear_of(spans, held_out), held_out


def clear_of(spans: NDArray[np.intp], held_out: Mask) -> Mask:
    """The windows that share no step with one that is held out."""
    starts, ends = np.sort(spans[held_out], axis=0).T
    # A window is clear if every held-out one that starts before its end has ended by its start.
    return np.asarray(
        np.searchsorted(starts, spans[:, 1]) == np.searchsorted(ends, spans[:, 0], "right")
    )


def _first_of_each(strata: NDArray[Any], order: NDArray[Any], size: int) -> Mask:
    """`size` samples: from each class its part, taken in `order`."""
    chosen = np.zeros(len(strata), bool)
    quotas = _quotas(np.bincount(strata), size)
    chosen[order] = _places_among_equals(strata[order]) < quotas[strata[order]]
    return chosen


def _quotas(counts: NDArray[np.intp], size: int) -> NDArray[np.intp]:
    """Share `size` among the classes by largest remainder, never taking a class's last sample."""
    exact = counts * size / max(counts.sum(), 1)
    quotas: NDArray[np.intp] = exact.astype(np.intp)
    while missing := size - quotas.sum():
        able = np.flatnonzero(quotas < counts - 1)
        quotas[able[np.argsort((quotas - exact)[able], kind="stable")[:missing]]] += 1
    return quotas
