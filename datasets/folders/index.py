"""Finding the files that the cells of a table name."""

import os
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

from ..paths import spelling, words
from ..tables.cells import Column
from ..tables.sheet import Sheet
from .layout import Media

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
