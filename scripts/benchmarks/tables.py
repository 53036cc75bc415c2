"""`nplayers train` on raw tables, beside scikit-learn's HistGradientBoosting at its defaults.

The error is 1 - AUC for classes and the RMSE for values, on the test rows, averaged over seeds.
The trees train on the same rows as the network, and are told which columns are categories. The
last ratio is against trees that also train on the network's validation rows.
"""

import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from benchmarking.report import Report, make_parser

import nplayers as nl
from nplayers.cli.errors import exit_status
from nplayers.datasets import Dataset
from nplayers.extras import require
from nplayers.training import Settings, run_experiment
from nplayers.training.preparation import prepare
from nplayers.training.run_folder import ARTIFACT

# Each file's target and task. Without a header, a column goes by its number.
TABLES = {
    "adult-train.csv": ("15", "classification"),
    "diamonds.csv": ("price", "regression"),
    "german-credit.csv": ("21", "classification"),
    "mpg.csv": ("mpg", "regression"),
    "penguins.csv": ("sex", "classification"),
}


def main() -> None:
    """Compare the two on each table."""
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path, help=f"holds {', '.join(TABLES)}")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    report, ratios = Report(args.out, "tables"), []
    report.table("Errors beside HistGradientBoosting")
    for name in args.tables:
        runs = [compare(args.folder / name, *TABLES[name], seed) for seed in args.seeds]
        mean = {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
        ratios.append(mean["error"] / mean["trees"])
        cells = {
            "Table": name,
            "Training rows": mean["rows"],
            "mlp": mean["error"],
            "Trees": mean["trees"],
            "Ratio": ratios[-1],
            "mlp, s": mean["seconds"],
            "Trees, s": mean["tree_seconds"],
            "C file, kB": mean["c_bytes"] / 1000,
            "Ratio to trees with more rows": mean["error"] / mean["trees_with_validation"],
        }
        report.row(cells, runs=runs)
    overall = statistics.geometric_mean(ratios)
    report.note(f"The ratios' geometric mean is {overall:.3f}, and the largest {max(ratios):.3f}.")


def compare(path: Path, target: str, task: str, seed: int) -> dict[str, float]:
    """One run of the command, and trees on its splits."""
    options = {"target": [target], "task": task}
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        settings = Settings.from_recipe(data=str(path), data_options=options, seed=seed)
        metrics = run_experiment(settings, scratch, progress=False)
        program, run = nl.load(Path(scratch, ARTIFACT)), prepare(settings, test=True)
        nl.export.to_c(program, source := Path(scratch, "net.c"))
        c_bytes = source.stat().st_size
    assert run.validation is not None
    assert run.test is not None
    outputs, began = program(run.test.images), time.perf_counter()
    theirs = trees([run.train], run.test, seed)
    return {
        "tree_seconds": time.perf_counter() - began,
        "seconds": metrics["total_seconds"],
        "rows": len(run.train),
        "error": error(run.test, outputs if task == "regression" else np.diff(outputs)),
        "trees": theirs,
        "trees_with_validation": trees([run.train, run.validation], run.test, seed),
        "c_bytes": c_bytes,
    }


def trees(parts: list[Dataset], test: Dataset, seed: int) -> float:
    """The test error of HistGradientBoosting that is trained on the `parts`."""
    ensemble, is_regression = require("sklearn.ensemble", "sklearn"), test.task == "regression"
    kind = getattr(
        ensemble, f"HistGradientBoosting{'Regressor' if is_regression else 'Classifier'}"
    )
    categories = (test.preprocessing or {})["table"]["categories"]
    model = kind(categorical_features=[each is not None for each in categories], random_state=seed)
    model.fit(
        np.concatenate([part.images for part in parts]),
        np.concatenate([part.labels.ravel() for part in parts]),
    )
    return error(test, (model.predict if is_regression else model.decision_function)(test.images))


def error(test: Dataset, scores: Any) -> float:
    """The RMSE of predicted values, or 1 - AUC of scores for the second of two classes."""
    metrics = require("sklearn.metrics", "sklearn")
    if test.task == "regression":
        return float(metrics.root_mean_squared_error(test.labels.ravel(), scores.ravel()))
    return 1 - float(metrics.roc_auc_score(test.labels, scores.ravel()))


if __name__ == "__main__":
    raise SystemExit(exit_status(main))
