"""The rows of a text file or a workbook, as cells of text."""

import contextlib
import csv
import importlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO, TypeAlias

MAX_BYTES = 1 << 30
# In order of preference, since a comma may also be a decimal mark.
_SEPARATORS = "\t;,|"
# Lines from which the separator is told.
_TELLING_LINES = 50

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
    if suffix in (".xls", ".ods", ".numbers", ".parquet", ".arff"):
        raise ValueError(f"{suffix} files are not read: save {path} as .xlsx or .csv")
    if suffix == ".xlsx":
        with contextlib.closing(_workbook(path)) as book:
            yield _numbered(_sheet_rows(path, book, dialect)), ""
    else:
        with open_text(path, dialect.encoding) as file:
            first = list(itertools.islice(file, _TELLING_LINES))
            separator = _separator(path, first)
            yield _numbered(_text_rows(path, itertools.chain(first, file), separator)), separator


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


def _workbook(path: Path) -> Any:
    import zipfile

    try:
        openpyxl = importlib.import_module("openpyxl")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this needs {error.name}: in a clone of nplayers, run pip install ".[xlsx]"',
            name=error.name,
        ) from error
    with _as_damage(path), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    _check_size(path, size)
    with _as_damage(path):
        return openpyxl.load_workbook(path, read_only=True, data_only=True)


def _sheet_rows(path: Path, book: Any, dialect: Dialect) -> Iterator[list[str]]:
    name, mark = dialect.sheet, dialect.decimal or "."
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    with _as_damage(path):
        for sheet in sheets.values():
            sheet.reset_dimensions()  # which some programs state wrongly
        tables = [title for title, sheet in sheets.items() if _holds_table(sheet)]
    if name is None and len(tables) < 2:
        name = next(iter(tables or sheets), None)
    if name not in sheets:
        raise ValueError(f"{path} has the sheets {', '.join(sheets)}: choose one with --sheet")
    with _as_damage(path):
        for values in sheets[name].values:
            yield [_as_text(value, mark) for value in values]


def _as_text(value: object, mark: str) -> str:
    """A cell as text. Stored numbers get the decimal mark of those that were typed as text."""
    if isinstance(value, float):
        return str(value).replace(".", mark)
    return "" if value is None else str(value)


def _holds_table(sheet: Any) -> bool:
    """Whether a sheet is on show, and has more than a column of notes."""
    rows = itertools.islice(sheet.values, _TELLING_LINES)
    wide = sum(len(row) - row.count(None) > 1 for row in rows)
    return bool(wide > 1 and sheet.sheet_state == "visible")


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # zip and XML parsers raise all kinds on damaged files
        raise ValueError(f"{path} is not a whole .xlsx workbook ({error})") from error
