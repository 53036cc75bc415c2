"""`Dataset`: labeled samples, in memory or memory-mapped, and the arrays that it takes."""

import copy
import math
from collections.abc import Mapping, Sequence, Sized
from numbers import Real
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .targets import as_targets, pixel_targets

_UNEQUAL_LENGTHS = (
    "the samples differ in length or shape: datasets.pad_signals brings signals to one length"
)
# Numbers checked at a time.
_CHUNK = 1 << 20
# Floats with a shorter side than this are not taken for images.
_MIN_IMAGE_SIDE = 8
# A last axis up to this length holds a signal's channels, if the other is four times as long.
_MAX_SENSORS = 12


def check_single(value: object, how: str) -> None:
    """Refuse a dict or a tuple of arrays in place of one. `how` says where it came up."""
    is_several = isinstance(value, tuple) and any(getattr(each, "ndim", 0) > 0 for each in value)
    # A list of arrays is a list of samples, but a list of tensors is what a `forward` returned.
    is_several |= isinstance(value, list) and hasattr(next(iter(value), None), "backward")
    if is_several or isinstance(value, Mapping):
        raise TypeError(
            f"a model has one input and one output, and {how} a {type(value).__name__}: join the "
            "parts into one array, or take the one that is meant"
        )


def check_pair(inputs: Any, targets: Any) -> None:
    """Refuse several arrays as the inputs or as the targets. A sequence of samples is one."""
    for value, other, role in (inputs, targets, "inputs"), (targets, inputs, "targets"):
        is_scalar = getattr(other, "ndim", None) == 0
        count = len(other) if isinstance(other, Sized) and not is_scalar else 0
        if isinstance(value, tuple | list) and len(value) != count:
            if all(np.shape(part)[:1] == (count,) for part in value):
                check_single(tuple(value), f"the {role} are")
        elif isinstance(value, Mapping):
            check_single(value, f"the {role} are")


def as_samples(inputs: ArrayLike) -> NDArray[Any]:
    """`inputs` as a batch of uint8 or of floats."""
    array = _as_array(inputs)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"samples must be real numbers, not {array.dtype}")
    if array.ndim < 2:
        raise ValueError(f"samples must have shape (N, ...), with two axes or more: {array.shape}")
    if array.dtype == np.uint8 or array.dtype.kind == "f":
        return array
    return array.astype(np.float32)


def channels_first(samples: NDArray[Any]) -> NDArray[Any]:
    """Signals, images and volumes as other libraries store them, with their channels on axis 1.

    They are (N, L, C), (N, H, W, C) or (N, D, H, W, C), and if uint8 also (N, S, S).
    """
    shape, is_uint8 = samples.shape, samples.dtype == np.uint8
    if is_uint8 and samples.ndim == 3 and shape[1] == shape[2]:
        return samples[:, None]
    if samples.ndim == 3 and not is_uint8 and shape[2] <= min(_MAX_SENSORS, shape[1] // 4):
        return np.moveaxis(samples, -1, 1)
    ends_in_colors = samples.ndim in (4, 5) and shape[-1] in (1, 3) and shape[1] not in (1, 3)
    if ends_in_colors and (is_uint8 or min(shape[1:-1]) >= _MIN_IMAGE_SIDE):
        return np.moveaxis(samples, -1, 1)
    return samples


def as_batch(array: NDArray[Any], shape: Sequence[int]) -> tuple[NDArray[Any], bool] | None:
    """`array` as samples of `shape`, and whether it was a single one. None if it has another shape.

    Its channels may be first or last, and a square gray image may be a row of its pixels.
    """
    for arrange in (np.asarray, channels_first):
        for batch, is_single in ((array, False), (array[None], True)):
            if arrange(batch).shape[1:] == tuple(shape):
                return as_samples(arrange(batch)), is_single
    is_image = (side := math.isqrt(math.prod(shape))) >= _MIN_IMAGE_SIDE
    if tuple(shape) in (alike := [(side * side,), (1, side, side), (side, side)]) and is_image:
        for batch, is_single in ((array, False), (array[None], True)):
            if batch.shape[1:] in alike:
                return as_samples(batch.reshape(len(batch), *shape)), is_single
    return None


def check_finite(samples: NDArray[Any], name: str) -> None:
    """Refuse NaN and infinity, which would spread to every weight and output."""
    if samples.dtype.kind != "f":
        return
    step = max(1, _CHUNK // max(1, math.prod(samples.shape[1:])))
    for start in range(0, len(samples), step):
        finite = np.isfinite(samples[start : start + step]).all(tuple(range(1, samples.ndim)))
        if not finite.all():
            raise ValueError(f"sample {start + finite.argmin()} of {name} holds NaN or infinity")


def pad_signals(signals: Sequence[ArrayLike], length: int | None = None) -> NDArray[np.float32]:
    """Signals (steps,) or (channels, steps) of unequal length as one (N, channels, length) array.

    Each goes on at its last value up to `length`, by default the longest. Longer ones are cut.
    """
    arrays = [np.atleast_2d(np.asarray(signal, np.float32)) for signal in signals]
    if not arrays:
        raise ValueError("there are no signals to pad")
    length = length or max(array.shape[-1] for array in arrays)
    padded = np.empty((len(arrays), len(arrays[0]), length), np.float32)
    for number, (sample, array) in enumerate(zip(padded, arrays, strict=True)):
        if array.shape[:-1] != sample.shape[:-1] or not array.size:
            raise ValueError(
                f"signal {number} has shape {array.shape}, not ({len(sample)} channels, steps)"
            )
        sample[:, : array.shape[1]] = array[:, :length]
        sample[:, array.shape[1] :] = array[:, -1:]
    return padded


def _as_array(inputs: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asanyarray(inputs)
    except ValueError as error:
        raise ValueError(_UNEQUAL_LENGTHS) from error
    if array.dtype.kind != "O":
        return array
    # A frame whose columns differ in type, such as floats beside booleans, gives objects.
    try:
        numbers = array.astype(np.float32)
    except (ValueError, TypeError):
        numbers = None
    if numbers is not None and not np.isnan(numbers).any():
        return numbers
    for place, cell in np.ndenumerate(array):
        if np.ndim(cell):
            raise ValueError(_UNEQUAL_LENGTHS)
        if not isinstance(cell, Real | np.bool_) or cell != cell:
            column = f", column {place[1]}," if len(place) > 1 else ""
            raise ValueError(f"sample {place[0]}{column} holds {cell!r}, which is not a number")
    raise ValueError("the samples hold numbers too large for floats")


class MissingSplit(ValueError):
    """The data has no split of the name that was asked for."""


class Dataset:
    """N samples, each with its target: a class, a set of classes, or numbers.

    Args:
        images: uint8 images of shape (N, C, H, W), which stand for 0 to 1, or floats of any
            rank, which stand for themselves. Neither is copied. Other numbers become float32.
        labels: For classification, N class numbers from 0, or N class names. For multilabel,
            (N, K) zeros and ones. For regression, N numbers, or N arrays of one shape. For
            segmentation, N masks, with a class number for each pixel or step.
        classes: The name of each of a model's outputs: a class, or a regression target. By
            default the sorted names, or the numbers.
        name: What reports call the data.
        preprocessing: How a file becomes a sample, as JSON-ready data.
        generated: Whether a program drew the samples, which reports then say.
        task: "classification", "multilabel", "regression" or "segmentation", which is also the
            default for labels of three axes or more.
        groups: For each sample, the name or number of its subject. A split keeps each group whole.

    Attributes:
        labels: Class numbers as int64 (N,), or masks of int32; for the other tasks, floats (N, K).
        ignore_index: The number in a mask that the loss passes over, if `fit` knows of one.
        named: Whether `classes` are names, and do not only count the labels' numbers.
        has_numbers: Whether the class numbers came with the data, and not from ordering its names.
        times: For each sample, when it was taken, or None. A split then holds out the latest.
        split_by: The column that gave the groups or the times, or "random".
        keys: For each sample, a number that stands for it when a split is drawn, or None.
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
        groups: ArrayLike | None = None,
    ) -> None:
        check_pair(images, labels)
        self._stored = as_samples(images)
        self._rows: NDArray[np.intp] | None = None
        if task == "classification" and np.ndim(labels) > 2:
            task = "segmentation"
        elif task == "regression":
            labels = pixel_targets(labels, self._stored)
        self.labels, self.classes = as_targets(labels, classes, task)
        has_names = has_named_labels((images, labels))
        self.named = classes is not None or has_names
        self.has_numbers = classes is not None or not has_names
        if len(self._stored) != len(self.labels):
            raise ValueError(f"there are {len(self._stored)} samples but {len(self.labels)} labels")
        self.name = name
        self.preprocessing = preprocessing
        self.generated = generated
        self.task = task
        self.ignore_index: int | None = None
        self.groups = None if groups is None else np.asarray(groups)
        if self.groups is not None and self.groups.shape != (len(self.labels),):
            raise ValueError(
                f"there are {len(self.labels)} samples, and groups has shape {self.groups.shape}"
            )
        self.split_by = None if groups is None else "groups"
        self.times: NDArray[np.float64] | None = None
        self.keys: NDArray[np.uint64] | None = None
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
    def input_shape(self) -> tuple[int, ...]:
        """The same, under a model's name for it, so that other data can be loaded `like` this."""
        return self.sample_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type in which the samples are stored."""
        return self._stored.dtype

    def take(self, indices: ArrayLike | slice) -> NDArray[Any]:
        """The samples at `indices`, reading no others."""
        index: Any = indices
        return np.asarray(self._stored[index if self._rows is None else self._rows[index]])

    def storage(self) -> tuple[NDArray[Any], NDArray[np.intp] | None]:
        """The array that holds the samples, and for a subset, their rows in it."""
        rows = None if self._rows is None else np.ascontiguousarray(self._rows)
        return np.asarray(self._stored), rows

    def subset(self, indices: ArrayLike | slice) -> Self:
        """The samples at `indices` (numbers, a mask or a slice), sharing this set's memory."""
        index: Any = indices
        subset = copy.copy(self)
        subset._rows = (np.arange(len(self)) if self._rows is None else self._rows)[index]
        for name in ("labels", "groups", "times", "keys", "spans"):
            if (values := getattr(self, name)) is not None:
                setattr(subset, name, values[index])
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
            + ": a model has one input and one output" * isinstance(data, tuple | Mapping)
        )
    return Dataset(data[0], data[1], classes if has_named_labels(data) else None, task=task)


def has_named_labels(data: Data) -> bool:
    """Whether `data` is a pair whose labels are class names, not numbers."""
    if not isinstance(data, tuple | list):
        return False
    return any(isinstance(label, str | bytes) for label in np.asarray(data[1]).flat[:1])


class Trained(Protocol):
    """What an artifact or a checkpoint remembers of its training data."""

    @property
    def input_shape(self) -> Sequence[int]: ...
    @property
    def classes(self) -> Sequence[str] | None: ...
    @property
    def preprocessing(self) -> Mapping[str, Any] | None: ...
