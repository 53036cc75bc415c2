"""Where a folder of files keeps its splits and its classes, and what those are called."""

import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ..paths import (
    IMAGE_SUFFIXES,
    SPLIT_NAMES,
    SPLITS,
    find_files,
    read_lines,
    spelling,
    split_in_name,
    subfolders,
    words,
)

Layout: TypeAlias = dict[str, dict[Path, Path]]
"""For each split, the folder that names each class, and the one that has its files."""


class Media(NamedTuple):
    """A kind of file, of which each is a sample or holds some.

    Attributes:
        noun: What messages call one.
        wrappers: Folders of these names only hold others, and are no classes.
        others: Files that have one of the `suffixes`, and are something else.
    """

    suffixes: tuple[str, ...]
    noun: str
    wrappers: tuple[str, ...]
    others: frozenset[str] = frozenset()

    def holds(self, path: str) -> bool:
        """Whether a file is of this kind."""
        return path.lower().endswith(self.suffixes) and path not in self.others

    def files(self, folder: Path, recursive: bool = True) -> Iterator[str]:
        """The paths of those under `folder`, in a fixed order."""
        return filter(self.holds, find_files(folder, self.suffixes, recursive))

    def is_wrapper(self, folder: Path) -> bool:
        """Whether a folder's name says only that it holds such files."""
        return folder.name.lower() in self.wrappers


IMAGES = Media(
    IMAGE_SUFFIXES,
    "image",
    ("images", "image", "imgs", "img", "pictures", "photos", "data", "dataset"),
)


def nested_folders(folder: Path) -> list[Path]:
    """`folder`, and down from it each that is the only one in the last, as in many archives."""
    chain = [folder]
    while len(inner := subfolders(chain[-1])) == 1 and subfolders(inner[0]):
        name = inner[0].name.lower()
        if inner[0].is_symlink() or (name in SPLIT_NAMES and not _holds_splits(inner[0])):
            break
        chain.append(inner[0])
    return chain


def split_folders(top: Path) -> dict[str, Path]:
    """The folders of `top` that are named for splits, such as train/ or seg_train/."""
    inner = subfolders(top)
    named = {folder: split_in_name(folder.name) for folder in inner}
    splits: dict[str, Path] = {}
    for folder, (split, rest) in named.items():
        if split is None:
            continue
        # "train" may be the vehicle, and "test_tube" a class. Splits come in sets, or hold classes.
        partners = {other.split for other in named.values() if other.split and other.rest == rest}
        is_plain = folder.name.lower() in SPLIT_NAMES
        all_named = all(other.split for other in named.values())
        in_set = len(partners) > 1 or (all_named and len({n.split for n in named.values()}) > 1)
        if in_set or (is_plain and subfolders(folder)) or _is_lone_training(folder):
            if split in splits:
                raise ValueError(f"{splits[split]} and {folder} are both the {split} split")
            splits[split] = folder
    return {split: splits[split] for split in SPLITS if split in splits}


def class_folders(top: Path, media: Media) -> Layout:
    """The folders with files in each split, train first. Splits with none are left out.

    The classes are inside the splits, as in train/cats/, or else the splits inside the classes.
    """
    layout: Layout = {split: {} for split in SPLITS}
    for outer, root in _roots(top, media).items():
        for folder in subfolders(root):
            inner = split_folders(folder) if root == top and _holds_splits(folder) else {}
            for split, home in (inner or {outer: folder}).items():
                if any(media.files(home)):
                    layout[split][folder] = home
    return {split: folders for split, folders in layout.items() if folders}


def check_layout(top: Path, media: Media, layout: Layout, is_confirmed: bool) -> None:
    """Refuse class folders that may be something else, and warn of files that are in none."""
    classes = next(iter(layout.values()))
    way_on = "If it is one class as it is, add --labels folders"
    if not is_confirmed and (divided := list(filter(_holds_splits, classes.values()))):
        raise ValueError(f"{divided[0]} is in a split, and has splits inside it too. {way_on}")
    general = list(filter(media.is_wrapper, classes))
    if not is_confirmed and len(classes) > 1 and general:
        raise ValueError(
            f"{general[0]} may be no class: if it holds the data, give it as --data. {way_on}"
        )
    homes = {home for each in layout.values() for home in each.values()}
    if stray := next(_outside(top, media, homes), None):
        message = f"{media.noun}s outside class folders are left out, such as {stray}"
        warnings.warn(message, stacklevel=2)


def _outside(folder: Path, media: Media, homes: set[Path]) -> Iterator[str]:
    """The files under `folder` that are in none of `homes`."""
    above = {parent for home in homes for parent in home.parents}
    for parent in sorted(above):
        if parent.is_relative_to(folder):
            yield from media.files(parent, recursive=False)
            for other in subfolders(parent):
                if other not in homes and other not in above:
                    yield from media.files(other)


def _is_lone_training(folder: Path) -> bool:
    """Whether this is seg_train/ or train_images/ with classes in it, and not train_station/."""
    split, rest = split_in_name(folder.name)
    if split != "train":
        return False
    inner = [each.name for each in subfolders(folder)]
    is_named_so = words(folder.name)[-1] in SPLIT_NAMES or {"set", *IMAGES.wrappers} >= set(rest)
    return is_named_so and (len(inner) > 1 or inner == [folder.name])


def _holds_splits(folder: Path) -> bool:
    return len(split_folders(folder)) > 1


def _roots(top: Path, media: Media) -> dict[str, Path]:
    """The folder that holds each split's classes: train/, train/train/ or train/images/."""
    roots = split_folders(top)
    for split, root in roots.items():
        while len(inner := subfolders(root)) == 1 and not inner[0].is_symlink():
            name = inner[0].name
            repeats = split_in_name(name).split == split or name == top.name
            if not (repeats or media.is_wrapper(inner[0])):
                break
            roots[split] = root = inner[0]
    return roots or {"train": top}


def classes_by_folder(layout: Layout) -> dict[str, str]:
    """The class of each folder's name. One that the first split spells otherwise is that class."""
    texts = {folder.name: _as_text(folder) for folders in layout.values() for folder in folders}
    first = {texts[folder.name] for folder in next(iter(layout.values()))}
    by_spelling = {spelling(name): name for name in sorted(first)}
    names = {
        folder: text if text in first else by_spelling.setdefault(spelling(text), text)
        for folder, text in texts.items()
    }
    if respelt := [folder for folder, name in names.items() if name != texts[folder]]:
        warnings.warn(
            "folders whose names differ between splits only by letter case are one class, such as "
            f"{texts[respelt[0]]!r} and {names[respelt[0]]!r}",
            stacklevel=2,
        )
    return names


def class_list(top: Path) -> Path | None:
    """The classes.txt in `top`, in any letter case, as Windows and macOS would find it."""
    texts = map(Path, find_files(top, (".txt",), recursive=False))
    return next((path for path in texts if path.name.lower() == "classes.txt"), None)


def ordered_classes(top: Path, found: set[str], media: Media) -> list[str]:
    """The classes in the order of the lines of classes.txt, or else sorted."""
    if (path := class_list(top)) is None:
        classes = sorted(found)
        if all(map(str.isdecimal, classes)) and classes != sorted(classes, key=int):
            warnings.warn(
                f"folders named by numbers are sorted as text ({', '.join(classes[:4])}, …), so "
                "an output's index is not its class's name: a classes.txt sets another order",
                stacklevel=2,
            )
        return classes
    # macOS stores an accent as a character of its own, and editors do not.
    composed = {unicodedata.normalize("NFC", name): name for name in found}
    classes = [composed.get(unicodedata.normalize("NFC", name), name) for name in read_lines(path)]
    if missing := sorted(found - set(classes)):
        raise ValueError(f"{path} must list each class on a line, and lacks {missing[0]!r}")
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise ValueError(f"{path} lists {repeated[0]!r} more than once")
    if unused := [name for name in classes if name not in found]:
        message = f"{path} lists classes with no {media.noun}s, such as {unused[0]!r}"
        warnings.warn(message, stacklevel=2)
    return classes


def _as_text(folder: Path) -> str:
    try:
        return os.fsencode(folder.name).decode()
    except UnicodeDecodeError:
        shown = os.fsencode(folder).decode(errors="backslashreplace")
        raise ValueError(f"the name of the class folder {shown} is not UTF-8: rename it") from None
