"""What the experiments share: their flags, and work that is kept across stops."""

import argparse
import bisect
import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from nplayers.cli.arguments import add_device_argument, positive
from nplayers.cli.errors import exit_status
from nplayers.kernels import set_engine
from nplayers.models import PRESETS, Recipe, build
from nplayers.reports import percent, save_json, table
from nplayers.training import Settings, run_experiment

Networks = Mapping[str, tuple[str, dict[str, Any]]]
"""Each network's preset and options, by name."""


def make_parser(description: str | None, networks: Networks, out: str) -> argparse.ArgumentParser:
    """A parser with the flags of every reproduction."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=out, metavar="DIR", help=f"(default: {out})")
    parser.add_argument("--data", metavar="PATH", help="the data (default: downloaded to a cache)")
    parser.add_argument("--epochs", type=positive, metavar="N", help="for every network")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    parser.add_argument("--threads", type=positive, metavar="N", help="for training")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=list(networks),
        metavar="NAME",
        help=f"train just these, and stop: {', '.join(networks)}",
    )
    add_device_argument(parser)
    return parser


def mnist_networks(*names: str) -> Networks:
    """For names such as "tcnn-47k", that MNIST preset at the width nearest to 47,000 parameters."""

    def nearest(name: str) -> tuple[str, dict[str, Any]]:
        kind, thousands = name.removesuffix("k").split("-")
        preset, widths = f"{kind}-mnist", [step / 100 for step in range(10, 2500)]

        def excess(width: float) -> int:
            parameters = build(preset, width=width).parameters()
            return sum(parameter.data.size for parameter in parameters) - 1000 * int(thousands)

        above = bisect.bisect(widths, 0, lo=1, key=excess)
        return preset, {"width": min(widths[above - 1 : above + 1], key=lambda w: abs(excess(w)))}

    return {name: nearest(name) for name in names}


def mnist_recipe(**changes: Any) -> dict[str, Any]:
    """One recipe for the tensor and the plain networks alike, on all 60,000 images."""
    return asdict(PRESETS["tcnn-mnist"].recipe) | {"dataset": "mnist", "validation": 0} | changes


def train(
    args: argparse.Namespace,
    networks: Networks,
    rates: Mapping[str, float] | None = None,
    **recipe: Any,
) -> dict[str, Any]:
    """Train what is not yet trained, each in its folder under --out, and return the metrics.

    `rates` gives some networks a learning rate of their own.
    """
    if args.engine:
        set_engine(args.engine)
    recipe |= {"data": args.data, "seed": args.seed}
    if args.epochs is not None:
        recipe["epochs"] = args.epochs
    runs = {}
    for name in args.only or networks:
        preset, options = networks[name]
        own = {"lr": rates[name]} if rates and name in rates else {}
        settings = Settings.from_recipe(preset, options=options, **recipe | own)
        metrics = _read(args.out / name / "metrics.json")
        if metrics is None or metrics["settings"] | {"data": args.data} != settings.to_json():
            metrics = run_experiment(
                settings, args.out / name, resume=True, device=args.device, threads=args.threads
            )
        runs[name] = metrics
    return runs


def training_table(runs: Mapping[str, Any]) -> list[str]:
    """Paragraphs that say how each network was trained."""
    keys = [*(field.name for field in fields(Recipe)), "seed"]
    rows = [
        [name, f"{run['parameters']:,}", percent(run["test_accuracy"], 2)]
        + [str(run["settings"][key]) for key in keys]
        for name, run in runs.items()
    ]
    return [
        "The script runs no search. Each network was trained once, with these settings:",
        table(["Network", "Parameters", "Test accuracy (%)", *keys], rows),
    ]


def outline(runs: Mapping[str, Any]) -> dict[str, Any]:
    """The runs' metrics without their learning curves."""
    return {
        name: {key: value for key, value in run.items() if not isinstance(value, list)}
        for name, run in runs.items()
    }


def remembered(path: Path, files: Iterable[Path], options: Any, work: Callable[[], Any]) -> Any:
    """The JSON-ready result of `work`, kept in `path` until `files` or `options` change."""
    key = hashlib.sha256(repr(options).encode() + b"".join(map(Path.read_bytes, files))).hexdigest()
    kept = _read(path)
    if kept is None or kept["key"] != key:
        kept = {"key": key, "result": work()}
        save_json(path, kept)
    return kept["result"]


def run(main: Callable[[], None]) -> None:
    """Run a script, and tell of a stop or a mistake in one line."""
    sys.exit(exit_status(main, "stopped: run the same command to continue"))


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None
