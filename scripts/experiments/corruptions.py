"""Rerun table 2 and figure 5 of the ConformalLayers paper.

Trains its six networks on CIFAR-10, the ReSPro ones both as in the paper and with Rescale. It
adds the LeNets in int8, and scores all on the 19 corruptions of the test set. After a stop, the
same command continues.
"""

import argparse
from dataclasses import asdict
from functools import partial

import reproduction

from nplayers import datasets
from nplayers.artifact import Program, load
from nplayers.cli.arguments import positive
from nplayers.datasets import CIFAR10C, CORRUPTIONS
from nplayers.export import c_memory
from nplayers.kernels import engine
from nplayers.plotting import optional_plots
from nplayers.quantization import quantize
from nplayers.reports import percent, publish, table
from nplayers.robustness import CorruptionErrors, corruption_errors
from nplayers.robustness import corruption_report as report

NETWORKS: reproduction.Networks = {
    "base-relu": ("base-relu", {}),
    "base-respro": ("base-respro", {"rescale": False}),
    "base-respro-rescale": ("base-respro", {}),
    "lenet": ("lenet", {}),
    "lenet-cl": ("lenet-cl", {"rescale": False}),
    "lenet-cl-rescale": ("lenet-cl", {}),
    "lenet-binary": ("lenet-binary", {}),
    "lenet-masked": ("lenet-masked", {}),
}
# Each of these is also scored in int8, as NAME-int8.
QUANTIZED = ("lenet", "lenet-cl", "lenet-cl-rescale")
# All train alike but for the learning rate, which is the preset's unless one of these did better
# on the validation split. Without Rescale the logits start tiny, and need a far higher rate.
RECIPE = {"optimizer": "adam", "schedule": "constant", "weight_decay": 0.0, "validation": 0.2}
RATES = {"base-respro": 0.1, "lenet-cl": 0.01, "lenet": 0.002}
# The paper's table 2: under each baseline, a network's mCE and relative mCE in per cent.
PUBLISHED = {
    "base-relu": {
        "base-relu": (100.00, 100.00),
        "base-respro": (136.04, 27.53),
        "lenet": (97.41, 67.17),
        "lenet-cl": (112.74, 35.77),
        "lenet-binary": (189.14, 1.03),
        "lenet-masked": (149.99, 31.37),
    },
    "lenet": {
        "base-relu": (102.89, 186.27),
        "base-respro": (139.70, 36.68),
        "lenet": (100.00, 100.00),
        "lenet-cl": (115.70, 46.54),
        "lenet-binary": (194.39, 0.32),
        "lenet-masked": (153.97, 32.38),
    },
}


def artifacts(args: argparse.Namespace) -> dict[str, Program]:
    """The trained networks, and the quantized ones, which are calibrated on training images."""
    programs = {name: load(args.out / name / "model.h5", args.device) for name in NETWORKS}
    train = datasets.load("cifar10", args.data, "train")
    return programs | {f"{n}-int8": quantize(programs[n].to("cpu"), train) for n in QUANTIZED}


def score(args: argparse.Namespace, programs: dict[str, Program]) -> report.Results:
    """Every network's errors, kept a corruption at a time."""
    files = [args.out / name / "model.h5" for name in NETWORKS]
    with engine.training(quiet=True) as fastest:
        if fastest == "c":
            programs = {n: p.compile() if p.device == "cpu" else p for n, p in programs.items()}
    test = datasets.load("cifar10", args.data, "test").subset(slice(args.limit))
    official = CIFAR10C(args.official) if args.official else None
    results: dict[str, CorruptionErrors] = {}

    def measure(corruption: str) -> dict[str, object]:
        found = corruption_errors(
            programs,
            test,
            [corruption],
            official=official,
            seed=args.seed,
            clean_errors={name: errors.clean for name, errors in results.items()},
            progress=True,
        )
        return {name: asdict(errors) for name, errors in found.items()}

    for corruption in official.corruptions if official else CORRUPTIONS:
        path = args.out / "scores" / f"{corruption}.json"
        options = args.seed, len(test), args.official, list(programs)
        part = reproduction.remembered(path, files, options, partial(measure, corruption))
        for name, errors in part.items():
            results.setdefault(name, CorruptionErrors(**errors)).corrupted.update(
                errors["corrupted"]
            )
    return results


def compression_table(programs: dict[str, Program]) -> list[str]:
    """Paragraphs with each network's size, and the forms that a quantized one's layers took."""
    rows = []
    for name, program in programs.items():
        layers = program.report.get("quantization", {}).get("layers", {})
        forms = ", ".join(f"{count} {form}" for form, count in layers.items() if count)
        rows.append([name, f"{c_memory(program)[0]:,}", forms or "float"])
    return ["The networks in C:", table(["Network", "Bytes of weights", "Layers"], rows)]


def beside_the_paper(results: report.Results, baseline: str) -> list[str]:
    """Half of table 2: our scores against one baseline, and the published ones."""
    base = results[baseline]
    rows = []
    for name, errors in results.items():
        mce, relative = (f"{x:.1f}" if x else "" for x in PUBLISHED[baseline].get(name, (0, 0)))
        ours = [percent(x) for x in (errors.clean, errors.mean, errors.mce(base))]
        rows.append([name, *ours, mce, percent(errors.relative_mce(base)), relative])
    header = ["Network", "Clean error", "Mean error", "mCE", "Paper's", "Relative mCE", "Paper's"]
    paragraphs = [f"Against {baseline}, over {len(base.corrupted)} corruptions, in %:"]
    paragraphs.append(table(header, rows))
    harmless = base.harmless()
    if harmless and (rest := [c for c in base.corrupted if c not in harmless]):
        paragraphs.append(
            f"{baseline} does not degrade under {', '.join(harmless)}; without these:"
        )
        paragraphs += report.score_tables({n: e.select(rest) for n, e in results.items()}, baseline)
    return paragraphs


def main() -> None:
    """Train, score and report."""
    parser = reproduction.make_parser(__doc__, NETWORKS, "runs/corruptions")
    parser.add_argument("--limit", type=positive, metavar="N", help="score the first N test images")
    parser.add_argument(
        "--official", metavar="PATH", help="CIFAR-10-C, instead of generated images"
    )
    args = parser.parse_args()
    runs = reproduction.train(args, NETWORKS, RATES, dataset="cifar10", **RECIPE)
    if args.only:
        return

    programs = artifacts(args)
    results = score(args, programs)
    # As in figure 5, a network is compared with the ReLU network of its own depth.
    families = {
        baseline: {n: e for n, e in results.items() if n.startswith(baseline.split("-")[0])}
        for baseline in PUBLISHED
    }
    paragraphs = [report.provenance(results), *reproduction.training_table(runs)]
    paragraphs += compression_table(programs)
    for baseline in PUBLISHED:
        paragraphs += beside_the_paper(results, baseline)
    for baseline, family in families.items():
        paragraphs += report.corruption_table(family, baseline)
    measured = {baseline: report.summary(results, baseline) for baseline in PUBLISHED}
    data = {"runs": reproduction.outline(runs), "measured": measured, "published": PUBLISHED}
    publish(args.out / "corruptions", paragraphs, data)
    with optional_plots():
        report.plot_errors(args.out / "corruptions.png", *families.values())


if __name__ == "__main__":
    reproduction.run(main)
