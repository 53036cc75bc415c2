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
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from nplayers.artifact.predicting import Predictor
from nplayers.datasets.classes import is_numbered
from nplayers.datasets.unlabelled import Samples, read_samples
from nplayers.files import check_replaceable, writing

from .arguments import add_table_arguments
from .arguments_cli import add_device_argument, load_program, positive
from .predictions import WRITERS, Answer
from .suffixes import check_suffix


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
    add_table_arguments(parser.add_argument_group("tables"))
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
    options = {key: getattr(args, key) for key in ("white", "encoding", "sheet", "decimal")}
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
