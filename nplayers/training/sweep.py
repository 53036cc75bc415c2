"""Hyperparameter search: Bayesian sampling (TPE) with Hyperband stopping, on Optuna."""

import functools
import json
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nplayers.extras import require

from .checkpoints import StrPath
from .experiment import run_experiment
from .fingerprints import fingerprint, record_training
from .history import Epoch
from .objective import TASKS
from .preparation import prepare
from .progress import Progress
from .scores import worded
from .settings import Settings, differences

# A trial whose worker has been silent for the grace period is taken over. A shorter one resumes
# sooner after a kill, but may mistake a busy worker for a dead one.
HEARTBEAT_SECONDS, GRACE_SECONDS = 5, 30
# Random trials before the sampler trusts its model. Each of Hyperband's brackets has its own.
_RANDOM_TRIALS = 5


@dataclass(frozen=True)
class Search:
    """What a sweep tries, and when it gives a trial up.

    The learning rate is drawn log-uniformly from `lr_range`. Hyperband compares trials after
    `min_epochs` × `reduction_factor`ᵏ epochs, and lets one in `reduction_factor` (η) go on.
    """

    optimizers: Sequence[str] = ("adam", "adamw", "sgd", "rmsprop")
    lr_range: tuple[float, float] = (1e-4, 1e-1)
    batch_sizes: Sequence[int] = (32, 64, 128, 256)
    min_epochs: int = 10
    reduction_factor: int = 3

    def __post_init__(self) -> None:
        if not 0 < self.lr_range[0] <= self.lr_range[1]:
            raise ValueError(f"lr_range must rise, from above 0; got {self.lr_range}")
        if self.min_epochs < 1 or self.reduction_factor < 2:
            raise ValueError("min_epochs must be at least 1, and reduction_factor at least 2")


@dataclass(frozen=True)
class BestTrial:
    """The finished trial with the best validation score, and the folder of its run.

    `metric` is that score's name and value. `validation_accuracy` is None for other tasks than
    classification.
    """

    settings: Settings
    validation_accuracy: float | None
    folder: Path
    metric: tuple[str, float] | None = None


def run_sweep(
    settings: Settings,
    out: StrPath,
    search: Search | None = None,
    *,
    trials: int = 40,
    storage: str | None = None,
    study: str = "sweep",
    device: str = "cpu",
    threads: int | None = None,
    progress: bool = True,
) -> BestTrial:
    """Search the optimiser, learning rate and batch size of `settings`, by the validation score.

    That is the accuracy, or for the other tasks, the F1 score or the RMSE.
    Each trial is a run of up to `settings.epochs` in a folder under `out`; none sees the test set.
    The call returns when the `study` holds `trials` ended trials. Call it again to resume, or from
    several processes to share the work. `storage` is a database URL; by default, out/study.db.
    """
    optuna, search, out = require("optuna", "sweep"), search or Search(), Path(out)
    shown = Progress(progress)
    if settings.validation in (0, "test"):
        raise ValueError("a sweep judges on a validation set, so validation cannot be 0 or test")
    if settings.epochs < search.min_epochs:
        raise ValueError(f"epochs ({settings.epochs}) is under min_epochs ({search.min_epochs})")

    fingerprints = functools.cache(lambda: _fingerprints(settings))

    def objective(trial: Any) -> float:
        trial.study.set_user_attr("fingerprints", fingerprints())
        # Seeded by number, so that neither a restart nor a second worker repeats earlier draws.
        seed = (settings.seed * 1_000_003 + trial.number) % 2**32
        trial.study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        chosen = {
            "optimizer": trial.suggest_categorical("optimizer", search.optimizers),
            "lr": trial.suggest_float("lr", *search.lr_range, log=True),
            "batch_size": trial.suggest_categorical("batch_size", search.batch_sizes),
        }
        # A retried trial inherits this, and so resumes from the first attempt's checkpoint.
        trial.set_user_attr("run", int(trial.user_attrs.get("run", trial.number)))
        title = "{}: {optimizer}, lr {lr:.2g}, batch {batch_size}".format(_name(trial), **chosen)

        def report(epoch: Epoch) -> None:
            key, value = epoch.metric or (
                "f1",
                0.0,
            )  # Undefined where no sample has or got a label.
            trial.report(_signed(key, value), epoch.epoch)
            if epoch.epoch < settings.epochs and trial.should_prune():
                shown.say(f"{title}: {worded(key, value)}, cut at epoch {epoch.epoch}")
                raise optuna.TrialPruned

        try:
            metrics = run_experiment(
                settings.changed(**chosen),
                out / _name(trial),
                resume=True,
                device=device,
                threads=threads,
                test=False,
                progress=False,
                on_epoch=report,
            )
        except FloatingPointError:
            shown.say(f"{title}: diverged")
            raise optuna.TrialPruned from None
        except KeyboardInterrupt:
            trial.study.enqueue_trial(trial.params, trial.user_attrs)
            raise
        key = TASKS[metrics["task"]].metric
        value = float(metrics[f"validation_{key}"] or 0)
        shown.say(f"{title}: {worded(key, value)} after {metrics['epochs']} epochs")
        trial.set_user_attr("metric", key)
        return _signed(key, value)

    out.mkdir(parents=True, exist_ok=True)
    with _quiet(optuna), _naming_database_errors():
        opened = _open_study(
            optuna, storage or _sqlite_url(out / "study.db"), study, settings, search
        )
        _bind(opened, settings, search, fingerprints)
        _work(optuna, opened, objective, trials, shown)
        if not opened.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
            raise ValueError("no trial ran to its end: try more trials, or lower learning rates")
        best = opened.best_trial
    key = best.user_attrs.get("metric", "accuracy")
    accuracy = best.value if key == "accuracy" else None
    metric = key, _signed(key, best.value)
    return BestTrial(settings.changed(**best.params), accuracy, out / _name(best), metric)


def _signed(key: str, value: float) -> float:
    """A metric as the study maximises it, and back."""
    return -value if key == "rmse" else value


def _fingerprints(settings: Settings) -> dict[str, str | None]:
    run = prepare(settings, test=False)
    record = record_training(run.model, run.train, {})
    return {
        "the training data's fingerprint": record.samples,
        "the validation data's fingerprint": fingerprint(run.validation),
        "the network's fingerprint": record.network,
    }


def _sqlite_url(path: Path) -> str:
    url = require("sqlalchemy", "sweep").URL.create("sqlite", database=str(path.resolve()))
    return str(url.render_as_string())


def _name(trial: Any) -> str:
    return f"trial-{trial.user_attrs['run']:03d}"


def _open_study(optuna: Any, url: str, name: str, settings: Settings, search: Search) -> Any:
    pruner = optuna.pruners.HyperbandPruner(
        search.min_epochs, settings.epochs, search.reduction_factor
    )
    return optuna.create_study(
        storage=_open_storage(optuna, url),
        study_name=name,
        direction="maximize",
        pruner=pruner,
        load_if_exists=True,
    )


def _bind(
    study: Any, settings: Settings, search: Search, fingerprints: Callable[[], dict[str, Any]]
) -> None:
    """Trials compare only if they share their settings, their data and their network."""
    searched = json.loads(json.dumps(asdict(search)))
    # A study whose trials all failed, from a mistyped option perhaps, is bound to nothing yet.
    if any(trial.intermediate_values for trial in study.get_trials(deepcopy=False)):
        old = study.user_attrs.get("settings", settings.to_json() | searched)
        # Each worker may keep the data where it likes.
        changes = settings.changes_from(old, ["data"]) or differences(old, searched)
        if not changes and "fingerprints" in study.user_attrs:
            changes = differences(study.user_attrs["fingerprints"], fingerprints())
        if changes:
            raise ValueError(
                f"the study {study.study_name} was begun with other settings: {changes}; "
                "choose another --out"
            )
    study.set_user_attr("settings", settings.to_json() | searched | {"data": None})


def _open_storage(optuna: Any, url: str, attempts: int = 3) -> Any:
    errors = require("sqlalchemy.exc", "sweep")
    try:
        return optuna.storages.RDBStorage(
            url,
            engine_kwargs={"connect_args": {"timeout": 60}} if url.startswith("sqlite") else None,
            heartbeat_interval=HEARTBEAT_SECONDS,
            grace_period=GRACE_SECONDS,
            heartbeat_stale_trial_callback=optuna.storages.RetryHeartbeatStaleTrialCallback(
                inherit_intermediate_values=True
            ),
        )
    except (errors.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        # Workers that start together race to create the tables; the loser need only try again.
        if attempts > 1 and not isinstance(error, errors.ArgumentError):
            time.sleep(1)
            return _open_storage(optuna, url, attempts - 1)
        cause = str(error).partition("\n")[0]
        raise ValueError(f"cannot open the study's database: {cause}") from error


def _work(optuna: Any, study: Any, objective: Any, trials: int, shown: Progress) -> None:
    """Run trials until enough have ended, in this worker or in others."""
    waiting = False
    while True:
        optuna.storages.fail_stale_trials(study)
        # A trial killed before it drew parameters has no heartbeat, and would never turn stale.
        states = Counter(
            trial.state.name
            for trial in study.get_trials(deepcopy=False)
            if trial.params or trial.state.name != "RUNNING"
        )
        if states["WAITING"] or states["COMPLETE"] + states["PRUNED"] + states["RUNNING"] < trials:
            study.optimize(objective, n_trials=1)
        elif states["RUNNING"]:
            if not waiting:
                shown.say(
                    f"waiting for other workers; a dead one's trial resumes in {GRACE_SECONDS} s"
                )
            waiting = True
            time.sleep(0.5)
        else:
            return


@contextmanager
def _naming_database_errors() -> Iterator[None]:
    """A full disk surfaces as any of several errors of Optuna's, with the database's behind it."""
    database_error = require("sqlalchemy.exc", "sweep").DBAPIError
    try:
        yield
    except Exception as error:
        cause: Any = error
        while cause is not None and not isinstance(cause, database_error):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        raise OSError(f"cannot use the study's database: {cause.orig}") from error


@contextmanager
def _quiet(optuna: Any) -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            # A masked model's second round reports the same epochs again; the first's count.
            warnings.filterwarnings("ignore", "The reported value is ignored")
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
