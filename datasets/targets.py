"""The tasks, and the form in which each keeps its targets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

TASKS = ("classification", "multilabel", "regression", "segmentation")
"""What a data set's targets may be."""

# Labels beyond this are identifiers or measurements, and naming each would fill the memory.
_MAX_CLASSES = 1_000_000
# What masks usually hold where a pixel has no class. It does not add to the number of classes.
_UNLABELED = 255


class Targets(NamedTuple):
    """What `Dataset` takes as `labels`, `classes` and `task`."""

    labels: NDArray[Any]
    names: list[str]
    task: str


def check_task(task: str) -> None:
    """Refuse a name that is not one of `TASKS`."""
    if task not in TASKS:
        raise ValueError(f"the task is one of {', '.join(TASKS)}, not {task!r}")


def as_targets(
    labels: ArrayLike, names: Sequence[str] | None, task: str
) -> tuple[NDArray[Any], list[str]]:
    """The labels as `task` keeps them, and the name of each of a model's outputs."""
    check_task(task)
    if task == "classification":
        return number_labels(labels, names)
    if task == "segmentation":
        return _as_masks(labels, names)
    array = np.asarray(labels)
    if array.dtype.kind == "c":
        raise ValueError(f"the targets for {task} must be real numbers, not {array.dtype}")
    if array.dtype.kind != "f":
        try:
            array = array.astype(np.float32)
        except (ValueError, TypeError) as error:
            raise ValueError(f"the targets for {task} must be numbers: {error}") from error
    if array.ndim < 2:
        array = array.reshape(-1, 1)
    valid = np.isfinite(array) if task == "regression" else (array >= 0) & (array <= 1)
    if not valid.all():
        place = np.unravel_index(valid.argmin(), array.shape)
        wanted = "a finite number" if task == "regression" else "from 0 to 1"
        raise ValueError(f"target {array[place]} of sample {place[0]} is not {wanted}")
    if names is not None and len(names) != array.shape[1]:
        raise ValueError(f"there are {len(names)} names for {array.shape[1]} targets")
    return array, [str(name) for name in (range(array.shape[1]) if names is None else names)]


def _as_masks(labels: ArrayLike, names: Sequence[str] | None) -> tuple[NDArray[Any], list[str]]:
    """Which numbers are classes is left to the loss, which may ignore one."""
    masks = np.asarray(labels)
    if masks.ndim > 2 and masks.shape[1] == 1:
        masks = masks[:, 0]
    if masks.ndim < 2 or masks.dtype.kind not in "biuf":
        raise ValueError(
            "segmentation needs a class number for each pixel or step, in an array of shape "
            f"(N, ...), not {masks.dtype} of shape {masks.shape}"
        )
    with np.errstate(invalid="ignore"):
        numbers = masks.astype(np.int32, copy=False)
    if (wrong := (numbers != masks) | (numbers >= _MAX_CLASSES)).any():
        raise ValueError(
            f"{masks[wrong][0]} in mask {np.argwhere(wrong)[0, 0]} is not a class number: "
            "for other targets, choose the task multilabel or regression"
        )
    if names is None:
        largest = numbers.max(initial=0, where=numbers != _UNLABELED)
        names = [str(number) for number in range(max(largest + 1, 2))]
    return numbers, [str(name) for name in names]


def pixel_targets(targets: ArrayLike, samples: NDArray[Any]) -> ArrayLike:
    """A regression's targets, on the scale of the uint8 samples if they are images like those."""
    array = np.asarray(targets)
    if array.dtype != np.uint8 or (largest := array.max(initial=0)) <= 1:  # These are a mask.
        return targets
    are_alike = array.shape == samples.shape and samples.dtype == np.uint8
    if are_alike and ((array.ndim > 2 and largest > 127) or np.array_equal(array, samples)):
        return array.astype(np.float32) / 255
    if are_alike or array.ndim > 2 or (samples.ndim > 2 and array.size == samples.size):
        raise ValueError(
            f"the targets are uint8 of shape {array.shape}, which may be pixels or plain values: "
            'give targets / 255 or targets.astype("float32")'
        )
    return targets


def number_labels(
    labels: ArrayLike, classes: Sequence[str] | None = None
) -> tuple[NDArray[np.int64], list[str]]:
    """Class numbers and class names, from labels that are either."""
    array = np.asarray(labels)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(
            f"labels must have shape (N,), not {array.shape}; for one-hot rows, take "
            "argmax(axis=1), and for several targets per row, the task multilabel or regression. "
            "For a class at each pixel or step, the task is segmentation, and the model gives "
            "(N, classes, ...)"
        )
    names = None if classes is None else [str(name) for name in classes]
    if array.dtype.kind == "c":
        raise ValueError(f"labels must be class numbers or names, not {array.dtype}")
    if array.dtype.kind not in "biuf":
        _refuse_missing(np.asarray(labels, object).ravel(), names or [])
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
            + _advice(array[first])
        )
    numbers = array.astype(np.int64, copy=False)
    if names is None:
        names = [str(number) for number in range(numbers.max(initial=-1) + 1)]
    return numbers, names


def _advice(label: float) -> str:
    if not np.isfinite(label):
        return ""
    if label % 1:
        return ": to predict a number, choose the task regression"
    return ": as text, labels.astype(str), each value that occurs is a class"


def _refuse_missing(labels: NDArray[np.object_], classes: list[str]) -> None:
    for row, label in enumerate(labels):
        # How None, NaN, and pandas' NA and NaT print. An array of text holds a NaN as "nan".
        missing = ("nan",) if isinstance(label, str) else ("None", "nan", "<NA>", "NaT")
        if str(label) in missing and not (isinstance(label, str) and label in classes):
            raise ValueError(f"the label of sample {row} is missing: it is {label!r}")


def _number_names(
    labels: NDArray[np.str_], classes: list[str] | None
) -> tuple[NDArray[np.int64], list[str]]:
    present, inverse = np.unique(labels, return_inverse=True)
    names = present.tolist()
    classes = names if classes is None else classes
    numbers = {name: number for number, name in enumerate(classes)}
    if twice := [name for n, name in enumerate(classes) if numbers[name] != n and name in names]:
        raise ValueError(f"two classes are named {twice[0]!r}: give the labels as class numbers")
    if unknown := [name for name in names if name not in numbers]:
        raise ValueError(f"label {unknown[0]!r} is not one of the {len(classes)} classes")
    return np.array([numbers[name] for name in names], np.int64)[inverse], classes
