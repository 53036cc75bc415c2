"""Run an artifact on image files, folders of them, .npy arrays and tables.

Prints a line for each sample: its file, then the likeliest classes with their probabilities; for
several labels a sample, each that is more likely than not; for a regression, the values. Images
are prepared exactly as in training, and a table's columns are matched by name. An .npy file holds
one sample or a batch: uint8 for 0 to 255, or floats, which pass unscaled.

examples:
  nplayers predict run/model.h5 photo.jpg holiday/ --top 3
  nplayers predict run/model.h5 readings.csv --out predictions.csv
"""

import argparse
import csv
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from nplayers.artifact.predicting import Predictor
from nplayers.datasets.classes import is_numbered
from nplayers.datasets.unlabelled import Samples, read_samples
from nplayers.files import check_replaceable, printable, writing
from nplayers.training.settings import DATA_OPTIONS

from .arguments import (
    add_device_argument,
    add_options,
    check_suffix,
    given_options,
    load_program,
    positive,
)

_TABLE_FILE = {
    k: each for k, each in DATA_OPTIONS.items() if each.of_file and each.group == "tables"
}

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.h5", help="an artifact")
    add("inputs", nargs="+", metavar="INPUT", help="an image, a folder, an .npy or a table")
    add("--top", type=positive, metavar="K", help="the likeliest classes to show (default: 1)")
    add("--format", choices=WRITERS, help="(default: by the suffix of --out, or else table)")
    add("--out", type=Path, metavar="FILE", help="write here instead of printing")
    add("--skip-unreadable", action="store_true", help="leave out images that cannot be read")
    add("--white", type=float, metavar="VALUE", help="of 16-bit images (default: as in training)")
    add("--batch-size", type=positive, default=128, metavar="N", help="(default: 128)")
    add_options(parser, _TABLE_FILE)
    add_device_argument(parser, artifacts=True)


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    program = load_program(args.model, args)
    if len(program.output_shape) > 1:
        raise ValueError(
            f"{args.model} is no classifier: it outputs {program.output_shape}, and predict prints "
            "one row of numbers a sample"
        )
    suffix = args.out.suffix[1:].lower() if args.out else ""
    form = args.format or (suffix if suffix in WRITERS else "table")
    if args.out:
        if args.out.resolve() in map(Path.resolve, [args.model, *map(Path, args.inputs)]):
            raise ValueError(f"--out would overwrite the input {args.out}")
        check_replaceable(args.out, "predictions")
        check_suffix(args.out, [".txt", ".csv", ".json"], "predictions are text, .csv or .json")
    options = given_options(args, _TABLE_FILE) | {"white": args.white}
    stream = read_samples(args.inputs, program, args.batch_size, args.skip_unreadable, **options)
    predictor = Predictor(program)
    batches = (list(_answers(predictor, samples, args.top)) for samples in stream)
    if args.out is None:
        WRITERS[form](batches, sys.stdout)
        return
    # Excel needs the byte-order mark to read a CSV file as UTF-8.
    encoding = "utf-8-sig" if form == "csv" else "utf-8"
    with (
        writing(args.out, "predictions") as temporary,
        temporary.open("w", encoding=encoding) as file,
    ):
        WRITERS[form](batches, file)


def _answers(predictor: Predictor, samples: Samples, top: int | None) -> Iterator[Answer]:
    task, names = predictor.task, predictor.names
    if task == "regression" and is_numbered(names):
        names = ["value"] if len(names) == 1 else [f"value_{name}" for name in names]
    rows = predictor(samples.inputs, lambda place: _origin(*samples.origins[place]))
    for (path, row), values in zip(samples.origins, rows, strict=True):
        file = os.fsencode(path).decode(errors="backslashreplace")
        if task == "regression" or (task == "multilabel" and top is None):
            # By way of text, so that a float32 does not gain digits that it never had.
            figures = [float(str(value)) for value in values.ravel()]
            yield Answer(file, row, task, list(zip(names, figures, strict=True)))
        else:
            yield Answer(file, row, "classification", predictor.ranked(values, top or 1))


def _origin(path: str, row: int | None) -> str:
    return path if row is None else f"sample {row} of {path}"
