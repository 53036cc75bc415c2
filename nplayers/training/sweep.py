"""Hyperparameter search: Bayesian sampling (TPE) with Hyperband stopping, on Optuna."""

import json
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nplayers.extras import require

from .checkpoint import Checkpoint, read_checkpoint
from .fingerprints import fingerprint, record_training
from .metrics.scores import worded
from .objective import TASKS
from .preparation import prepare
from .report import Epoch, Progress
from .run import run_experiment
from .run_folder import CHECKPOINT
from .settings import Settings, StrPath, differences, upgrade_settings

_HEARTBEAT_SECONDS = 5

# A trial whose worker has been silent for the grace period is taken over. A shorter one resumes
# sooner after a kill, but may mistake a busy worker for a dead one.
GRACE_SECONDS = 30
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
    """Search the optimizer, learning rate and batch size of `settings`, by the validation score.

    That is the accuracy, or for the other tasks, the F1 score or the RMSE.
    Each trial is a run of up to `settings.epochs` in a folder under `out`; none sees the test set.
    The call returns when the `study` holds `trials` ended trials. Call it again to resume, or from
    several processes to share the work. `storage` is a database URL; by default, out/study.db.
    """
    optuna, search, out = require("optuna", "sweep"), search or Search(), Path(out)
    if settings.is_detector:
        raise ValueError(
            "a detector of anomalies has no optimizer or learning rate to search, and anomalies "
            "must have no say in it: use nplayers train"
        )
    if settings.validation in (0, "test"):
        raise ValueError("a sweep judges on a validation set, so validation cannot be 0 or test")
    if settings.epochs < search.min_epochs:
        raise ValueError(f"epochs ({settings.epochs}) is under min_epochs ({search.min_epochs})")
    pruner = optuna.pruners.HyperbandPruner(
        search.min_epochs, settings.epochs, search.reduction_factor
    )
    out.mkdir(parents=True, exist_ok=True)
    url, shown = storage or _sqlite_url(out / "study.db"), Progress(progress)
    with _open_study(url, study, pruner, GRACE_SECONDS) as opened:
        sweep = _Sweep(settings, search, out, device=device, threads=threads, shown=shown)
        sweep.join(opened)
        _work(opened, sweep.run_trial, trials, shown, GRACE_SECONDS)
        if not opened.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
            raise ValueError("no trial ran to its end: try more trials, or lower learning rates")
        best = opened.best_trial
    key = best.user_attrs.get("metric", "accuracy")
    accuracy = best.value if key == "accuracy" else None
    metric = key, _signed(key, best.value)
    return BestTrial(sweep.repeating(best.params), accuracy, out / _name(best), metric)


@dataclass
class _Sweep:
    """What all trials share. `like` is an earlier trial, whose samples' shape the others keep."""

    settings: Settings
    search: Search
    out: Path
    _: KW_ONLY
    device: str
    threads: int | None
    shown: Progress
    like: Checkpoint | None = None

    def join(self, study: Any) -> None:
        """Refuse a study whose trials have other settings, other data or another network."""
        searched = json.loads(json.dumps(asdict(self.search)))
        # A study whose trials all failed, from a mistyped option perhaps, is bound to nothing yet.
        if scored := [
            each for each in study.get_trials(deepcopy=False) if each.intermediate_values
        ]:
            stored = _upgrade(study.user_attrs, self.settings.to_json() | searched)
            old = stored["settings"]
            chosen, self.settings = self.settings.model, self.settings.continuing(old)
            if self.settings.model != chosen:
                self.shown.say(f"the study began with {self.settings.model}, and keeps it")
            # Each worker may keep the data where it likes.
            changes = self.settings.changes_from(old, ["data"]) or differences(old, searched)
            if not changes:
                self._keep_shape(scored)
            if not changes and stored["fingerprints"] is not None:
                changes = differences(stored["fingerprints"], self._fingerprints)
            if changes:
                raise ValueError(
                    f"the study {study.study_name} was begun with other settings: {changes}; "
                    "choose another --out"
                )
        study.set_user_attr("settings", self.settings.to_json(self.out) | searched | {"data": None})

    def repeating(self, params: dict[str, Any]) -> Settings:
        """The settings under which a new run repeats the trial that drew `params`."""
        settings = self.settings.changed(**params)
        implied = {} if self.like is None else self.like.settings["implied_options"]
        return replace(settings, data_options=implied | settings.data_options)

    def run_trial(self, trial: Any) -> float:
        """Train with the parameters that `trial` draws, and give the score to maximize."""
        pruned = require("optuna", "sweep").TrialPruned
        trial.study.set_user_attr("fingerprints", self._fingerprints)
        chosen = self._draw(trial)
        # A retried trial inherits this, and so resumes from the first attempt's checkpoint.
        trial.set_user_attr("run", int(trial.user_attrs.get("run", trial.number)))
        title = "{}: {optimizer}, lr {lr:.2g}, batch {batch_size}".format(_name(trial), **chosen)

        def report(epoch: Epoch) -> None:
            # F1 is undefined where no sample has or got a label.
            key, value = epoch.metric or ("f1", 0.0)
            trial.report(_signed(key, value), epoch.epoch)
            if epoch.epoch < self.settings.epochs and trial.should_prune():
                self.shown.say(f"{title}: {worded(key, value)}, cut at epoch {epoch.epoch}")
                raise pruned

        try:
            metrics = run_experiment(
                self.settings.changed(**chosen),
                self.out / _name(trial),
                resume=True,
                device=self.device,
                threads=self.threads,
                test=False,
                progress=False,
                on_epoch=report,
                like=self.like,
            )
        except FloatingPointError as error:
            self.shown.say(f"{title}: {re.split(r'[:;.] ', str(error))[0]}")
            raise pruned from None
        except KeyboardInterrupt:
            trial.study.enqueue_trial(trial.params, trial.user_attrs)
            raise
        if metrics["validation_loss"] is None:
            raise ValueError("max_steps ended a trial within an epoch, where it has no score")
        key = TASKS[metrics["task"]].metric
        value = float(metrics[f"validation_{key}"] or 0)
        self.shown.say(f"{title}: {worded(key, value)} after {metrics['epochs']} epochs")
        trial.set_user_attr("metric", key)
        return _signed(key, value)

    def _draw(self, trial: Any) -> dict[str, Any]:
        # Seeded by number, so that neither a restart nor a second worker repeats earlier draws.
        seed = (self.settings.seed * 1_000_003 + trial.number) % 2**32
        sampler = require("optuna", "sweep").samplers.TPESampler
        trial.study.sampler = sampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        return {
            "optimizer": trial.suggest_categorical("optimizer", self.search.optimizers),
            "lr": trial.suggest_float("lr", *self.search.lr_range, log=True),
            "batch_size": trial.suggest_categorical("batch_size", self.search.batch_sizes),
        }

    def _keep_shape(self, scored: Sequence[Any]) -> None:
        paths = (self.out / _name(trial) / CHECKPOINT for trial in scored)
        first = self.like = next((read_checkpoint(path) for path in paths if path.exists()), None)
        if first is not None and first.settings["channels_last"]:
            warnings.warn(
                f"the study's trials take samples with their channels last, {first.input_shape}, "
                "and so will its new ones. A new run reads them channels-first, so it will not "
                "repeat a trial",
                stacklevel=4,
            )

    @cached_property
    def _fingerprints(self) -> dict[str, str | None]:
        run = prepare(self.settings, test=False, like=self.like)
        record = record_training(run.model, run.train, {})
        return {
            "the training data's fingerprint": record.samples,
            "the validation data's fingerprint": fingerprint(run.validation),
            "the network's fingerprint": record.network,
        }


def _upgrade(stored: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """What a study of any release stores, with all the keys that are read today.

    A study without settings is taken to have `settings`. Its checkpoints have their own `upgrade`.
    """
    return {
        "settings": upgrade_settings(stored.get("settings", settings)),
        "fingerprints": stored.get("fingerprints"),
    }


def _signed(key: str, value: float) -> float:
    """A metric as the study maximizes it, and back."""
    return -value if key == "rmse" else value


def _name(trial: Any) -> str:
    return f"trial-{trial.user_attrs['run']:03d}"


def _sqlite_url(path: Path) -> str:
    """The URL of a database in the file `path`."""
    url = require("sqlalchemy", "sweep").URL.create("sqlite", database=str(path.resolve()))
    return str(url.render_as_string())


@contextmanager
def _open_study(url: str, name: str, pruner: Any, grace_seconds: int) -> Iterator[Any]:
    """The study `name`, which maximizes. Within the block, Optuna logs only errors.

    A trial whose worker has been silent for `grace_seconds` is tried again.
    """
    optuna = require("optuna", "sweep")
    with _quiet(optuna), _naming_database_errors():
        storage = _open_storage(optuna, url, grace_seconds)
        try:
            yield optuna.create_study(
                storage=storage,
                study_name=name,
                direction="maximize",
                pruner=pruner,
                load_if_exists=True,
            )
        finally:
            storage.engine.dispose()  # Optuna leaves its connections open.


def _work(
    study: Any, objective: Callable[[Any], float], trials: int, shown: Progress, grace_seconds: int
) -> None:
    """Run trials until enough have ended, in this worker or in others."""
    optuna, waiting = require("optuna", "sweep"), False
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
                    f"waiting for other workers; a dead one's trial resumes in {grace_seconds} s"
                )
            waiting = True
            time.sleep(0.5)
        else:
            return


def _open_storage(optuna: Any, url: str, grace_seconds: int, attempts: int = 3) -> Any:
    errors = require("sqlalchemy.exc", "sweep")
    try:
        return optuna.storages.RDBStorage(
            url,
            engine_kwargs={"connect_args": {"timeout": 60}} if url.startswith("sqlite") else None,
            heartbeat_interval=_HEARTBEAT_SECONDS,
            grace_period=grace_seconds,
            heartbeat_stale_trial_callback=optuna.storages.RetryHeartbeatStaleTrialCallback(
                inherit_intermediate_values=True
            ),
        )
    except (errors.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        # Workers that start together race to create the tables; the loser need only try again.
        if attempts > 1 and not isinstance(error, errors.ArgumentError):
            time.sleep(1)
            return _open_storage(optuna, url, grace_seconds, attempts - 1)
        cause = str(error).partition("\n")[0]
        raise ValueError(f"cannot open the study's database: {cause}") from error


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
