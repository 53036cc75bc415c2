"""Quantize an artifact to int8, and say what that gained and lost.

It calibrates on training samples and scores on held-out ones. Without --data or --dataset, these
are the data of the run whose folder holds MODEL.h5. Samples without labels will do too, in any form
that predict takes. Layers that would lose too much stay in float.

examples:
  nplayers quantize run/model.h5 small.h5
  nplayers quantize model.h5 small.h5 --dataset cifar10 --data data
  nplayers quantize model.h5 small.h5 --data samples.npy
"""

import argparse
from pathlib import Path

from nplayers.scoring.quantization_report import report_quantization

from .arguments import add_data_arguments, check_suffix, given_source
from .hints import next_step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("model", type=Path, metavar="MODEL.h5", help="a float artifact")
    parser.add_argument("out", type=Path, metavar="OUT.h5", help="the artifact to write")
    add_data_arguments(parser)
    parser.add_argument(
        "--split",
        choices=("train", "val", "test", "all"),
        help="what to score on (default: test, or else val)",
    )


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    check_suffix(
        args.out,
        [".h5", ".hdf5", ".hdf"],
        "quantize writes an artifact (.h5), which export turns into ONNX or C",
    )
    small = report_quantization(args.model, args.out, given_source(args))
    print(next_step(small, args.out))
