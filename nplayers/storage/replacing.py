"""Replacing a file in one step."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

# Windows refuses to replace a file that a virus scanner or an indexer has open, briefly as a rule.
_RETRY_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0)


@contextlib.contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    Whatever happens, `path` holds the whole old file or the whole new one. The temporary file has
    the same suffix. Missing folders are made, a symbolic link is followed, and a file that is
    replaced keeps its permissions.
    """
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder; give a file's name")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".partial-{os.urandom(6).hex()}{target.suffix}")
    try:
        temporary.touch(exist_ok=False)
        yield temporary
        # Without this, a power cut could leave the new name on data that never reached the disk.
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        _replace(temporary, target)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _replace(temporary: Path, target: Path) -> None:
    for pause in _RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            temporary.replace(target)
            return
        time.sleep(pause)
    temporary.replace(target)
