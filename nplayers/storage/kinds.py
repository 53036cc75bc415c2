"""What kind of file a path holds: for a message, and so that none replaces another kind."""

import os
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
