"""Data sets by name."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from .cifar import read_cifar10, read_cifar100
from .dataset import Dataset
from .folder import read_folder
from .images import Framing, on_scale_of, resized
from .mnist import read_fashion_mnist, read_mnist
from .npz import read_npz
from .relabelling import renumber, reorder, retarget
from .shapes import read_shapes
from .sources import Root
from .tables.reading import read_table
from .targets import check_task
from .tiny_imagenet import read_tiny_imagenet
from .trained import Trained as Trained

_READERS: dict[str, Callable[..., Dataset]] = {
    "cifar10": read_cifar10,
    "cifar100": read_cifar100,
    "mnist": read_mnist,
    "fashion-mnist": read_fashion_mnist,
    "tiny-imagenet": read_tiny_imagenet,
    "folder": read_folder,
    "npz": read_npz,
    "shapes": read_shapes,
    "table": read_table,
}
NAMES = tuple(_READERS)
"""The names that `load` takes."""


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
        root: The data's folder, its parent or its archive. A published set that is not there is
            downloaded into the cache.
        split: "train", "val" or "test", and for folder, npz and table also "all". One that the
            data lacks raises `MissingSplit`.
        image_size: Bring pictures to this side, or to this (height, width).
        channels: Make pictures grey (1) or colour (3).
        resize: What becomes of pictures of other proportions: "crop", "pad" or "stretch".
        white: The value of white in image files of more than 8 bits, such as 1023.
        task: "classification", "multilabel" or "regression". By default classification, unless
            a .ts file or the table of `like` says otherwise.
        like: An artifact or a checkpoint, whose preprocessing and class numbers to follow.
        options: `labels` ("fine" or "coarse") for cifar100; `skip_unreadable` for folder and
            tiny-imagenet; `test_size` for folder, npz and table; `size` and `seed` for shapes;
            `target`, `encoding`, `decimal` and `sheet` for table and for a folder's labels;
            `ignore`, `window` and `hop` for table.
    """
    if name not in _READERS:
        raise ValueError(f"unknown data set {name!r}: choose from {', '.join(NAMES)}")
    reader = _READERS[name]
    if task is not None:
        check_task(task)
    asked = Framing(image_size, channels, resize, white)
    framing = asked if like is None else asked.following(like.input_shape, like.preprocessing)
    options = {key: value for key, value in options.items() if value is not None}
    takes = list(inspect.signature(reader).parameters)[2:]
    supplied = {"framing": framing, "task": task, "like": like}
    known = ["image_size", "channels", "resize", *(key for key in takes if key not in supplied)]
    if unknown := [key for key in options if key not in known]:
        raise ValueError(f"{name} has no option {unknown[0]}: it takes {', '.join(known)}")

    options |= {key: value for key, value in supplied.items() if key in takes and value is not None}
    dataset = reader(root, split, **options)
    is_pictures = "shape" in (dataset.preprocessing or {})
    if not is_pictures and asked != Framing():
        raise ValueError(
            "image_size, channels, resize and white are for uint8 pictures, and the samples are "
            f"{dataset.dtype} of shape {dataset.sample_shape}"
        )
    if is_pictures and "framing" not in takes:  # readers of image files resize as they decode
        dataset.preprocessing = framing.preprocessing(dataset.sample_shape)
        if tuple(dataset.preprocessing["shape"]) != dataset.sample_shape:
            dataset = dataset.with_samples(resized(dataset.images, dataset.preprocessing))
    if task is not None and task != dataset.task:
        retarget(dataset, task)
    if like is not None:
        if is_pictures and "range" in (like.preprocessing or {}):
            dataset = dataset.with_samples(on_scale_of(like.preprocessing, dataset.images))
        if like.classes is not None and dataset.task == "classification":
            renumber(dataset, list(like.classes))
        elif like.classes is not None and dataset.task == "multilabel":
            reorder(dataset, list(like.classes))
    return dataset
