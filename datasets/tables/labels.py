"""Targets from the cells of one table or of several, with one numbering for all."""

import array
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..dataset import Targets
from ..paths import spelling
from .rows import MISSING, TRUTHS, Numerals, is_numeral
from .sheet import Block, Sheet

_MARKS = {"1": 1, "0": 0} | TRUTHS
# More values than this, most of which occur once, are measurements or ids.
_MAX_RARE_CLASSES = 20
_MAX_MARKS = 1 << 29


class _Entry(NamedTuple):
    """The labels that some rows give, and where the first of those rows is."""

    labels: list[str]
    place: str
    is_one_hot: bool


def is_mark(cell: str) -> bool:
    """Whether a cell says yes or no, as those of one-hot columns do."""
    return clean_label(cell).lower() in _MARKS


class TargetReader:
    """Collects targets, row after row. With no `task`, they must plainly be classes."""

    def __init__(self, task: str | None) -> None:
        self.task = task
        self._names: list[str] = []
        self._values: list[NDArray[np.float64]] = []
        # Rows repeat few labels, so each distinct one is read once.
        self._entries: list[_Entry] = []
        self._known: dict[tuple[Any, ...], int] = {}
        self._codes = array.array("q")

    def add_block(self, sheet: Sheet, block: Block, columns: Sequence[int]) -> None:
        """Add the targets in some columns of a sheet's rows."""
        cells = [block.columns[column] for column in columns]
        places = [sheet.place(block, column) for column in columns]
        self.add(sheet.numerals, [sheet.names[column] for column in columns], cells, places)

    def add(
        self,
        numerals: Numerals,
        names: Sequence[str],
        columns: Sequence[Sequence[str]],
        places: Sequence[Callable[[int], str]],
    ) -> None:
        """Add some rows, given by column, with what names a cell of each in an error."""
        # Another split's file may spell a column otherwise.
        known = {spelling(name): name for name in self._names}
        names = [name if name in self._names else known.get(spelling(name), name) for name in names]
        self._names = list(dict.fromkeys([*self._names, *names]))
        if self.task == "regression":
            values = [numerals.read(*column) for column in zip(columns, places, strict=True)]
            self._values.append(np.stack(values, axis=1))
            return
        header = tuple(names)
        for index, cells in enumerate(zip(*columns, strict=True)):
            code = self._known.setdefault((header, cells), len(self._entries))
            if code == len(self._entries):
                where = [f"{numerals.source}, {place(index)}" for place in places]
                self._entries.append(self._entry(names, cells, where))
            self._codes.append(code)

    def finish(self) -> Targets:
        """All targets, in the order in which they were added."""
        if self.task == "regression":
            values = np.concatenate(self._values)
            return Targets(values, self._names[: values.shape[1]], self.task)
        self._refuse_missing()
        codes = np.frombuffer(self._codes, np.int64)
        rows = self._label_sets(np.bincount(codes).tolist())
        if any(entry.is_one_hot for entry in self._entries):
            classes = self._names
        else:
            classes = _in_order({label for labels in rows for label in labels})
        numbers = {name: number for number, name in enumerate(classes)}
        if self.task == "multilabel":
            if not classes:
                raise ValueError(f"{self._entries[0].place}: no row has a label in this column")
            if len(codes) * len(classes) > _MAX_MARKS:
                raise ValueError(f"{len(classes):,} labels for {len(codes):,} rows are too many")
            marks = np.zeros((len(rows), len(classes)), np.float32)
            for row, labels in zip(marks, rows, strict=True):
                row[[numbers[label] for label in labels]] = 1
            return Targets(marks[codes], classes, self.task)
        if self.task is None:
            self._refuse_other_task(classes, len(codes))
        table = np.array([numbers[label] for (label,) in rows], np.int64)
        return Targets(table[codes], classes, "classification")

    def _entry(self, names: Sequence[str], cells: Sequence[str], where: list[str]) -> _Entry:
        if len(cells) == 1:
            # In a list of labels, 1,0 is two of them and no number.
            text = cells[0].strip() if self.task == "multilabel" else clean_label(cells[0])
            return _Entry([text], where[0], False)
        cells = [clean_label(cell) for cell in cells]
        for cell, place in zip(cells, where, strict=True):
            if cell.lower() not in _MARKS:
                raise ValueError(
                    f"{place}: {cell!r} is neither 0 nor 1. Several target columns mark classes, "
                    "or hold numbers for --task regression"
                )
        labels = [name for name, cell in zip(names, cells, strict=True) if _MARKS[cell.lower()]]
        if len(labels) != 1 and self.task != "multilabel":
            raise ValueError(
                f"{where[0]}: the row marks {len(labels)} classes, not one. For several labels a "
                "row, add --task multilabel"
            )
        return _Entry(labels, where[0], True)

    def _refuse_missing(self) -> None:
        places = {entry.labels[0]: entry.place for entry in self._entries if not entry.is_one_hot}
        # A row may have none of several labels, and beside a plus, a minus is a class.
        meant = [""] * (self.task == "multilabel") + ["-"] * ("+" in places)
        for text, place in places.items():
            if text in MISSING and text not in meant:
                raise ValueError(f"{place}: the label is missing{f' ({text})' * bool(text)}")

    def _label_sets(self, counts: list[int]) -> list[list[str]]:
        """Each entry's labels, in the commonest spelling of each."""
        rows = [entry.labels for entry in self._entries]
        if any(entry.is_one_hot for entry in self._entries):
            return rows
        if self.task == "multilabel":
            marks = r"[;|,]" if any(re.search("[;|,]", text) for (text,) in rows) else r"\s"
            rows = [[clean_label(part) for part in _parts(text, marks)] for (text,) in rows]
        uses: Counter[str] = Counter()
        for labels, count in zip(rows, counts, strict=True):
            uses.update(dict.fromkeys(labels, count))
        usual = _usual_spellings(name for name, _ in uses.most_common())
        return [[usual[label] for label in labels] for labels in rows]

    def _refuse_other_task(self, classes: list[str], rows: int) -> None:
        """Refuse labels that look like those of another task."""
        anyway = "or --task classification to take each value for a class"
        if all(map(is_numeral, classes)):
            odd = [entry for entry in self._entries if re.search("[.,]", entry.labels[0])]
            if odd or len(classes) > max(_MAX_RARE_CLASSES, rows // 2):
                first = (odd or self._entries)[0]
                raise ValueError(
                    f"{first.place}: {first.labels[0]} is one of {len(classes):,} values that look "
                    f"like quantities. Add --task regression to predict them, {anyway}"
                )
            return
        alone = set(classes)
        uses = Counter(part for name in classes for part in set(_parts(name, "[;|]")))
        for entry in self._entries:
            listed, spaced = (_parts(entry.labels[0], marks) for marks in ("[;|]", r"[,\s]"))
            if not entry.is_one_hot and (
                (len(listed) > 1 and any(uses[part] > 1 for part in listed))
                or (len(spaced) > 1 and alone.issuperset(spaced))
            ):
                raise ValueError(
                    f"{entry.place}: {entry.labels[0]!r} looks like several labels. Add --task "
                    f"multilabel, {anyway}"
                )


def _usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """For each name, the first that differs from it only as "cat" does from "Cat", with a warning.

    Names of one or two characters are left apart: "a" and "A" may well be two classes.
    """
    first: dict[str, str] = {}
    usual = {name: first.setdefault(spelling(name) if name[2:] else name, name) for name in names}
    if merged := [f"{name!r} as {other!r}" for name, other in usual.items() if name != other]:
        warnings.warn(
            "classes that differ only by letter case or spacing are taken for one: "
            + ", ".join(merged[:10]),
            stacklevel=2,
        )
    return usual


def clean_label(cell: str) -> str:
    """A label without spaces around it, and a whole number without decimals: 1.0e+00 is 1."""
    text = unicodedata.normalize("NFC", cell.rstrip("\0").strip()).replace("−", "-")
    if re.fullmatch(r"[-+]?\d+(\.\d*|,00?|([.,]\d*)?[eE][-+]\d\d)|\+\d+", text):
        value = float(text.replace(",", "."))
        return str(int(value)) if value.is_integer() else str(value)
    return text


def _parts(text: str, marks: str) -> list[str]:
    """The labels in a cell, which may be written as a list: ['a', 'b']."""
    parts = (part.strip(" '\"") for part in re.split(marks, text.strip("[]")))
    return [part for part in parts if part]


def _in_order(names: set[str]) -> list[str]:
    try:
        return sorted(names, key=lambda name: (float(name), name))
    except ValueError:
        return sorted(names)
