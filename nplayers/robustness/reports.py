"""What the reports share: Markdown tables, and saving."""

import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nplayers.storage import atomic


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


def save_json(path: Path, data: Any) -> None:
    """Write JSON, atomically."""
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")


def publish(stem: Path, paragraphs: Iterable[str], data: Any) -> None:
    """Write `stem`.json and `stem`.md, and print the latter."""
    text = "\n\n".join(paragraphs)
    save_json(stem.with_suffix(".json"), data)
    with atomic(stem.with_suffix(".md")) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")
    print(text)


@contextmanager
def optional_plots() -> Iterator[None]:
    """Without matplotlib, warn instead of failing: the figures are already in the JSON."""
    try:
        yield
    except ModuleNotFoundError as error:
        warnings.warn(f"no plots were drawn, as {error}", stacklevel=3)
