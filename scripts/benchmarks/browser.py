"""Time exported modules under Node beside onnxruntime-web, and give the size of each download.

Run it on an idle machine, after `npm install onnxruntime-web`. Both sides use WebAssembly's SIMD
and one thread, and are called from JavaScript for one sample. Unless an int8 artifact is given,
both quantize every layer on noise, which is enough for timing.
"""

import argparse
import gzip
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarking.onnx_peer import with_batch
from benchmarking.presets import random_images
from benchmarking.report import Report, make_parser
from benchmarking.timing import add_timing_arguments
from int8 import SAMPLES, static_int8, wholly_int8

import nplayers as nl
from nplayers.cli.errors import exit_status

TIMER = Path(__file__).with_name("benchmarking") / "browser.mjs"
# The least that a page downloads to run onnxruntime-web on the CPU.
RUNTIME = "ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm"


def main() -> None:
    """Two rows for each network: float and int8."""
    args = parse_arguments()
    package = args.node_modules.resolve() / "onnxruntime-web"
    version = json.loads((package / "package.json").read_text(encoding="utf-8"))["version"]
    runtime = sum(download(package / "dist" / name) for name in RUNTIME)
    report = Report(args.out, "browser")
    report.table("Milliseconds for one sample in the quickest round, and megabytes with gzip")
    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            for row in measure(model, Path(folder), runtime, args):
                report.row(row)
    node = subprocess.run(["node", "--version"], capture_output=True, text=True, check=True)
    report.note(
        f"Node {node.stdout.strip()}, onnxruntime-web {version}. Its download is the model and "
        f"{runtime:.2f} MB of runtime. A lead is its quicker time, of either type, over ours."
    )


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("models", nargs="+", metavar="FLOAT[+INT8]", help="an ONNX file or an artifact, in float")
    add("--node-modules", type=Path, default="node_modules", help="folder with onnxruntime-web")
    add_timing_arguments(parser, rounds=9, seconds=0.1)
    return parser.parse_args()


def measure(
    model: str, folder: Path, runtime: float, args: argparse.Namespace
) -> list[dict[str, Any]]:
    """A network's rows. `runtime` is the download of onnxruntime-web itself."""
    path, *quantized = map(Path, model.split("+"))
    if path.suffix == ".onnx":
        imported, graph = nl.from_onnx(path), with_batch(path, 1)
        program = nl.fold(imported, imported.input_shape, batch_size=1)
    else:
        nl.export.to_onnx(program := nl.load(path), folder / "exported.onnx")
        graph = with_batch(folder / "exported.onnx", 1)
    samples = random_images(SAMPLES, program.input_shape)
    samples[0].tofile(folder / "sample")
    small = nl.load(quantized[0]) if quantized else wholly_int8(program, samples)
    forms = {"float": (program, graph), "int8": (small, static_int8(graph, samples, folder))}
    for kind, (ours, theirs) in forms.items():
        nl.export.to_mjs(ours, folder / f"{kind}.mjs")
        (folder / f"{kind}.onnx").write_bytes(theirs)

    given = args.node_modules.resolve(), args.rounds, args.seconds
    command = ["node", TIMER.resolve(), *map(str, given)]
    times = json.loads(
        subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    )
    return [
        {
            "Network": path.stem,
            "Type": kind,
            "Ours": times[f"{kind}.mjs"],
            "onnxruntime-web": times[f"{kind}.onnx"],
            "Lead": min(times[f"{each}.onnx"] for each in forms) / times[f"{kind}.mjs"],
            "Our download": download(folder / f"{kind}.mjs"),
            "Its download": runtime + download(folder / f"{kind}.onnx"),
        }
        for kind in forms
    ]


def download(path: Path) -> float:
    """A file's megabytes as a server sends it."""
    return len(gzip.compress(path.read_bytes(), 6)) / 1e6


if __name__ == "__main__":
    raise SystemExit(exit_status(main))
