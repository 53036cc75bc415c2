"""From recordings to samples: where the windows lie, their targets, and their splits."""

import copy
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ..dataset import Dataset, MissingSplit
from ..folders.folder import plan_of
from ..paths import SPLITS
from ..splits import BY_POSITION, BY_RECORDING, balanced_split
from ..statistics import hashes_of
from ..tables.columns import Division
from ..targets import Targets


def check_steps(**options: int | None) -> None:
    """Refuse a window or a hop that is no number of steps."""
    for name, steps in options.items():
        if steps is not None and not (isinstance(steps, int | np.integer) and steps > 0):
            raise ValueError(f"the {name} is a whole number of rows, 1 or more, not {steps!r}")


def is_far_shorter(steps: int, shortest: int) -> bool:
    """Whether a recording would be mostly padding, beside the shortest that a model has seen."""
    return 2 * steps < shortest


def covering_starts(length: int, window: int, hop: int) -> list[int]:
    """A window every `hop` steps, and one more for the last steps if only they would be lost."""
    starts = list(range(0, max(length - window, 0) + 1, hop))
    return starts + [length - window] * (hop <= window and starts[-1] + window < length)


def lay_out(lengths: NDArray[np.intp], window: int, hop: int) -> tuple[NDArray[np.intp], ...]:
    """Place recordings in one array, so that one view of it holds the windows of all.

    Gives where each starts, with the array's length last; and for each window, its recording and
    its first step in the array. A recording that is shorter than a window has one.
    """
    sizes = np.maximum(lengths, window)
    offsets = np.concatenate([[0], np.cumsum(-(-sizes // hop) * hop)])
    counts = (sizes - window) // hop + 1
    owners = np.repeat(np.arange(len(lengths)), counts)
    places = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return offsets, owners, offsets[owners] + hop * places


def window_targets(
    labels: NDArray[Any], task: str, starts: NDArray[np.intp], window: int
) -> NDArray[Any]:
    """Each window's commonest class, the labels on half of its rows, or its last row's values."""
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


def windowed(
    steps: NDArray[Any],
    window: int,
    hop: int,
    starts: NDArray[np.intp],
    targets: Targets,
    preprocessing: dict[str, Any],
) -> Dataset:
    """The windows at `starts` of (steps, channels): a view, however much they overlap."""
    view = sliding_window_view(steps, window, axis=0)[::hop]
    labels = np.zeros((len(view), *targets.labels.shape[1:]), targets.labels.dtype)
    labels[starts // hop] = targets.labels
    dataset = Dataset(view, labels, targets.names, "", preprocessing, task=targets.task)
    dataset = dataset if len(view) == len(starts) else dataset.subset(starts // hop)
    dataset.spans = np.add.outer(starts, [0, window])
    return dataset


def name_in(top: Path, path: str) -> str:
    """A recording's name, which is the same wherever its folder lies."""
    return path.removeprefix(str(top)).replace(os.sep, "/")


def can_split(groups: NDArray[np.str_], labels: NDArray[Any], task: str) -> bool:
    """Whether there are several groups, and they are not the classes, which would go unlearnt."""
    count = len(set(groups))
    if task != "classification":
        return count > 1
    return count > 1 and len(set(zip(groups, labels, strict=True))) > len(set(labels))


def keep_apart(
    dataset: Dataset,
    recordings: NDArray[Any],
    division: Division,
    splits: NDArray[Any] | None,
) -> None:
    """Tell the splitter what must stay whole: each subject, or else each recording.

    The arrays have an entry for each sample. `splits` are those that the data states, if they hold.
    """
    split_by, groups, times = division
    if groups is not None and splits is not None:
        # Validation samples should be to training what the test samples are.
        tested = set(groups[splits != "train"].tolist())
        if tested and tested <= set(groups[splits == "train"].tolist()):
            dataset.notes = [note for note in dataset.notes if not note.startswith("groups, ")]
            dataset.notes.append(
                f"the given splits share each {split_by}: --split-by {split_by} scores new ones"
            )
            groups = None
    count = len(set(recordings))
    if groups is not None or split_by == BY_POSITION:
        dataset.split_by, dataset.groups = split_by, groups
    elif times is not None:
        dataset.split_by, dataset.times, dataset.spans = split_by, times, None
    elif count == len(dataset) > 1:
        dataset.split_by, dataset.spans = BY_RECORDING, None
        dataset.keys = hashes_of(map(os.fsencode, recordings.tolist()))
    elif count > 1 and not _has_one_per_class(dataset, recordings):
        dataset.split_by, dataset.groups = BY_RECORDING, recordings.astype(str)
    else:
        dataset.split_by = split_by if groups is division.groups else None


def _has_one_per_class(dataset: Dataset, recordings: NDArray[Any]) -> bool:
    if dataset.task != "classification":
        return False
    pairs = set(zip(dataset.labels, recordings, strict=True))
    return len(pairs) == len(np.unique(dataset.labels))


def by_split(
    given: Path, dataset: Dataset, splits: NDArray[Any], split_by: str | None, test_size: float
) -> Callable[[str], Dataset]:
    """Gives each split: as `splits` has it for each sample, or else held out by the splitter."""
    present = [part for part in SPLITS if part in splits]
    divided = functools.cache(lambda: balanced_split(dataset, test_size))

    def read(split: str) -> Dataset:
        plan = plan_of(given, present, split_by, split, test_size)
        if plan.is_divided:
            part = copy.copy(divided()[split == "test"])
        else:
            part = copy.copy(dataset) if plan.parts == present else dataset.subset(splits == split)
        if not len(part):
            raise MissingSplit(f"{given} has too few recordings for a {split} split")
        part.name = plan.name
        return part

    return read
