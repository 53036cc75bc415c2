"""Predictions as a table for the terminal, as JSON and as CSV."""

import csv
import json
import re
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple, TextIO

from nplayers.files import printable

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}+"
# What a spreadsheet would run or rewrite: formulas, truth values, and numbers, dates and times,
# bar the plain whole numbers that it shows as they are. An apostrophe first marks a cell as text.
_NOT_TEXT = re.compile(
    rf"""\s*[=+\-@'].* | [\t\r].* | true | false
    | (?!(0|[1-9]\d{{0,10}})\Z) (?=.*\d) ([\d\s.,:/+\-%$€£()] | (?<=\d)e | \b[ap]m | {_MONTH})+""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)


class Answer(NamedTuple):
    """One sample's answer. `row` is its place, if its file holds several.

    `figures` has, by name, the likeliest classes' probabilities, every label's, or the values.
    """

    file: str
    row: int | None
    task: str
    figures: list[tuple[str, float]]

    @property
    def likely(self) -> list[tuple[str, float]]:
        """The labels that are more likely than not, the likeliest first."""
        return sorted((pair for pair in self.figures if pair[1] > 0.5), key=lambda pair: -pair[1])

    def words(self) -> list[str]:
        """The answer on a terminal."""
        if self.task == "regression":
            return [f"{printable(name)} {value:.7g}" for name, value in self.figures]
        shown = self.likely if self.task == "multilabel" else self.figures
        return [f"{printable(name)} {share:.1%}" for name, share in shown] or ["(no label)"]

    def members(self) -> dict[str, Any]:
        """The answer in JSON."""
        if self.task == "regression":
            return {"values": dict(self.figures)}
        labels = {"labels": [name for name, _ in self.likely]} if self.task == "multilabel" else {}
        pairs = [{"class": name, "probability": share} for name, share in self.figures]
        return labels | {"predictions": pairs}

    def cells(self) -> list[tuple[str, object]]:
        """The answer in CSV, with each column's title."""
        if self.task == "regression":
            return [(_as_text(name), value) for name, value in self.figures]
        if self.task == "multilabel":
            labels = _as_text("; ".join(name for name, _ in self.likely))
            return [("labels", labels), *((_as_text(n), round(p, 6)) for n, p in self.figures)]
        cells: list[tuple[str, object]] = []
        for place, (name, share) in enumerate(self.figures, 1):
            suffix = f"_{place}" if place > 1 else ""
            cells += [(f"class{suffix}", _as_text(name)), (f"probability{suffix}", round(share, 6))]
        return cells


def _write_table(batches: Iterable[list[Answer]], out: TextIO) -> None:
    width = 0
    for batch in batches:
        names = [printable(p.file if p.row is None else f"{p.file}[{p.row}]") for p in batch]
        width = max([width, *map(len, names)])
        for name, answer in zip(names, batch, strict=True):
            print(name.ljust(width), *answer.words(), sep="  ", file=out)


def _write_json(batches: Iterable[list[Answer]], out: TextIO) -> None:
    opening = "["
    for answer in chain.from_iterable(batches):
        record = {"file": answer.file, "row": answer.row} | answer.members()
        print(opening, json.dumps(record), sep="\n", end="", file=out)
        opening = ","
    print("\n]", file=out)


def _write_csv(batches: Iterable[list[Answer]], out: TextIO) -> None:
    # Quoted text stays in one cell also where the spreadsheet splits at semicolons.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for count, answer in enumerate(chain.from_iterable(batches)):
        cells = [("file", _as_text(answer.file)), ("row", answer.row), *answer.cells()]
        if count == 0:
            writer.writerow(title for title, _ in cells)
        writer.writerow(cell for _, cell in cells)


def _as_text(cell: str) -> str:
    # Quotes keep tabs and line breaks in their cell, but a terminal would obey other controls.
    cell = re.sub(r"[^\t\r\n]+", lambda part: printable(part[0]), cell)
    return f"'{cell}" if _NOT_TEXT.fullmatch(cell) else cell


WRITERS = {"table": _write_table, "json": _write_json, "csv": _write_csv}
