"""Convert an artifact to ONNX.

The model maps "input" to "output", both float32 with a free batch axis. Divide pixels by 255 first;
any normalisation is inside the model.

example:
  nplayers export run/model.h5 model.onnx
"""

import argparse
from pathlib import Path

import h5py

from nplayers.export import to_onnx
from nplayers.runtime import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("model", type=Path, metavar="MODEL.h5", help="an artifact")
    parser.add_argument("out", type=Path, metavar="MODEL.onnx", help="the file to write")


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    program = load(args.model)
    if h5py.is_hdf5(args.out):
        raise FileExistsError(f"{args.out} is an HDF5 file: give the ONNX file another name")
    to_onnx(program, args.out)
    print(f"saved {args.out} ({args.out.stat().st_size:,} bytes)")
