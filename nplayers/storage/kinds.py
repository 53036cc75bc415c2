"""What kind of file a path holds, so that no command replaces one of another kind."""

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


def check_replaceable(path: str | os.PathLike[str], kind: FileKind) -> None:
    """Raise FileExistsError if writing a `kind` to `path` would destroy another kind of file."""
    file = Path(path)
    if file.is_file() and file.stat().st_size and (found := _kind_of(file)) != kind:
        raise FileExistsError(
            f"{path} is {_DESCRIPTIONS[found]}, and {_DESCRIPTIONS[kind]} would overwrite it: "
            "choose another name, or remove it first"
        )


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
    if head.startswith(b"\x08"):  # The protobuf tag of a model's first field, its IR version.
        return "onnx"
    return "text" if all(byte >= 32 or byte in b"\t\r\n" for byte in head) else "other"
