"""Figures as text: tables, and the files that hold them."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nplayers.files import FileKind, printable, writing


def percent(fraction: float | None, decimals: int = 1) -> str:
    """A fraction as a number of per cent."""
    return "undefined" if fraction is None else f"{100 * fraction:.{decimals}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table that also lines up in a terminal: names, then columns of figures."""
    cells = [[cell.replace("|", r"\|") for cell in row] for row in (header, *rows)]
    first, *others = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    lines = ([name.ljust(first), *map(str.rjust, figures, others)] for name, *figures in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plain_table(rows: Sequence[Sequence[str]]) -> str:
    """Rows as aligned lines without rules: two columns of text, then numbers."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([*map(str.ljust, row[:2], widths), *map(str.rjust, row[2:], widths[2:])])
        for row in rows
    )


def save_text(path: Path, text: str, kind: FileKind = "text") -> None:
    """Write `text` and a last newline as UTF-8, atomically."""
    with writing(path, kind) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def save_json(path: Path, data: Any) -> None:
    """Write JSON, atomically."""
    save_text(path, json.dumps(data, indent=1))


def publish(stem: Path, paragraphs: Iterable[str], data: Any) -> None:
    """Write `stem`.json and `stem`.md, and print the latter."""
    text = "\n\n".join(paragraphs)
    save_json(stem.with_suffix(".json"), data)
    save_text(stem.with_suffix(".md"), text)
    print(text)
