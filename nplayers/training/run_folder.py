"""A run's folder and its reports: metrics.json, the curves, and the first and last lines."""

import importlib.util
import json
import statistics
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nplayers.files import check_replaceable, printable
from nplayers.options import DATA_OPTIONS
from nplayers.reports import next_line, save_text

from .metrics.scores import (
    Scores,
    beside_baseline,
    finite,
    formatted,
    is_unbalanced,
    metric_name,
    worded,
    worded_interval,
)
from .objective import TASKS
from .report import History

ARTIFACT, CHECKPOINT = "model.h5", "checkpoint.h5"
METRICS, CURVES = "metrics.json", "curves.png"


def check_folder(out: Path, resume: bool) -> None:
    """Refuse a folder that holds a run which is not to be resumed, or other files of its names."""
    found = [name for name in (CHECKPOINT, ARTIFACT, METRICS, CURVES) if (out / name).exists()]
    if not found:
        return
    if CHECKPOINT not in found:
        raise FileExistsError(f"{out} holds {found[0]} but no {CHECKPOINT}: choose another --out")
    if not resume:
        raise FileExistsError(f"{out} already holds a run: add --resume, or choose another --out")
    check_replaceable(out / ARTIFACT, "artifact")
    check_replaceable(out / METRICS, "metrics")
    check_replaceable(out / CURVES, "plot")


def remove_reports(out: Path) -> None:
    """Until the new ones are written, old reports would pass for a new artifact's."""
    for name in (METRICS, CURVES):
        (out / name).unlink(missing_ok=True)


def score_metrics(scores: Scores | None, task: str) -> dict[str, Any]:
    """The test set's figures. The task's main one and the accuracy are there even if null."""
    figures = dict.fromkeys(["accuracy", TASKS[task].metric, "loss"])
    if scores is not None:
        figures |= scores.metrics | {"loss": scores.loss}
    interval = None if scores is None else list(map(finite, scores.interval))
    return {f"test_{k}": finite(v) for k, v in figures.items()} | {"test_interval": interval}


def training_metrics(history: History, task: str) -> dict[str, Any]:
    """The figures of the epoch whose weights were kept, and the length of the training."""
    names = (f"validation_{key}" for key in ("accuracy", TASKS[task].metric, "loss"))
    return {name: getattr(history.kept, name, None) for name in names} | {
        "engine": history.engine,
        "replayed_steps": history.replayed_steps,
        "epochs": len(history.epochs),
        "best_epoch": history.best_epoch,
        "steps": len(history.step_losses),
        "training_seconds": round(history.seconds, 2),
    }


def save_reports(metrics: dict[str, Any], history: History, out: Path) -> None:
    """Add the history to `metrics`, and write them and the learning curves into `out`."""
    metrics["history"] = [asdict(epoch) for epoch in history.epochs]
    metrics["step_losses"] = [float(f"{loss:.5g}") for loss in history.step_losses]
    save_metrics(metrics, out)
    if importlib.util.find_spec("matplotlib"):
        history.plot(out / CURVES, "test" if metrics["validated_on_test"] else "validation")


def save_metrics(metrics: Mapping[str, Any], out: Path) -> None:
    """Write metrics.json into `out`."""
    # A line for each key: indenting would give each of thousands of losses its own.
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in metrics.items()]
    save_text(out / METRICS, "{\n" + ",\n".join(lines) + "\n}", "metrics")


def introduction(facts: Mapping[str, Any]) -> str:
    """The line before training."""
    watched = "the TEST set's " if facts["validated_on_test"] else ""
    return printable(
        f"{facts['model']} ({facts['parameters']:,} parameters) on {facts['dataset']}"
        f"{' (generated)' if facts['generated_data'] else ''}: {facts['train_samples']:,} samples "
        f"to train on, {watched}{facts['validation_samples']:,} to validate on; "
        f"device {facts['device']}, ranks {facts['ranks']}, threads {facts['threads']}"
    )


def conclusion(metrics: Mapping[str, Any], out: Path, data: str | None) -> str:
    """The score, and then the `last_lines`."""
    scores = [*([_folds_line(metrics)] if metrics["cv"] else []), _score_line(metrics)]
    return "\n".join([*map(printable, scores), *last_lines(metrics, out, data)])


def last_lines(metrics: Mapping[str, Any], out: Path, data: str | None) -> list[str]:
    """The file and the time, and a command to go on with."""
    artifact, size = out / ARTIFACT, metrics["artifact_bytes"]
    written = f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
    times = (_duration(metrics[key]) for key in ("training_seconds", "total_seconds"))
    lines = [
        "saved {} ({}); training took {}, and this whole run {}".format(artifact, written, *times),
        next_line(_next_command(metrics, artifact, data)),
    ]
    return list(map(printable, lines))


def _folds_line(metrics: Mapping[str, Any]) -> str:
    key, scores = TASKS[metrics["task"]].metric, [each or 0.0 for each in metrics["cv"]]
    spread = formatted(key, statistics.stdev(scores))
    mean = worded(key, statistics.fmean(scores))
    return f"cross-validation: mean {mean} over {len(scores)} folds, standard deviation {spread}"


def _score_line(metrics: Mapping[str, Any]) -> str:
    main = TASKS[metrics["task"]].metric
    if not metrics["test_samples"]:
        line = "the artifact was not scored, for want of a test set"
        if (validated := metrics[f"validation_{main}"]) is None:
            return line
        beside = beside_baseline(main, validated, metrics["validation_baseline"])
        return f"{line}; validation {worded(main, validated)}; {beside}"
    keys = [main, "auc", "mae", "r2", "macro_f1"]
    if is_unbalanced(metrics.get("test_majority_share", 0), metrics["outputs"]):
        keys.append("balanced_accuracy")
    figures = [worded(k, v) for k in keys if (v := metrics.get(f"test_{k}")) is not None]
    kind = "generated samples" if metrics["generated_data"] else "samples"
    caveat = " (optimistic: training watched them)" if metrics["validated_on_test"] else ""
    first, *others = figures or [f"{metric_name(main)} undefined"]
    interval = worded_interval(main, metrics["test_interval"])
    head = f"test {first} on {metrics['test_samples']:,} {kind}{caveat}{interval}"
    line = ", ".join([head, *others])
    line += f"; {beside_baseline(main, metrics[f'test_{main}'], metrics['baseline'])}"
    if (flattered := metrics.get("test_with_copies")) is None:
        return line
    return f"{line}; with the copies of training samples, {formatted(main, flattered)}"


def _next_command(metrics: Mapping[str, Any], artifact: Path, data: str | None) -> list[str]:
    if not metrics["test_samples"]:
        return ["inspect", str(artifact)]
    settings = metrics["settings"]
    words = ["evaluate", str(artifact), "--dataset", settings["dataset"]]
    words += [] if data is None else ["--data", data]
    for name, option in DATA_OPTIONS.items():
        if option.of_file:
            words += option.words(name, settings["data_options"].get(name))
    return words


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
