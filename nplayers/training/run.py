"""A whole run: settings in; a checkpoint, an artifact, metrics and learning curves out."""

import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nplayers import datasets
from nplayers.artifact import Program, load
from nplayers.autograd.backend import resolve_device
from nplayers.datasets import Dataset
from nplayers.datasets.catalogue import OWN_DATA
from nplayers.datasets.statistics import check_learnable, copies_of, warn_of_copies
from nplayers.files import check_replaceable, owning
from nplayers.folding import fold
from nplayers.kernels import get_num_threads, set_num_threads
from nplayers.layers import Module

from . import report
from .checkpoint import Checkpoint, StrPath, read_checkpoint
from .checks import spread_samples
from .evaluation import evaluate
from .fitting import fit
from .metrics import baseline
from .parallel import Group
from .preparation import Prepared, prepare
from .report import CURVES, METRICS, Epoch, Progress
from .settings import Settings

ARTIFACT, CHECKPOINT = "model.h5", "checkpoint.h5"
# A resumed run may go on for longer, and its data may have moved.
_FREE_ON_RESUME = ("epochs", "min_steps", "patience", "max_steps", "data")

# Training samples on which the program is compared with the model. More would only cost time.
_CHECKED = 128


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
    like: Checkpoint | None = None,
) -> dict[str, Any]:
    """Train, fold and test a model as `nplayers train` does, and return its metrics.

    The folder `out` gets checkpoint.h5, model.h5, metrics.json and, where matplotlib is installed,
    curves.png. One that holds a run is refused unless `resume`, and one in use always. The saved
    artifact is scored on the test set once, at the end, unless `test` is false. `like` is an
    earlier run on the same arrays, whose axis order to keep. The other arguments are `fit`'s.
    """
    began, out, group = time.perf_counter(), Path(out), group or Group()
    shown, threads = Progress(progress and group.rank == 0), threads or group.threads
    device = resolve_device(device)
    if device == "cuda":
        group.select_gpu()
    with ExitStack() as cleanup:
        resumed = None
        if group.rank == 0:
            if out.exists() and not out.is_dir():
                raise NotADirectoryError(f"{out} is a file, but --out needs a folder")
            cleanup.enter_context(owning(out / ARTIFACT, out))
            resumed = _run_to_resume(out, settings, resume)
        if (resumed := group.broadcast(resumed)) is not None:
            settings = settings.continuing(resumed.settings)
        with group.rank_zero_first():
            run = prepare(settings, test, resumed or like, resumed is not None)
        run = _without_copies(run, settings, resumed)
        if group.rank == 0:
            _review_data(run, settings, shown)
        facts = _facts(run, settings) | {"device": device, "ranks": group.size, "threads": threads}
        shown.say(report.introduction(facts))
        cleanup.callback(set_num_threads, get_num_threads())
        set_num_threads(threads)
        history = fit(
            run.model.to(device),
            run.train,
            run.validation,
            loss=run.loss,
            **settings.fit_arguments(),
            checkpoint=out / CHECKPOINT,
            resume=resume,
            settings=run.stored | settings.paths_from(out),
            progress=progress,
            on_epoch=on_epoch,
            group=group,
        )
        metrics: dict[str, Any] = {}
        if group.rank == 0:
            metrics = _save_and_test(run, out, device) | facts
            metrics |= report.training_metrics(history, run.train.task)
            metrics["total_seconds"] = round(time.perf_counter() - began, 2)
            stored = settings.to_json(out)
            metrics |= {"settings": stored, "model": stored["model"]}
            report.save_reports(metrics, history, out)
            shown.say(report.conclusion(metrics, out / ARTIFACT, settings.data))
    return group.broadcast(metrics)


def _run_to_resume(out: Path, settings: Settings, resume: bool) -> Checkpoint | None:
    """The checkpoint in `out` without its arrays, if there is one. Other content is refused."""
    found = [name for name in (CHECKPOINT, ARTIFACT, METRICS, CURVES) if (out / name).exists()]
    if not found:
        return None
    if CHECKPOINT not in found:
        raise FileExistsError(f"{out} holds {found[0]} but no {CHECKPOINT}: choose another --out")
    if not resume:
        raise FileExistsError(f"{out} already holds a run: add --resume, or choose another --out")
    check_replaceable(out / ARTIFACT, "artifact")
    check_replaceable(out / METRICS, "metrics")
    check_replaceable(out / CURVES, "plot")
    saved = read_checkpoint(out / CHECKPOINT)
    if changes := settings.continuing(saved.settings).changes_from(saved.settings, _FREE_ON_RESUME):
        raise ValueError(f"cannot resume {out} with other settings: {changes}")
    return replace(saved, weights={}, state={})


def _without_copies(run: Prepared, settings: Settings, resumed: Checkpoint | None) -> Prepared:
    """`run` without the held-out samples that are also training samples, which would flatter it.

    A published set stays whole, so that its scores can be compared with other people's.
    """
    if settings.dataset not in OWN_DATA:
        return run

    def distinct(data: datasets.Dataset | None, split: str) -> datasets.Dataset | None:
        if data is None or not (copies := copies_of(run.train, data)).any():
            return data
        if copies.all():
            warn_of_copies(f"{split} samples")
            return data
        rest = data.subset(~copies)
        note = f"left out of the {split} set: {copies.sum():,} copies of training samples"
        rest.notes = [*data.notes, note]
        return rest

    # A run goes on with the validation set that it began with.
    is_distinct = resumed is None or resumed.settings.get("distinct_validation", False)
    return replace(
        run,
        test=distinct(run.test, "test"),
        validation=distinct(run.validation, "validation") if is_distinct else run.validation,
        stored=run.stored | {"distinct_validation": is_distinct},
    )


def _review_data(run: Prepared, settings: Settings, shown: Progress) -> None:
    validation = None if settings.validation == "test" else run.validation
    splits = {"train": run.train, "validation": validation, "test": run.test}
    check_learnable(run.train)
    shown.say(datasets.describe(splits))


def _facts(run: Prepared, settings: Settings) -> dict[str, Any]:
    return {
        "model": settings.model,
        "dataset": settings.dataset,
        "task": run.train.task,
        "generated_data": run.train.generated,
        "parameters": sum(parameter.data.size for parameter in run.model.parameters()),
        "outputs": len(run.train.classes),
        "train_samples": len(run.train),
        "validation_samples": 0 if run.validation is None else len(run.validation),
        "validation_baseline": None if run.validation is None else baseline(run.validation),
        "validated_on_test": settings.validation == "test",
    }


def _save_and_test(run: Prepared, out: Path, device: str) -> dict[str, Any]:
    # Until the new ones are written, old reports would pass for the new artifact's.
    for name in (METRICS, CURVES):
        (out / name).unlink(missing_ok=True)
    program = save_artifact(run.model, run.train, out / ARTIFACT, device)
    scores = None if run.test is None else evaluate(program, run.test, loss=run.loss)
    return report.score_metrics(scores, run.train.task) | {
        "baseline": None if run.test is None else baseline(run.test),
        "test_samples": 0 if run.test is None else len(run.test),
        "strategy": program.report.get("strategy"),
        "artifact_bytes": (out / ARTIFACT).stat().st_size,
    }


def save_artifact(model: Module, train: Dataset, path: Path, device: str) -> Program:
    """Fold `model` into `path`, and return the file as loaded. One that differs is not saved."""
    samples = spread_samples(train, _CHECKED)
    program = fold(model, train.sample_shape, check=samples)
    if fallback := program.report.get("fallback"):
        warnings.warn(f"the artifact is right, but may be slower: {fallback}", stacklevel=3)
    program.save(path)
    return load(path, device=device)
