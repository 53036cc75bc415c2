"""Score cnn-1d on sets of the UCR, UEA and Monash archives, beside ridge regression.

Each set is trained on with the preset's own recipe, once a seed, and its test file is scored.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import nplayers as nl
from nplayers.cli.errors import exit_status
from nplayers.datasets import Dataset
from nplayers.reports import table
from nplayers.training import Settings, run_experiment

PENALTIES = np.logspace(-8, 4, 25)


def main() -> None:
    """Print a table with a row for each set and model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="X_TRAIN.ts", help="with X_TEST beside each")
    parser.add_argument("--model", default="cnn-1d", choices=("cnn-1d", "mlp"))
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="(default: 3)")
    args = parser.parse_args()
    rows = []
    for file in args.files:
        train, test = (nl.datasets.load("table", file, split) for split in ("train", "test"))
        name = Path(file).stem.removesuffix("_TRAIN")
        for seed in range(args.seeds):
            start = time.perf_counter()
            outputs = trained(args.model, file, seed)(test.images)
            seconds = f"{time.perf_counter() - start:.0f}"
            rows.append((name, f"{args.model}, seed {seed}", *scores(outputs, test), seconds))
        rows.append((name, "ridge", *scores(ridge(train, test), test), ""))
    print(table(("Set", "Model", "Test score", "Right, by class", "Seconds"), rows))


def trained(model: str, file: str, seed: int) -> nl.Program:
    """The artifact that `nplayers train` makes with no other flag."""
    with tempfile.TemporaryDirectory() as out:
        settings = Settings.from_recipe(model, data=file, seed=seed)
        run_experiment(settings, out, test=False, progress=False)
        return nl.load(Path(out) / "model.h5")


def ridge(train: Dataset, test: Dataset) -> NDArray[np.float64]:
    """Ridge regression's outputs, with the penalty of the least leave-one-out error."""
    inputs, unseen = (d.images.reshape(len(d), -1).astype(np.float64) for d in (train, test))
    is_regression = train.task == "regression"
    targets = train.labels if is_regression else np.eye(len(train.classes))[train.labels]
    mean, std, offset = inputs.mean(0), inputs.std(0) + 1e-12, targets.mean(0)
    u, singular, vt = np.linalg.svd((inputs - mean) / std, full_matrices=False)
    projected = u.T @ (targets - offset)

    def left_out_error(penalty: float) -> float:
        kept = singular**2 / (singular**2 + penalty)
        leverage = u**2 @ kept + 1 / len(inputs)
        residuals = targets - offset - (u * kept) @ projected
        return float(np.mean((residuals / (1 - leverage[:, None])) ** 2))

    penalty = min(PENALTIES, key=left_out_error)
    weights = (vt.T * (singular / (singular**2 + penalty))) @ projected
    return np.asarray((unseen - mean) / std @ weights + offset)


def scores(outputs: NDArray[np.float64], test: Dataset) -> tuple[str, str]:
    """The RMSE, or the accuracy and how many of each class are right."""
    if test.task == "regression":
        return f"RMSE {np.sqrt(np.mean((outputs - test.labels) ** 2)):.2f}", ""
    right = outputs.argmax(axis=1) == test.labels
    groups = [right[test.labels == label] for label in range(len(test.classes))]
    return f"{right.mean():.1%}", ", ".join(f"{group.sum()}/{len(group)}" for group in groups)


if __name__ == "__main__":
    raise SystemExit(exit_status(main))
