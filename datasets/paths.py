"""Finding the data in a folder, and the names that people give to files, splits and classes."""

import difflib
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

# Phones' formats are listed even where Pillow cannot read them, so that none is lost in silence.
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif",
)  # fmt: skip
TABLE_SUFFIXES = (".ts", ".tsv", ".csv", ".xlsx", ".arff", ".txt")
"""What the data set `table` reads, the most telling format first."""

_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
# A folder with one of these files was written by a command, and its images are plots.
_RUN_FILES = (
    "checkpoint.h5", ".model.h5.lock", "study.db", "evaluation.json", "robustness.json",
    "attack.json",
)  # fmt: skip
_NOT_ENOUGH_MEMORY = 8

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
"""The split that each usual name of a folder or an array stands for."""

_WORD = re.compile(
    r"(?i:(?:train|valid|val|test)(?=set|data|images|labels))|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+"
    r"|[^\W\d_A-Za-z]+"
)

Root: TypeAlias = str | os.PathLike[str] | None


def subfolders(folder: Path) -> list[Path]:
    """The visible folders in `folder` that no run has written, sorted."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if _is_data_folder(entry)]
    return [folder / name for name in sorted(names)]


def image_files(folder: str | os.PathLike[str], recursive: bool = True) -> Iterator[str]:
    """The paths of the visible images under `folder`, in a fixed order."""
    return find_files(folder, IMAGE_SUFFIXES, recursive)


def find_files(
    folder: str | os.PathLike[str], suffixes: tuple[str, ...], recursive: bool = True
) -> Iterator[str]:
    """The paths of the visible files with these suffixes, in any letter case, in a fixed order."""
    # Each folder comes with those above it, so that a link to one of them is not followed.
    pending: list[tuple[str, tuple[str, ...]]] = [(os.fspath(folder), ())]
    while pending:
        current, above = pending.pop()
        real = os.path.realpath(current)
        if real in above:
            continue
        files, folders = [], []
        with os.scandir(current) as entries:
            for entry in entries:
                if not _is_visible(entry.name):
                    continue
                if _is_data_folder(entry):
                    folders.append(entry.path)
                elif not entry.is_dir() and entry.name.lower().endswith(suffixes):
                    files.append(entry.name)
        # Only names are held: a folder may have very many.
        yield from (os.path.join(current, name) for name in sorted(files))  # noqa: PTH118
        if recursive:
            pending += [(path, (*above, real)) for path in sorted(folders, reverse=True)]


def _is_data_folder(entry: os.DirEntry[str]) -> bool:
    if not (entry.is_dir() and _is_visible(entry.name)):
        return False
    folder = Path(entry.path)
    is_run = (folder / "curves.png").exists() and (folder / "metrics.json").exists()
    return not (is_run or any((folder / name).exists() for name in _RUN_FILES))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and name not in _CLUTTER


class SplitName(NamedTuple):
    """The split that a name speaks of, if any, and its other words."""

    split: str | None
    rest: tuple[str, ...]


def words(name: str) -> list[str]:
    """The words of a name such as seg_train or trainLabels, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def split_in_name(name: str) -> SplitName:
    """Find a split's name among the words of a file's or a folder's. The last one counts."""
    found = words(name)
    for place in reversed(range(len(found))):
        if found[place] in SPLIT_NAMES:
            return SplitName(SPLIT_NAMES[found[place]], (*found[:place], *found[place + 1 :]))
    return SplitName(None, tuple(found))


def spelling(name: str) -> str:
    """What is left of a name without letter case, stray spaces and a full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def as_names(names: str | Sequence[str]) -> list[str]:
    """One column's name or several, as a list."""
    return [str(names)] if isinstance(names, str | int) else [str(name) for name in names]


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 file that are not blank, without the space around them."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    return [line.strip() for line in text.splitlines() if line.strip()]


def read_npy(path: Path) -> NDArray[Any]:
    """An .npy file, memory-mapped. Nothing is unpickled."""
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # the header is parsed as Python, which raises all kinds
        # Asked to map more than a file holds, Windows says that memory is short.
        if isinstance(error, OSError) and getattr(error, "winerror", None) != _NOT_ENOUGH_MEMORY:
            raise
        raise ValueError(
            f"{path.name} is not a whole .npy file of numbers or text ({error})"
        ) from error
    return array


def warn_of_skipped(skipped: list[str], total: int, kind: str) -> None:
    """Say how many files of a `kind`, such as "images", were left out, if any."""
    if skipped:
        message = f"skipped {len(skipped)} of {total:,} {kind} as unreadable, first {skipped[0]}"
        warnings.warn(message, stacklevel=2)


def existing(root: Root, expected: str) -> Path:
    """The path of a user's own data, which no download can stand in for."""
    if root is None:
        raise ValueError(f"say where the data is (root, or --data): {expected}")
    path = Path(root).expanduser()
    if not path.exists():
        similar = difflib.get_close_matches(path.name, [p.name for p in path.parent.glob("*")], 1)
        guess = f", but {path.with_name(similar[0])} does" if similar else ""
        raise FileNotFoundError(f"{path} does not exist{guess}")
    return path
