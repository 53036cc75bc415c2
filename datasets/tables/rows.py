"""The rows of a text file, a workbook or an ARFF file, as cells of text."""

import contextlib
import csv
import importlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeAlias

from .cells import is_numeral

MAX_BYTES = 1 << 30
# In order of preference, since a comma may also be a decimal mark.
_SEPARATORS = "\t;,|"
# The first rows, which show the separator, or whether a workbook's sheet holds a table.
_SAMPLED_ROWS = 50
_SAMPLED_BYTES = 1024
_CONTROLS = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f]")
_WIDE_TEXT = re.compile(rb"\0{0,3}([\t-~]\0{1,3}){4}")
# What Arduino's serial monitor writes in front of each line.
_ARRIVAL = re.compile(r"\d\d:\d\d:\d\d\.\d{3} -> ?")

# How a sketch names each value for Arduino's plotter, and how MicroPython prints a reading.
_VALUE = r"[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
_NAME = re.compile(r"[A-Za-z_]\w{0,30} ?[:=] ?")
_NAMED_VALUES = re.compile(rf"(?:{_NAME.pattern}{_VALUE}(?:[,\s]++|$)){{2,}}")
_BRACKETED = re.compile(rf"[(\[]{_VALUE}(?:, ?{_VALUE})+[)\]]\s*")

Row: TypeAlias = tuple[int, list[str]]
"""A row's number, as a spreadsheet shows it, and its cells."""


class Rows(NamedTuple):
    """The rows of a file that are not empty.

    Attributes:
        separator: "" for a file that stores its cells apart.
        declared: For a file that declares its columns, whether each is categorical.
    """

    rows: Iterator[Row]
    separator: str = ""
    declared: dict[str, bool] | None = None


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
    if encoding is None and _is_binary(path):
        raise ValueError(
            f"{path} is not a text file, and its format is not read: save it as CSV, as WAV if it "
            "is sound, or as arrays in an .npz file"
        )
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


def _is_binary(path: Path) -> bool:
    """Whether a file starts with control codes, which text has in no encoding but a wide one."""
    with path.open("rb") as file:
        start = file.read(_SAMPLED_BYTES).rstrip(b"\0")
    is_wide = start.startswith((b"\xff\xfe", b"\xfe\xff")) or _WIDE_TEXT.match(start)
    return not is_wide and len(_CONTROLS.findall(start)) > max(3, len(start) / 50)


@contextlib.contextmanager
def open_rows(path: Path, dialect: Dialect) -> Iterator[Rows]:
    """The rows of a file of any format that holds a table."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".parquet"):
        raise ValueError(f"{suffix} files are not read: save {path} as .xlsx or .csv")
    if suffix in (".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"):
        raise ValueError(f"{path} is compressed: unpack it first")
    if suffix == ".xlsx":
        with contextlib.closing(_open_workbook(path)) as book:
            yield Rows(_numbered(_sheet_rows(path, book, dialect.sheet, dialect.decimal or ".")))
        return
    with open_text(path, dialect.encoding) as file:
        if suffix == ".arff":
            yield _arff_rows(path, file)
            return
        first, sample, lines = list[str](), list[str](), _logged_lines(file)
        while len(sample) < _SAMPLED_ROWS and (line := next(lines, "")):
            first.append(line)
            if line.strip() and not line.startswith("#"):
                sample.append(line)
        sample = sample if len(sample) > 1 else [line for line in first if line.strip()]
        separator = _separator(path, sample)
        rows = _text_rows(path, itertools.chain(first, lines), separator, _quote(sample, separator))
        yield Rows(_numbered(rows), separator)


def _logged_lines(file: TextIO) -> Iterator[str]:
    """The lines without what loggers put around them.

    That is the time of arrival in front, the same names before the values of each, brackets, a
    semicolon after cells that commas separate, and the NUL bytes that a memory card has at the end.
    """
    first = list(itertools.islice(file, _SAMPLED_ROWS))
    lines: Iterator[str] = (line.strip("\0") for line in itertools.chain(first, file))
    if any(map(_ARRIVAL.match, first)):
        lines = (_ARRIVAL.sub("", line, 1) for line in lines)
    bare = [_ARRIVAL.sub("", line, 1) for line in first if line.strip()]
    names = Counter(tuple(_NAME.findall(line)) for line in bare if _NAMED_VALUES.fullmatch(line))
    if 2 * max(names.values(), default=0) > len(bare):
        usual = names.most_common(1)[0][0]
        lines = (_without_names(line, usual) for line in lines)
    elif 2 * sum(bool(_BRACKETED.fullmatch(line)) for line in bare) > len(bare):
        lines = (line.strip().strip("()[]") + "\n" for line in lines)
    ended = [line for line in first if re.fullmatch(r"[^;,]*,[^;]*;\s*", line)]
    ended = [line for line in ended if not is_numeral(line.rstrip("; \r\n"))]
    if 2 * len(ended) > sum(bool(line.strip()) for line in first):
        lines = (part + "\n" for line in lines for part in line.rstrip("; \r\n").split(";"))
    return filter(None, lines)


def _without_names(line: str, names: tuple[str, ...]) -> str:
    """A line with other names keeps them, so that its values are refused and not misplaced."""
    found = tuple(_NAME.findall(line))
    is_part = found in (names[: len(found)], names[-len(found) :])  # Either end may be cut off.
    return _NAME.sub("", line) if is_part else line


def _numbered(rows: Iterable[list[str]]) -> Iterator[Row]:
    return ((number, cells) for number, cells in enumerate(rows, 1) if any(map(str.strip, cells)))


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{path} holds more than {MAX_BYTES >> 30} GiB, the limit for a table: "
            "save it as .npy arrays, which --dataset npz reads"
        )


def _separator(path: Path, lines: list[str]) -> str:
    """The one that cuts the most lines into one number of cells. Spaces come last."""

    def cut(separator: str) -> list[list[str]]:
        try:
            return list(_text_rows(path, lines, separator, _quote(lines, separator), whole=False))
        except ValueError:  # with the wrong separator, a long line is one oversized cell
            return []

    def agreement(separator: str) -> int:
        widths = [len(row) for row in cut(separator)]
        counts = Counter(width for width in widths if width > 1)
        return max(counts.values()) if counts and 3 * counts.total() >= len(widths) - 1 else 0

    best = max(_SEPARATORS, key=agreement)
    if not agreement(best):
        return " " if lines and len(lines[-1].split()) > 1 else ","
    if best == "\t":  # which may only align the cells, as spaces do
        cells = (cell.strip() for row in cut(best) for cell in row)
        holds_several = any(
            not is_numeral(cell) and sum(map(is_numeral, cell.split())) > 1 for cell in cells
        )
        if agreement(" ") + holds_several > agreement(best):
            return " "
    return best


def _quote(lines: list[str], separator: str) -> str:
    """A single quote if whole cells are in those, and none is in double quotes."""
    edge = r"\s" if separator == " " else re.escape(separator)
    for quote in "\"'":
        cell = re.compile(rf"(^|{edge}) *{quote}[^{quote}]*{quote} *({edge}|\s*$)")
        if any(map(cell.search, lines)):
            return quote
    return '"'


def _text_rows(
    path: Path, lines: Iterable[str], separator: str, quote: str, whole: bool = True
) -> Iterator[list[str]]:
    if separator == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    # A lone quote in a comment opens no cell.
    lines = (x.replace(quote, "") if x[0] == "#" and x.count(quote) % 2 else x for x in lines)
    # A quote that is left open swallows the rest of the file, and with it this last empty line.
    lines = itertools.chain(lines, [""])
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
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


def _arff_rows(path: Path, file: TextIO) -> Rows:
    from scipy.io import arff

    try:
        records, meta = arff.loadarff(file)
    except UnicodeDecodeError:
        raise
    except (arff.ArffError, NotImplementedError, ValueError, IndexError, StopIteration) as error:
        raise ValueError(
            f"{path} is not an ARFF file of numbers, dates and nominal values in ASCII, with every "
            f"value on each row ({error}): save it as .csv"
        ) from error
    declared = {name.strip("'\""): meta[name][0] == "nominal" for name in meta.names()}
    rows = ([v.decode() if isinstance(v, bytes) else str(v) for v in row] for row in records)
    return Rows(_numbered(itertools.chain([list(declared)], rows)), "", declared)


def _open_workbook(path: Path, formulas: bool = False) -> Any:
    """The workbook, for the caller to close. A formula gives its result, unless `formulas`."""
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
    _check_size(path, size)
    with _as_damage(path):
        return openpyxl.load_workbook(path, read_only=True, data_only=not formulas)


def _sheet_rows(path: Path, book: Any, name: str | None, mark: str) -> Iterator[list[str]]:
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
    blank = set()
    with _as_damage(path):
        for cells in sheets[name].rows:
            # A formula that gave "" is of another type, and a cell that is not stored has no row.
            gaps = (each for each in cells if each.value is None and each.data_type == "n")
            blank |= {(each.row, each.column) for each in gaps if hasattr(each, "row")}
            yield [_as_text(each.value, mark) for each in cells]
    if blank and (cell := _first_formula(path, sheets[name].title, blank)):
        raise ValueError(
            f"{path} has a formula in {cell}, but not its result, since a program wrote it: open "
            "it in Excel or LibreOffice and save it, or write the values"
        )


def _first_formula(path: Path, name: str, places: set[tuple[int, int]]) -> str | None:
    """The name of the first cell at one of these rows and columns that has a formula."""
    with contextlib.closing(_open_workbook(path, formulas=True)) as book, _as_damage(path):
        book[name].reset_dimensions()
        cells = (each for row in book[name].rows for each in row if each.data_type == "f")
        return next((each.coordinate for each in cells if (each.row, each.column) in places), None)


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
