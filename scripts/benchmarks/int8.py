"""Time MLPerf Tiny's four networks, compiled, beside ONNX Runtime and LiteRT, in float and int8.

Run it on an idle machine. Every side is called from Python, for one sample on one thread. We and
ONNX Runtime quantize every layer of the same float file, on noise, which is enough for timing.
LiteRT runs MLPerf's own files, and is given integers where they take them.
"""

import argparse
import importlib
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarking.onnx_peer import with_batch
from benchmarking.presets import random_images
from benchmarking.report import Report, make_parser
from benchmarking.timing import Sides, add_timing_arguments
from benchmarking.workloads import ArtifactInference, Call, OnnxInference, Workload

import nplayers as nl
from nplayers.autograd.backend import Array
from nplayers.cli.errors import exit_status
from nplayers.extras import require
from nplayers.quantization.calibration import choose_grids, observe
from nplayers.quantization.lowering import to_integers

NETWORKS = ["resnet8", "vww", "kws", "anomaly"]
LIBRARIES, TYPES = ["C", "ONNX Runtime", "LiteRT"], ["float", "int8"]
SAMPLES = 4


@dataclass(kw_only=True)
class LiteRTInference(Workload):
    """A network in LiteRT, with XNNPACK, which is its default."""

    path: Path

    def import_library(self) -> None:
        """The interpreter alone."""
        importlib.import_module("ai_edge_litert.interpreter")

    def prepare(self) -> Call:
        """The inputs are taken in the file's own shape and type."""
        module = importlib.import_module("ai_edge_litert.interpreter")
        interpreter = module.Interpreter(str(self.path), num_threads=self.threads)
        interpreter.allocate_tensors()
        (given,), (made,) = interpreter.get_input_details(), interpreter.get_output_details()
        scale = 1 if given["dtype"] == self.inputs.dtype else 127
        inputs = (scale * self.inputs).astype(given["dtype"]).reshape(given["shape"])

        def call() -> Any:
            interpreter.set_tensor(given["index"], inputs)
            interpreter.invoke()
            return interpreter.get_tensor(made["index"])

        return call

    def release(self) -> None:
        """Nothing to do: the memory goes with the interpreter."""


def main() -> None:
    """One row for each network."""
    args = parse_arguments()
    litert = args.litert and require("ai_edge_litert", "bench").__version__
    report = Report(args.out, "int8")
    report.table("Microseconds for one sample on one thread, in the quickest round")
    with tempfile.TemporaryDirectory() as folder, Sides(args.rounds, args.seconds) as sides:
        for name in args.networks:
            report.row(measure(name, Path(folder), sides, args))
    report.note("A lead is the time of the quickest other side, of either type, over our int8's.")
    if litert:
        report.note(f"LiteRT {litert}.")


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("onnx", type=Path, help="folder with each network's float file, such as *vww*.onnx")
    add("--litert", type=Path, help="folder with files such as vww-float.tflite, vww-int8.tflite")
    add("--networks", nargs="+", default=NETWORKS, help="parts of the files' names")
    add_timing_arguments(parser, rounds=7, seconds=0.03)
    return parser.parse_args()


def measure(name: str, folder: Path, sides: Sides, args: argparse.Namespace) -> dict[str, Any]:
    """The network's row. A side with no file has no time."""
    if len(paths := list(args.onnx.glob(f"*{name}*.onnx"))) != 1:
        raise ValueError(f"{args.onnx} must hold one file named *{name}*.onnx, not {len(paths)}")
    imported = nl.from_onnx(paths[0])
    program = nl.fold(imported, imported.input_shape, batch_size=1)
    samples = random_images(SAMPLES, program.input_shape)
    quantized, graph = wholly_int8(program, samples), with_batch(paths[0], 1)
    forms = {"float": (program, graph), "int8": (quantized, static_int8(graph, samples, folder))}

    given, workloads = {"inputs": samples[:1], "threads": 1}, dict[str, Workload]()
    for kind, (ours, theirs) in forms.items():
        ours.save(path := folder / f"{name}-{kind}.h5")
        workloads[f"C {kind}"] = ArtifactInference(path=path, compiled=True, **given)
        workloads[f"ONNX Runtime {kind}"] = OnnxInference(graph=theirs, **given)
        if args.litert and (path := args.litert / f"{name}-{kind}.tflite").exists():
            workloads[f"LiteRT {kind}"] = LiteRTInference(path=path, **given)
    times = {side: 1e6 * min(each.seconds) for side, each in sides.compare(workloads).items()}
    best = min(time for side, time in times.items() if not side.startswith("C "))
    columns = [f"{library} {kind}" for library in LIBRARIES for kind in TYPES]
    return (
        {"Network": name}
        | {side: times.get(side) for side in columns}
        | {"Our float over int8": times["C float"] / times["C int8"]}
        | {"Lead": best / times["C int8"]}
    )


def wholly_int8(program: nl.Program, samples: Array) -> nl.Program:
    """As `quantize` makes it of real samples. Given noise, that would keep layers in float."""
    graph, shape = program.graph, program.input_shape
    grids = choose_grids(graph, shape, observe(graph, samples))
    return nl.Program(to_integers(graph, shape, grids), shape)


def static_int8(graph: bytes, samples: Array, folder: Path) -> bytes:
    """ONNX Runtime's own quantization, with uint8 activations, which are its quickest on x86."""
    onnx, tools = require("onnx", "bench"), require("onnxruntime.quantization", "bench")
    model = onnx.version_converter.convert_version(onnx.load_from_string(graph), 17)
    onnx.save(model, path := folder / "peer.onnx")
    logging.getLogger().setLevel(logging.ERROR)  # It gives advice there.
    tools.quant_pre_process(path, path, skip_symbolic_shape=True)
    feeds = ({model.graph.input[0].name: sample[None]} for sample in samples)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    tools.quantize_static(
        path, path, reader, per_channel=True, activation_type=tools.QuantType.QUInt8
    )
    return path.read_bytes()


if __name__ == "__main__":
    raise SystemExit(exit_status(main))
