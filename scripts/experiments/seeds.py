"""The mean and the standard deviation, over seeds, of the presets' test accuracies.

Trains the small CIFAR-10 presets, each with its own recipe, and the tensor and plain networks of
the MNIST comparison, all with one. After a stop, the same command continues.
"""

import argparse
import statistics
from collections.abc import Mapping
from typing import Any

import efficiency
import reproduction

from nplayers.cli.arguments import positive
from nplayers.reports import percent, publish, table

PRESETS = "base-respro base-relu lenet-cl lenet lenet-binary lenet-masked tcnn-mini"
GROUPS: list[tuple[reproduction.Networks, dict[str, Any]]] = [
    ({name: (name, {}) for name in PRESETS.split()}, {}),
    (efficiency.NETWORKS, reproduction.mnist_recipe()),
]
NETWORKS = {name: network for networks, _ in GROUPS for name, network in networks.items()}


def main() -> None:
    """Train every network with each seed in turn, and tabulate."""
    parser = reproduction.make_parser(__doc__, NETWORKS, "runs/seeds")
    parser.add_argument(
        "--seeds", type=positive, default=3, metavar="N", help="from --seed on (default: 3)"
    )
    args = parser.parse_args()
    runs: dict[str, list[Any]] = {name: [] for name in args.only or NETWORKS}
    for seed in range(args.seed, args.seed + args.seeds):
        own = {"seed": seed, "out": args.out / f"seed-{seed}", "only": None}
        for networks, recipe in GROUPS:
            chosen = {name: network for name, network in networks.items() if name in runs}
            trained = reproduction.train(argparse.Namespace(**vars(args) | own), chosen, **recipe)
            for name, metrics in reproduction.outline(trained).items():
                runs[name].append(metrics)
    header = ["Network", "Data", "Parameters", "Mean (%)", "Standard deviation", "Each seed"]
    rows = [row(name, seeds) for name, seeds in runs.items()]
    publish(args.out / "seeds", [table(header, rows)], runs)


def row(name: str, seeds: list[Mapping[str, Any]]) -> list[str]:
    """One network's figures. The deviation is the sample's, with n − 1."""
    scores = [metrics["test_accuracy"] for metrics in seeds]
    spread = statistics.stdev(scores) if len(scores) > 1 else None
    figures = [percent(each, 2) for each in (statistics.mean(scores), spread)]
    each = ", ".join(percent(score, 2) for score in scores)
    return [name, seeds[0]["dataset"], f"{seeds[0]['parameters']:,}", *figures, each]


if __name__ == "__main__":
    reproduction.run(main)
