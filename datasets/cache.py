"""The per-user folder for downloads, unpacked archives and decoded images."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

# Windows refuses to rename what a virus scanner or an indexer has open, briefly as a rule.
_RETRY_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0)


def cache_folder() -> Path:
    """`$NPLAYERS_CACHE`, or else `nplayers` in `$XDG_CACHE_HOME` or `~/.cache`."""
    if chosen := os.environ.get("NPLAYERS_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nplayers"


def cached(kind: str, subject: str, version: str, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` has filled, now or in an earlier run, for this version of `subject`.

    It appears whole or not at all, and replaces those of other versions.
    """
    home = cache_folder() / kind / _short_hash(subject)
    entry = home / _short_hash(version)
    if entry.is_dir():
        return entry
    with locked(home):
        if not entry.is_dir():
            shutil.rmtree(home, ignore_errors=True)
            draft = home / f"draft-{os.getpid()}"
            draft.mkdir(parents=True)
            try:
                fill(draft)
                replace(draft, entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return entry


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes, such as the ranks of one job, from writing `path` at the same time."""
    from filelock import FileLock

    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise OSError(
            f"cannot write to {path.parent} ({error.strerror}): "
            "set NPLAYERS_CACHE to a folder that can be written"
        ) from error
    try:
        yield
    finally:
        lock.release()


def replace(source: Path, target: Path) -> None:
    """Rename `source` to `target`, waiting a few seconds for a program that holds either."""
    for pause in _RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]
