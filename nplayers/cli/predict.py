"""Run an artifact on images, recordings, folders of them, .npy arrays and tables.

Prints one line per sample: its file, then the likeliest classes with their probabilities. A
multilabel model gives each label above 50%, and a regression its values. Images are preprocessed
as in training, and a table's columns are matched by name. An .npy file holds one sample or a batch:
uint8 for 0 to 255, or floats, which pass unscaled. A long recording gets an answer per window, or
from a model of whole sounds, one for its loudest stretch.

examples:
  nplayers predict run/model.h5 photo.jpg holiday/ --top 3
  nplayers predict run/model.h5 readings.csv --out predictions.csv
"""

import argparse
import sys
from pathlib import Path

from nplayers.artifact.answers import WRITERS, read_answers, save_answers
from nplayers.files import check_replaceable, printable
from nplayers.options import DATA_OPTIONS
from nplayers.progress import on_terminal, tracked

from .arguments import (
    add_device_argument,
    add_options,
    check_suffix,
    given_options,
    load_program,
    positive,
)
from .hints import next_step

_TABLE_FILE = {
    k: each for k, each in DATA_OPTIONS.items() if each.of_file and each.group == "tables"
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.h5", help="an artifact")
    add("inputs", nargs="+", metavar="INPUT", help="an image, WAV file, table, .npy or folder")
    add("--top", type=positive, metavar="K", help="the likeliest classes to show (default: 1)")
    add("--format", choices=WRITERS, help="(default: by the suffix of --out, or else table)")
    add("--out", type=Path, metavar="FILE", help="write here instead of printing")
    add("--skip-unreadable", action="store_true", help="leave out unreadable images and sounds")
    add("--white", type=float, metavar="VALUE", help="the value of white in 16-bit images")
    add("--sample-rate", type=positive, metavar="HZ", help="the sample rate of an imported model")
    add("--batch-size", type=positive, default=128, metavar="N", help="(default: 128)")
    add_options(parser, _TABLE_FILE)
    add_device_argument(parser, artifacts=True)


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    program = load_program(args.model, args)
    if len(program.output_shape) > 1:
        raise ValueError(
            f"{args.model} is no classifier: it outputs {program.output_shape}, and predict prints "
            "one row of numbers per sample: in Python, use nplayers.load(MODEL).predict(INPUT)"
        )
    suffix = args.out.suffix[1:].lower() if args.out else ""
    form = args.format or (suffix if suffix in WRITERS else "table")
    if args.out:
        if args.out.resolve() in map(Path.resolve, [args.model, *map(Path, args.inputs)]):
            raise ValueError(f"--out would overwrite the input {args.out}")
        check_replaceable(args.out, "predictions")
        check_suffix(args.out, [".txt", ".csv", ".json"], "predictions are text, .csv or .json")
    options = given_options(args, _TABLE_FILE) | {
        "white": args.white,
        "sample_rate": args.sample_rate,
    }
    batches = read_answers(
        program, args.inputs, args.top, args.batch_size, args.skip_unreadable, **options
    )
    if args.out is None:
        WRITERS[form](batches, sys.stdout)
        if on_terminal():  # The standard output holds only predictions, for programs to read.
            sys.stdout.flush()
            print(next_step(program, args.model), file=sys.stderr)
    else:
        save_answers(tracked(batches, "predicting", "batches"), args.out, form)
        print(f"saved {printable(args.out)}", next_step(program, args.model), sep="\n")
