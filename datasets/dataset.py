"""Labelled samples, in memory or memory-mapped."""

import copy
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Labels beyond this are identifiers or measurements, and naming each would fill the memory.
_MAX_CLASSES = 1_000_000


class MissingSplit(ValueError):
    """The data has no split of the name that was asked for."""


class Dataset:
    """N samples, each with a class number.

    Args:
        images: uint8 pictures of shape (N, C, H, W), which stand for 0 to 1, or floats of any
            rank, which stand for themselves. Neither is copied. Other numbers become float32.
        labels: N class numbers from 0, or N class names.
        classes: The name of each class number. By default the sorted names, or the numbers.
        name: What reports call the data.
        preprocessing: How an image file becomes a sample, as JSON-ready data.
        generated: Whether a program drew the samples, which reports then say.

    Attributes:
        labels: The class numbers, as int64.
        skipped: The image files that a reader was allowed to leave out as unreadable.
    """

    def __init__(
        self,
        images: ArrayLike,
        labels: ArrayLike,
        classes: Sequence[str] | None = None,
        name: str = "arrays",
        preprocessing: dict[str, Any] | None = None,
        generated: bool = False,
    ) -> None:
        self._stored = as_samples(images)
        self._rows: NDArray[np.intp] | None = None
        self.labels, self.classes = number_labels(labels, classes)
        if len(self._stored) != len(self.labels):
            raise ValueError(f"there are {len(self._stored)} samples but {len(self.labels)} labels")
        self.name = name
        self.preprocessing = preprocessing
        self.generated = generated
        self.skipped: list[str] = []

    @property
    def images(self) -> NDArray[Any]:
        """All samples as one array. A subset copies them at each use: `take` reads a few."""
        return self._stored if self._rows is None else self._stored[self._rows]

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return tuple(self._stored.shape[1:])

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type in which the samples are stored."""
        return self._stored.dtype

    def take(self, indices: ArrayLike | slice) -> NDArray[Any]:
        """The samples at `indices`, reading no others."""
        index: Any = indices
        return np.asarray(self._stored[index if self._rows is None else self._rows[index]])

    def subset(self, indices: ArrayLike | slice) -> Self:
        """The samples at `indices` (numbers, a mask or a slice), sharing this set's memory."""
        index: Any = indices
        subset = copy.copy(self)
        subset._rows = (np.arange(len(self)) if self._rows is None else self._rows)[index]
        subset.labels = self.labels[index]
        return subset

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return (
            f"<Dataset {self.name}: {len(self):,} {'generated ' * self.generated}samples of shape "
            f"{self.sample_shape} in {len(self.classes)} classes>"
        )


Data: TypeAlias = Dataset | tuple[ArrayLike, ArrayLike]
"""A `Dataset`, or an `(inputs, labels)` pair."""


def as_dataset(data: Data, classes: Sequence[str] | None = None) -> Dataset:
    """`data` itself if it is a `Dataset`, else the one made of an `(inputs, labels)` pair.

    A pair whose labels are names is numbered by `classes`, since it may lack some of them.
    """
    if isinstance(data, Dataset):
        return data
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(
            f"expected a Dataset or an (inputs, labels) pair, not {type(data).__name__}"
        )
    return Dataset(data[0], data[1], classes if has_named_labels(data) else None)


def has_named_labels(data: Data) -> bool:
    """Whether `data` is a pair whose labels are class names, not numbers."""
    if not isinstance(data, tuple | list):
        return False
    return any(isinstance(label, str | bytes) for label in np.asarray(data[1]).flat[:1])


def as_samples(inputs: ArrayLike) -> NDArray[Any]:
    """`inputs` as a batch of uint8 or of floats."""
    array = np.asanyarray(inputs)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"samples must be real numbers, not {array.dtype}")
    if array.ndim < 2:
        raise ValueError(f"samples must have shape (N, ...), with two axes or more: {array.shape}")
    if array.dtype == np.uint8 or array.dtype.kind == "f":
        return array
    return array.astype(np.float32)


def number_labels(
    labels: ArrayLike, classes: Sequence[str] | None = None
) -> tuple[NDArray[np.int64], list[str]]:
    """Class numbers and class names, from labels that are either."""
    array = np.asarray(labels)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(
            f"labels must have shape (N,), not {array.shape}; for one-hot rows, take argmax(axis=1)"
        )
    names = None if classes is None else [str(name) for name in classes]
    if array.dtype.kind == "O":  # as pandas gives both numbers and names
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        return _number_names(array.astype(str), names)
    count = _MAX_CLASSES if names is None else len(names)
    valid = (array >= 0) & (array < np.int64(count))
    if array.dtype.kind == "f":
        valid &= array == np.floor(array)
    if not valid.all():
        first = int(valid.argmin())
        raise ValueError(
            f"label {array[first]} of sample {first} is not a class number from 0 to {count - 1}"
        )
    numbers = array.astype(np.int64, copy=False)
    if names is None:
        names = [str(number) for number in range(numbers.max(initial=-1) + 1)]
    return numbers, names


def _number_names(
    labels: NDArray[np.str_], classes: list[str] | None
) -> tuple[NDArray[np.int64], list[str]]:
    present, inverse = np.unique(labels, return_inverse=True)
    names = present.tolist()
    classes = names if classes is None else classes
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := [name for name in names if name not in numbers]:
        raise ValueError(f"label {unknown[0]!r} is not one of the {len(classes)} classes")
    return np.array([numbers[name] for name in names], np.int64)[inverse], classes
