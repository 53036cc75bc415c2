"""The rows of an .xlsx workbook, as cells of text."""

import contextlib
import importlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# The first rows of a sheet, which show whether it holds a table.
_SAMPLED_ROWS = 50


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
