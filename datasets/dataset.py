"""Labelled samples, in memory or memory-mapped."""

import copy
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .samples import as_samples
from .targets import as_targets, pixel_targets


class MissingSplit(ValueError):
    """The data has no split of the name that was asked for."""


class Dataset:
    """N samples, each with its target: a class, a set of classes, or numbers.

    Args:
        images: uint8 pictures of shape (N, C, H, W), which stand for 0 to 1, or floats of any
            rank, which stand for themselves. Neither is copied. Other numbers become float32.
        labels: For classification, N class numbers from 0, or N class names. For multilabel,
            (N, K) zeros and ones. For regression, N numbers, or N arrays of one shape.
        classes: The name of each of a model's outputs: a class, or a quantity to predict. By
            default the sorted names, or the numbers.
        name: What reports call the data.
        preprocessing: How a file becomes a sample, as JSON-ready data.
        generated: Whether a program drew the samples, which reports then say.
        task: "classification", "multilabel" or "regression".

    Attributes:
        labels: Class numbers as int64 (N,); for the other tasks, floats (N, K).
        named: Whether `classes` are names, and do not only count the labels' numbers.
        spans: For windows over a recording, the first row of each and the row after its last.
        notes: What the reader made of the files, in words, for `describe`.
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
        *,
        task: str = "classification",
    ) -> None:
        self._stored = as_samples(images)
        self._rows: NDArray[np.intp] | None = None
        if task == "regression":
            labels = pixel_targets(labels, self._stored)
        self.labels, self.classes = as_targets(labels, classes, task)
        self.named = classes is not None or has_named_labels((images, labels))
        if len(self._stored) != len(self.labels):
            raise ValueError(f"there are {len(self._stored)} samples but {len(self.labels)} labels")
        self.name = name
        self.preprocessing = preprocessing
        self.generated = generated
        self.task = task
        self.spans: NDArray[np.intp] | None = None
        self.notes: list[str] = []
        self.skipped: list[str] = []

    @property
    def columns(self) -> list[str] | None:
        """The names along axis 1 of the samples, if they come from a table with a header."""
        names: list[str] | None = (self.preprocessing or {}).get("table", {}).get("columns")
        return names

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
        subset.spans = None if self.spans is None else self.spans[index]
        return subset

    def with_samples(self, samples: NDArray[Any]) -> Self:
        """A data set like this one, with `samples` in place of its own."""
        other = copy.copy(self)
        other._stored, other._rows = samples, None
        return other

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        outputs = "with {} target(s)" if self.task == "regression" else "in {} classes"
        return (
            f"<Dataset {self.name}: {len(self):,} {'generated ' * self.generated}samples of shape "
            f"{self.sample_shape} {outputs.format(len(self.classes))}>"
        )


Data: TypeAlias = Dataset | tuple[ArrayLike, ArrayLike]
"""A `Dataset`, or an `(inputs, labels)` pair."""


def as_dataset(
    data: Data, classes: Sequence[str] | None = None, task: str = "classification"
) -> Dataset:
    """`data` itself if it is a `Dataset`, else an `(inputs, labels)` pair as one for `task`.

    A pair whose labels are names is numbered by `classes`, since it may lack some of them.
    """
    if isinstance(data, Dataset):
        return data
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(
            f"expected a Dataset or an (inputs, labels) pair, not {type(data).__name__}"
        )
    return Dataset(data[0], data[1], classes if has_named_labels(data) else None, task=task)


def has_named_labels(data: Data) -> bool:
    """Whether `data` is a pair whose labels are class names, not numbers."""
    if not isinstance(data, tuple | list):
        return False
    return any(isinstance(label, str | bytes) for label in np.asarray(data[1]).flat[:1])
