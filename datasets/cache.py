"""The per-user folder for downloads, unpacked archives and decoded images."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from nplayers.files import cache_folder, replace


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


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]
