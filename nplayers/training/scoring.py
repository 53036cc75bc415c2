"""Scoring saved models on data files: the choice of held-out samples, and the report."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nplayers import datasets
from nplayers.artifact import Program
from nplayers.artifact.hdf5 import ArtifactError
from nplayers.artifact.info import ModelInfo, signature_of
from nplayers.autograd.backend import Array, notify
from nplayers.datasets import Dataset, MissingSplit
from nplayers.datasets.catalogue import OWN_DATA
from nplayers.datasets.dataset import Trained
from nplayers.datasets.paths import SPLIT_NAMES
from nplayers.datasets.splits import BY_POSITION, is_held_out
from nplayers.datasets.statistics import repeats_by_chance, sample_hashes, warn_of_copies
from nplayers.files import printable
from nplayers.plotting import figure, label, optional_plots
from nplayers.reports import Report, markdown, name_outputs, percent, relative, table

from .checkpoint import Checkpoint, read_checkpoint
from .detection import AnomalyEvaluation, report_detection
from .evaluation import evaluate
from .fingerprints import trained_on_already
from .metrics import (
    Evaluation,
    MultilabelEvaluation,
    Scores,
    SegmentationEvaluation,
    baseline,
    beside_baseline,
    metric_name,
    worded,
    worded_interval,
)
from .report import finite, is_unbalanced
from .run import CHECKPOINT
from .settings import DATA_OPTIONS

# The options of a model's training run that hold again when the same reader is scored.
_INHERITED = [name for name, option in DATA_OPTIONS.items() if option.inherited]
# Fewer unknown training samples than this fraction are within the estimate's own error.
_FLATTERING_FRACTION = 0.1
# With more classes than these, counts and then names are too small to read.
_MAX_COUNTED, _MAX_NAMED = 20, 100
# With more classes than these, the matrix would outweigh the model and the data.
_MAX_CONFUSED = 2000


@dataclass(frozen=True)
class Source:
    """The data to score on, as `datasets.load` takes it. What is None is chosen by `load_split`."""

    dataset: str | None = None
    data: str | None = None
    split: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


def load_split(
    source: Source, like: Trained, path: Path, others: Iterable[tuple[Trained, Path]] = ()
) -> tuple[Source, Dataset]:
    """`source` with its reader and its split (by default test, or else val), and those samples.

    `like` is the model in the file `path`. If that lies in its run's folder, the data is divided as
    it was for training, and training samples are left out of a held-out split. So are those of
    the `others`, which are more models with their files.
    """
    task = ModelInfo.of(like).task
    if isinstance(like, Program):
        task, like = like.trained_on.task_for(like.output_shape), run_of(like, path) or like
    record = ModelInfo.of(like)
    dataset = source.dataset
    if dataset is None and source.data:
        dataset = datasets.detect(source.data, record.dataset)
    if dataset is None:
        raise ValueError("say which data to use, with --data PATH or --dataset NAME")
    inherited = record.options if record.dataset == dataset else {}
    options = {key: inherited[key] for key in _INHERITED if key in inherited}
    if dataset in ("folder", "audio") and "target" in inherited:  # A table's schema has its own.
        options["target"] = inherited["target"]
    # A record that has hashes, or no type, and does not say how it was split is of a release.
    is_old = record.split_by is None and (record.sketch or record.dtype is None)
    if dataset in OWN_DATA and (is_old or record.split_by == BY_POSITION):
        options["split_by"] = BY_POSITION
    elif source.split == "all":  # A new file need not have the column.
        options.pop("split_by", None)
    if task not in (None, "classification"):
        options["task"] = task
    if record.normal:
        options["normal"] = record.normal
    split, data = _find_split(dataset, source, options | {"like": like})
    found = replace(source, dataset=dataset, split=split)
    is_official = dataset not in OWN_DATA and record.dataset in (None, dataset)
    if source.split in ("train", "all") or is_official:
        return found, data
    for other, file in others:
        run = run_of(other, file) if isinstance(other, Program) else other
        if (theirs := ModelInfo.of(run or other)).sketch:
            data = _unseen(data, theirs)
    if record.sketch:
        return found, _unseen(data, record)
    if record.dtype is not None and "test_size" not in source.options and is_held_out(data):
        notify(
            f"{printable(path.name)} is not in its run's folder, so the default fifth is scored: "
            "give the run's --test-size and --split-by if it had any, or --split all for new data"
        )
    return found, data


def load_shared_data(
    source: Source, models: Mapping[str, Trained], files: Mapping[str, Path], limit: int | None
) -> tuple[Source, Dataset]:
    """`load_split` for several models, which must take the same inputs. Keeps `limit` samples."""
    (first, like), *others = models.items()
    for name, model in others:
        if tuple(model.input_shape) != tuple(like.input_shape):
            raise ValueError(
                f"{name} takes inputs of shape {tuple(model.input_shape)} and {first} of shape "
                f"{tuple(like.input_shape)}, so they cannot be shown the same images"
            )
        if model.classes and like.classes and model.classes != like.classes:
            raise ValueError(f"{name} and {first} have different classes")
    source, data = load_split(source, like, files[first], [(m, files[n]) for n, m in others])
    if limit is None or limit >= len(data):
        return source, data
    # The first images of a set that is sorted by class, as a folder is, would be of one class.
    if (np.diff(data.labels) >= 0).all():
        return source, data.subset(np.arange(limit) * len(data) // limit)
    return source, data.subset(slice(limit))


def run_of(model: Program, path: Path) -> Checkpoint | None:
    """The checkpoint beside an artifact, if that was folded from it."""
    if (signature := model.trained_on.signature) is None:
        return None
    try:
        run = read_checkpoint(path.resolve().with_name(CHECKPOINT))
    except (OSError, ArtifactError):
        return None
    return run if signature in map(signature_of, reversed(run.weights.values())) else None


def _unseen(data: Dataset, record: ModelInfo) -> Dataset:
    """`data` without the model's training samples, unless equal samples come by chance."""
    if repeats_by_chance(data, len(record.sketch) // 16):
        return data
    known, unknown = trained_on_already(data, record)
    if known.all() and 2 * len(np.unique(sample_hashes(data))) <= len(data):
        warn_of_copies("these samples")
        return data
    if known.all() or unknown >= _FLATTERING_FRACTION:
        fraction = known.mean() + unknown * (1 - known.mean())
        raise ValueError(
            f"about {fraction:.0%} of these samples were among the model's training samples, so "
            "they are not held-out data: --split all scores them all the same"
        )
    if known.any():
        notify(f"left out {known.sum():,} of {len(data):,} samples, which the model was trained on")
    return data.subset(~known)


def _find_split(dataset: str, source: Source, options: dict[str, Any]) -> tuple[str, Dataset]:
    def load(split: str) -> Dataset:
        return datasets.load(dataset, source.data, split, **options | dict(source.options))

    split = source.split
    if not split and dataset in OWN_DATA and source.data:
        data = Path(source.data).expanduser().resolve()
        # A table that is named for a split has the others beside it.
        is_one_split = data.stem.lower() in SPLIT_NAMES and (dataset != "table" or data.is_dir())
        split = "all" if is_one_split else None
    if split:
        return split, load(split)
    # Where training held nothing out, there is nothing to set apart now.
    whole = ["all"] if "test_size" not in source.options and options.get("test_size") == 0 else []
    missing = []
    for split in ("test", "val", *whole):
        try:
            return split, load(split)
        except MissingSplit as error:
            missing.append(error)
    raise ValueError(f"{missing[0]}: --split all scores everything") from missing[0]


def report_evaluation(
    program: Program, path: Path, source: Source, out: Path, batch_size: int = 128
) -> None:
    """Score the artifact that `path` holds, and report on it as `nplayers evaluate` does."""
    info = program.trained_on
    files = Report(out, "evaluation", ["scores" if info.task == "anomaly" else "confusion"], [path])
    files.paths()
    source, data = load_split(source, program, path)
    scores = evaluate(program, data, batch_size)
    if isinstance(scores, AnomalyEvaluation):
        report_detection(scores, info.false_alarms, data.name, source.split, files)
        return
    counts, columns = _by_output(scores)
    classes = name_outputs(data.classes, len(counts) if counts is not None else 0)
    (key, value), *others = scores.metrics.items()
    score, constant = worded(key, value), baseline(data)
    headline = (
        f"{score[0].upper()}{score[1:]} on {len(data):,} {'generated ' * data.generated}samples "
        f"of {data.name}, split {source.split}"
    )
    if isinstance(scores, Evaluation):
        present = np.count_nonzero(scores.class_counts)
        unbalanced = is_unbalanced(scores.majority_share, int(present))
        shown = ["auc", *["balanced_accuracy"] * unbalanced]
        others = [pair for pair in others if pair[0] in shown and math.isfinite(pair[1])]
    figures = ", ".join([f"loss {scores.loss:.4f}", *(worded(*pair) for pair in others)])
    records, listing = _listing(classes, counts, columns)
    report: dict[str, Any] = {
        "model": relative(path),
        "dataset": data.name,
        "task": data.task,
        "split": source.split,
        "generated_data": data.generated,
        "samples": len(data),
        "skipped": list(map(relative, data.skipped)),
        **{name: finite(figure) for name, figure in scores.metrics.items()},
        "interval": list(map(finite, scores.interval)),
        "baseline": finite(constant),
        "loss": finite(scores.loss),
        "targets" if counts is None else "classes": records,
    }
    confusion = None
    if isinstance(scores, Evaluation):
        confusion = scores.confusion if len(scores.class_counts) <= _MAX_CONFUSED else None
        report["confusion"] = None if confusion is None else confusion.tolist()
    interval = worded_interval(key, scores.interval)
    paragraphs = [
        markdown(f"{headline}{interval}; {figures}; {beside_baseline(key, value, constant)}."),
        markdown(f"Model: {report['model']}"),
        listing,
    ]
    with files.publishing(paragraphs, report) as (plot,), optional_plots():
        if confusion is not None:
            _plot(confusion, classes[: len(confusion)], headline, plot)
            print(f"\nThe confusion matrix is in {printable(plot)}")


def _by_output(scores: Scores) -> tuple[Array | None, dict[str, Array]]:
    """Each class's samples, or None for a regression; and each output's metrics."""
    if isinstance(scores, Evaluation):
        return scores.class_counts, {"accuracy": scores.class_accuracy}
    if isinstance(scores, MultilabelEvaluation):
        return scores.class_counts, {"f1": scores.class_f1}
    if isinstance(scores, SegmentationEvaluation):
        return scores.class_counts, {"iou": scores.class_iou}
    return None, {"rmse": scores.target_rmse, "mae": scores.target_mae, "r2": scores.target_r2}


def _listing(
    names: list[str], counts: Array | None, columns: dict[str, Array]
) -> tuple[list[dict[str, Any]], str]:
    """The outputs' metrics, for JSON and as a table. The table leaves out empty classes."""
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    figures = [dict(zip(columns, map(finite, row), strict=True)) for row in values]
    titles = [(title := metric_name(key))[0].upper() + title[1:] for key in columns]
    if counts is None:
        records = [{"target": n} | f for n, f in zip(names, figures, strict=True)]
        rows = [
            [name, *("undefined" if x is None else f"{x:.4g}" for x in own.values())]
            for name, own in zip(names, figures, strict=True)
        ]
        return records, table(["Target", *titles], rows)
    classes = list(zip(names, counts.tolist(), figures, strict=False))
    rows = [[name, str(n), *map(percent, own.values())] for name, n, own in classes if n]
    unit = "pixels" if "iou" in columns else "samples"
    records = [{"class": name, unit: n} | own for name, n, own in classes]
    return records, table(["Class", unit.title(), *(f"{title} %" for title in titles)], rows)


def _plot(confusion: Array, classes: list[str], title: str, path: Path) -> None:
    count = len(classes)
    percentages = 100 * confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1)
    side = min(4.5 + 0.25 * count, 14)
    with figure(path, figsize=(side + 1, side)) as (fig, axes):
        image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
        fig.colorbar(image, shrink=0.7, label="% of the true class")
        fig.suptitle(label(title), size="medium", wrap=True)
        axes.set(xlabel="predicted class", ylabel="true class")
        axes.grid(False)
        if count <= _MAX_NAMED:
            names, size = [label(name, 24) for name in classes], min(10, 700 / count)
            axes.set_xticks(range(count), names, rotation=90, size=size)
            axes.set_yticks(range(count), names, size=size)
        if count <= _MAX_COUNTED:
            for true, predicted in np.argwhere(confusion):
                color = "white" if percentages[true, predicted] > 55 else "black"
                cell = confusion[true, predicted]
                axes.text(predicted, true, cell, ha="center", va="center", color=color, size=8)
