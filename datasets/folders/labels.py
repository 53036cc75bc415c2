"""Files whose labels are in a table: a file name and a label on each row, or one-hot columns."""

import os
import re
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..paths import (
    SPLIT_NAMES,
    TABLE_SUFFIXES,
    find_files,
    read_lines,
    spelling,
    split_in_name,
    subfolders,
    words,
)
from ..tables.cells import Column
from ..tables.columns import (
    Choices,
    Division,
    choose_roles,
    choose_targets,
    division,
    joined_division,
    split_column,
    stated_splits,
)
from ..tables.labels import TargetReader, is_mark
from ..tables.rows import Dialect
from ..tables.sheet import TARGET_NAMES, Sheet, open_sheet
from ..targets import Targets
from .layout import Media, class_list, split_folders

LABEL_WORDS = {"label", "labels", "classes", "annotations", "truth"}
# Tables with these words in their names list files, but not their true labels.
_PREDICTION_WORDS = {"submission", "predictions", "prediction"}


# The words of which the name of the files' column is usually made.
_FILE_WORDS = {
    *("file", "filename", "fname", "path", "name", "id"),
    *("image", "img", "picture", "photo", "recording", "audio", "clip", "wav"),
}


class FileIndex:
    """Finds the files under a folder by name, with or without their folders and suffix."""

    def __init__(self, folder: Path, media: Media) -> None:
        self.folder, self._suffixes = folder, media.suffixes
        self._by_ending: dict[tuple[str, ...], list[str]] = {}
        self._exact: dict[str, list[str]] = {}
        self._folders: set[str] = set()
        for path in media.files(folder):
            *above, name = _parts(path.removeprefix(str(folder.parent)))
            self._folders.update(above[1:])
            stem = name.rpartition(".")[0]
            # A spreadsheet drops the zeros in front of a number.
            for key in {name, stem, stem.lstrip("0") or "0" if stem.isdecimal() else stem}:
                for start in range(len(above) + 1):
                    self._by_ending.setdefault((*above[start:], key), []).append(path)
            inside = path.removeprefix(f"{folder}{os.sep}").replace(os.sep, "/")
            for key in (inside, inside.rpartition(".")[0]):
                self._exact.setdefault(key, []).append(path)

    def matches(self, cell: str, listed: Collection[str] = ()) -> list[str]:
        """The files that agree with most of the path in `cell`.

        A folder of that path that is not here was renamed, unless the file's own is among those
        that the table has `listed` too.
        """
        parts = _parts(cell)
        endings = (tuple(parts[start:]) for start in range(len(parts)))
        if (ending := next(filter(self._by_ending.__contains__, endings), None)) is None:
            return []
        found = self._by_ending[ending]
        if unmatched := parts[: -len(ending)]:
            own = _parts(found[0].removeprefix(str(self.folder)))[: -len(ending)][-1:]
            is_elsewhere = any(
                name not in unmatched and (name in listed or self._folders.intersection(unmatched))
                for name in own
            )
            if is_elsewhere or unmatched[-1] in self._folders:
                return []
        return self._exact.get(cell.strip(), found) if len(found) > 1 else found

    def find_all(self, column: Column) -> list[str | None]:
        """The one file that each row names, if it is there."""
        cells, codes = column.coded()
        listed = {folder for cell in cells for folder in _parts(cell)[:-1]}
        found = [self.matches(cell, listed) for cell in cells]
        for code, paths in enumerate(found):
            if len(paths) > 1:
                raise ValueError(
                    f"{column.row((codes == code).argmax())}: {cells[code]!r} may be {paths[0]} or "
                    f"{paths[1]}: give its folder and suffix"
                )
        return [next(iter(found[code]), None) for code in codes.tolist()]

    def folders_of(self, cell: str) -> set[str]:
        """The spellings of the folders that the files named by `cell` are in."""
        paths = (Path(path).relative_to(self.folder) for path in self.matches(cell))
        return {spelling(folder) for path in paths for folder in path.parts[:-1]}

    def is_in_row(self, cells: list[str]) -> bool:
        """Whether a row names a file, be it missing."""
        if _is_heading_of_files(cells[0]):  # its classes may be numbers, as the files' names are
            return False
        return any(cell.lower().endswith(self._suffixes) or self.matches(cell) for cell in cells)

    def column_in(self, sheet: Sheet) -> int | None:
        """The column that names the files, if any does.

        Where files are numbered, so are the rows, and both columns name them all.
        """
        columns = range(len(sheet.names))
        found = [list(filter(self.matches, set(sheet.first_cells(column)))) for column in columns]
        most = max(map(len, found))

        def evidence(column: int) -> tuple[int, ...]:
            name, cells = sheet.names[column], found[column]
            return (
                any(cell.lower().endswith(self._suffixes) for cell in cells),
                _is_heading_of_files(name) * (1 if spelling(name) == "id" else 2),
                column not in sheet.unnamed,
                len(cells),
            )

        return max((c for c in columns if 2 * len(found[c]) > most), key=evidence, default=None)


def _is_heading_of_files(name: str) -> bool:
    return bool(found := words(name)) and _FILE_WORDS.issuperset(found)


def _parts(path: str) -> list[str]:
    text = unicodedata.normalize("NFC", path.strip()).casefold()
    return [part for part in re.split(r"[\\/]", text) if part not in ("", ".", "..")]


class Labeled(NamedTuple):
    """The files under `top` in the order of their paths, each with its split and its target."""

    top: Path
    paths: list[str]
    splits: list[str]
    targets: Targets
    division: Division
    notes: list[str]


def find_tables(top: Path, media: Media) -> list[Path]:
    """The files in `top` and in its splits that may be tables of labels."""
    splits = list(split_folders(top).values())
    inner = subfolders(top)
    folders = [top, *(splits or (inner if len(inner) == 1 else []))]
    about = {*LABEL_WORDS, "meta", "metadata"}
    folders += [f for f in inner if f.name.lower() in about and f not in folders]
    tables = []
    for folder in folders:
        for path in map(Path, find_files(folder, TABLE_SUFFIXES, recursive=False)):
            name = set(words(path.stem))
            is_list = name & {"label", "labels", *SPLIT_NAMES} and len(name) < 4
            if (path.suffix.lower() != ".txt" or is_list) and not name & _PREDICTION_WORDS:
                tables.append(path)
    return [table for table in tables if not media.holds(str(table))]


def labels_from_tables(
    nested: list[Path],
    media: Media,
    has_classes: bool,
    target: Sequence[str],
    task: str | None,
    dialect: Dialect,
    choices: Choices,
) -> Labeled | None:
    """The labels in the tables of the first of the `nested` folders that has any.

    Class folders give way only to `target`, or to a table whose name says that it holds the labels.
    Any other table that disagrees with them is refused.
    """
    for top in nested:
        tables = find_tables(top, media)
        if has_classes and not (target or choices.split_column):
            tables = [table for table in tables if _contradicts_folders(table, top, media, dialect)]
            if tables and not any(map(_is_called_labels, tables)):
                raise ValueError(
                    f"{tables[0]} lists the {media.noun}s, but not with their folders' names: take "
                    "the labels from it with --target COLUMN, or from the folders with --labels "
                    "folders"
                )
        if labeled := _read_labels(top, media, tables, target, task, dialect, choices):
            return labeled
    return None


def _is_called_labels(table: Path) -> bool:
    """Whether a table's name says that it holds the labels."""
    return bool(LABEL_WORDS.intersection(words(table.stem)))


def lists_files(top: Path, media: Media) -> bool:
    """Whether a table in `top` names files that are there."""
    files = FileIndex(top, media)
    return any(_listing(table, files, Dialect()) for table in find_tables(top, media))


def _listing(table: Path, files: FileIndex, dialect: Dialect) -> tuple[Sheet, int] | None:
    """A table that says something of the files, and the column that names them."""
    try:
        with open_sheet(table, dialect, is_data=files.is_in_row) as sheet:
            column = files.column_in(sheet)
    except (ValueError, ModuleNotFoundError):  # it is some other file, which nobody asked to read
        return None
    return None if column is None or len(sheet.names) == 1 else (sheet, column)


def _contradicts_folders(table: Path, top: Path, media: Media, dialect: Dialect) -> bool:
    """Whether a table says something of the files, and no column has their folders' names."""
    files = FileIndex(top, media)
    if (listing := _listing(table, files, dialect)) is None:
        return False
    sheet, column = listing
    for _, cells in sheet.head:
        folders = files.folders_of(cells[column]) if column < len(cells) else set()
        if folders and not folders & {spelling(cell) for cell in cells}:
            return True
    return False


def _read_labels(
    top: Path,
    media: Media,
    tables: list[Path],
    target: Sequence[str],
    task: str | None,
    dialect: Dialect,
    choices: Choices,
) -> Labeled | None:
    """The files that `tables` label, or None if they name no file."""
    # The splits may be a level down, as in images/train/.
    layouts = map(split_folders, [top, *filter(media.is_wrapper, subfolders(top))])
    folders, reader = next(filter(None, layouts), {}), TargetReader(task)
    paths, splits, notes, absent = list[str | None](), list[str](), list[str](), list[str]()
    other_columns, divisions = set[str](), list[Division]()
    for table, split in _with_splits(tables, folders):
        files = FileIndex(folders.get(split or "", top), media)
        with open_sheet(table, dialect, target or TARGET_NAMES, files.is_in_row) as sheet:
            name_column = files.column_in(sheet)
            is_prediction = sheet.names[:2] == ["file", "row"]
            if name_column is None or len(sheet.names) == 1 or is_prediction:
                continue
            # A contest's test table has the training table's columns, but for the labels.
            if sheet.has_header and other_columns.issuperset(map(spelling, sheet.names)):
                warnings.warn(f"{table} has no labels, so it is left out", stacklevel=2)
                continue
            stated = split_column(sheet)
            asked = sheet.matches(choices.split_column or "")
            chosen = _label_columns(sheet, target, taken=(name_column, stated, *asked))
            other_columns |= {spelling(n) for i, n in enumerate(sheet.names) if i not in chosen}
            shown = ", ".join(sheet.names[column] for column in chosen[:20])
            notes.append(f"labels from {table.relative_to(top)}: {shown}")
            sheet.read()
        sheet.settle_decimal(chosen * (task == "regression"))
        reader.add([sheet.columns[column] for column in chosen])
        found, column = files.find_all(sheet.columns[name_column]), sheet.columns[name_column]
        cells, codes = column.coded()
        absent += [f"{cells[codes[i]]!r} in {column.row(i)}" for i, p in enumerate(found) if not p]
        given = [""] * len(found) if stated is None else stated_splits(sheet.columns[stated])
        splits += [
            str(s) or _split_of(p, split, folders) for p, s in zip(found, given, strict=True)
        ]
        paths += found
        roles = choose_roles(sheet, chosen, (name_column, stated), choices, inputs=())
        divisions.append(division(sheet, roles, choices))
        notes += roles.notes
    if not paths:
        return None
    _warn_of_unmatched(top, media, paths, absent)
    targets, present = reader.finish()
    if count := int((~present).sum()):
        notes.append(f"left out: {count:,} row{'s' * (count > 1)} with no target")
    paths = [path if is_labeled else None for path, is_labeled in zip(paths, present, strict=True)]
    rows, targets = _by_file(paths, splits, targets)
    listed = read_lines(order) if (order := class_list(top)) else []
    if targets.task == "classification" and sorted(listed) == sorted(targets.names):
        numbers = np.array([listed.index(name) for name in targets.names], np.int64)
        targets = Targets(numbers[targets.labels], listed, targets.task)
    kept = [str(paths[row]) for row in rows], [splits[row] for row in rows]
    return Labeled(top, *kept, targets, joined_division(divisions).subset(rows), notes)


def _with_splits(tables: list[Path], folders: dict[str, Path]) -> list[tuple[Path, str | None]]:
    """Each table with the split that it is in or is named for, training first.

    A table whose name says that it holds a split's labels puts that split's others aside.
    """
    by_folder = {folder: split for split, folder in folders.items()}
    pairs = [(t, by_folder.get(t.parent) or split_in_name(t.stem).split) for t in tables]
    labeled = {split for table, split in pairs if _is_called_labels(table)}
    pairs = [
        (table, split) for table, split in pairs if _is_called_labels(table) or split not in labeled
    ]
    return sorted(pairs, key=lambda pair: pair[1] in ("val", "test"))


def _warn_of_unmatched(top: Path, media: Media, paths: list[str | None], absent: list[str]) -> None:
    if absent:
        message = f"{len(absent):,} of {len(paths):,} rows name no {media.noun}"
        warnings.warn(f"{message}, such as {absent[0]}", stacklevel=2)
    labeled = set(paths)
    if unlabeled := [path for path in media.files(top) if path not in labeled]:
        warnings.warn(
            f"{len(unlabeled):,} {media.noun}s have no row in a table of labels and are left "
            f"out, such as {unlabeled[0]}",
            stacklevel=2,
        )


def _split_of(path: str | None, of_table: str | None, folders: dict[str, Path]) -> str:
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


def _by_file(
    paths: list[str | None], splits: list[str], targets: Targets
) -> tuple[list[int], Targets]:
    """One row for each file, and its targets. Its other rows must agree with it, or add labels."""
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
                "per file, add --task multilabel"
            )
    # In one order on every system, so that a run resumes on another.
    rows = [first[k] for k in sorted(first, key=lambda k: (k[0].replace(os.sep, "/"), k[1]))]
    labels, names = labels[rows], targets.names
    if targets.task == "classification":  # a class may be only on rows that name no file
        present, labels = np.unique(labels, return_inverse=True)
        names = [names[number] for number in present]
    return rows, Targets(labels, names, targets.task)
