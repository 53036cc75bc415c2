"""Pictures in one folder a class, with or without train/, val/ and test/ above them."""

import contextlib
import hashlib
import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .archives import unpack
from .dataset import Dataset, MissingSplit
from .decoding import decoded_dataset
from .images import Framing, UnreadableImage, open_image
from .sources import Root, existing
from .splits import SPLIT_NAMES, plan_split
from .text import read_lines
from .walking import image_files, subfolders

# Pictures of one size up to the first keep it. Any others are brought to the presets' usual size.
_MAX_KEPT_SIDE = 128
_DEFAULT_SIDE = 32


def read_folder(
    root: Root,
    split: str,
    *,
    framing: Framing,
    test_size: float = 0.2,
    skip_unreadable: bool = False,
) -> Dataset:
    """A split of an image folder, or of an archive of one.

    Classes are numbered over all splits together: by sorted name, or by line in `classes.txt`.
    """
    given = existing(root, "a folder of pictures, one subfolder a class")
    top = _top_folder(unpack(given) if given.is_file() else given.resolve())
    layout = _layout(top)
    if not any(layout.values()):
        raise ValueError(f"{given} has no class folders with pictures, such as cats/1.jpg")
    classes = _classes(top, {folder.name for folders in layout.values() for folder in folders})
    plan = plan_split(given, layout, split, test_size)

    def listing() -> Iterator[tuple[str, int]]:
        for folder in (folder for part in plan.parts for folder in layout[part]):
            label = classes.index(folder.name)
            files = image_files(folder)
            if plan.divided:
                files = _share(folder, test_size, held_out=split == "test")
            yield from ((path, label) for path in files)

    if not any(listing()):
        raise MissingSplit(f"{given} has too few pictures for a {split} split")
    preprocessing = framing.preprocessing((3, *_natural_size(next(iter(layout.values())))))
    subject = f"{top} {split} {test_size}"
    return decoded_dataset(listing, subject, classes, plan.name, preprocessing, skip_unreadable)


def _top_folder(folder: Path) -> Path:
    """Step through folders that only wrap another, as archives often have."""
    while len(inner := subfolders(folder)) == 1 and len(subfolders(inner[0])) > 0:
        if inner[0].name.lower() in SPLIT_NAMES or inner[0].is_symlink():
            break
        folder = inner[0]
    return folder


def _layout(top: Path) -> dict[str, list[Path]]:
    """The class folders of each split, train first. Pictures that have no class get a warning."""
    if (top / "val" / "val_annotations.txt").exists() and (top / "wnids.txt").exists():
        raise ValueError(f"{top} is laid out as Tiny ImageNet: load it as tiny-imagenet")
    inner = subfolders(top)
    splits: dict[str, Path] = {}
    for folder in inner:
        # Without class folders inside, "train" is a class: the vehicle.
        if (split := SPLIT_NAMES.get(folder.name.lower())) and subfolders(folder):
            if split in splits:
                raise ValueError(f"{splits[split]} and {folder} are both the {split} split")
            splits[split] = folder
    if not splits and len(inner) > 1 and all(f.name.lower() in SPLIT_NAMES for f in inner):
        raise ValueError(f"the splits of {top} have no class folders, such as train/cats/")
    others = [folder for folder in inner if splits and folder not in splits.values()]
    splits = splits or {"train": top}
    layout = {
        split: [folder for folder in subfolders(splits[split]) if any(image_files(folder))]
        for split in ("train", "val", "test")
        if split in splits
    }
    strays = [image_files(folder, recursive=False) for folder in sorted({top, *splits.values()})]
    stray = next(itertools.chain(*strays, *map(image_files, others)), None)
    if stray and any(layout.values()):
        warnings.warn(f"pictures outside class folders are left out, such as {stray}", stacklevel=2)
    return {split: folders for split, folders in layout.items() if folders}


def _classes(top: Path, found: set[str]) -> list[str]:
    path = top / "classes.txt"
    if not path.is_file():
        return sorted(found)
    classes = read_lines(path)
    if missing := sorted(found - set(classes)):
        raise ValueError(f"{path} must list each class on a line, and lacks {missing[0]!r}")
    if repeated := [name for name in classes if classes.count(name) > 1]:
        raise ValueError(f"{path} lists {repeated[0]!r} more than once")
    if unused := [name for name in classes if name not in found]:
        warnings.warn(f"{path} lists classes with no pictures, such as {unused[0]!r}", stacklevel=2)
    return classes


def _share(folder: Path, test_size: float, held_out: bool) -> Iterator[str]:
    """One side of a class's split.

    Files are ranked by a hash of their names, so the split is the same on every machine, and a new
    file moves at most one other across.
    """

    def rank(path: str) -> int:
        name = path.removeprefix(str(folder)).replace(os.sep, "/")
        return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8])

    ranks = np.sort(np.fromiter(map(rank, image_files(folder)), np.uint64))
    first_kept = int(ranks[min(max(1, round(test_size * len(ranks))), len(ranks) - 1)])
    return (path for path in image_files(folder) if (rank(path) < first_kept) == held_out)


def _natural_size(class_folders: list[Path]) -> tuple[int, int]:
    """The height and width that the first pictures of every class share, if they are small."""
    sizes = set()
    for folder in class_folders:
        for path in itertools.islice(image_files(folder), 8):
            with contextlib.suppress(UnreadableImage), open_image(path) as image:
                sizes.add((image.height, image.width))
    if len(sizes) == 1 and max(size := sizes.pop()) <= _MAX_KEPT_SIDE:
        return size
    return _DEFAULT_SIDE, _DEFAULT_SIDE
