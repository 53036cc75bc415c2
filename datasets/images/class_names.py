"""The classes of a folder of pictures: what they are called, and in which order."""

import os
import unicodedata
import warnings
from collections import Counter
from pathlib import Path

from ..names import spelling
from ..paths import find_files
from ..text import read_lines
from .layout import Layout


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


def ordered_classes(top: Path, found: set[str]) -> list[str]:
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
        warnings.warn(f"{path} lists classes with no pictures, such as {unused[0]!r}", stacklevel=2)
    return classes


def _as_text(folder: Path) -> str:
    try:
        return os.fsencode(folder.name).decode()
    except UnicodeDecodeError:
        shown = os.fsencode(folder).decode(errors="backslashreplace")
        raise ValueError(f"the name of the class folder {shown} is not UTF-8: rename it") from None
