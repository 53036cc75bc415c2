"""The readers by name, and which of them a path needs."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from .anomalies import anomaly_splits, normal_names
from .archives import is_archive, unpack
from .arrays import read_npz
from .classes import change_task, matched
from .dataset import Dataset, Trained
from .folders.folder import Folder
from .folders.layout import IMAGES
from .images.folder import folder_splits
from .images.preprocessing import Framing, on_scale_of, resized
from .paths import (
    IMAGE_SUFFIXES,
    TABLE_SUFFIXES,
    Root,
    existing,
    find_files,
    image_files,
    subfolders,
)
from .published.cifar import CIFAR10, CIFAR100, read_cifar10, read_cifar100
from .published.download import is_vacant, lies_under
from .published.mnist import FASHION_MNIST, MNIST, name_of_set, read_fashion_mnist, read_mnist
from .published.shapes import read_shapes
from .published.tiny_imagenet import TINY_IMAGENET, read_tiny_imagenet
from .recordings.audio import audio_splits
from .recordings.files import SOUNDS, UNREAD
from .recordings.sensors import are_recordings, sensor_splits
from .splits import BY_POSITION
from .tables.reading import table_splits
from .targets import check_task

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
    "audio": audio_splits,
}
NAMES = tuple(_READERS)
"""The names that `load` takes."""
OWN_DATA = ("folder", "npz", "table", "audio")
"""The readers of a user's own files."""

_PUBLISHED = (CIFAR10, CIFAR100, MNIST, FASHION_MNIST, TINY_IMAGENET)
_ARRAYS = (".npz", ".npy")
# Images may each have a table or a sound beside them. With more of those, the images are plots.
_FILES_PER_IMAGE = 2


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
        name: cifar10, cifar100, mnist, fashion-mnist, tiny-imagenet, folder, npz, shapes, table
            or audio.
        root: The data's folder, its parent or its archive. A published set is downloaded
            into the cache if this is None, or a folder that is new or empty.
        split: "train", "val" or "test", and for your own data also "all". One that the
            data lacks raises `MissingSplit`.
        image_size: Bring images to this side, or to this (height, width).
        channels: Make images gray (1) or color (3).
        resize: What becomes of images of other proportions: "crop", "pad" or "stretch".
        white: The value of white in image files of more than 8 bits, such as 1023.
        task: "classification", "multilabel" or "regression". By default classification, unless
            a .ts file or the table of `like` says otherwise. With "anomaly" there need be no
            labels; if there are, "train" has only the classes that the option `normal` names.
        like: An artifact, a checkpoint or a data set, whose preprocessing and classes to follow.
        options: `labels` ("fine" or "coarse") for cifar100, and "folders" for a folder of yours;
            `skip_unreadable` for folder, audio and tiny-imagenet; `test_size` and `split_by` for
            your own data; `size` and `seed` for shapes; `target`, `encoding`, `decimal` and `sheet`
            for table and for a folder's labels; `ignore`, `include`, `categorical`, `window` and
            `hop` for table; `sample_rate`, `duration` and `hop` for audio.
    """
    options |= {"image_size": image_size, "channels": channels, "resize": resize, "white": white}
    return splits_of(name, root, task=task, like=like, **options)(split)


def splits_of(
    name: str, root: Root, *, task: str | None = None, like: Trained | None = None, **options: Any
) -> Callable[[str], Dataset]:
    """`load` as a function of the split. A table that several splits share is parsed once."""
    if name not in _READERS:
        raise ValueError(f"unknown data set {name!r}: choose from {', '.join(NAMES)}")
    if like is not None and not hasattr(like, "preprocessing"):
        raise TypeError(
            "like takes a program from nplayers.load or a checkpoint from "
            f"nplayers.training.read_checkpoint, not {type(like).__name__}"
        )
    normal = options.pop("normal", None)
    if task != "anomaly":
        if normal is not None:
            raise ValueError("--normal is for a detector: add --task anomaly")
        check_task(task or "classification")
        return _splits_of(name, root, task, like, options)
    if name not in OWN_DATA or name == "folder":
        raise ValueError(
            "a detector of anomalies takes rows, signals or sound: for images, train a classifier"
        )
    # With "anomaly", a reader does not insist on labels.
    names, test_size = normal_names(normal), options.get("test_size", 0.2)
    task = "classification" if names else "anomaly"
    read = _splits_of(name, root, task, like, options | {"test_size": 0}, names)
    return anomaly_splits(read, names, test_size, like is not None)


def _splits_of(
    name: str,
    root: Root,
    task: str | None,
    like: Trained | None,
    options: dict[str, Any],
    normal: Sequence[str] = (),
) -> Callable[[str], Dataset]:
    asked = Framing(**{field.name: options.pop(field.name, None) for field in fields(Framing)})
    framing = asked if like is None else asked.following(like.input_shape, like.preprocessing)
    is_log = name == "table" and are_recordings(root, options, like)
    reader: Callable[..., Any] = sensor_splits if is_log else _READERS[name]
    takes = inspect.signature(reader).parameters
    supplied = {"framing": framing, "task": task, "like": like, "normal": normal}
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
        if not _holds_images(dataset) and asked != Framing():
            raise ValueError(
                "image_size, channels, resize and white are for uint8 images, and the samples "
                f"are {dataset.dtype} of shape {dataset.sample_shape}"
            )
        # Readers of image files resize as they decode.
        if _holds_images(dataset) and "framing" not in takes:
            dataset = _framed(dataset, framing)
        if name not in OWN_DATA:
            dataset.split_by = BY_POSITION
        elif name != "npz":  # Its files name their classes.
            dataset.has_numbers = False
        if task not in (None, "anomaly", dataset.task):
            change_task(dataset, str(task))
        return dataset if like is None else _as_trained(dataset, like)

    return load_split


def _holds_images(dataset: Dataset) -> bool:
    return "shape" in (dataset.preprocessing or {})


def _framed(dataset: Dataset, framing: Framing) -> Dataset:
    dataset.preprocessing = framing.preprocessing(dataset.sample_shape)
    if tuple(dataset.preprocessing["shape"]) == dataset.sample_shape:
        return dataset
    return dataset.with_samples(resized(dataset.images, dataset.preprocessing))


def _as_trained(dataset: Dataset, model: Trained) -> Dataset:
    """With the scale of pixels and the class numbers that `model` was trained on."""
    if _holds_images(dataset) and "range" in (model.preprocessing or {}):
        dataset = dataset.with_samples(on_scale_of(model.preprocessing, dataset.images))
    # A regression may be scored on a column of another name than it was trained on.
    is_named = model.classes and dataset.task != "regression"
    return matched(dataset, model.classes or ()) if is_named else dataset


def detect(path: str | os.PathLike[str], usual: str | None = None) -> str:
    """The name under which `load` reads the file, folder or archive at `path`.

    `usual` is the data set that a model expects. It is the answer where it is a published set that
    lies under `path`, and where `path` is new or empty.
    """
    if usual is not None and is_vacant(Path(path).expanduser()):
        return usual
    folder = given = existing(path, "a file or a folder")
    if not given.is_dir():
        name = given.name.lower()
        if name.endswith(IMAGE_SUFFIXES):
            raise ValueError(f"{given} is one image: give a folder with a subfolder for each class")
        if SOUNDS.holds(name):
            return "audio"
        if name.endswith(_ARRAYS + TABLE_SUFFIXES) or not is_archive(given):
            return "npz" if name.endswith(_ARRAYS) else "table"
        folder = unpack(given)
    roots = [folder, *(subfolders(folder) if given.is_file() else [])]
    published = sorted({name for root in roots for name in _published_under(root, usual)})
    if usual in published:
        return usual
    if len(published) > 1:
        raise ValueError(f"{given} holds {' and '.join(published)}: choose one with --dataset")
    return published[0] if published else _own_data(given, folder)


def _published_under(root: Path, usual: str | None) -> set[str]:
    names = set()
    for source in _PUBLISHED:
        if (found := lies_under(source, root)) is None:
            continue
        if source in (MNIST, FASHION_MNIST):  # Their files have the same names.
            is_fashion = usual == FASHION_MNIST.name or "fashion" in found.name.lower()
            names.add(name_of_set(found) or (FASHION_MNIST if is_fashion else MNIST).name)
        else:
            names.add(source.name)
    return names


def _own_data(given: Path, folder: Path) -> str:
    """Images are the data where they have labels. Others may be plots beside what is."""
    images = sum(1 for _ in image_files(folder))
    if images and sum(1 for _ in find_files(folder, (".csv", ".wav"))) <= _FILES_PER_IMAGE * images:
        found = Folder(folder.resolve(), IMAGES)
        if found.has_classes or found.has_table():
            return "folder"
    if any(find_files(folder, _ARRAYS, recursive=False)):
        return "npz"
    if any(SOUNDS.files(folder)):
        return "audio"
    tables = [Path(path) for path in find_files(folder, TABLE_SUFFIXES)]
    if any(table.suffix.lower() != ".txt" or not images for table in tables):
        return "table"
    if not images and (other := next(find_files(folder, UNREAD), None)):
        raise ValueError(
            f"{given} holds files such as {other}, whose format is not read: save them as CSV or "
            "WAV files, or as arrays in an .npz file"
        )
    if images or subfolders(folder):
        return "folder"  # whose reader says what is missing
    raise ValueError(f"{given} holds no images, tables or arrays, and no sound")
