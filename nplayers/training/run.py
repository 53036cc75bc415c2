"""A whole run: settings in; a checkpoint, an artifact, metrics and learning curves out."""

import difflib
import re
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

from nplayers import datasets
from nplayers.artifact import Program, load
from nplayers.autograd.backend import resolve_device
from nplayers.datasets import Dataset
from nplayers.datasets.splits import split_kind
from nplayers.datasets.statistics import check_learnable
from nplayers.files import printable
from nplayers.kernels import get_num_threads, set_num_threads

from . import run_folder
from .checkpoint import Checkpoint, refusing_inconsistent
from .detector_run import run_detector
from .evaluation import evaluate
from .metrics.scores import Scores, baseline, finite, worded
from .network import checked_fold
from .objective import TASKS
from .parallel import Group
from .preparation import Prepared, deduplicated, prepare, trained_model
from .report import Epoch, Progress
from .resume import locked_checkpoint
from .run_folder import ARTIFACT, CHECKPOINT, check_folder
from .settings import FREE_ON_RESUME, Settings, StrPath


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
    lock = locked_checkpoint(out / CHECKPOINT, out, lambda: check_folder(out, resume), group)
    with lock as saved, ExitStack() as cleanup:
        settled = _settle(settings, saved, out, resume, shown) if group.rank == 0 else None
        settings = cast(Settings, group.broadcast(settled))
        if settings.is_detector:  # It takes seconds, so the other ranks only wait.
            found = run_detector(settings, out, saved, test, shown) if group.rank == 0 else {}
            return group.broadcast(found)
        with group.rank_zero_first():
            run = prepare(settings, test, saved or like, saved is not None)
        run = deduplicated(run)
        if group.rank == 0:
            _review_data(run, shown)
        facts = _facts(run) | {"device": device, "ranks": group.size, "threads": threads}
        shown.say(run_folder.introduction(facts))
        cleanup.callback(set_num_threads, get_num_threads())
        set_num_threads(threads)
        history = run.fit(
            device, group, shown, checkpoint=out / CHECKPOINT, saved=saved, on_epoch=on_epoch
        )
        metrics: dict[str, Any] = {}
        if group.rank == 0:
            program = _save_artifact(run, out, device, shown)
            metrics = _test_metrics(run, program, out) | facts
        scores = [
            _score_fold(settings, f"fold {number}", *fold, device, group, shown)
            for number, fold in enumerate(run.folds, 1)
        ]
        if group.rank == 0:
            metrics["cv"] = scores or None
            metrics |= run_folder.training_metrics(history, run.train.task)
            metrics["total_seconds"] = round(time.perf_counter() - began, 2)
            stored = settings.to_json(out)
            metrics |= {"settings": stored, "model": stored["model"]}
            run_folder.save_reports(metrics, history, out)
            shown.say(run_folder.conclusion(metrics, out, settings.data))
    return group.broadcast(metrics)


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


def _review_data(run: Prepared, shown: Progress) -> None:
    validation = None if run.settings.validation == "test" else run.validation
    splits = {"train": run.train, "validation": validation, "test": run.test}
    check_learnable(run.train)
    shown.say(datasets.describe(splits))
    is_random = split_kind(run.train, run.test) == "random" and not run.train.split_by
    if run.settings.dataset == "table" and is_random:
        shown.say("  split at random: if rows share a subject, name its column with --split-by")


def _facts(run: Prepared) -> dict[str, Any]:
    return {
        "model": run.settings.model,
        "dataset": run.settings.dataset,
        "task": run.train.task,
        "generated_data": run.train.generated,
        "parameters": sum(parameter.data.size for parameter in run.model.parameters()),
        "outputs": len(run.train.classes),
        "split_by": split_kind(run.train, run.test),
        "train_samples": len(run.train),
        "validation_samples": 0 if run.validation is None else len(run.validation),
        "validation_baseline": None if run.validation is None else baseline(run.validation),
        "validated_on_test": run.settings.validation == "test",
    }


def _save_artifact(run: Prepared, out: Path, device: str, shown: Progress) -> Program:
    """Fold the model into `out`, and return the file as loaded. One that differs is not saved."""
    run_folder.remove_reports(out)
    program = checked_fold(run.model, run.train)
    if fallback := program.report.get("fallback"):
        warnings.warn(f"the artifact is right, but may be slower: {fallback}", stacklevel=3)
    program.save(out / ARTIFACT)
    program = load(out / ARTIFACT, device=device)
    for note in program.block_notes():
        shown.say(note)
    return program


def _test_metrics(run: Prepared, program: Program, out: Path) -> dict[str, Any]:
    scores = None if run.test is None else evaluate(program, run.test, loss=run.loss)
    figures = run_folder.score_metrics(cast(Scores | None, scores), run.train.task)
    if run.test_with_copies is not None:  # Other people's figures for this set include them.
        whole = evaluate(program, run.test_with_copies, loss=run.loss)
        figures["test_with_copies"] = finite(whole.metrics[TASKS[run.train.task].metric])
    return figures | {
        "baseline": None if run.test is None else baseline(run.test),
        "test_samples": 0 if run.test is None else len(run.test),
        "strategy": program.report.get("strategy"),
        "artifact_bytes": (out / ARTIFACT).stat().st_size,
    }
