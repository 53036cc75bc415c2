"""A run with `--task anomaly`: from its settings to a checkpoint, an artifact and its metrics."""

import importlib.util
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.artifact import load
from nplayers.artifact.info import ModelInfo
from nplayers.datasets import Dataset, MissingSplit
from nplayers.datasets.anomalies import are_normal, even_folds
from nplayers.datasets.catalogue import splits_of
from nplayers.datasets.classes import NORMAL
from nplayers.datasets.splits import split_kind
from nplayers.datasets.statistics import copies_of, listed, without_copies
from nplayers.files import printable
from nplayers.layers import Module
from nplayers.layers.config import config_of

from . import run_folder
from .checkpoint import Checkpoint
from .detector import trained_detector
from .evaluation import evaluate_detector
from .metrics.anomalies import AnomalyEvaluation, class_table, in_words, plot_scores
from .metrics.scores import finite
from .network import checked_fold
from .report import Progress
from .run_folder import ARTIFACT, CHECKPOINT, CURVES
from .settings import OPTIONS, Settings

_USED = ("model", "dataset", "data", "seed", "cv", "false_alarms")


def run_detector(
    settings: Settings, out: Path, saved: Checkpoint | None, test: bool, shown: Progress
) -> dict[str, Any]:
    """`run_experiment` for a detector. That is fitted at once, so resuming fits it again."""
    began, artifact = time.perf_counter(), out / ARTIFACT
    _warn_of_unused(settings)
    read = splits_of(settings.dataset, settings.data, **settings.data_options)
    train, test_set = read("train"), None
    with suppress(MissingSplit):
        test_set = _deduplicated(read("test"), train) if test else None
    shown.say(_introduction(train, test_set))
    stored = settings.to_json() | {"statistics": None} | settings.paths_from(out)
    detector = trained_detector(train, settings.false_alarms, settings.seed, stored)
    info, seconds = ModelInfo.of(detector), time.perf_counter() - began
    if saved is not None and saved.trained_on.samples != info.samples:
        raise ValueError(
            f"cannot resume {out}: the training data has changed. Choose another --out"
        )
    folds = list(_cross_validated(settings, train, test_set, shown)) if settings.cv else []
    program = checked_fold(detector, train)
    run_folder.remove_reports(out)
    _checkpoint(detector, stored).save(out / CHECKPOINT)
    program.save(artifact)
    scores = None if test_set is None else evaluate_detector(load(artifact), test_set)
    figures = scores.to_json() if scores else dict.fromkeys(["auc", "caught", "false_alarms"])
    metrics = {f"test_{key}": value for key, value in figures.items()} | {
        "baseline": 0.5,
        "threshold": info.threshold,
        "false_alarms": info.false_alarms,
        "normal": info.normal,
        "task": info.task,
        "model": settings.model,
        "dataset": settings.dataset,
        "split_by": split_kind(train, test_set),
        "train_samples": len(train),
        "test_samples": len(test_set or ()),
        "cv": [finite(each.auc) for each in folds] or None,
        "cv_false_alarms": [each.false_alarms for each in folds] or None,
        "artifact_bytes": artifact.stat().st_size,
        "training_seconds": round(seconds, 2),
        "total_seconds": round(time.perf_counter() - began, 2),
        "settings": settings.to_json(out),
        "history": [],
        "step_losses": [],
    }
    run_folder.save_metrics(metrics, out)
    if scores is not None and importlib.util.find_spec("matplotlib"):
        plot_scores(scores, f"Test samples of {train.name}", out / CURVES)
    last = run_folder.last_lines(metrics, out, settings.data)
    shown.say("\n".join([info.alarm_rule(), *_verdict(scores, info.false_alarms or 0), *last]))
    return metrics


def _verdict(scores: AnomalyEvaluation | None, rate: float) -> Iterator[str]:
    if scores is None:
        yield "the artifact was not scored, for want of a test set"
        return
    yield class_table(scores)
    yield f"test {in_words(scores, rate)}"
    expected = rate * (~scores.anomalous).sum()
    if (scores.flagged & ~scores.anomalous).sum() > 2 * expected + 3:  # More than chance gives.
        yield (
            "the test set's normal samples are unlike those of training: record more subjects, "
            "machines or days, so that training sees every normal state"
        )


def _warn_of_unused(settings: Settings) -> None:
    usual = Settings.from_recipe(dataset=settings.dataset, data_options={"task": "anomaly"})
    changed = [key for key in OPTIONS if getattr(settings, key) != getattr(usual, key)]
    if flags := [OPTIONS[key].flag_for(key) for key in changed if key not in _USED]:
        warnings.warn(
            "a detector is fitted at once, not by gradient descent, so it has no use for "
            f"{listed(flags)}",
            stacklevel=4,
        )


def _deduplicated(test: Dataset, train: Dataset) -> Dataset:
    """`test` without the normal samples that were trained on, which would hide false alarms."""
    copies = copies_of(train, test) & are_normal(test)
    if not copies.any() or copies.sum() == are_normal(test).sum():
        return test
    return without_copies(test, copies, "test")


def _introduction(train: Dataset, test: Dataset | None) -> str:
    shape = "×".join(map(str, train.sample_shape))
    lines = [f"{train.name}: {len(train):,} normal samples of shape {shape} to learn from; anomaly"]
    if train.columns:
        lines.append(f"inputs: {listed(train.columns)}")
    is_labeled = (test or train).classes != [NORMAL]
    lines.append(f"normal: {listed(train.classes) if is_labeled else 'every sample'}")
    return "\n  ".join(map(printable, dict.fromkeys([*lines, *(test or train).notes])))


def _cross_validated(
    settings: Settings, train: Dataset, test: Dataset | None, shown: Progress
) -> Iterator[AnomalyEvaluation]:
    """For each fold, a new detector's scores of that fold and of the test set's anomalies."""
    if not 2 <= (count := settings.cv or 2) <= len(train):
        raise ValueError(f"--cv takes from 2 to {len(train):,} folds here, not {count}")
    for number, (kept, held_out) in enumerate(even_folds(train, count, settings.seed), 1):
        detector = trained_detector(kept, settings.false_alarms, settings.seed, {})
        scores = evaluate_detector(detector, held_out)
        if test is not None:
            others = evaluate_detector(detector, test)
            anomalies = others.scores[others.anomalous]
            labels = np.repeat([0, 1], [len(held_out), len(anomalies)])
            joined = np.r_[scores.scores, anomalies]
            scores = AnomalyEvaluation(joined, scores.threshold, labels, [NORMAL, "anomalies"], 1)
        shown.say(f"fold {number}: {in_words(scores, ModelInfo.of(detector).false_alarms)}")
        yield scores


def _checkpoint(detector: Module, settings: dict[str, Any]) -> Checkpoint:
    info = ModelInfo.of(detector)
    return Checkpoint(
        config=config_of(detector),
        weights=detector.state_dict(),
        input_shape=tuple(info.input_shape),
        classes=[],
        preprocessing=info.preprocessing,
        settings=settings,
        state={"trained_on": info.to_json()},
    )
