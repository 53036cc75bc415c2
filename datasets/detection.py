"""Which reader a path needs, by what it holds."""

import os
from pathlib import Path

from .archives import unpack
from .images.labels import lists_pictures
from .images.layout import class_folders, nested_folders
from .paths import IMAGE_SUFFIXES, TABLE_SUFFIXES, find_files, image_files, subfolders
from .published.cifar import CIFAR10, CIFAR100
from .published.mnist import FASHION_MNIST, MNIST, name_of_set
from .published.sources import existing, is_vacant, lies_under
from .published.tiny_imagenet import TINY_IMAGENET

_PUBLISHED = (CIFAR10, CIFAR100, MNIST, FASHION_MNIST, TINY_IMAGENET)
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")
_ARRAYS = (".npz", ".npy")
_SOUNDS = (".wav", ".flac", ".mp3", ".ogg")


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
        if name.endswith(_ARRAYS + TABLE_SUFFIXES) or not _is_archive(given):
            return "npz" if name.endswith(_ARRAYS) else "table"
        folder = unpack(given)
    roots = [folder, *(subfolders(folder) if given.is_file() else [])]
    published = sorted({name for root in roots for name in _published_under(root, usual)})
    if usual in published:
        return usual
    if len(published) > 1:
        raise ValueError(f"{given} holds {' and '.join(published)}: choose one with --dataset")
    return published[0] if published else _own_data(given, folder)


def _is_archive(path: Path) -> bool:
    import tarfile

    return path.name.lower().endswith(_ARCHIVES) or (path.is_file() and tarfile.is_tarfile(path))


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
    """Images are the data where they have labels. Others may be plots beside arrays or a table."""
    has_images = any(image_files(folder))
    if has_images and _has_labels(folder):
        return "folder"
    if any(find_files(folder, _ARRAYS, recursive=False)):
        return "npz"
    if sound := next(find_files(folder, _SOUNDS), None):
        raise ValueError(
            f"{given} holds sound files, such as {sound}, which are not read: save their samples "
            "as arrays in an .npz file"
        )
    tables = [Path(path) for path in find_files(folder, TABLE_SUFFIXES)]
    if any(table.suffix.lower() != ".txt" or not has_images for table in tables):
        return "table"
    if has_images or subfolders(folder):
        return "folder"  # whose reader says what is missing
    raise ValueError(f"{given} holds no images, tables or arrays")


def _has_labels(folder: Path) -> bool:
    nested = nested_folders(folder.resolve())
    classes = {each.name for folders in class_folders(nested[-1]).values() for each in folders}
    return len(classes) > 1 or any(map(lists_pictures, nested))
