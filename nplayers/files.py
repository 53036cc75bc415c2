"""The one writer of files, and the per-user cache folder."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TypeAlias

import h5py

FileKind: TypeAlias = Literal["artifact", "checkpoint", "onnx", "png", "text"]

_DESCRIPTIONS = {
    "artifact": "an artifact",
    "checkpoint": "a checkpoint",
    "onnx": "an ONNX model",
    "png": "a PNG image",
    "text": "a text file",
    "hdf5": "a damaged HDF5 file or another program's",
    "other": "a file of another kind",
}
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


@contextlib.contextmanager
def writing(path: str | os.PathLike[str], kind: FileKind) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    Whatever happens, `path` holds the whole old file or the whole new one. The temporary file has
    the same suffix. Missing folders are made, a symbolic link is followed, and a file that is
    replaced keeps its permissions. A file of another `kind` is never replaced.
    """
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder; give a file's name")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    check_replaceable(path, kind)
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
        replace(temporary, target)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def check_replaceable(path: str | os.PathLike[str], kind: FileKind) -> None:
    """Raise FileExistsError if writing a `kind` to `path` would destroy another kind of file."""
    file = Path(path)
    if file.is_file() and file.stat().st_size and (found := _kind_of(file)) != kind:
        raise FileExistsError(
            f"{path} is {_DESCRIPTIONS[found]}, and {_DESCRIPTIONS[kind]} would overwrite it: "
            "choose another name, or remove it first"
        )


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


def _kind_of(path: Path) -> str:
    with path.open("rb") as stream:
        head = stream.read(512)
        if head.startswith(b"\x89HDF"):
            try:
                with h5py.File(stream, "r") as file:
                    kind = bytes(file.attrs["kind"]).decode()
            except (OSError, RuntimeError, LookupError, ValueError, TypeError):
                return "hdf5"
            return kind if kind in ("artifact", "checkpoint") else "hdf5"
    if head.startswith(b"\x89PNG"):
        return "png"
    if head.startswith(_ONNX):
        return "onnx"
    return "text" if _is_text(head) else "other"


def _is_text(head: bytes) -> bool:
    return all(byte >= 32 or byte in b"\t\r\n" for byte in head)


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
