"""A whole run: settings in; a checkpoint, an artifact, metrics and learning curves out."""

import importlib.util
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nplayers import datasets
from nplayers.autograd import manual_seed
from nplayers.autograd.backend import resolve_device
from nplayers.datasets import Dataset, MissingSplit
from nplayers.folding import fold
from nplayers.kernels import get_num_threads, set_num_threads
from nplayers.layers import Module
from nplayers.models import PRESETS
from nplayers.reports import save_text
from nplayers.runtime import load

from .building import build_model, check_model, compare_with_fold
from .checkpoints import StrPath, read_checkpoint
from .evaluation import evaluate
from .fitting import fit, split_off
from .history import Epoch, History
from .parallel import Group
from .progress import Progress
from .settings import Settings, differences

ARTIFACT, CHECKPOINT, METRICS, CURVES = "model.h5", "checkpoint.h5", "metrics.json", "curves.png"
_VALIDATION_SHARE = 0.2
# A resumed run may go on for longer, and its data may have moved.
_FREE_ON_RESUME = ("epochs", "patience", "max_steps", "data")


def run_experiment(
    settings: Settings,
    out: StrPath,
    *,
    resume: bool = False,
    device: str = "cpu",
    threads: int | None = None,
    test: bool = True,
    progress: bool = True,
    on_epoch: Callable[[Epoch], object] | None = None,
    group: Group | None = None,
) -> dict[str, Any]:
    """Train, fold and test a model as `nplayers train` does, and return its metrics.

    The folder `out` gets checkpoint.h5, model.h5, metrics.json and, where matplotlib is installed,
    curves.png. One that holds a run is refused unless `resume`. The saved artifact is scored on
    the test set once, at the end, unless `test` is false. The other arguments are `fit`'s.
    """
    out, group = Path(out), group or Group()
    shown = Progress(progress and group.rank == 0)
    device = resolve_device(device)
    if device == "cuda":
        group.select_gpu()
    with group.rank_zero_first():
        if group.rank == 0:
            _check_folder(out, settings, resume)
        train, validation, test_set = _load_data(settings, test)
    statistics = datasets.channel_statistics(train) if settings.normalize else None
    manual_seed(settings.seed)
    model = build_model(
        settings.model, train.sample_shape, len(train.classes), statistics, settings.options
    )
    check_model(model, train)
    model.to(device)
    facts = {
        "model": settings.model,
        "dataset": settings.dataset,
        "generated_data": train.generated,
        "parameters": sum(parameter.data.size for parameter in model.parameters()),
        "train_samples": len(train),
        "validation_samples": 0 if validation is None else len(validation),
        "validated_on_test": settings.validation == "test",
        "device": device,
        "ranks": group.size,
        "threads": threads or group.threads,
    }
    shown.say(_introduction(facts))
    if group.rank == 0:
        out.mkdir(parents=True, exist_ok=True)
    previous_threads = get_num_threads()
    set_num_threads(threads or group.threads)
    try:
        history = fit(
            model,
            train,
            validation,
            **settings.fit_arguments(),
            checkpoint=out / CHECKPOINT,
            resume=resume,
            settings=settings.to_json() | {"statistics": statistics},
            progress=progress,
            on_epoch=on_epoch,
            group=group,
        )
        metrics: dict[str, Any] = {}
        if group.rank == 0:
            if settings.model not in PRESETS:
                compare_with_fold(model, train)
            metrics = _save_artifact(model, train, test_set, out, device) | facts
            metrics |= _training_metrics(history) | {"settings": settings.to_json()}
            _save_reports(metrics, history, out)
            shown.say(_conclusion(metrics, out))
    finally:
        set_num_threads(previous_threads)
    return group.broadcast(metrics)


def _check_folder(out: Path, settings: Settings, resume: bool) -> None:
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"{out} is a file, but --out needs a folder")
    found = [name for name in (CHECKPOINT, ARTIFACT, METRICS, CURVES) if (out / name).exists()]
    if not found:
        return
    if CHECKPOINT not in found:
        raise FileExistsError(f"{out} holds {found[0]} but no {CHECKPOINT}: choose another --out")
    if not resume:
        raise FileExistsError(f"{out} already holds a run: add --resume, or choose another --out")
    saved = read_checkpoint(out / CHECKPOINT).settings
    bound = {key: value for key, value in settings.to_json().items() if key not in _FREE_ON_RESUME}
    if changes := differences(saved, bound):
        raise ValueError(f"cannot resume {out} with other settings: {changes}")


def _load_data(settings: Settings, test: bool) -> tuple[Dataset, Dataset | None, Dataset | None]:
    """The training, validation and test sets. A fault in any of them shows before training."""

    def read(split: str) -> Dataset:
        return datasets.load(settings.dataset, settings.data, split, **settings.data_options)

    train, test_set = read("train"), None
    if settings.validation == "test":
        test_set = read("test")
        return *split_off(train, test_set, settings.seed), test_set if test else None
    held_out: Dataset | float = _VALIDATION_SHARE
    if not isinstance(settings.validation, str):
        held_out = settings.validation
    elif settings.dataset != "tiny-imagenet":  # whose "val" serves as the test set
        with suppress(MissingSplit):
            held_out = read("val")
    if test:
        with suppress(MissingSplit):
            test_set = read("test")
    return *split_off(train, held_out, settings.seed), test_set


def _save_artifact(
    model: Module, train: Dataset, test_set: Dataset | None, out: Path, device: str
) -> dict[str, Any]:
    program = fold(
        model, train.sample_shape, classes=train.classes, preprocessing=train.preprocessing
    )
    # Until the new ones are written, old reports would pass for this artifact's.
    for name in (METRICS, CURVES):
        (out / name).unlink(missing_ok=True)
    program.save(out / ARTIFACT)
    if test_set is None:
        return {"test_accuracy": None, "test_loss": None, "test_samples": 0}
    scores = evaluate(load(out / ARTIFACT, device=device), test_set)
    return {
        "test_accuracy": scores.accuracy,
        "test_loss": scores.loss,
        "test_samples": len(test_set),
    }


def _training_metrics(history: History) -> dict[str, Any]:
    kept = history.kept
    return {
        "validation_accuracy": None if kept is None else kept.validation_accuracy,
        "validation_loss": None if kept is None else kept.validation_loss,
        "epochs": len(history.epochs),
        "best_epoch": history.best_epoch,
        "steps": len(history.step_losses),
        "training_seconds": round(history.seconds, 2),
    }


def _save_reports(metrics: dict[str, Any], history: History, out: Path) -> None:
    metrics["history"] = [asdict(epoch) for epoch in history.epochs]
    metrics["step_losses"] = [float(f"{loss:.5g}") for loss in history.step_losses]
    # A line for each key: indenting would give each of thousands of losses its own.
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in metrics.items()]
    save_text(out / METRICS, "{\n" + ",\n".join(lines) + "\n}")
    if importlib.util.find_spec("matplotlib"):
        history.plot(out / CURVES, "test" if metrics["validated_on_test"] else "validation")


def _introduction(facts: dict[str, Any]) -> str:
    watched = "the TEST set's " if facts["validated_on_test"] else ""
    return (
        f"{facts['model']} ({facts['parameters']:,} parameters) on {facts['dataset']}"
        f"{' (generated)' if facts['generated_data'] else ''}: {facts['train_samples']:,} samples "
        f"to train on, {watched}{facts['validation_samples']:,} to validate on; "
        f"device {facts['device']}, ranks {facts['ranks']}, threads {facts['threads']}"
    )


def _conclusion(metrics: dict[str, Any], out: Path) -> str:
    saved = f"saved {out / ARTIFACT}"
    if metrics["test_accuracy"] is None:
        return f"{saved}; it was not scored, for want of a test set"
    kind = "generated samples" if metrics["generated_data"] else "samples"
    caveat = " (optimistic: training watched them)" if metrics["validated_on_test"] else ""
    return (
        f"{saved}; test accuracy {metrics['test_accuracy']:.2%} on "
        f"{metrics['test_samples']:,} {kind}{caveat}"
    )
