"""Classify image files, folders of them, and .npy arrays with an artifact.

Prints a line for each sample: its file, then the likeliest classes with their probabilities. Images
are prepared exactly as in training. An .npy file holds one sample or a batch: uint8 for 0 to 255,
or floats, which pass unscaled.

examples:
  nplayers predict run/model.h5 photo.jpg holiday/ --top 3
  nplayers predict run/model.h5 readings.npy --out predictions.csv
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
from typing import NamedTuple, TextIO

import numpy as np

from nplayers.autograd.backend import to_host
from nplayers.datasets.unlabelled import Samples, read_samples
from nplayers.runtime import Program, load
from nplayers.storage import atomic

from .arguments import add_device_argument, positive

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}+"
# What a spreadsheet would run or rewrite: formulas, truth values, and numbers, dates and times,
# bar the plain whole numbers that it shows as they are. An apostrophe first marks a cell as text.
_NOT_TEXT = re.compile(
    rf"""\s*[=+\-@'].* | [\t\r].* | true | false
    | (?!(0|[1-9]\d{{0,10}})\Z) (?=.*\d) ([\d\s.,:/+\-%$€£()] | (?<=\d)e | \b[ap]m | {_MONTH})+""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)


class Prediction(NamedTuple):
    """The likeliest classes of one sample. `row` is its place, if its file holds a batch."""

    file: str
    row: int | None
    top: list[tuple[str, float]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("model", type=Path, metavar="MODEL.h5", help="an artifact")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="an image, a folder or an .npy")
    add = parser.add_argument
    add("--top", type=positive, default=1, metavar="K", help="classes to show (default: 1)")
    add("--format", choices=_WRITERS, help="(default: by the suffix of --out, or else table)")
    add("--out", type=Path, metavar="FILE", help="write here instead of printing")
    add("--skip-unreadable", action="store_true", help="leave out images that cannot be read")
    add("--batch-size", type=positive, default=128, metavar="N", help="(default: 128)")
    add_device_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    program = load(args.model, device=args.device)
    if len(program.output_shape) != 1:
        raise ValueError(f"{args.model} is no classifier: it outputs {program.output_shape}")
    if args.out and args.out.resolve() in map(Path.resolve, [args.model, *map(Path, args.inputs)]):
        raise ValueError(f"--out would overwrite the input {args.out}")
    stream = read_samples(args.inputs, program, args.batch_size, args.skip_unreadable)
    batches = (list(_predict(program, samples, args.top)) for samples in stream)
    suffix = args.out.suffix[1:].lower() if args.out else ""
    form = args.format or (suffix if suffix in _WRITERS else "table")
    if args.out is None:
        _WRITERS[form](batches, sys.stdout)
        return
    # Excel needs the byte-order mark to read a CSV file as UTF-8.
    encoding = "utf-8-sig" if form == "csv" else "utf-8"
    with atomic(args.out) as temporary, temporary.open("w", encoding=encoding) as file:
        _WRITERS[form](batches, file)


def _predict(program: Program, samples: Samples, top: int) -> Iterator[Prediction]:
    logits = to_host(program(samples.inputs)).astype(np.float64)
    classes = program.classes or [str(number) for number in range(logits.shape[1])]
    for (path, row), scores in zip(samples.origins, logits, strict=True):
        if not np.isfinite(scores).all():
            raise ValueError(f"the model's output for {path} is NaN or infinite")
        odds = np.exp(scores - scores.max())
        best = np.argsort(-scores, kind="stable")[:top]
        name = os.fsencode(path).decode(errors="backslashreplace")
        yield Prediction(name, row, [(classes[i], float(odds[i] / odds.sum())) for i in best])


def _write_table(batches: Iterable[list[Prediction]], out: TextIO) -> None:
    width = 0
    for batch in batches:
        names = [_printable(file if row is None else f"{file}[{row}]") for file, row, _ in batch]
        width = max([width, *map(len, names)])
        for name, (_, _, top) in zip(names, batch, strict=True):
            classes = (f"{_printable(label)} {probability:.1%}" for label, probability in top)
            print(name.ljust(width), *classes, sep="  ", file=out)


def _write_json(batches: Iterable[list[Prediction]], out: TextIO) -> None:
    opening = "["
    for file, row, top in chain.from_iterable(batches):
        classes = [{"class": label, "probability": probability} for label, probability in top]
        record = {"file": file, "row": row, "predictions": classes}
        print(opening, json.dumps(record), sep="\n", end="", file=out)
        opening = ","
    print("\n]", file=out)


def _write_csv(batches: Iterable[list[Prediction]], out: TextIO) -> None:
    # Quoted text stays in one cell also where the spreadsheet splits at semicolons.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for count, (file, row, top) in enumerate(chain.from_iterable(batches)):
        cells: dict[str, object] = {"file": _as_text(file), "row": row}
        for place, (label, probability) in enumerate(top, 1):
            suffix = f"_{place}" if place > 1 else ""
            cells |= {
                f"class{suffix}": _as_text(label),
                f"probability{suffix}": round(probability, 6),
            }
        if count == 0:
            writer.writerow(cells)
        writer.writerow(cells.values())


def _as_text(cell: str) -> str:
    return f"'{cell}" if _NOT_TEXT.fullmatch(cell) else cell


def _printable(text: str) -> str:
    """`text` with line breaks and terminal controls escaped."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)


_WRITERS = {"table": _write_table, "json": _write_json, "csv": _write_csv}
