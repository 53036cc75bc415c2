"""A GRU and an LSTM: a training step against PyTorch, and one sample against ONNX Runtime.

The model is the layer and a Linear on its last step. ONNX Runtime runs PyTorch's export of it, on
one thread as we do. A last table shows what grows with the steps. Run it on an idle machine.
"""

import argparse
import io
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from benchmarking.report import Report, make_parser
from benchmarking.timing import Sides, add_timing_arguments
from benchmarking.workloads import ArtifactInference, NplayersStep, OnnxInference, TorchStep

import nplayers as nl
from nplayers.cli.errors import exit_status

CLASSES = 6
SIZES = ["64,6,128,32", "16,3,50,16", "50,9,100,64", "128,40,100,32", "256,32,50,64"]


class Network(NamedTuple):
    """A layer's name and sizes, and the sizes of a training batch."""

    kind: str
    hidden: int
    features: int
    steps: int
    batch: int

    def build(self, nn: Any) -> Any:
        """The model, from `nplayers` or `torch.nn`, with the same weights in both."""
        kind, hidden, features, *_ = self

        class Model(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.layer = getattr(nn, kind)(features, hidden, batch_first=True)
                self.head = nn.Linear(hidden, CLASSES)

            def forward(self, x: Any) -> Any:
                return self.head(self.layer(x)[0][:, -1])

        nl.manual_seed(0)
        model = Model()
        if nn is not nl:
            import torch

            state = self.build(nl).state_dict()
            model.load_state_dict({key: torch.tensor(array) for key, array in state.items()})
        return model

    def inputs(self, count: int) -> np.ndarray:
        """A batch of noise."""
        shape = count, self.steps, self.features
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def cells(self) -> dict[str, Any]:
        """The start of its row in a table."""
        return {"Layer": self.kind, "Units": self.hidden, "Sample": f"{self.features}×{self.steps}"}


@dataclass(kw_only=True)
class OurStep(NplayersStep):
    """Forward, cross-entropy, backward and an Adam step on the tape."""

    network: Network

    def model(self) -> nl.Module:
        return self.network.build(nl)


@dataclass(kw_only=True)
class TheirStep(TorchStep):
    """The same in PyTorch, whose LSTM runs in oneDNN."""

    network: Network

    def _model_and_inputs(self) -> tuple[Any, Any]:
        import torch

        return self.network.build(torch.nn), torch.tensor(self.inputs)


def main() -> None:
    """Time and report."""
    args = parse_arguments()
    sizes = [map(int, each.split(",")) for each in args.sizes]
    networks = [Network(kind, *size) for size in map(list, sizes) for kind in ("GRU", "LSTM")]
    report = Report(args.out, "recurrent")
    with Sides(args.rounds, args.seconds) as sides, TemporaryDirectory() as folder:
        if "step" in args.tables:
            report.table("One training step")
            for network in networks:
                report.row(time_step(sides, network))
        if "sample" in args.tables:
            report.table("One sample on one thread")
            for network in networks:
                report.row(time_sample(sides, network, Path(folder)))
        if "growth" in args.tables:
            report.table("Growth with the number of steps")
            for network in networks[:2]:
                for steps in 100, 10_000:
                    report.row(growth(network._replace(steps=steps), Path(folder)))


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser, tables = make_parser(__doc__), ["step", "sample", "growth"]
    parser.add_argument("sizes", nargs="*", default=SIZES, help="each UNITS,FEATURES,STEPS,BATCH")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables, help="what to run")
    add_timing_arguments(parser, rounds=5, seconds=0.15)
    return parser.parse_args()


def time_step(sides: Sides, network: Network) -> dict[str, Any]:
    """The row of a training step."""
    batch = {"inputs": network.inputs(network.batch), "labels": np.arange(network.batch) % CLASSES}
    step: dict[str, Any] = {"network": network, "config": {}, "state": {}, **batch}
    ours, theirs = sides.compare(
        {"c": OurStep(engine="c", **step), "torch": TheirStep(**step)}
    ).values()
    np.testing.assert_allclose(ours.result, theirs.result, rtol=1e-4)
    times = {"nplayers, ms": ours.ms, "PyTorch, ms": theirs.ms, "Fraction": ours.ms / theirs.ms}
    return network.cells() | {"Batch": network.batch} | times


def time_sample(sides: Sides, network: Network, folder: Path) -> dict[str, Any]:
    """The row of one sample."""
    import torch

    x, exported = network.inputs(1), io.BytesIO()
    nl.fold(network.build(nl), x.shape[1:]).save(path := folder / "model.h5")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of the exporter's age, and of other batch sizes.
        torch.onnx.export(
            network.build(torch.nn).eval(), (torch.tensor(x),), exported, dynamo=False
        )
    workloads = {
        "c": ArtifactInference(path=path, compiled=True, inputs=x, threads=1),
        "runtime": OnnxInference(graph=exported.getvalue(), inputs=x, threads=1),
    }
    ours, theirs = sides.compare(workloads).values()
    np.testing.assert_allclose(ours.result, theirs.result, atol=1e-5)
    times = {"nplayers, µs": 1e3 * ours.ms, "ONNX Runtime, µs": 1e3 * theirs.ms}
    return network.cells() | times | {"Speed-up": theirs.ms / ours.ms}


def growth(network: Network, folder: Path) -> dict[str, Any]:
    """The sizes of the files, and the time to fold. The check runs the model and the program."""
    model, cells = network.build(nl), network.cells()
    for name, check in ("Fold, ms", False), ("With its check, ms", True):
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            program = nl.fold(model, (network.steps, network.features), check=check)
            seconds.append(time.perf_counter() - start)
        cells[name] = 1e3 * min(seconds)
    program.save(folder / "model.h5")
    nl.export.to_c(program, folder / "model.c")
    return cells | {
        f".{end}, bytes": (folder / f"model.{end}").stat().st_size for end in ("h5", "c")
    }


if __name__ == "__main__":
    raise SystemExit(exit_status(main))
