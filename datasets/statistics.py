"""What a data set holds: its statistics, its classes' sizes, and copies among its splits."""

import hashlib
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nplayers.files import printable

from .dataset import Data, Dataset, as_dataset

# Numbers read at a time: their float64 copy stays in the processor's cache.
_CHUNK = 1 << 17

_MAX_LISTED = 20
_CHUNK_BYTES = 1 << 22
# Images and signals with this many numbers are never equal by chance.
_MIN_UNIQUE_SIZE = 32
_MAX_CHANCE_OF_REPEAT = 0.1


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
        centered = chunk.reshape(len(chunk), channels, -1).astype(np.float64)
        centered -= origin
        sums += np.einsum("nci->c", centered)
        squares += np.einsum("nci,nci->c", centered, centered)
    count = len(dataset) * size // channels
    scale = 255 if dataset.dtype == np.uint8 else 1
    mean = (origin[:, 0] + sums / count) / scale
    std = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0)) / scale
    return mean.tolist(), np.where(std == 0, 1, std).tolist()


def target_statistics(dataset: Dataset) -> tuple[list[float], list[float]]:
    """The mean and standard deviation of each target of a regression, as `channel_statistics`."""
    return channel_statistics((dataset.labels, np.zeros(len(dataset), int)))


def describe(splits: Mapping[str, Dataset | None]) -> str:
    """A few lines on the splits, training first: their sizes, the shape, and the targets."""
    present = {name: data for name, data in splits.items() if data is not None}
    train = next(iter(present.values()))
    sizes = ", ".join(f"{len(data):,} {name}" for name, data in present.items())
    shape = "×".join(map(str, train.sample_shape))
    lines = [f"{train.name}: {sizes} samples of shape {shape}; {train.task}"]
    if train.columns:
        lines.append(f"inputs: {listed(train.columns)}")
    if train.task == "regression":
        axes = (0, *range(2, train.labels.ndim))
        ranges = zip(train.classes, train.labels.min(axes), train.labels.max(axes), strict=True)
        lines.append("targets: " + listed([f"{n} from {a:g} to {b:g}" for n, a, b in ranges]))
    else:
        counts = [class_counts(data) for data in present.values()]
        rows = [
            f"{name} ({'/'.join(f'{counted.get(name, 0):,}' for counted in counts)})"
            for name in train.classes
        ]
        lines.append(f"{len(rows):,} classes ({'/'.join(present)}): {listed(rows)}")
    notes = dict.fromkeys(note for data in present.values() for note in data.notes)
    return "\n  ".join(map(printable, [*lines, *notes]))


def class_counts(data: Dataset) -> dict[str, int]:
    """The number of samples in each class, or in masks, of pixels."""
    if data.task == "classification":
        counts = np.bincount(data.labels, minlength=len(data.classes))
    elif data.task == "segmentation":
        counted = (data.labels >= 0) & (data.labels < len(data.classes))
        counts = np.bincount(data.labels[counted], minlength=len(data.classes))
    else:
        counts = (data.labels >= 0.5).sum((0, *range(2, data.labels.ndim)))
    return dict(zip(data.classes, counts.tolist(), strict=True))


def check_classes(train: Dataset) -> None:
    """Warn of classes that have no sample to learn from."""
    if train.task == "regression":
        return
    if empty := [repr(name) for name, count in class_counts(train).items() if not count]:
        hint = ". Class numbers count from 0" * (empty[0] == "'0'")
        warnings.warn(
            f"no training sample has the class {listed(empty)}: the empty class cannot be "
            f"learnt{hint}",
            stacklevel=5,
        )


def check_splits(splits: Mapping[str, Dataset | None]) -> None:
    """Refuse to train on one class, and warn of copies of training samples in the other splits."""
    (_, train), *others = ((name, data) for name, data in splits.items() if data is not None)
    check_learnable(train)
    for name, data in others:
        if copies := int(copies_of(train, data).sum()):
            warnings.warn(
                f"{copies:,} of the {len(data):,} {name} samples are copies of training samples, "
                f"which flatters the {name} score",
                stacklevel=2,
            )


def check_learnable(train: Dataset) -> None:
    """Refuse to train on one class."""
    if train.task == "classification" and len(found := np.unique(train.labels)) == 1:
        raise ValueError(
            f"all training samples of {train.name} are of one class, {train.classes[found[0]]!r}, "
            "so there is nothing to learn: a classifier needs two classes or more"
        )


def copies_of(train: Dataset, data: Dataset) -> NDArray[np.bool_]:
    """Which samples of `data` are also in `train`; none, where equal samples come by chance."""
    copies = np.isin(sample_hashes(data), sample_hashes(train))
    return copies & (copies.any() and not repeats_by_chance(train, len(train)))


def without_copies(data: Dataset, copies: NDArray[np.bool_], split: str) -> Dataset:
    """`data` less the `copies` of training samples, with a note that says so."""
    rest = data.subset(~copies)
    note = f"left out of the {split} set: {copies.sum():,} copies of training samples"
    rest.notes = [*data.notes, note]
    return rest


def warn_of_copies(samples: str) -> None:
    """For data with so few distinct samples that none is left to hold out."""
    warnings.warn(
        f"all {samples} are copies of training samples, so their score says nothing of new ones",
        stacklevel=3,
    )


def sample_hashes(data: Dataset) -> NDArray[np.uint64]:
    """A hash of each sample's bytes, which is the same on every machine."""
    return hashes_of(each for chunk in chunks(data) for each in chunk)


def hashes_of(contents: Iterable[Any]) -> NDArray[np.uint64]:
    """64 bits of the SHA-256 of each string of bytes or contiguous array."""
    digests = (hashlib.sha256(each).digest()[:8] for each in contents)
    return np.fromiter(digests, "S8").view("<u8")


def chunks(data: Dataset) -> Iterator[NDArray[Any]]:
    """The samples in order, a few megabytes at a time."""
    step = max(1, _CHUNK_BYTES // max(1, data.take(slice(1)).nbytes))
    for start in range(0, len(data), step):
        yield np.ascontiguousarray(data.take(slice(start, start + step)))


def listed(names: Sequence[str]) -> str:
    """The first names, and how many more there are."""
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + f" and {more:,} more" * (more > 0)


def repeats_by_chance(data: Dataset, count: int) -> bool:
    """Whether a new sample may well equal one of `count` like these, each number drawn alone.

    So it is with passengers by class, sex and age, and then a copy is no leak.
    """
    if len(data.sample_shape) > 1 and math.prod(data.sample_shape) >= _MIN_UNIQUE_SIZE:
        return False
    distinct = np.unique(sample_hashes(data), return_index=True)[1]
    expected = float(count)
    for values in data.take(distinct).reshape(len(distinct), -1).T:
        expected *= np.square(np.unique(values, return_counts=True)[1] / len(values)).sum()
        if expected <= _MAX_CHANCE_OF_REPEAT:
            return False
    return True
