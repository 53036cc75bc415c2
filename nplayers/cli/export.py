"""Convert an artifact to ONNX, C, a JavaScript module or a web page.

MODEL.onnx maps "input" to "output", both float32 with a dynamic batch axis, and its metadata says
how to feed it. NAME.c comes with NAME.h, which says the same, and needs only libc's headers and
libm. Divide pixels by 255 first; any normalization is inside the model.

NAME.mjs runs in browsers, workers and Node, and NAME.d.mts has its types. NAME.html is one offline
page on which to try the model. Both hold WebAssembly, which Clang or the extra `compiler` builds.

examples:
  nplayers export run/model.h5 model.onnx
  nplayers export run/model.h5 model.c
  nplayers export small.h5 net.c --compact
  nplayers export small.h5 classifier.html
"""

import argparse
from pathlib import Path

import h5py

from nplayers.artifact import load
from nplayers.artifact.instructions import instructions
from nplayers.export import describe_memory, to_c, to_html, to_mjs, to_onnx
from nplayers.files import printable
from nplayers.reports import command_line

from .arguments import check_suffix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("model", type=Path, metavar="MODEL.h5", help="an artifact")
    parser.add_argument("out", type=Path, metavar="OUT", help="a .onnx, .c, .mjs or .html to write")
    parser.add_argument(
        "--compact",
        action="store_true",
        help="for C on a microcontroller: the least flash and RAM, and the Cortex-M's int8 kernels",
    )


def run(args: argparse.Namespace) -> None:
    """Run the command."""
    program = load(args.model)
    suffix, out = args.out.suffix.lower(), printable(args.out)
    if h5py.is_hdf5(args.out):
        raise FileExistsError(f"{args.out} is an HDF5 file: give the exported file another name")
    if suffix == ".c":
        to_c(program, args.out, args.compact)
        header = printable(args.out.with_suffix(".h"))
        print(f"saved {out} ({args.out.stat().st_size:,} bytes) and {header}")
        print(f"It needs {describe_memory(program, args.compact)}.")
        print(f"Call {args.out.stem}_run from your main.c; the header says how.")
        build = ["cc", "-O2", f"-I{args.out.parent}", "main.c", str(args.out), "-lm"]
        print(printable(f"next: {command_line(build)}"))
        return
    formats = "the formats are ONNX (.onnx), C (.c), a JavaScript module (.mjs) and a page (.html)"
    check_suffix(args.out, [".onnx", ".mjs", ".html"], formats)
    if args.compact:
        raise ValueError(f"--compact is for C: name the file NAME.c, not {suffix or args.out}")
    {".mjs": to_mjs, ".html": to_html}.get(suffix, to_onnx)(program, args.out)
    saved = f"saved {out} ({args.out.stat().st_size:,} bytes)"
    if suffix == ".mjs":
        print(f"{saved} and {printable(args.out.with_suffix('.d.mts'))}")
        print("Import load from it; `await load()` gives a model with run and predict.")
    elif suffix == ".html":
        print(f"{saved}\nOpen it in a browser. It works offline, and sends nothing anywhere.")
    else:
        print(saved, printable(instructions(program)), sep="\n")
