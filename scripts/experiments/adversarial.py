"""Rerun figure 8 of the tensor-neuron paper, with PGD and transfer attacks beside its FGSM.

Trains two tensor networks and three plain ones alike on MNIST, and attacks them at epsilon from 0
to 0.3. After a stop, the same command continues.
"""

import argparse
from dataclasses import asdict
from functools import partial

import reproduction

from nplayers import datasets
from nplayers.autograd.backend import resolve_device
from nplayers.cli.arguments import positive
from nplayers.plotting import optional_plots
from nplayers.reports import publish
from nplayers.robustness import AttackCurve, attack_curves
from nplayers.robustness import attack_report as report
from nplayers.training import load_checkpoint

NETWORKS = reproduction.mnist_networks("tcnn-37k", "tcnn-47k", "cnn-48k", "cnn-300k", "cnn-1200k")
EPOCHS = 4  # fewer than the recipe's, to fit in about an hour on two cores
EPSILONS = [0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3]
# Attacks transfer best between networks of a kind, so there is a source of each kind.
ATTACKS = [("fgsm", None), ("pgd", None), ("fgsm", "cnn-300k"), ("fgsm", "tcnn-37k")]


def attack_all(args: argparse.Namespace) -> report.Results:
    """Every curve, kept an attack at a time."""
    files = {name: args.out / name / "checkpoint.h5" for name in NETWORKS}
    device = resolve_device(args.device)
    models = {name: load_checkpoint(path).to(device) for name, path in files.items()}
    test = datasets.load("mnist", args.data, "test")

    def measure(attack: str, source: str | None, images: int) -> dict[str, object]:
        curves = attack_curves(
            {name: model for name, model in models.items() if name != source},
            test.subset(slice(images)),
            EPSILONS,
            attack,
            source=None if source is None else models[source],
            steps=args.steps,
            seed=args.seed,
            progress=True,
        )
        return {name: asdict(curve) for name, curve in curves.items()}

    results = {}
    for attack, source in ATTACKS:
        images = min(args.limit, args.pgd_limit) if attack == "pgd" else args.limit
        kept = reproduction.remembered(
            args.out / "scores" / f"{attack}-{source or 'white-box'}.json",
            files.values(),
            (EPSILONS, images, args.steps, args.seed),
            partial(measure, attack, source, images),
        )
        curves = {name: AttackCurve(**curve) for name, curve in kept.items()}
        results[report.title(attack, args.steps, source)] = curves
    return results


def main() -> None:
    """Train, attack and report."""
    parser = reproduction.make_parser(__doc__, NETWORKS, "runs/adversarial")
    for flag, default, meaning in [
        ("--limit", 10_000, "attack the first N test images"),
        ("--pgd-limit", 1_000, "and with PGD, the first N"),
        ("--steps", 20, "of PGD"),
    ]:
        text = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=text)
    args = parser.parse_args()
    runs = reproduction.train(args, NETWORKS, **reproduction.mnist_recipe(epochs=EPOCHS, crop=0))
    if args.only:
        return

    results = attack_all(args)
    paragraphs = [*reproduction.training_table(runs), *report.accuracy_tables(results)]
    curves = {title: {n: asdict(c) for n, c in part.items()} for title, part in results.items()}
    publish(
        args.out / "adversarial", paragraphs, {"runs": reproduction.outline(runs), "curves": curves}
    )
    with optional_plots():
        report.plot_curves(args.out / "adversarial.png", results)


if __name__ == "__main__":
    reproduction.run(main)
