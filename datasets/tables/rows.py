"""The rows of a text file or a workbook as cells of text, and the numbers in them."""

import contextlib
import csv
import importlib
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

MISSING = frozenset(
    ("", "?", "-", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "None", "null", "NULL")
)
"""What programs and people put where there is no value."""

TRUTHS = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"), 1),
    **dict.fromkeys(("false", "no", "falsch", "faux", "falso", "onwaar"), 0),
}
"""Truth values, which a spreadsheet saves in its own language."""

_LARGEST = float(np.finfo(np.float32).max)
# Cells with a point or a comma from which the decimal mark is told.
_SAMPLED_CELLS = 2000

# The first rows of a sheet, which show whether it holds a table.
_SAMPLED_ROWS = 50

MAX_BYTES = 1 << 30
# In order of preference, since a comma may also be a decimal mark.
_SEPARATORS = "\t;,|"
# Lines from which the separator is told.
_SAMPLED_LINES = 50

Row: TypeAlias = tuple[int, list[str]]
"""A row's number, as a spreadsheet shows it, and its cells."""


def _numeral(mark: str, group: str) -> str:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}'’ \xa0\u202f]\d{{3}})+|\d+)"
    return rf"[-+−]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"


_NUMERALS = {".": re.compile(_numeral(".", ",")), ",": re.compile(_numeral(",", "."))}
_EITHER = f"(?:{_numeral('.', ',')}|{_numeral(',', '.')})"
_NUMERAL = re.compile(_EITHER)
# A word after a bare point is no unit, but a file's suffix: 6.png.
_AMOUNT = re.compile(rf"(?!\d+\.[A-Za-z])[-(<>~]?[$€£¥]?\s?{_EITHER}\s?[^\d\s]{{0,6}}")


def is_numeral(cell: str) -> bool:
    """Whether a stripped cell is a number, with either decimal mark."""
    return bool(_NUMERAL.fullmatch(cell))


def is_number(cell: str) -> bool:
    """Whether a stripped cell is a numeral, or a truth value, which stands for 0 or 1."""
    return is_numeral(cell) or cell.lower() in TRUTHS


def is_amount(cell: str) -> bool:
    """Whether a stripped cell is meant as a number, if with a unit or a currency beside it."""
    return is_number(cell) or bool(_AMOUNT.fullmatch(cell))


def holds_numbers(cells: Sequence[str]) -> bool:
    """Whether a column is meant to hold numbers, so that any other cell in it is a fault."""
    return bool(cells) and 2 * sum(map(is_amount, cells)) >= len(cells)


@dataclass
class Numerals:
    """Reads the numbers of one file, which has one decimal mark.

    Attributes:
        decimal: The mark, or None until a number has shown it.
        trained_decimal: The mark of the table that the model was trained on.
    """

    source: str
    decimal: str | None = None
    separator: str = ""
    trained_decimal: str | None = None

    def observe(self, cells: Iterable[str]) -> None:
        """Settle the decimal mark by these cells, if it is still open and they show one."""
        if self.decimal is not None:
            return
        marked = (cell.strip() for cell in cells if "." in cell or "," in cell)
        found = list(filter(is_numeral, itertools.islice(marked, _SAMPLED_CELLS)))
        if not found:
            return
        points, commas = (sum(bool(_NUMERALS[m].fullmatch(cell)) for cell in found) for m in ".,")
        if points != commas:
            self.decimal = "." if points > commas else ","
            return
        self.decimal = "," if "," in found[0] else "."
        # Spreadsheets separate by semicolons where the comma is the decimal mark.
        customary = {";": ",", ",": "."}.get(self.separator)
        if self.decimal in (customary, self.trained_decimal):
            return
        doubt = f"{self.source}: the mark in {found[0]!r} may be for decimals or for thousands"
        if "," in (self.decimal, self.trained_decimal):
            raise ValueError(f"{doubt}: say which marks decimals, with --decimal . or --decimal ,")
        if customary:
            warnings.warn(f"{doubt}. It is read as decimals: see --decimal", stacklevel=2)

    def read(self, cells: Sequence[str], place: Callable[[int], str]) -> NDArray[np.float64]:
        """The cells' values. An error names the first cell without one by its `place`."""
        self.observe(cells)
        values, text = None, "".join(cells)
        # Python reads "1_0" as ten, and the point as a decimal mark.
        if "_" not in text and not (self.decimal == "," and "." in text):
            plain = [cell.replace(",", ".") for cell in cells] if self.decimal == "," else cells
            with contextlib.suppress(ValueError):
                values = np.array(plain, np.float64)
        if values is None:
            known = {cell: self._value(cell.strip()) for cell in set(cells)}
            values = np.array([known[cell] for cell in cells])
        if not (valid := np.abs(values) <= _LARGEST).all():
            first = int(valid.argmin())
            raise ValueError(
                f"{self.source}, {place(first)}: {self._why_unread(cells[first].strip())}"
            )
        return values

    def _value(self, cell: str) -> float:
        mark = self.decimal or "."
        if not _NUMERALS[mark].fullmatch(cell):
            return TRUTHS.get(cell.lower(), np.nan)
        return float(re.sub(rf"[^-+\deE{mark}]", "", cell.replace("−", "-")).replace(",", "."))

    def _why_unread(self, cell: str) -> str:
        if cell in MISSING:
            return f"the value is missing{f' ({cell})' * bool(cell)}"
        if not np.isnan(self._value(cell)):
            return f"{cell[:40]} is too large for float32"
        if is_numeral(cell):
            return f"{cell!r} is not a number with the decimal mark {self.decimal!r} (--decimal)"
        return f"{cell[:40]!r} is not a number"


def open_workbook(path: Path, check_size: Callable[[Path, int], None]) -> Any:
    """The workbook, for the caller to close, once `check_size` has passed its unpacked size."""
    import zipfile

    try:
        openpyxl = importlib.import_module("openpyxl")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}: run pip install {error.name}, or in a clone of nplayers, "
            'pip install ".[xlsx]"',
            name=error.name,
        ) from error
    with _as_damage(path), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_size(path, size)
    with _as_damage(path):
        return openpyxl.load_workbook(path, read_only=True, data_only=True)


def sheet_rows(path: Path, book: Any, name: str | None, mark: str) -> Iterator[list[str]]:
    """The rows of the sheet `name`, or of the only one with a table. `mark` is the decimal mark."""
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
    rows = itertools.islice(sheet.values, _SAMPLED_ROWS)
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
