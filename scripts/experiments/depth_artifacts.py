"""Train dk-cl and dk briefly at each depth, and score each in float and in int8.

The artifacts go into --out, for scripts/benchmarks/cortex_m4.py to count. After a stop, the same
command continues.
"""

import argparse
from functools import partial
from pathlib import Path

import reproduction

from nplayers import datasets, models
from nplayers.artifact import load
from nplayers.autograd import manual_seed
from nplayers.cli.arguments import positive
from nplayers.datasets import Dataset
from nplayers.folding import fold
from nplayers.quantization import quantize
from nplayers.reports import percent, publish, table
from nplayers.training import Settings, evaluate, run_experiment

# From this depth dk's signal vanishes and it learns nothing, so it is left untrained.
VANISHES = 16
CALIBRATION_IMAGES = 96


def train(preset: str, depth: int, path: Path, data: Dataset, args: argparse.Namespace) -> None:
    """Save the float artifact in `path`, in the form that a microcontroller takes."""
    if preset == "dk" and depth >= VANISHES:
        manual_seed(0)
        model = models.build(preset, normalize=datasets.channel_statistics(data), depth=depth)
        program = fold(model, data.sample_shape, check=data.images[:8], classes=data.classes)
    else:
        given = {"dataset": "cifar10", "data": args.data, "validation": 0, "max_steps": args.steps}
        settings = Settings.from_recipe(preset, options={"depth": depth}, epochs=1, **given)
        run_experiment(settings, path.with_suffix(""), resume=True, test=False)
        program = load(path.with_suffix("") / "model.h5")
    program.tuned_for("microcontroller").save(path)


def score(path: Path, data: Dataset, test: Dataset) -> list[str]:
    """Quantize an artifact into a file beside it. Gives both accuracies, and the layers' forms."""
    program = load(path)
    small = quantize(program, data)
    small.save(path.with_stem(f"{path.stem}-int8"))
    scores = (evaluate(each.compile(), test).metrics["accuracy"] for each in (program, small))
    layers = small.report["quantization"]["layers"]
    return [*map(percent, scores), ", ".join(f"{n} {form}" for form, n in layers.items() if n)]


def main() -> None:
    """Train, quantize, score and report."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = partial(parser.add_argument, type=positive, metavar="N")
    parser.add_argument("--out", type=Path, default="runs/depth", metavar="DIR", help="for results")
    parser.add_argument("--data", metavar="PATH", help="CIFAR-10, or else it is downloaded")
    add("--depths", nargs="+", default=[1, 2, 4, 8, 16, 32], help="of both networks")
    add("--steps", default=150, help="of training, at batch 64")
    add("--limit", default=2000, help="score the first N test images")
    args = parser.parse_args()
    data = datasets.load("cifar10", args.data, "train").subset(slice(CALIBRATION_IMAGES))
    test = datasets.load("cifar10", args.data, "test").subset(slice(args.limit))
    args.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for depth in args.depths:
        for preset in ("dk-cl", "dk"):
            path = args.out / f"{preset}-{depth}.h5"
            work = partial(train, preset, depth, path, data, args)
            reproduction.remembered(
                args.out / "trained" / f"{path.stem}.json", [], args.steps, work
            )
            work = partial(score, path, data, test)
            kept = reproduction.remembered(path.with_suffix(".json"), [path], len(test), work)
            rows.append([preset, str(depth), *kept])
    header = ["Network", "Depth", "Float", "int8", "Layers"]
    title = f"Accuracy in % of {len(test):,} test images, after {args.steps} steps:"
    publish(args.out / "accuracies", [title, table(header, rows)], {"rows": rows})


if __name__ == "__main__":
    reproduction.run(main)
