"""A sweep's study in Optuna's database, which any number of workers share."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nplayers.extras import require

from .progress import Progress

_HEARTBEAT_SECONDS = 5


def sqlite_url(path: Path) -> str:
    """The URL of a database in the file `path`."""
    url = require("sqlalchemy", "sweep").URL.create("sqlite", database=str(path.resolve()))
    return str(url.render_as_string())


@contextmanager
def open_study(url: str, name: str, pruner: Any, grace_seconds: int) -> Iterator[Any]:
    """The study `name`, which maximises. Within the block, Optuna logs only errors.

    A trial whose worker has been silent for `grace_seconds` is tried again.
    """
    optuna = require("optuna", "sweep")
    with _quiet(optuna), _naming_database_errors():
        yield optuna.create_study(
            storage=_open_storage(optuna, url, grace_seconds),
            study_name=name,
            direction="maximize",
            pruner=pruner,
            load_if_exists=True,
        )


def work(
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
