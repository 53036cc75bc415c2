"""The rows of a text file or a workbook, as cells of text."""

import contextlib
import csv
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, TypeAlias

from .numerals import MISSING
from .workbook import open_workbook, sheet_rows

MAX_BYTES = 1 << 30
# In order of preference, since a comma may also be a decimal mark.
_SEPARATORS = "\t;,|"
# Lines from which the separator is told.
_SAMPLED_LINES = 50

Row: TypeAlias = tuple[int, list[str]]
"""A row's number, as a spreadsheet shows it, and its cells."""


@dataclass(frozen=True)
class Dialect:
    """What a user may say of how a table was saved."""

    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark is '.' or ',', not {self.decimal!r}")


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """The file as text without a byte-order mark, if it is within the size limit."""
    _check_size(path, path.stat().st_size)
    try:
        file = path.open(encoding=encoding or "utf-8", newline="")
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r} (--encoding)") from None
    with file:
        try:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
        except UnicodeError as error:
            raise ValueError(
                f"{path} is not {encoding or 'UTF-8'} text: name its encoding, such as "
                "--encoding cp1252 or --encoding utf-16, or save it as CSV UTF-8"
            ) from error


@contextlib.contextmanager
def open_rows(path: Path, dialect: Dialect) -> Iterator[tuple[Iterator[Row], str]]:
    """The rows that are not empty, and their separator, which is "" for a workbook."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".parquet", ".arff"):
        raise ValueError(f"{suffix} files are not read: save {path} as .xlsx or .csv")
    if suffix in (".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"):
        raise ValueError(f"{path} is compressed: unpack it first")
    if suffix == ".xlsx":
        with contextlib.closing(open_workbook(path, _check_size)) as book:
            yield _numbered(sheet_rows(path, book, dialect.sheet, dialect.decimal or ".")), ""
    else:
        with open_text(path, dialect.encoding) as file:
            first = list(itertools.islice(file, _SAMPLED_LINES))
            separator = _separator(path, first)
            yield _numbered(_text_rows(path, itertools.chain(first, file), separator)), separator


def present_cells(rows: Sequence[list[str]], column: int) -> list[str]:
    """A column's cells in these rows, without the missing ones."""
    return [cells[column] for cells in rows if column < len(cells) and cells[column] not in MISSING]


def _numbered(rows: Iterator[list[str]]) -> Iterator[Row]:
    return ((number, cells) for number, cells in enumerate(rows, 1) if any(map(str.strip, cells)))


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{path} holds more than {MAX_BYTES >> 30} GiB, the limit for a table: "
            "save it as .npy arrays, which --dataset npz reads"
        )


def _separator(path: Path, lines: list[str]) -> str:
    """The one that cuts the most lines into one number of cells. Spaces come last."""
    lines = [line for line in lines if line.strip()]

    def agreement(separator: str) -> int:
        try:
            widths = [len(row) for row in _text_rows(path, iter(lines), separator, whole=False)]
        except ValueError:  # with the wrong separator, a long line is one oversized cell
            return 0
        counts = Counter(width for width in widths if width > 1)
        return max(counts.values()) if counts and 3 * counts.total() >= len(widths) - 1 else 0

    best = max(_SEPARATORS, key=agreement)
    if agreement(best):
        return best
    return " " if lines and len(lines[-1].split()) > 1 else ","


def _text_rows(
    path: Path, lines: Iterator[str], separator: str, whole: bool = True
) -> Iterator[list[str]]:
    # A quote that is left open swallows the rest of the file, and with it this last empty line.
    reader = csv.reader(itertools.chain(lines, [""]), delimiter=separator, skipinitialspace=True)
    count, cells = 0, list[str]()
    try:
        for following in reader:
            if count:
                yield cells
            count, cells = count + 1, following
    except csv.Error as error:
        raise ValueError(f"{path}, row {count + 1}: {error}; is a quote left open?") from error
    if cells and whole:
        raise ValueError(f"{path}, row {count}: a quote is opened and never closed")
