"""The per-user folder for downloads, unpacked archives and decoded images."""

import contextlib
import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path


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
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return entry


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes, such as the ranks of one job, from writing `path` at the same time."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_name(f".{path.name}.lock").open("w")
    except OSError as error:
        raise OSError(
            f"cannot write to {path.parent} ({error.strerror}): "
            "set NPLAYERS_CACHE to a folder that can be written"
        ) from error
    with lock:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]
