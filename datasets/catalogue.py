"""Data sets by name."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from .cifar import read_cifar10, read_cifar100
from .dataset import Dataset
from .folder import read_folder
from .images import Framing, resized
from .mnist import read_fashion_mnist, read_mnist
from .npz import read_npz
from .shapes import read_shapes
from .sources import Root
from .tiny_imagenet import read_tiny_imagenet

_READERS: dict[str, Callable[..., Dataset]] = {
    "cifar10": read_cifar10,
    "cifar100": read_cifar100,
    "mnist": read_mnist,
    "fashion-mnist": read_fashion_mnist,
    "tiny-imagenet": read_tiny_imagenet,
    "folder": read_folder,
    "npz": read_npz,
    "shapes": read_shapes,
}
NAMES = tuple(_READERS)
"""The names that `load` takes."""


class Trained(Protocol):
    """What an artifact or a checkpoint remembers of its training data."""

    @property
    def input_shape(self) -> Sequence[int]: ...
    @property
    def classes(self) -> Sequence[str] | None: ...
    @property
    def preprocessing(self) -> Mapping[str, Any] | None: ...


def load(
    name: str,
    root: Root = None,
    split: str = "train",
    *,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    resize: str | None = None,
    like: Trained | None = None,
    **options: Any,
) -> Dataset:
    """Read a split of a data set.

    Args:
        name: cifar10, cifar100, mnist, fashion-mnist, tiny-imagenet, folder, npz or shapes.
        root: The data's folder, its parent or its archive. A published set that is not there is
            downloaded into the cache.
        split: "train", "val" or "test", and for folder and npz also "all". One that the data
            lacks raises `MissingSplit`.
        image_size: Bring pictures to this side, or to this (height, width).
        channels: Make pictures grey (1) or colour (3).
        resize: What becomes of pictures of other proportions: "crop", "pad" or "stretch".
        like: An artifact or a checkpoint, whose preprocessing and class numbers to follow.
        options: `labels` ("fine" or "coarse") for cifar100; `skip_unreadable` for folder and
            tiny-imagenet; `test_size` for folder and npz; `size` and `seed` for shapes.
    """
    if name not in _READERS:
        raise ValueError(f"unknown data set {name!r}: choose from {', '.join(NAMES)}")
    reader = _READERS[name]
    asked = Framing(image_size, channels, resize)
    framing = asked if like is None else asked.following(like.input_shape, like.preprocessing)
    options = {key: value for key, value in options.items() if value is not None}
    takes = list(inspect.signature(reader).parameters)[2:]
    known = ["image_size", "channels", "resize", *(key for key in takes if key != "framing")]
    if unknown := [key for key in options if key not in known]:
        raise ValueError(f"{name} has no option {unknown[0]}: it takes {', '.join(known)}")

    if "framing" in takes:  # readers of image files resize as they decode
        dataset = reader(root, split, framing=framing, **options)
    else:
        dataset = reader(root, split, **options)
        if dataset.preprocessing is not None:
            dataset = _reframed(dataset, framing.preprocessing(dataset.sample_shape))
        elif asked != Framing():
            raise ValueError(
                "image_size, channels and resize are for uint8 pictures, and the samples are "
                f"{dataset.dtype} of shape {dataset.sample_shape}"
            )
    if like is not None and like.classes is not None:
        _renumber(dataset, list(like.classes))
    return dataset


def _reframed(dataset: Dataset, preprocessing: dict[str, Any]) -> Dataset:
    if tuple(preprocessing["shape"]) == dataset.sample_shape:
        dataset.preprocessing = preprocessing
        return dataset
    images = resized(dataset.images, preprocessing)
    return Dataset(
        images, dataset.labels, dataset.classes, dataset.name, preprocessing, dataset.generated
    )


def _renumber(dataset: Dataset, classes: list[str]) -> None:
    """Give `dataset` a model's class numbers: by name, unless one side has only numbers."""
    if dataset.classes == classes:
        return
    numbers = {name: number for number, name in enumerate(classes)}
    present = [dataset.classes[label] for label in np.unique(dataset.labels)]
    if unknown := [name for name in present if name not in numbers]:
        plain = {str(number): number for number in range(len(classes))}
        data_is_numbered = unknown == present and all(name in plain for name in present)
        if not (data_is_numbered or (numbers == plain and len(dataset.classes) == len(classes))):
            raise ValueError(
                f"{dataset.name} has the class {unknown[0]!r}, which is not one of the model's "
                f"{len(classes)}: {', '.join(classes[:10])}{', ...' * (len(classes) > 10)}"
            )
        message = f"{dataset.name} names its classes unlike the model: they are matched by number"
        warnings.warn(message, stacklevel=3)
        if not data_is_numbered:
            return
        numbers = plain
    table = np.array([numbers.get(name, -1) for name in dataset.classes], np.int64)
    dataset.labels, dataset.classes = table[dataset.labels], classes
