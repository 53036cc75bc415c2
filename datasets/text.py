"""The text that comes with data: lists of class names, annotations, and names of columns."""

from collections.abc import Sequence
from pathlib import Path

TABLE_SUFFIXES = (".ts", ".tsv", ".csv", ".xlsx", ".txt")
"""What the data set `table` reads, the most telling format first."""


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
