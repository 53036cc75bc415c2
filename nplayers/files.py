"""The one writer of files, their kinds and locks, the cache folder, and names as plain text."""

import contextlib
import errno
import json
import mmap
import os
import re
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias

import h5py

if sys.platform != "win32":
    import fcntl

FileKind: TypeAlias = Literal[
    "artifact", "checkpoint", "onnx", "c", "module", "page",
    "plot", "predictions", "metrics", "report", "text",
]  # fmt: skip
_Test: TypeAlias = Callable[[Path], bool]

C_MARK = "/* Written by nplayers."
"""How an exported C file or header starts."""
JS_MARK = "// Written by nplayers."
"""How an exported module and its declarations start."""
HTML_MARK = "<!doctype html>\n<!-- Written by nplayers. -->"
"""How an exported page starts."""
PLOT_MARK = "Plotted by nplayers"
"""What a plot's metadata says, in the formats where Matplotlib does not sign it."""

_ONNX = b"\x08"  # The protobuf tag of a model's first field, its IR version.
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch, Keras or .npz file",
    b"\x93NUMPY": "a NumPy .npy file",
    b"\x80": "a Python pickle",
    b"\x1f\x8b": "a gzip archive",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
}
# Windows refuses to rename what a virus scanner or an indexer has open, briefly as a rule.
_RETRY_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0)
_PARTIAL = ".partial-" + "[0-9a-f]" * 12 + "*"
_DRAFT_LOCK = ".lock"
# A draft without a lock may be an earlier release's, and in use. After this long it is not.
_UNLOCKED_SECONDS = 3600
# mpiexec may return while a rank that it has killed still holds a lock.
_GRACE_SECONDS = 2
# Controls, line breaks, overrides of the writing direction, and bytes that were not text.
_CONTROLS = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


@contextlib.contextmanager
def writing(path: str | os.PathLike[str], kind: FileKind) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    Whatever happens, `path` holds the whole old file or the whole new one. The temporary file has
    the same suffix. Missing folders are made, a symbolic link is followed, and a file that is
    replaced keeps its permissions. A file of another `kind` is never replaced.
    """
    check_replaceable(path, kind)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    clear_drafts(target.parent)
    try:
        with draft(target.parent) as folder:
            temporary = folder / f"new{target.suffix}"
            temporary.touch()
            yield temporary
            # Or a power cut could leave the new name on data that never reached the disk.
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                check_replaceable(path, kind)  # It may have appeared meanwhile.
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            replace(temporary, target)
    except OSError as error:
        drafts = str(target.with_name(".partial-"))
        if error.errno is not None and str(error.filename or drafts).startswith(drafts):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise


def check_replaceable(path: str | os.PathLike[str], kind: FileKind) -> None:
    """Raise an OSError if writing a `kind` to `path` would destroy something else."""
    file = Path(path)
    if file.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder; give a file's name")
    if file.exists() and not file.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    description, is_kind = _KINDS[kind]
    if file.exists() and file.stat().st_size and not is_kind(file):
        known = (
            f"is {name}" for key, (name, test) in _KINDS.items() if key != "text" and test(file)
        )
        raise FileExistsError(
            f"{path} {next(known, 'was not written by nplayers, or is damaged')}, and "
            f"{description} would overwrite it: choose another name, or remove it first"
        )


def is_artifact(path: Path) -> bool:
    """Whether the file says that it is an artifact, as opposed to a checkpoint or anything else."""
    return _is_stored("artifact")(path)


def _head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(1 << 16)


def _starts(*patterns: str) -> _Test:
    """The test for a file that starts with one of `patterns`, which are over its bytes."""
    return lambda path: any(re.match(each, _head(path).decode("latin-1")) for each in patterns)


def _is_stored(kind: str) -> _Test:
    def test(path: Path) -> bool:
        with path.open("rb") as stream:
            try:
                with h5py.File(stream, "r") as file:
                    return bytes(file.attrs["kind"]).decode() == kind
            except (OSError, RuntimeError, LookupError, ValueError, TypeError):
                return False

    return test


def _is_json_with(*key_sets: set[str]) -> _Test:
    def test(path: Path) -> bool:
        try:
            keys = set(json.loads(path.read_bytes()) if _head(path).startswith(b"{") else ())
        except (ValueError, RecursionError):
            return False
        return any(each <= keys for each in key_sets)

    return test


def _is_plot(path: Path) -> bool:
    """By the metadata. A PNG or JPEG file also has our resolution, 130 dots per inch."""
    head = _head(path)
    if head.startswith(b"\x89PNG"):
        return b"Software\0Matplotlib" in head and b"pHYs\0\0\x13\xfe" in head
    if head.startswith(b"\xff\xd8"):
        return head[6:10] == b"JFIF" and head[13:18] == b"\x01\0\x82\0\x82"
    if head.startswith(b"\x1f\x8b"):  # .svgz
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, len(head))
    if _is_text(head):
        return bool(re.match(rb"(?s)(<\?xml|%).{,1000}(<dc:title>|Creator: )Matplotlib", head))
    mark = b"/Producer (Matplotlib" if head.startswith(b"%PDF") else PLOT_MARK.encode()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(mark) >= 0


_is_report_text = _starts(
    r".* samples of .*, split \w+.*; loss ",
    r".*, split \w+: .* (anomalies|normal samples)",
    r".*, \w+ split\.( Official CIFAR-10-C | Generated corruptions, |\s+(FGSM|PGD))",
)
_is_report_data = _is_json_with(
    {"model", "dataset", "task", "split", "generated_data", "samples"},
    {"dataset", "split", "seed", "files", "models", "frost_photographs"},
    {"dataset", "split", "seed", "files", "curves"},
)
# Each kind in words, and how to know one that this release or an earlier one wrote.
_KINDS: dict[FileKind, tuple[str, _Test]] = {
    "artifact": ("an artifact", _is_stored("artifact")),
    "checkpoint": ("a checkpoint", _is_stored("checkpoint")),
    "onnx": ("an ONNX export", _starts(r"(?s)\x08.\x12\x08nplayers")),
    "c": ("a C export", _starts(re.escape(C_MARK))),
    "module": ("a JavaScript export", _starts(re.escape(JS_MARK))),
    "page": ("an exported page", _starts(HTML_MARK.replace("\n", r"\s+"))),
    "plot": ("a plot", _is_plot),
    "predictions": (
        "a file of predictions",
        _starts(
            r'(\xef\xbb\xbf)?"file","row","',
            r'\[\s+\{"file": ".*", "row": (null|\d+), "(predictions|labels|values|anomaly)": ',
            r"(?=.* (\d+\.\d%|\(no label\))(  at .*)?\r?\n).*(\.\w+|\[\d+\])  ",
            r"(?=.*\S -?\d[\d.e+-]*(  at .*)?\r?\n).*(\.\w+|\[\d+\])  +\S+ ",
        ),
    ),
    "metrics": ("a run's metrics", _is_json_with({"settings", "history", "step_losses"})),
    "report": ("a report", lambda path: _is_report_text(path) or _is_report_data(path)),
    # For what has no fixed form: the scripts' results, and the cache's notes on a GPU.
    "text": ("a text file", lambda path: _is_text(_head(path))),
}


def guess_format(head: bytes) -> str:
    """In words, the file that starts with `head`, where an HDF5 file was expected."""
    if not head:
        return "empty"
    for signature, name in _SIGNATURES.items():
        if head.startswith(signature):
            return name
    if head.startswith(_ONNX):
        return "probably an ONNX model, of which `nplayers fold` makes an artifact"
    if _is_text(head):
        return "a text file"
    return "not an HDF5 file, or one whose start is damaged"


def _is_text(head: bytes) -> bool:
    return all(byte >= 32 or byte in b"\t\r\n" for byte in head)


def printable(name: object) -> str:
    """`name` as one line that is safe on a terminal: control characters are written as escapes."""
    return re.sub(_CONTROLS, lambda control: ascii(control[0])[1:-1], str(name))


@contextlib.contextmanager
def draft(parent: Path, prefix: str = ".partial-") -> Iterator[Path]:
    """Yield a new folder in `parent`, which goes at the end, or after a kill by `clear_drafts`."""
    folder = parent / f"{prefix}{os.urandom(6).hex()}"
    folder.mkdir()
    try:
        with (folder / _DRAFT_LOCK).open("wb", buffering=0) as lock:
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                _hold(lock, wait=True)
                lock.write(b"held")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_drafts(parent: Path, pattern: str = _PARTIAL) -> None:
    """Remove the drafts that killed processes have left in `parent`."""
    for path in parent.glob(pattern):
        with contextlib.suppress(OSError):  # It is in use, or another user's, or already gone.
            lock, was_held = path / _DRAFT_LOCK, False
            if lock.exists():
                with lock.open("rb+") as file:
                    _hold(file, wait=False)
                    was_held = bool(file.read(1))
            if not was_held and time.time() - path.stat().st_mtime < _UNLOCKED_SECONDS:
                continue
            if path.is_dir() and not path.is_symlink():
                lock.unlink(missing_ok=True)  # Windows refuses this while its owner lives.
                shutil.rmtree(path)
            else:
                path.unlink()


def _hold(file: BinaryIO, wait: bool) -> None:
    """Lock `file` until it is closed. Saving a file must work without the filelock package."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Keep other processes from writing `path`, waiting `timeout` seconds or for ever for them.

    The lock is the operating system's, so it ends with the process, even a killed one.
    """
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.with_name(f".{path.name}.lock")
    lock = FileLock(file, timeout=timeout)
    try:
        held = lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):
            raise
        cause = "its file system has no locks, as on NFS without a lock service: use another"
        raise OSError(error.errno, cause, os.fspath(path.parent)) from error
    with held:
        try:
            yield
        finally:
            # Before the release, so that nobody can hold the file that goes. Windows refuses this,
            # and there filelock removes it.
            with contextlib.suppress(OSError):
                file.unlink()


@contextlib.contextmanager
def owning(file: Path, name: object) -> Iterator[None]:
    """Be the only run that writes `file` during the block, or refuse, saying `name`."""
    file = file.resolve()
    new_folders = [folder for folder in file.parents if not folder.exists()]
    try:
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(locked(file, _GRACE_SECONDS))
            except TimeoutError:
                # Where there is no flock, the file is the lock, and outlives a run that was killed.
                raise FileExistsError(
                    f"{name} is in use by another run: wait for it to end, or choose another "
                    f"place. If there is no such run, delete .{file.name}.lock"
                ) from None
            clear_drafts(file.parent)
            yield
    finally:
        with contextlib.suppress(OSError):  # A run that wrote nothing leaves nothing.
            for folder in new_folders:
                folder.rmdir()


def replace(source: Path, target: Path) -> None:
    """Rename `source` to `target`, waiting a few seconds for a program that holds either."""
    for pause in _RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def cache_folder() -> Path:
    """`$NPLAYERS_CACHE`, or else `nplayers` in `$XDG_CACHE_HOME` or `~/.cache`."""
    if chosen := os.environ.get("NPLAYERS_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nplayers"
