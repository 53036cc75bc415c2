"""A whole run: settings in; a checkpoint, an artifact, metrics and learning curves out."""

import difflib
import re
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from nplayers import datasets
from nplayers.artifact import Program, load
from nplayers.autograd import manual_seed
from nplayers.autograd.backend import resolve_device
from nplayers.datasets import Dataset, MissingSplit
from nplayers.datasets.catalogue import OWN_DATA, splits_of
from nplayers.datasets.classes import matched
from nplayers.datasets.splits import BY_POSITION, folds, is_held_out, split_kind
from nplayers.datasets.statistics import (
    check_learnable,
    copies_of,
    target_statistics,
    warn_of_copies,
)
from nplayers.files import check_replaceable, printable
from nplayers.folding import fold
from nplayers.folding.checking import checked_lower
from nplayers.kernels import get_num_threads, set_num_threads
from nplayers.layers import Module
from nplayers.layers.losses import Loss

from . import report
from .checkpoint import Checkpoint, refusing_inconsistent
from .detector_run import run_detector
from .evaluation import evaluate, spread_samples
from .fitting import split_off, train_model, training_set
from .metrics.scores import Scores, baseline, finite, worded
from .network import model_of_run
from .objective import TASKS, Objective, run_loss
from .parallel import Group
from .report import CURVES, METRICS, Epoch, Progress
from .resume import locked_checkpoint
from .settings import FREE_ON_RESUME, Settings, StrPath

ARTIFACT, CHECKPOINT = "model.h5", "checkpoint.h5"
_VALIDATION_FRACTION = 0.2
# Training samples on which the program is compared with the model. More would only cost time.
_CHECKED = 128


@dataclass(frozen=True)
class Prepared:
    """The parts of a run. `stored` is its checkpoint's `settings`, and `folds` are for `cv`."""

    model: Module
    loss: Loss
    train: Dataset
    validation: Dataset | None
    test: Dataset | None
    stored: dict[str, Any]
    folds: Sequence[tuple[Dataset, Dataset]] = ()
    test_with_copies: Dataset | None = None


def run_experiment(
    settings: Settings | Mapping[str, Any],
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

    `settings` may be a dict of only some fields, as the command's flags are. The others then come
    from the checkpoint that is resumed, or else from the preset's recipe.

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
    if group.rank == 0 and out.exists() and not out.is_dir():
        raise NotADirectoryError(f"{out} is a file, but --out needs a folder")
    lock = locked_checkpoint(out / CHECKPOINT, out, lambda: _check_folder(out, resume), group)
    with lock as saved, ExitStack() as cleanup:
        settled = _settle(settings, saved, out, resume, shown) if group.rank == 0 else None
        settings = cast(Settings, group.broadcast(settled))
        if settings.is_detector:  # It takes seconds, so the other ranks only wait.
            files = out / ARTIFACT, out / CHECKPOINT
            found = run_detector(settings, *files, saved, test, shown) if group.rank == 0 else {}
            return group.broadcast(found)
        with group.rank_zero_first():
            run = prepare(settings, test, saved or like, saved is not None)
        run = _without_copies(run, settings)
        if group.rank == 0:
            _review_data(run, settings, shown)
        facts = _facts(run, settings) | {"device": device, "ranks": group.size, "threads": threads}
        shown.say(report.introduction(facts))
        cleanup.callback(set_num_threads, get_num_threads())
        set_num_threads(threads)
        train = training_set(run.train, run.model.to(device), saved)
        history = train_model(
            run.model,
            train,
            None if run.validation is None else matched(run.validation, train.classes),
            Objective(run.loss, train.task),
            settings.fit_arguments(),
            checkpoint=out / CHECKPOINT,
            saved=saved,
            settings=run.stored | settings.paths_from(out),
            progress=shown,
            on_epoch=on_epoch,
            group=group,
        )
        metrics: dict[str, Any] = {}
        if group.rank == 0:
            metrics = _save_and_test(run, out, device, shown) | facts
        scores = [
            _score_fold(settings, f"fold {number}", *fold, device, group, shown)
            for number, fold in enumerate(run.folds, 1)
        ]
        if group.rank == 0:
            metrics["cv"] = scores or None
            metrics |= report.training_metrics(history, run.train.task)
            metrics["total_seconds"] = round(time.perf_counter() - began, 2)
            stored = settings.to_json(out)
            metrics |= {"settings": stored, "model": stored["model"]}
            report.save_reports(metrics, history, out)
            shown.say(report.conclusion(metrics, out / ARTIFACT, settings.data))
    return group.broadcast(metrics)


def _check_folder(out: Path, resume: bool) -> None:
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


def _settle(
    given: Settings | Mapping[str, Any],
    saved: Checkpoint | None,
    out: Path,
    resume: bool,
    shown: Progress,
) -> Settings:
    """The run's whole settings. They are refused if they differ from those of a `saved` run."""
    if saved is None:
        if isinstance(given, Settings):
            return given
        if resume and "model" not in given:
            refuse_a_mistyped_run(out, names_data=bool(given.get("data") or given.get("dataset")))
        return new_settings(given, shown)
    path = out / CHECKPOINT
    if not saved.is_of_run:
        raise ValueError(f"{path} was written by fit, so only fit can resume it")
    if not isinstance(given, Settings):
        folder = path.resolve().parent
        with refusing_inconsistent(path):
            stored = Settings.from_stored(saved.settings, folder)
        given = stored.resumed(folder, **given)
    settings = given.continuing(saved.settings)
    if changes := settings.changes_from(saved.settings, FREE_ON_RESUME):
        raise ValueError(f"cannot resume {out} with other settings: {changes}")
    return settings


def new_settings(given: Mapping[str, Any], shown: Progress) -> Settings:
    """The settings of a new run or sweep. Says which flags the data has filled in."""
    settings = Settings.from_recipe(**given)
    keys = [key for key in ("dataset", "model") if key in settings.chosen]
    if keys and settings.data is not None:
        flags = " ".join(f"--{key} {getattr(settings, key)}" for key in keys)
        shown.say(printable(f"chosen for {settings.data}: {flags}"))
    return settings


def refuse_a_mistyped_run(out: Path, names_data: bool) -> None:
    """With nothing to resume and no model named, a new run starts only if the command means one."""
    # Runs that differ only in a number are a series.
    others = [path.parent.name for path in out.parent.glob(f"*/{CHECKPOINT}")]
    others = [name for name in others if re.sub(r"\d", "", name) != re.sub(r"\d", "", out.name)]
    similar = difflib.get_close_matches(out.name, others, 1, cutoff=0.7)
    if similar or not names_data:
        guess = f", but {out.with_name(similar[0])} does" if similar else ""
        raise FileNotFoundError(
            f"{out} holds no run to resume{guess}: correct --out, or to start a new run, name its "
            "--model or leave out --resume"
        )


def prepare(
    settings: Settings, test: bool, like: Checkpoint | None = None, resuming: bool = False
) -> Prepared:
    """Load the data and build the model. A fault in either shows now, not after training.

    `like` is an earlier run on the same data. When `resuming`, no pretrained weights are read.
    """
    train, validation, test_set, whole = _load_splits(settings, test, like)
    pairs = list(folds(whole(), settings.cv, settings.seed)) if settings.cv else []
    return replace(_with_model(settings, train, validation, test_set, resuming), folds=pairs)


def _with_model(
    settings: Settings,
    train: Dataset,
    validation: Dataset | None,
    test_set: Dataset | None,
    resuming: bool = False,
) -> Prepared:
    normalize = settings.normalize and not settings.pretrained
    targets = target_statistics(train) if train.task == "regression" else None
    stored = settings.to_json() | {
        "statistics": datasets.channel_statistics(train) if normalize else None,
        "target_statistics": targets,
        "sample_rate": (train.preprocessing or {}).get("audio", {}).get("sample_rate"),
    }
    loss = run_loss(settings, train, None if targets is None else targets[1])
    manual_seed(settings.seed)
    weights = False if resuming else settings.pretrained or False
    model = model_of_run(settings.model, train.sample_shape, len(train.classes), stored, weights)
    _check_model(model, train)
    return Prepared(model, loss, train, validation, test_set, stored)


def _load_splits(
    settings: Settings, test: bool, like: Checkpoint | None
) -> tuple[Dataset, Dataset | None, Dataset | None, Callable[[], Dataset]]:
    """The three splits, and a way to all the samples but those of the data's own test set."""
    options = settings.data_options
    if like is not None and like.is_of_run:
        options = like.settings["implied_options"] | options
        # A table of a release keeps its columns, and arrays the order of their axes.
        is_old_table = settings.dataset == "table" and options.get("split_by") == BY_POSITION
        if is_old_table or like.settings["channels_last"]:
            options["like"] = like
    read = splits_of(settings.dataset, settings.data, **options)
    train, test_set = read("train"), None
    held_out: Dataset | float = _VALIDATION_FRACTION
    if settings.validation == "test":
        held_out = test_set = read("test")
    elif not isinstance(settings.validation, str):
        held_out = settings.validation
    elif settings.dataset != "tiny-imagenet":  # whose "val" serves as the test set
        with suppress(MissingSplit):
            held_out = read("val")
    if test and test_set is None:
        with suppress(MissingSplit):
            test_set = read("test")
    scored = matched(test_set, train.classes) if test and test_set is not None else None
    is_divided = test_set is not None and is_held_out(test_set)
    return (
        *split_off(train, held_out, settings.seed),
        scored,
        lambda: read("all") if is_divided else train,
    )


def trained_model(
    settings: Settings,
    data: Dataset,
    test: Dataset | None = None,
    device: str = "cpu",
    group: Group | None = None,
) -> Prepared:
    """A run on `data` in memory, which prints and saves nothing."""
    size = _VALIDATION_FRACTION if isinstance(settings.validation, str) else settings.validation
    run = _with_model(settings, *split_off(data, size, settings.seed), test)
    run = _without_copies(run, settings)
    train_model(
        run.model.to(device),
        training_set(run.train, run.model, None),
        run.validation,
        Objective(run.loss, data.task),
        settings.fit_arguments(),
        checkpoint=None,
        saved=None,
        settings={},
        progress=Progress(False),
        on_epoch=None,
        group=group or Group(),
    )
    return run


def _score_fold(
    settings: Settings,
    name: str,
    train: Dataset,
    test: Dataset,
    device: str,
    group: Group,
    shown: Progress,
) -> float | None:
    """The main metric on `test` of a new model, which is trained as the run's was."""
    run = trained_model(settings, train, test, device, group)
    key, scored = TASKS[train.task].metric, run.test or test
    value = evaluate(run.model, scored, loss=run.loss, group=group).metrics[key]
    shown.say(f"{name}: {worded(key, value)} on {len(scored):,} samples")
    return finite(value)


def _check_model(model: Module, train: Dataset) -> None:
    """Refuse now a model that could not be folded after hours of training."""
    try:
        checked_lower(model, train.sample_shape)
    except TypeError as error:
        raise ValueError(f"the model could not be saved as an artifact: {error}") from error
    places = train.labels.shape[1 if train.task == "segmentation" else 2 :]
    wanted = (len(train.classes), *places)
    shape = tuple(model.output_shape(train.sample_shape))
    is_one_score = train.task == "classification" and wanted == (2,) and shape in ((1,), ())
    is_one_score |= train.task == "segmentation" and wanted[0] == 2 and shape == (1, *places)
    if shape != wanted and not is_one_score:
        has = f"targets of shape {wanted}" if train.task == "regression" else f"{wanted[0]} classes"
        has += f" in masks of shape {places}" * (train.task == "segmentation")
        raise ValueError(f"the model's output has shape {shape}, but the data has {has}")


def _without_copies(run: Prepared, settings: Settings) -> Prepared:
    """`run` without the held-out samples that are also training samples, which would flatter it.

    A published set stays whole, so that its scores can be compared with other people's.
    """
    if settings.dataset not in OWN_DATA:
        return run

    def distinct(data: Dataset | None, split: str) -> Dataset | None:
        if data is None or not (copies := copies_of(run.train, data)).any():
            return data
        if copies.all():
            warn_of_copies(f"{split} samples")
            return data
        rest = data.subset(~copies)
        note = f"left out of the {split} set: {copies.sum():,} copies of training samples"
        rest.notes = [*data.notes, note]
        return rest

    # A run of a release goes on with the validation set that it began with.
    is_distinct = run.train.split_by != BY_POSITION
    test = distinct(run.test, "test")
    return replace(
        run,
        test=test,
        test_with_copies=None if test is run.test else run.test,
        validation=distinct(run.validation, "validation") if is_distinct else run.validation,
    )


def _review_data(run: Prepared, settings: Settings, shown: Progress) -> None:
    validation = None if settings.validation == "test" else run.validation
    splits = {"train": run.train, "validation": validation, "test": run.test}
    check_learnable(run.train)
    shown.say(datasets.describe(splits))
    if (
        settings.dataset == "table"
        and split_kind(run.train, run.test) == "random"
        and not run.train.split_by
    ):
        shown.say("  split at random: if rows share a subject, name its column with --split-by")


def _facts(run: Prepared, settings: Settings) -> dict[str, Any]:
    return {
        "model": settings.model,
        "dataset": settings.dataset,
        "task": run.train.task,
        "generated_data": run.train.generated,
        "parameters": sum(parameter.data.size for parameter in run.model.parameters()),
        "outputs": len(run.train.classes),
        "split_by": split_kind(run.train, run.test),
        "train_samples": len(run.train),
        "validation_samples": 0 if run.validation is None else len(run.validation),
        "validation_baseline": None if run.validation is None else baseline(run.validation),
        "validated_on_test": settings.validation == "test",
    }


def _save_and_test(run: Prepared, out: Path, device: str, shown: Progress) -> dict[str, Any]:
    # Until the new ones are written, old reports would pass for the new artifact's.
    for name in (METRICS, CURVES):
        (out / name).unlink(missing_ok=True)
    program = _save_artifact(run.model, run.train, out / ARTIFACT, device)
    for note in program.block_notes():
        shown.say(note)
    scores = None if run.test is None else evaluate(program, run.test, loss=run.loss)
    figures = report.score_metrics(cast(Scores | None, scores), run.train.task)
    if run.test_with_copies is not None:  # Other people's figures for this set include them.
        whole = evaluate(program, run.test_with_copies, loss=run.loss)
        figures["test_with_copies"] = finite(whole.metrics[TASKS[run.train.task].metric])
    return figures | {
        "baseline": None if run.test is None else baseline(run.test),
        "test_samples": 0 if run.test is None else len(run.test),
        "strategy": program.report.get("strategy"),
        "artifact_bytes": (out / ARTIFACT).stat().st_size,
    }


def _save_artifact(model: Module, train: Dataset, path: Path, device: str) -> Program:
    """Fold `model` into `path`, and return the file as loaded. One that differs is not saved."""
    samples = spread_samples(train, _CHECKED)
    program = fold(model, train.sample_shape, check=samples)
    if fallback := program.report.get("fallback"):
        warnings.warn(f"the artifact is right, but may be slower: {fallback}", stacklevel=3)
    program.save(path)
    return load(path, device=device)
