"""A program's answers for the samples in files, as a table, JSON or CSV."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from nplayers.datasets.recordings.logs import Time
from nplayers.datasets.unlabeled import Samples, read_samples
from nplayers.files import printable, writing

from .predicting import Predictor
from .program import Program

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

    `figures` has, by name, the likeliest classes' probabilities, every label's, the values, or a
    detector's score and threshold. `time` is when it starts, in a longer recording, and
    `is_recorded` whether it is from a recording of any length.
    """

    file: str
    row: int | None
    task: str
    figures: list[tuple[str, float]]
    time: Time = None
    is_recorded: bool = False

    @property
    def likely(self) -> list[tuple[str, float]]:
        """The labels that are more likely than not, the likeliest first."""
        return sorted((pair for pair in self.figures if pair[1] > 0.5), key=lambda pair: -pair[1])

    @property
    def verdict(self) -> str:
        """What a detector takes the sample for."""
        (_, score), (_, threshold) = self.figures
        return "anomaly" if score > threshold else "normal"

    def words(self) -> list[str]:
        """The answer on a terminal."""
        if self.task == "anomaly":
            return [self.verdict.ljust(7), *(f"{name} {value:.4g}" for name, value in self.figures)]
        if self.task == "regression":
            return [f"{printable(name)} {value:.7g}" for name, value in self.figures]
        shown = self.likely if self.task == "multilabel" else self.figures
        return [f"{printable(name)} {probability:.1%}" for name, probability in shown] or [
            "(no label)"
        ]

    def members(self) -> dict[str, Any]:
        """The answer in JSON."""
        if self.task == "anomaly":
            return {"anomaly": self.verdict == "anomaly", **dict(self.figures)}
        if self.task == "regression":
            return {"values": dict(self.figures)}
        labels = {"labels": [name for name, _ in self.likely]} if self.task == "multilabel" else {}
        pairs = [{"class": name, "probability": probability} for name, probability in self.figures]
        return labels | {"predictions": pairs}

    def cells(self) -> list[tuple[str, object]]:
        """The answer in CSV, with each column's title."""
        if self.task == "anomaly":
            return [("anomaly", int(self.verdict == "anomaly")), *self.figures]
        if self.task == "regression":
            return [(_as_text(name), value) for name, value in self.figures]
        if self.task == "multilabel":
            labels = _as_text("; ".join(name for name, _ in self.likely))
            return [("labels", labels), *((_as_text(n), round(p, 6)) for n, p in self.figures)]
        cells: list[tuple[str, object]] = []
        for place, (name, probability) in enumerate(self.figures, 1):
            suffix = f"_{place}" if place > 1 else ""
            cells += [
                (f"class{suffix}", _as_text(name)),
                (f"probability{suffix}", round(probability, 6)),
            ]
        return cells


def _write_table(batches: Iterable[list[Answer]], out: TextIO) -> None:
    width = 0
    for batch in batches:
        names = [printable(p.file if p.row is None else f"{p.file}[{p.row}]") for p in batch]
        width = max([width, *map(len, names)])
        for name, answer in zip(names, batch, strict=True):
            print(name.ljust(width), *answer.words(), *_worded(answer.time), sep="  ", file=out)


def _worded(time: Time) -> list[str]:
    if time is None:
        return []
    return [f"at {printable(time)}" if isinstance(time, str) else f"at {time:.15g}"]


def _write_json(batches: Iterable[list[Answer]], out: TextIO) -> None:
    opening = "["
    for answer in chain.from_iterable(batches):
        record = {"file": answer.file, "row": answer.row} | answer.members()
        record |= {} if answer.time is None else {"time": answer.time}
        print(opening, json.dumps(record), sep="\n", end="", file=out)
        opening = ","
    print("\n]", file=out)


def _write_csv(batches: Iterable[list[Answer]], out: TextIO) -> None:
    # Quoted text stays in one cell also where the spreadsheet splits at semicolons.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    has_times = None
    for batch in batches:
        for answer in batch:
            cells = [("file", _as_text(answer.file)), ("row", answer.row), *answer.cells()]
            if has_times is None:
                has_times = answer.is_recorded  # A later recording may be longer than this one.
                writer.writerow([title for title, _ in cells] + ["time"] * has_times)
            time = _as_text(answer.time) if isinstance(answer.time, str) else answer.time
            writer.writerow([cell for _, cell in cells] + [time] * has_times)


def _as_text(cell: str) -> str:
    # Quotes keep tabs and line breaks in their cell, but a terminal would obey other controls.
    cell = re.sub(r"[^\t\r\n]+", lambda part: printable(part[0]), cell)
    return f"'{cell}" if _NOT_TEXT.fullmatch(cell) else cell


WRITERS = {"table": _write_table, "json": _write_json, "csv": _write_csv}


def read_answers(
    program: Program,
    inputs: Sequence[str],
    top: int | None = None,
    batch_size: int = 128,
    skip_unreadable: bool = False,
    **options: Any,
) -> Iterator[list[Answer]]:
    """The answers for the samples in files and folders, a batch at a time, for one of `WRITERS`.

    `top` is the number of likeliest classes to give. `options` go to `read_samples`.
    """
    stream = read_samples(inputs, program, batch_size, skip_unreadable, **options)
    predictor = Predictor(program)
    return (list(_answers(predictor, samples, top)) for samples in stream)


def save_answers(batches: Iterable[list[Answer]], out: Path, form: str) -> None:
    """Write answers to the file `out`, in the `form` of one of `WRITERS`."""
    # Excel needs the byte-order mark to read a CSV file as UTF-8.
    encoding = "utf-8-sig" if form == "csv" else "utf-8"
    with (
        writing(out, "predictions") as temporary,
        temporary.open("w", encoding=encoding) as file,
    ):
        WRITERS[form](batches, file)


def _answers(predictor: Predictor, samples: Samples, top: int | None) -> Iterator[Answer]:
    task, names = predictor.task, predictor.names
    if task == "multilabel" and top is not None:
        task = "classification"
    rows = predictor(samples.inputs, lambda place: _origin(*samples.origins[place]))
    times = samples.times or [None] * len(rows)
    for (path, row), values, time in zip(samples.origins, rows, times, strict=True):
        file = os.fsencode(path).decode(errors="backslashreplace")
        if task == "anomaly":
            figures = [("score", float(str(values[0]))), ("threshold", predictor.threshold)]
        elif task in ("regression", "multilabel"):
            # By way of text, so that a float32 does not gain digits that it never had.
            figures = list(zip(names, map(float, map(str, values.ravel())), strict=True))
        else:
            figures = predictor.ranked(values, top or 1)
        yield Answer(file, row, task, figures, time, samples.times is not None)


def _origin(path: str, row: int | None) -> str:
    return path if row is None else f"sample {row} of {path}"
