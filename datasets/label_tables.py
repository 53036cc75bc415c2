"""Pictures whose labels are in a table: a file name and a label on each row, or one-hot columns."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .images import SUFFIXES
from .layout import is_wrapper, split_folders
from .splits import SPLIT_NAMES, split_in_name, words
from .tables.columns import choose_targets
from .tables.labels import TargetReader, is_mark
from .tables.rows import Dialect
from .tables.sheet import TARGET_NAMES, Sheet, open_sheet, spelling
from .targets import Targets
from .text import TABLE_SUFFIXES
from .walking import image_files, subfolders

_LABEL_WORDS = {"label", "labels", "classes", "annotations", "truth"}
# Tables with these words in their names list pictures, but not their true labels.
_GUESS_WORDS = {"submission", "predictions", "prediction"}
# The words of which the name of the pictures' column is usually made.
_PICTURE_WORDS = {"file", "filename", "image", "img", "picture", "photo", "path", "name", "id"}


class Labelled(NamedTuple):
    """Pictures in the order of their paths, each with its split and its target."""

    paths: list[str]
    splits: list[str]
    targets: Targets
    notes: list[str]


class _Pictures:
    """Finds the pictures under a folder by name, with or without their folders and suffix."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._by_name: dict[str, list[str]] = {}
        self._folders: set[str] = set()
        for path in image_files(folder):
            *above, name = _parts(path.removeprefix(str(folder.parent)))
            self._folders.update(above[1:])
            stem = name.rpartition(".")[0]
            # A spreadsheet drops the zeros in front of a number.
            for key in {name, stem, stem.lstrip("0") or "0" if stem.isdecimal() else stem}:
                self._by_name.setdefault(key, []).append(path)

    def matches(self, cell: str) -> list[str]:
        """The pictures that agree with most of the path in `cell`."""
        parts = _parts(cell)
        found = self._by_name.get(parts[-1], []) if parts else []
        for depth in range(2, len(parts) + 1):
            closer = [path for path in found if _parts(path)[-depth:-1] == parts[-depth:-1]]
            # A folder that is not here was renamed. One that is here lacks this picture.
            if not closer and (depth > 2 or parts[-2] not in self._folders):
                break
            found = closer
        if len(found) > 1:
            exact = (self.folder / cell.strip()).as_posix()
            found = [path for path in found if exact in _spellings(Path(path))] or found
        return found

    def names_one(self, cells: list[str]) -> bool:
        """Whether a row names a picture, be it missing."""
        if _heads_pictures(cells[0]):  # its classes may be numbers, as the pictures' names are
            return False
        return any(cell.lower().endswith(SUFFIXES) or self.matches(cell) for cell in cells)

    def column_in(self, sheet: Sheet) -> int | None:
        """The column that names the pictures, if any does.

        Where pictures are numbered, so are the rows, and both columns name them all.
        """
        columns = range(len(sheet.names))
        found = [list(filter(self.matches, set(sheet.first_cells(column)))) for column in columns]
        most = max(map(len, found))

        def evidence(column: int) -> tuple[int, ...]:
            name, cells = sheet.names[column], found[column]
            return (
                any(cell.lower().endswith(SUFFIXES) for cell in cells),
                _heads_pictures(name) * (1 if spelling(name) == "id" else 2),
                column not in sheet.unnamed,
                len(cells),
            )

        return max((c for c in columns if 2 * len(found[c]) > most), key=evidence, default=None)


def find_tables(top: Path) -> list[Path]:
    """The files in `top` and in its splits that may be tables of labels."""
    splits = list(split_folders(top).values())
    inner = subfolders(top)
    folders = [top, *(splits or (inner if len(inner) == 1 else []))]
    folders += [f for f in inner if f.name.lower() in _LABEL_WORDS and f not in folders]
    tables = []
    for folder in folders:
        for path in map(Path, image_files(folder, TABLE_SUFFIXES, recursive=False)):
            name = set(words(path.stem))
            is_list = name & {"label", "labels", *SPLIT_NAMES} and len(name) < 4
            if (path.suffix.lower() != ".txt" or is_list) and not name & _GUESS_WORDS:
                tables.append(path)
    return tables


def is_called_labels(table: Path) -> bool:
    """Whether a table's name says that it holds the labels."""
    return bool(_LABEL_WORDS.intersection(words(table.stem)))


def contradicts_folders(table: Path, top: Path, dialect: Dialect) -> bool:
    """Whether a table says something of the pictures, and no column has their folders' names."""
    pictures = _Pictures(top)
    try:
        with open_sheet(table, dialect, is_data=pictures.names_one) as sheet:
            column = pictures.column_in(sheet)
    except (ValueError, ModuleNotFoundError):  # it is some other file, which nobody asked to read
        return False
    if column is None or len(sheet.names) == 1:
        return False
    for _, cells in sheet.head:
        folders = {part for name in cells[column : column + 1] for part in _above(pictures, name)}
        if folders and not folders & {spelling(cell) for cell in cells}:
            return True
    return False


def read_labels(
    top: Path, tables: list[Path], target: Sequence[str], task: str | None, dialect: Dialect
) -> Labelled | None:
    """The pictures that `tables` label, or None if they name no picture."""
    # The splits may be a level down, as in images/train/.
    found = (split_folders(folder) for folder in [top, *filter(is_wrapper, subfolders(top))])
    folders, reader = next(filter(None, found), {}), TargetReader(task)
    paths, splits, notes, absent = list[str | None](), list[str](), list[str](), list[str]()
    homes = {folder: split for split, folder in folders.items()}
    covers = {table: homes.get(table.parent) or split_in_name(table.stem).split for table in tables}
    settled = {split for table, split in covers.items() if is_called_labels(table)}
    # The columns that hold no labels. A contest's test table has only those.
    others: set[str] = set()
    for table, split in sorted(covers.items(), key=lambda pair: pair[1] in ("val", "test")):
        if split in settled and not is_called_labels(table):
            continue
        pictures = _Pictures(folders.get(split or "", top))
        with open_sheet(table, dialect, target or TARGET_NAMES, pictures.names_one) as sheet:
            names = pictures.column_in(sheet)
            # The last is what `predict` writes.
            if names is None or len(sheet.names) == 1 or sheet.names[:2] == ["file", "row"]:
                continue
            if sheet.has_header and others.issuperset(map(spelling, sheet.names)):
                warnings.warn(f"{table} has no labels, so it is left out", stacklevel=2)
                continue
            divider = _split_column(sheet)
            chosen = _label_columns(sheet, target, taken=(names, divider))
            others |= {spelling(n) for column, n in enumerate(sheet.names) if column not in chosen}
            called = ", ".join(sheet.names[column] for column in chosen[:20])
            notes.append(f"labels from {table.relative_to(top)}: {called}")
            for block in sheet.blocks():
                reader.add_block(sheet, block, chosen)
                for index, cell in enumerate(block.columns[names]):
                    place = f"{table}, row {block.rows[index]}"
                    path = _only(pictures.matches(cell), cell, place)
                    if path is None:
                        absent.append(f"{cell.strip()!r} in {place}")
                    stated = "" if divider is None else block.columns[divider][index]
                    paths.append(path)
                    splits.append(_split_of(path, stated, split, folders, place))
    if not paths:
        return None
    if absent:
        message = f"{len(absent):,} of {len(paths):,} rows name no picture, such as {absent[0]}"
        warnings.warn(message, stacklevel=2)
    labelled = set(paths)
    if unlabelled := [path for path in image_files(top) if path not in labelled]:
        warnings.warn(
            f"{len(unlabelled):,} pictures have no row in a table of labels and are left out, such "
            f"as {unlabelled[0]}",
            stacklevel=2,
        )
    return _by_picture(paths, splits, reader.finish(), notes)


def _heads_pictures(name: str) -> bool:
    return bool(found := words(name)) and _PICTURE_WORDS.issuperset(found)


def _parts(path: str) -> list[str]:
    text = unicodedata.normalize("NFC", path.strip()).casefold()
    return [part for part in re.split(r"[\\/]", text) if part not in ("", ".", "..")]


def _spellings(path: Path) -> tuple[str, str]:
    return path.as_posix(), path.with_suffix("").as_posix()


def _above(pictures: _Pictures, cell: str) -> Iterator[str]:
    for path in pictures.matches(cell):
        yield from map(spelling, Path(path).relative_to(pictures.folder).parts[:-1])


def _only(found: list[str], cell: str, place: str) -> str | None:
    if len(found) > 1:
        raise ValueError(
            f"{place}: {cell.strip()!r} may be {found[0]} or {found[1]}: give its folder and suffix"
        )
    return found[0] if found else None


def _split_column(sheet: Sheet) -> int | None:
    """The column that says which split each picture is in, if there is one."""
    for column, name in enumerate(sheet.names):
        values = {cell.lower() for cell in sheet.first_cells(column)}
        is_called_so = {"split", "set", "subset", "partition"}.intersection(words(name))
        known = values & SPLIT_NAMES.keys()
        if (known and is_called_so) or (known == values and len(values) > 1):
            return column
    return None


def _split_of(
    path: str | None, stated: str, of_table: str | None, folders: dict[str, Path], place: str
) -> str:
    if stated.strip():
        if stated.strip().lower() not in SPLIT_NAMES:
            raise ValueError(f"{place}: the split is train, val or test, not {stated!r}")
        return SPLIT_NAMES[stated.strip().lower()]
    homes = (s for s, folder in folders.items() if path and path.startswith(f"{folder}{os.sep}"))
    return of_table or next(homes, "train")


def _label_columns(sheet: Sheet, target: Sequence[str], taken: Sequence[int | None]) -> list[int]:
    rest = [
        column
        for column in range(len(sheet.names))
        if column not in taken and not (sheet.has_header and column in sheet.unnamed)
    ]
    marks = [sheet.first_cells(column) for column in rest]
    if not target and rest and (len(rest) == 1 or all(all(map(is_mark, each)) for each in marks)):
        return rest
    return choose_targets(sheet, target, rest)


def _by_picture(
    paths: list[str | None], splits: list[str], targets: Targets, notes: list[str]
) -> Labelled:
    """One row for each picture. Its other rows must agree with it, or add labels."""
    first: dict[tuple[str, str], int] = {}
    labels = targets.labels
    for row, (path, split) in enumerate(zip(paths, splits, strict=True)):
        if path is None or (kept := first.setdefault((path, split), row)) == row:
            continue
        if targets.task == "multilabel":
            labels[kept] = np.maximum(labels[kept], labels[row])
        elif np.any(labels[kept] != labels[row]):
            raise ValueError(
                f"{path} is on several rows with different labels: keep one, or for several labels "
                "a picture, add --task multilabel"
            )
    order = sorted(first)
    labels, names = labels[[first[key] for key in order]], targets.names
    if targets.task == "classification":  # a class may be only on rows that name no picture
        present, labels = np.unique(labels, return_inverse=True)
        names = [names[number] for number in present]
    targets = Targets(labels, names, targets.task)
    return Labelled([path for path, _ in order], [split for _, split in order], targets, notes)
