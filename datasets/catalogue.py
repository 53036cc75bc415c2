"""Data sets by name."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from .arrays import read_npz
from .classes import change_task, matched
from .dataset import Dataset
from .images.folder import folder_splits
from .images.framing import Framing, on_scale_of
from .images.preprocessing import resized
from .published.cifar import read_cifar10, read_cifar100
from .published.mnist import read_fashion_mnist, read_mnist
from .published.shapes import read_shapes
from .published.sources import Root
from .published.tiny_imagenet import read_tiny_imagenet
from .tables.reading import table_splits
from .targets import check_task
from .trained import Trained

# A reader takes a root and a split, and gives a Dataset. One whose splits share their reading takes
# only the root, and gives a function of the split.
_READERS: dict[str, Callable[..., Any]] = {
    "cifar10": read_cifar10,
    "cifar100": read_cifar100,
    "mnist": read_mnist,
    "fashion-mnist": read_fashion_mnist,
    "tiny-imagenet": read_tiny_imagenet,
    "folder": folder_splits,
    "npz": read_npz,
    "shapes": read_shapes,
    "table": table_splits,
}
NAMES = tuple(_READERS)
"""The names that `load` takes."""
OWN_DATA = ("folder", "npz", "table")
"""The readers of a user's own files."""


def load(
    name: str,
    root: Root = None,
    split: str = "train",
    *,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    resize: str | None = None,
    white: float | None = None,
    task: str | None = None,
    like: Trained | None = None,
    **options: Any,
) -> Dataset:
    """Read a split of a data set.

    Args:
        name: cifar10, cifar100, mnist, fashion-mnist, tiny-imagenet, folder, npz, shapes or table.
        root: The data's folder, its parent or its archive. A published set is downloaded
            into the cache if this is None, or a folder that is new or empty.
        split: "train", "val" or "test", and for folder, npz and table also "all". One that the
            data lacks raises `MissingSplit`.
        image_size: Bring pictures to this side, or to this (height, width).
        channels: Make pictures grey (1) or colour (3).
        resize: What becomes of pictures of other proportions: "crop", "pad" or "stretch".
        white: The value of white in image files of more than 8 bits, such as 1023.
        task: "classification", "multilabel" or "regression". By default classification, unless
            a .ts file or the table of `like` says otherwise.
        like: An artifact or a checkpoint, whose preprocessing and class numbers to follow.
        options: `labels` ("fine" or "coarse") for cifar100, and "folders" for folder;
            `skip_unreadable` for folder and
            tiny-imagenet; `test_size` for folder, npz and table; `size` and `seed` for shapes;
            `target`, `encoding`, `decimal` and `sheet` for table and for a folder's labels;
            `ignore`, `window` and `hop` for table.
    """
    options |= {"image_size": image_size, "channels": channels, "resize": resize, "white": white}
    return splits_of(name, root, task=task, like=like, **options)(split)


def splits_of(
    name: str, root: Root, *, task: str | None = None, like: Trained | None = None, **options: Any
) -> Callable[[str], Dataset]:
    """`load` as a function of the split. A table that several splits share is parsed once."""
    if name not in _READERS:
        raise ValueError(f"unknown data set {name!r}: choose from {', '.join(NAMES)}")
    if task is not None:
        check_task(task)
    asked = Framing(**{field.name: options.pop(field.name, None) for field in fields(Framing)})
    framing = asked if like is None else asked.following(like.input_shape, like.preprocessing)
    reader = _READERS[name]
    takes = inspect.signature(reader).parameters
    supplied = {"framing": framing, "task": task, "like": like}
    known = [key for key in takes if key not in ("root", "split", *supplied)]
    if unknown := [key for key in options if options[key] is not None and key not in known]:
        raise ValueError(
            f"{name} has no option {unknown[0]}: it takes "
            + ", ".join(["image_size", "channels", "resize", *known])
        )
    options = {k: v for k, v in (options | supplied).items() if k in takes and v is not None}
    read = partial(reader, root, **options) if "split" in takes else reader(root, **options)

    def load_split(split: str) -> Dataset:
        dataset = read(split)
        if not _holds_pictures(dataset) and asked != Framing():
            raise ValueError(
                "image_size, channels, resize and white are for uint8 pictures, and the samples "
                f"are {dataset.dtype} of shape {dataset.sample_shape}"
            )
        # Readers of image files resize as they decode.
        if _holds_pictures(dataset) and "framing" not in takes:
            dataset = _framed(dataset, framing)
        if task is not None and task != dataset.task:
            change_task(dataset, task)
        return dataset if like is None else _as_trained(dataset, like)

    return load_split


def _holds_pictures(dataset: Dataset) -> bool:
    return "shape" in (dataset.preprocessing or {})


def _framed(dataset: Dataset, framing: Framing) -> Dataset:
    dataset.preprocessing = framing.preprocessing(dataset.sample_shape)
    if tuple(dataset.preprocessing["shape"]) == dataset.sample_shape:
        return dataset
    return dataset.with_samples(resized(dataset.images, dataset.preprocessing))


def _as_trained(dataset: Dataset, model: Trained) -> Dataset:
    """With the scale of pixels and the class numbers that `model` was trained on."""
    if _holds_pictures(dataset) and "range" in (model.preprocessing or {}):
        dataset = dataset.with_samples(on_scale_of(model.preprocessing, dataset.images))
    # A regression may be scored on a column of another name than it was trained on.
    is_named = model.classes and dataset.task != "regression"
    return matched(dataset, model.classes or ()) if is_named else dataset
