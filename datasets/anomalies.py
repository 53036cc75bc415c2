"""Data for a detector of anomalies: which classes are normal, and splits that no other can move."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .classes import NORMAL, matched, places_of
from .dataset import Dataset, MissingSplit
from .splits import Mask, balanced_split, clear_of, folds, plan_split
from .statistics import listed
from .tables.schema import learnable_categories, with_categories


class NormalFirst(Dataset):
    """A data set for a detector. Its first classes, `normal`, are the normal ones."""

    def __init__(self, data: Dataset, normal: list[str]) -> None:
        vars(self).update(vars(data), normal=normal, named=True)


def normal_of(data: Dataset) -> list[str]:
    """The normal classes of a result of `with_normal`, or of a part of it. Other data has none."""
    return list(getattr(data, "normal", ()))


def within(whole: Dataset, part: Dataset) -> Mask:
    """Which samples of `whole` are in its subset `part`."""
    rows = (np.arange(len(each)) if each._rows is None else each._rows for each in (whole, part))
    return np.isin(next(rows), next(rows))


def normal_names(normal: Any) -> list[str]:
    """None, a class's name or number, or a list of them, as a list of names."""
    return [] if normal is None else [str(name) for name in np.atleast_1d(normal)]


def are_named(labels: NDArray[Any], classes: Sequence[str], normal: Sequence[str]) -> Mask:
    """Which labels are of the `normal` classes; all of them, if none is."""
    chosen = np.isin(labels, list(places_of(normal, classes).values()))
    return chosen if chosen.any() else ~chosen


def with_normal(data: Dataset, normal: Any) -> Dataset:
    """`data` with `normal` as its normal classes, which come first. It may lack some of them.

    Without any, the data must have a single class.
    """
    if data.task != "classification":
        raise ValueError(
            f"a detector takes classes or no labels, and {data.name} is for {data.task}"
        )
    present = [data.classes[number] for number in np.unique(data.labels)]
    names = normal_names(normal) or present * (len(present) == 1)
    if not names:
        raise ValueError(
            f"say which classes of {data.name} are normal, with --normal: it has {listed(present)}"
        )
    places = places_of(names, data.classes)
    first = sorted({data.classes[places[name]] if name in places else name for name in names})
    others = [name for name in data.classes if name not in first]
    return matched(NormalFirst(data, first), first + others)


def are_normal(data: Dataset) -> Mask:
    """Which samples of a result of `with_normal` are normal."""
    return data.labels < len(normal_of(data))


def normal_part(data: Dataset) -> Dataset:
    """The normal samples of a result of `with_normal`. Every normal class must have some."""
    counts = np.bincount(data.labels, minlength=len(data.classes))
    if absent := [name for name, count in zip(normal_of(data), counts, strict=False) if not count]:
        present = [name for name, count in zip(data.classes, counts, strict=True) if count]
        raise ValueError(
            f"{data.name} has no training sample of the class {absent[0]!r}: give --normal one or "
            f"more of {listed(present)}"
        )
    part = data.subset(are_normal(data))
    part.classes = normal_of(data)
    return part


def anomaly_splits(
    read: Callable[[str], Dataset], normal: Any, test_size: float, is_trained: bool
) -> Callable[[str], Dataset]:
    """The splits for a detector, from a reader that holds nothing out itself.

    "train" has only normal samples. Without a test set of its own, the data gives up `test_size` of
    its normal samples, which are drawn as if there were no others, and all the others.
    """

    @functools.cache
    def stored(split: str) -> Dataset:
        data = read(split)
        if is_trained:
            return with_normal(data, normal or NORMAL)
        if split != "train":
            return with_categories(with_normal(data, normal_of(stored("train"))), categories())
        return with_categories(with_normal(data, normal), categories())

    @functools.cache
    def categories() -> Any:
        return learnable_categories(normal_part(with_normal(read("train"), normal)))

    def has(split: str) -> bool:
        try:
            stored(split)
        except MissingSplit:
            return False
        return True

    def load_split(split: str) -> Dataset:
        if split not in ("train", "test") or not test_size or has("test"):
            return normal_part(stored(split)) if split == "train" else stored(split)
        whole = stored("train")
        plan = plan_split(Path(whole.name), ["train"], split, test_size)
        train, held_out = balanced_split(normal_part(whole), test_size)
        if split == "train":
            return train
        test = whole.subset(within(whole, held_out) | ~are_normal(whole))
        test.name = plan.name
        return test

    return load_split


def even_folds(data: Dataset, count: int, seed: int) -> Iterator[tuple[Dataset, Dataset]]:
    """Up to `count` pairs `(train, test)`, which test each sample once and train on all the rest.

    Groups stay whole if each class has several. Else times and windows are cut into stretches.
    """
    classes = [data.labels == number for number in np.unique(data.labels)]
    if (groups := data.groups) is not None and all(len(set(groups[each])) > 1 for each in classes):
        yield from folds(data, min(count, len(set(groups))), seed)
        return
    data, count = copy.copy(data), min(count, len(data))
    data.groups = None
    if (moments := data.times if data.spans is None else data.spans[:, 0]) is None:
        yield from folds(data, count, seed)
        return
    stretches = np.empty(len(data), np.intp)
    for each in classes:
        stretches[each] = moments[each].argsort(kind="stable").argsort() * count // each.sum()
    for tested in np.unique(stretches)[:, None] == stretches:
        kept = ~tested
        if data.spans is not None:
            kept = clear_of(data.spans, tested)
        yield data.subset(kept), data.subset(tested)
