"""Which picture a table's cell names, and which of its columns names pictures."""

import re
import unicodedata
from pathlib import Path

from ..names import spelling, words
from ..paths import IMAGE_SUFFIXES, image_files
from ..tables.sheet import Sheet

# The words of which the name of the pictures' column is usually made.
_PICTURE_WORDS = {"file", "filename", "image", "img", "picture", "photo", "path", "name", "id"}


class PictureIndex:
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
            found = [path for path in found if exact in _with_and_without_suffix(path)] or found
        return found

    def find(self, cell: str, place: str) -> str | None:
        """The one picture that `cell` names, if it is there."""
        found = self.matches(cell)
        if len(found) > 1:
            raise ValueError(
                f"{place}: {cell.strip()!r} may be {found[0]} or {found[1]}: give its folder and "
                "suffix"
            )
        return found[0] if found else None

    def folders_of(self, cell: str) -> set[str]:
        """The spellings of the folders that the pictures named by `cell` are in."""
        paths = (Path(path).relative_to(self.folder) for path in self.matches(cell))
        return {spelling(folder) for path in paths for folder in path.parts[:-1]}

    def is_in_row(self, cells: list[str]) -> bool:
        """Whether a row names a picture, be it missing."""
        if _is_heading_of_pictures(
            cells[0]
        ):  # its classes may be numbers, as the pictures' names are
            return False
        return any(cell.lower().endswith(IMAGE_SUFFIXES) or self.matches(cell) for cell in cells)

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
                any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells),
                _is_heading_of_pictures(name) * (1 if spelling(name) == "id" else 2),
                column not in sheet.unnamed,
                len(cells),
            )

        return max((c for c in columns if 2 * len(found[c]) > most), key=evidence, default=None)


def _is_heading_of_pictures(name: str) -> bool:
    return bool(found := words(name)) and _PICTURE_WORDS.issuperset(found)


def _parts(path: str) -> list[str]:
    text = unicodedata.normalize("NFC", path.strip()).casefold()
    return [part for part in re.split(r"[\\/]", text) if part not in ("", ".", "..")]


def _with_and_without_suffix(path: str) -> tuple[str, str]:
    return Path(path).as_posix(), Path(path).with_suffix("").as_posix()
