"""Targets from the cells of one table or of several, with one numbering for all."""

import functools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..classes import NORMAL
from ..paths import spelling
from ..targets import Targets
from .cells import MISSING, TRUTHS, Column, clean_label, is_numeral, tidy_names, usual_spellings

_MARKS = {"1": 1, "0": 0} | TRUTHS
# More numbers than the first, most of which occur once, or than the second, are measurements.
_MAX_RARE_CLASSES, _MAX_NUMBERED_CLASSES = 20, 1000
_MAX_MARKS = 1 << 29
# A word such as NA on this fraction of the rows is a class, however few the others are.
_CLASS_FRACTION = 0.1


class _Entry(NamedTuple):
    """The labels that some rows give, and what names the first of those rows."""

    labels: list[str]
    place: Callable[[], str]
    is_one_hot: bool


def is_mark(cell: str) -> bool:
    """Whether a cell says yes or no, as those of one-hot columns do."""
    return clean_label(cell).lower() in _MARKS


class TargetReader:
    """Collects the targets of each file. With no `task`, they must plainly be classes.

    `known` are the classes of a trained model, which settle what a cell such as NA is.
    """

    def __init__(self, task: str | None, known: Collection[str] | None = None) -> None:
        self.task, self._known = task, known
        self._names: list[str] = []
        # Rows repeat few labels, so each distinct one is read once.
        self._entries: list[_Entry] = []
        self._codes: list[NDArray[np.intp]] = []
        self._values: list[NDArray[np.float64]] = []

    def add(self, columns: Sequence[Column], gaps: bool = True) -> None:
        """Add the rows of these columns. Without `gaps`, each must have a target."""
        # Another split's file may spell a column otherwise.
        known = {spelling(name): name for name in self._names}
        names = [
            c.name if c.name in self._names else known.get(spelling(c.name), c.name)
            for c in columns
        ]
        self._names = list(dict.fromkeys([*self._names, *names]))
        if self.task == "regression":
            self._values.append(np.stack([column.numbers(gaps) for column in columns], axis=1))
            return
        coded = [column.coded() for column in columns]
        codes = coded[0].codes
        for other in coded[1:]:
            codes = np.unique(codes * len(other.names) + other.codes, return_inverse=True)[1]
        firsts = np.unique(codes, return_index=True)[1].tolist()
        self._codes.append(codes + len(self._entries))
        if len(columns) > 1:
            for row in firsts:
                cells = [each.names[each.codes[row]] for each in coded]
                self._entries.append(self._marked(names, cells, columns, row))
            return
        # In a list of labels, 1,0 is two of them and no number.
        texts = coded[0].names
        if self.task != "multilabel":
            earlier = (label for entry in self._entries for label in entry.labels)
            texts = tidy_names(texts, [*(self._known or ()), *earlier])
        for text, row in zip(texts, firsts, strict=True):
            if not (gaps or text or self.task == "multilabel"):
                raise ValueError(f"{columns[0].where(row)}: the label is missing")
            self._entries.append(_Entry([text], functools.partial(columns[0].where, row), False))

    def add_unlabeled(self, rows: int) -> None:
        """Add rows that have no label, all as normal samples."""
        self._codes.append(np.full(rows, len(self._entries)))
        self._entries.append(_Entry([NORMAL], str, False))

    def finish(self) -> tuple[Targets, NDArray[np.bool_]]:
        """All rows' targets in the order in which they were added, and which rows have one."""
        if self.task == "regression":
            values = np.concatenate(self._values)
            present = np.asarray(~np.isnan(values).any(axis=1))
            if not present.any():
                raise ValueError(f"no row has a value of {' and '.join(self._names)} to predict")
            return Targets(
                np.nan_to_num(values), self._names[: values.shape[1]], self.task
            ), present
        codes = np.concatenate(self._codes)
        counts = np.bincount(codes).tolist()
        missing = self._missing(counts)
        rows = self._label_sets(counts, missing)
        if any(entry.is_one_hot for entry in self._entries):
            classes = self._names
        else:
            classes = _in_order({label for labels in rows for label in labels})
        if not classes:
            raise ValueError(f"{self._entries[0].place()}: no row has a label in this column")
        numbers, present = {name: n for n, name in enumerate(classes)}, ~np.array(missing)[codes]
        if self.task == "multilabel":
            if len(codes) * len(classes) > _MAX_MARKS:
                raise ValueError(f"{len(classes):,} labels for {len(codes):,} rows are too many")
            marks = np.zeros((len(rows), len(classes)), np.float32)
            for row, labels in zip(marks, rows, strict=True):
                row[[numbers[label] for label in labels]] = 1
            return Targets(marks[codes], classes, self.task), present
        if self.task is None:
            self._refuse_other_task(classes, len(codes))
        table = np.array([numbers[labels[0]] if labels else 0 for labels in rows], np.int64)
        return Targets(table[codes], classes, "classification"), present

    def _marked(
        self, names: Sequence[str], cells: Sequence[str], columns: Sequence[Column], row: int
    ) -> _Entry:
        """The entry for a row of columns that hold zeros and ones."""
        place = functools.partial(columns[0].where, row)
        if MISSING.issuperset(cells):
            return _Entry([""], place, True)
        marks = [_MARKS.get(clean_label(cell).lower()) for cell in cells]
        if None in marks:
            raise ValueError(
                f"{columns[marks.index(None)].where(row)}: {cells[marks.index(None)]!r} is neither "
                "0 nor 1. Several target columns mark classes, or hold numbers for "
                "--task regression"
            )
        labels = [name for name, mark in zip(names, marks, strict=True) if mark]
        if len(labels) != 1 and self.task != "multilabel":
            raise ValueError(
                f"{place()}: the row marks {len(labels)} classes, not one. For several labels "
                "per row, add --task multilabel"
            )
        return _Entry(labels, place, True)

    def _missing(self, counts: list[int]) -> list[bool]:
        """Which entries say that there is no target.

        Beside other words, one such as NA is a class if it is about as common as they are.
        """
        uses = Counter[str]()
        for entry, count in zip(self._entries, counts, strict=True):
            uses["" if entry.is_one_hot else entry.labels[0]] += count
        others = [text for text in uses if text not in MISSING]
        least = sum(counts) * min(_CLASS_FRACTION, 0.5 / (len(others) + 1))
        common = {text for text, count in uses.items() if count >= least} - {"", "?"}
        classes = set() if others and all(map(is_numeral, others)) else common
        classes |= {"-"} if "+" in uses else set()
        absent = MISSING.difference(classes if self._known is None else self._known)
        # A row may have none of several labels.
        absent -= {""} if self.task == "multilabel" else set()
        return [
            entry.labels == [""] if entry.is_one_hot else entry.labels[0] in absent
            for entry in self._entries
        ]

    def _label_sets(self, counts: list[int], missing: list[bool]) -> list[list[str]]:
        """Each entry's labels, in the commonest spelling of each."""
        rows = [[] if gap else e.labels for e, gap in zip(self._entries, missing, strict=True)]
        if any(entry.is_one_hot for entry in self._entries):
            return rows
        if self.task == "multilabel":
            texts = ["".join(labels) for labels in rows]
            marks = r"[;|,]" if any(re.search("[;|,]", text) for text in texts) else r"\s"
            rows = [[clean_label(part) for part in _parts(text, marks)] for text in texts]
        uses: Counter[str] = Counter()
        for labels, count in zip(rows, counts, strict=True):
            uses.update(dict.fromkeys(labels, count))
        usual = usual_spellings(uses)
        if merged := [f"{name!r} as {other!r}" for name, other in usual.items() if name != other]:
            warnings.warn(
                "classes that differ only by letter case or spacing are taken for one: "
                + ", ".join(merged[:10]),
                stacklevel=2,
            )
        return [[usual[label] for label in labels] for labels in rows]

    def _refuse_other_task(self, classes: list[str], rows: int) -> None:
        """Refuse labels that look like those of another task."""
        anyway = "or --task classification to take each value for a class"
        if all(map(is_numeral, classes)):
            odd = [e for e in self._entries if re.search(r"[.,]\d", "".join(e.labels))]
            if odd or len(classes) > min(max(_MAX_RARE_CLASSES, rows // 2), _MAX_NUMBERED_CLASSES):
                first = (odd or self._entries)[0]
                raise ValueError(
                    f"{first.place()}: {first.labels[0]} is one of {len(classes):,} values that "
                    f"look continuous. Add --task regression to predict them, {anyway}"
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
                    f"{entry.place()}: {entry.labels[0]!r} looks like several labels. Add --task "
                    f"multilabel, {anyway}"
                )


def _parts(text: str, marks: str) -> list[str]:
    """The labels in a cell, which may be written as a list: ['a', 'b']."""
    parts = (part.strip(" '\"") for part in re.split(marks, text.strip("[]")))
    return [part for part in parts if part]


def _in_order(names: set[str]) -> list[str]:
    try:
        return sorted(names, key=lambda name: (float(name), name))
    except ValueError:
        return sorted(names)
