"""The per-user folder for downloads, unpacked archives and decoded images."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from nplayers.files import cache_folder, clear_drafts, draft, locked, replace


def cached(kind: str, subject: str, version: str, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` has filled, now or in an earlier run, for this version of `subject`.

    It appears whole or not at all, and replaces those of other versions.
    """
    home = cache_folder() / kind / _short_hash(subject)
    entry = home / _short_hash(version)
    clear_drafts(home.parent, "draft-*")
    if entry.is_dir():
        return entry
    with filling(home):
        if not entry.is_dir():
            shutil.rmtree(home, ignore_errors=True)
            with draft(home.parent, "draft-") as folder:
                (new := folder / entry.name).mkdir()
                fill(new)
                home.mkdir(exist_ok=True)
                replace(new, entry)
    return entry


@contextlib.contextmanager
def filling(path: Path) -> Iterator[None]:
    """Be the only process, among the ranks of a job say, that writes `path` in the cache."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(path))
        except OSError as error:
            raise OSError(
                f"cannot write to {path.parent} ({error.strerror}): "
                "set NPLAYERS_CACHE to a folder that can be written"
            ) from error
        yield


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]
