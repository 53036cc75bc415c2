"""What a whole run reports: its metrics, its curves, and its first and last lines."""

import importlib.util
import json
import math
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nplayers.files import printable
from nplayers.reports import save_text

from .history import History
from .metrics import Scores, beside_baseline, metric_name, worded
from .objective import TASKS

METRICS, CURVES = "metrics.json", "curves.png"
# Where the balanced accuracy is worth a mention: the largest class over an even share.
_UNBALANCED = 1.2
# The readers' options that describe the files, and that an artifact therefore does not supply.
_FILE_OPTIONS = ("encoding", "sheet", "decimal")


def score_metrics(scores: Scores | None, task: str) -> dict[str, Any]:
    """The test set's figures. The task's main one and the accuracy are there even if null."""
    figures = dict.fromkeys(["accuracy", TASKS[task].metric, "loss"])
    if scores is not None:
        figures |= scores.metrics | {"loss": scores.loss}
    return {f"test_{key}": finite(value) for key, value in figures.items()}


def training_metrics(history: History, task: str) -> dict[str, Any]:
    """The figures of the epoch whose weights were kept, and the length of the training."""
    names = (f"validation_{key}" for key in ("accuracy", TASKS[task].metric, "loss"))
    return {name: getattr(history.kept, name, None) for name in names} | {
        "engine": history.engine,
        "epochs": len(history.epochs),
        "best_epoch": history.best_epoch,
        "steps": len(history.step_losses),
        "training_seconds": round(history.seconds, 2),
    }


def save_reports(metrics: dict[str, Any], history: History, out: Path) -> None:
    """Add the history to `metrics`, and write them and the learning curves into `out`."""
    metrics["history"] = [asdict(epoch) for epoch in history.epochs]
    metrics["step_losses"] = [float(f"{loss:.5g}") for loss in history.step_losses]
    # A line for each key: indenting would give each of thousands of losses its own.
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in metrics.items()]
    save_text(out / METRICS, "{\n" + ",\n".join(lines) + "\n}", "metrics")
    if importlib.util.find_spec("matplotlib"):
        history.plot(out / CURVES, "test" if metrics["validated_on_test"] else "validation")


def finite(value: float | None) -> float | None:
    """`value`, or None for what JSON cannot hold."""
    return value if value is not None and math.isfinite(value) else None


def is_unbalanced(majority_share: float, classes: int) -> bool:
    """Whether the accuracy alone could mislead."""
    return majority_share * classes > _UNBALANCED


def introduction(facts: Mapping[str, Any]) -> str:
    """The line before training."""
    watched = "the TEST set's " if facts["validated_on_test"] else ""
    return printable(
        f"{facts['model']} ({facts['parameters']:,} parameters) on {facts['dataset']}"
        f"{' (generated)' if facts['generated_data'] else ''}: {facts['train_samples']:,} samples "
        f"to train on, {watched}{facts['validation_samples']:,} to validate on; "
        f"device {facts['device']}, ranks {facts['ranks']}, threads {facts['threads']}"
    )


def conclusion(metrics: Mapping[str, Any], artifact: Path, data: str | None) -> str:
    """The last lines: the score, the file and the time, and a command to go on with."""
    size = metrics["artifact_bytes"]
    written = f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
    times = (_duration(metrics[key]) for key in ("training_seconds", "total_seconds"))
    lines = [
        _score_line(metrics),
        "saved {} ({}); training took {}, and this whole run {}".format(artifact, written, *times),
        f"next: {shlex.join(['nplayers', *_next_command(metrics, artifact, data)])}",
    ]
    return "\n".join(map(printable, lines))


def _score_line(metrics: Mapping[str, Any]) -> str:
    main = TASKS[metrics["task"]].metric
    if not metrics["test_samples"]:
        line = "the artifact was not scored, for want of a test set"
        if (validated := metrics[f"validation_{main}"]) is None:
            return line
        beside = beside_baseline(main, validated, metrics["validation_baseline"])
        return f"{line}; validation {worded(main, validated)}; {beside}"
    keys = [main, "mae", "r2", "macro_f1"]
    if is_unbalanced(metrics.get("test_majority_share", 0), metrics["outputs"]):
        keys.append("balanced_accuracy")
    figures = [worded(k, v) for k in keys if (v := metrics.get(f"test_{k}")) is not None]
    kind = "generated samples" if metrics["generated_data"] else "samples"
    caveat = " (optimistic: training watched them)" if metrics["validated_on_test"] else ""
    first, *others = figures or [f"{metric_name(main)} undefined"]
    line = ", ".join([f"test {first} on {metrics['test_samples']:,} {kind}{caveat}", *others])
    return f"{line}; {beside_baseline(main, metrics[f'test_{main}'], metrics['baseline'])}"


def _next_command(metrics: Mapping[str, Any], artifact: Path, data: str | None) -> list[str]:
    if not metrics["test_samples"]:
        return ["inspect", str(artifact)]
    settings = metrics["settings"]
    options = {"dataset": settings["dataset"], "data": data}
    options |= {key: settings["data_options"].get(key) for key in _FILE_OPTIONS}
    flags = [word for k, v in options.items() if v is not None for word in (f"--{k}", str(v))]
    skip = ["--skip-unreadable"] if settings["data_options"].get("skip_unreadable") else []
    return ["evaluate", str(artifact), *flags, *skip]


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
