"""Figure 4 of the ConformalLayers paper: inference time, memory and energy against depth.

Folded dk-cl runs beside the same dk-cl unfolded in PyTorch, and beside the ReLU network dk in
PyTorch and ONNX Runtime. The networks are untrained. Run it on an idle machine.
"""

import argparse
import dataclasses
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarking import onnx_peer
from benchmarking.energy import WORLD_CARBON_INTENSITY, EnergyMeter
from benchmarking.presets import build_preset, random_images, relative_error
from benchmarking.report import Report, make_parser
from benchmarking.timing import MEMORY_NOTE, Measurement, Sides, add_timing_arguments
from benchmarking.workloads import ArtifactInference, OnnxInference, TorchInference, Workload

from nplayers.cli.arguments import positive
from nplayers.cli.errors import exit_status
from nplayers.folding import fold
from nplayers.plotting import figure
from nplayers.robustness import welch

FOLDED, UNFOLDED = "dk-cl folded", "dk-cl in PyTorch"
SIGNIFICANCE = 0.05

Curve = dict[int, dict[str, Measurement]]
"""Each side's measurement at each depth."""


def main() -> None:
    """Measure every depth at every batch size, then report and plot."""
    args = parse_arguments()
    meter = None if args.no_energy else EnergyMeter(args.carbon_intensity)
    report = Report(args.out, "depth", args.device)
    curves: dict[int, Curve] = {}
    with tempfile.TemporaryDirectory() as folder, Sides(args.rounds, args.seconds, meter) as sides:
        artifacts = {depth: Path(folder, f"{depth}.h5") for depth in sorted(args.depths)}
        for batch_size in args.batch_sizes:
            report.table(f"Milliseconds for a batch of {batch_size}")
            curve = curves[batch_size] = {}
            for depth, path in artifacts.items():
                curve[depth] = sides.compare(workloads(depth, path, batch_size, args))
                report_time(report, depth, curve[depth])
            report_wins(report, curve, "time", lambda side: side.seconds)
            report_costs(report, curve, batch_size, meter)
            if 8 in artifacts and (deepest := max(artifacts)) > 8:
                # The table's rows were timed minutes apart, so these two take turns afresh.
                ends = {str(d): folded(artifacts[d], batch_size, args) for d in (8, deepest)}
                low, high = (side.ms for side in sides.compare(ends).values())
                report.note(f"Folded, depth {deepest} takes {high / low:.2f} of depth 8's time.")
    report.note("Each model is folded once, with the defaults, which plan for a batch of 64.")
    report.note(MEMORY_NOTE)
    plot(report.path.with_suffix(".png"), curves, meter)


def parse_arguments() -> argparse.Namespace:
    """The script's flags."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--depths", type=positive, nargs="+", default=[1, 2, 3, 4, 6, 8, 16, 32, 64], help="of dk")
    add("--batch-sizes", type=positive, nargs="+", default=[64, 1], help="a curve for each")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda leaves ONNX Runtime out")
    add("--compiled", action="store_true", help="run the folded model through compile()")
    add("--no-energy", action="store_true", help="leave out energy and CO2, which need CodeCarbon")
    add("--carbon-intensity", type=float, default=WORLD_CARBON_INTENSITY, help="g of CO2 for a kWh")
    add_timing_arguments(parser, rounds=5, seconds=0.15)
    return parser.parse_args()


def folded(path: Path, batch_size: int, args: argparse.Namespace) -> ArtifactInference:
    """The artifact at `path`, on random images."""
    inputs = random_images(batch_size, (3, 32, 32))
    return ArtifactInference(path=path, inputs=inputs, device=args.device, compiled=args.compiled)


def workloads(
    depth: int, path: Path, batch_size: int, args: argparse.Namespace
) -> dict[str, Workload]:
    """The sides at one depth. The model is folded into `path` once, for all batch sizes."""
    (model, shape), device = build_preset(f"dk-cl:depth={depth}"), args.device
    if not path.exists():
        fold(model.to(device), shape).save(path)
    sides = {FOLDED: folded(path, batch_size, args)}
    if args.compiled:
        sides["the fold uncompiled"] = dataclasses.replace(sides[FOLDED], compiled=False)
    inputs, twin = sides[FOLDED].inputs, onnx_peer.relu_twin(model)
    for name, net in ((UNFOLDED, model), ("dk in PyTorch", twin)):
        sides[name] = TorchInference(
            config=net.config(), state=net.state_dict(), inputs=inputs, device=device
        )
    if device == "cpu":
        graph = onnx_peer.build(twin, inputs.shape)
        sides["dk in ONNX Runtime"] = OnnxInference(graph=graph, inputs=inputs)
    return sides


def report_time(report: Report, depth: int, sides: dict[str, Measurement]) -> None:
    """Add one depth's row to the table of times."""
    ours, (peer_name, peer) = sides[FOLDED], list(sides.items())[-1]
    report.row(
        {"Depth": depth}
        | {name: side.ms for name, side in sides.items()}
        | {
            f"Speed over {peer_name}": peer.ms / ours.ms,
            "p": welch(ours.seconds, peer.seconds).pvalue,
            "Error against unfolded": relative_error(ours.result, sides[UNFOLDED].result),
        },
        seconds={name: side.seconds for name, side in sides.items()},
    )


def report_costs(report: Report, curve: Curve, batch_size: int, meter: EnergyMeter | None) -> None:
    """Add the tables of memory and, with a meter, of energy and CO₂."""
    costs: dict[str, Callable[[Measurement], float]] = {"Peak megabytes": lambda side: side.mb}
    if meter:
        costs["Joules"] = lambda side: statistics.median(side.joules)
        costs["Micrograms of CO₂"] = co2_micrograms
    for title, cost in costs.items():
        report.table(f"{title} for a batch of {batch_size}")
        for depth, sides in curve.items():
            report.row({"Depth": depth} | {name: cost(side) for name, side in sides.items()})
    if meter:
        report.note(meter.method())
        report_wins(report, curve, "energy and CO₂", lambda side: side.co2_grams)


def co2_micrograms(side: Measurement) -> float:
    """A side's median over the rounds."""
    return 1e6 * statistics.median(side.co2_grams)


def report_wins(
    report: Report, curve: Curve, quantity: str, samples: Callable[[Measurement], list[float]]
) -> None:
    """Note from which depth folding beats each peer in `quantity`."""
    verdicts = []
    for peer in list(curve[min(curve)])[1:]:
        pairs = {d: (samples(sides[FOLDED]), samples(sides[peer])) for d, sides in curve.items()}
        depth = winning_depth(pairs)
        verdicts.append(f"{peer}, " + (f"from depth {depth}" if depth else "not at the last depth"))
    report.note(
        f"In {quantity}, folding wins against {'; '.join(verdicts)} "
        f"(Welch's t-test over the rounds, p ≤ {SIGNIFICANCE})."
    )


def winning_depth(pairs: dict[int, tuple[list[float], list[float]]]) -> int | None:
    """The depth from which, at every depth measured, the first sample is significantly lower."""
    winning = None
    for depth in sorted(pairs, reverse=True):
        test = welch(*pairs[depth])
        if test.statistic >= 0 or test.pvalue > SIGNIFICANCE:
            break
        winning = depth
    return winning


def plot(path: Path, curves: dict[int, Curve], meter: EnergyMeter | None) -> None:
    """A panel for each batch size's time, and for the largest's memory and CO₂."""
    panels: list[tuple[str, int, Callable[[Measurement], float]]]
    panels = [("Time (ms)", batch_size, lambda side: side.ms) for batch_size in curves]
    if any(side.mb > 0 for sides in curves[max(curves)].values() for side in sides.values()):
        panels.append(("Peak memory (MB)", max(curves), lambda side: side.mb))  # Only on Linux.
    if meter:
        panels.append((f"CO₂ (µg, {meter.basis})", max(curves), co2_micrograms))
    rows = 2 if len(panels) == 4 else 1
    grid = {"nrows": rows, "ncols": len(panels) // rows, "figsize": (9, 0.4 + 3 * rows)}
    with figure(path, squeeze=False, **grid) as (fig, axes):
        for ax, (title, batch_size, value) in zip(axes.flat, panels, strict=True):
            draw(ax, curves[batch_size], value)
            ax.set_title(f"{title}, batch {batch_size}")
        fig.legend(*axes.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)


def draw(ax: Any, curve: Curve, value: Callable[[Measurement], float]) -> None:
    """One line for each side, against depth, on logarithmic axes."""
    for name in curve[min(curve)]:
        values = [value(sides[name]) for sides in curve.values()]
        ax.plot(list(curve), values, "o-", label=name, linewidth=2.4 if name == FOLDED else 1.3)
    ax.set_xscale("log", base=2)
    ax.set(yscale="log", xlabel="Depth")
    ax.yaxis.get_major_locator().set_params(subs=(1, 3))
    ax.minorticks_off()
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:,g}")


if __name__ == "__main__":
    raise SystemExit(exit_status(main))
