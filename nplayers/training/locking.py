"""The lock by which one run owns its files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

# mpiexec may return while a rank that it has killed still holds the lock.
_GRACE_SECONDS = 2


@contextlib.contextmanager
def owning(file: Path, name: object) -> Iterator[None]:
    """Be the only writer of `file` during the block, or refuse, saying `name`.

    The lock is the operating system's, so it ends with the process, even a killed one.
    """
    import filelock

    file = file.resolve()
    new_folders = [folder for folder in file.parents if not folder.exists()]
    file.parent.mkdir(parents=True, exist_ok=True)
    path = file.with_name(f".{file.name}.lock")
    lock = filelock.FileLock(path, timeout=_GRACE_SECONDS)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(
            f"{name} is in use by another run: wait for it to end, or choose another place"
        ) from None
    try:
        yield
    finally:
        # Before the release, so that nobody can hold the file that goes. Windows refuses this,
        # and there filelock removes it.
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()
        with contextlib.suppress(OSError):  # A run that wrote nothing leaves nothing.
            for folder in new_folders:
                folder.rmdir()
