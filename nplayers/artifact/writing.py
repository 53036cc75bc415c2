"""Writing a tree of plain data and arrays."""

import io
import json
import os
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from nplayers.autograd.backend import Array
from nplayers.files import writing

from . import layout


def write(
    path: str | os.PathLike[str], kind: layout.Kind, tree: Mapping[str, Any], version: int = 1
) -> None:
    """Save `tree` to `path` atomically, as an "artifact" or a "checkpoint".

    `tree` holds what JSON can (and infinities and NaN), with NumPy arrays of numbers anywhere in
    it. As in JSON, tuples are read back as lists, and keys as strings. `version` is the lowest
    format version that can hold it.
    """
    description, arrays = _split(tree)
    # HDF5 does not recover from a failed write, so it writes to memory and Python to the disk.
    # Version 1.8 of its format is the oldest whose metadata has checksums.
    image = io.BytesIO()
    with h5py.File(image, "w", libver=("v108", "v108")) as file:
        file.attrs["format"] = np.bytes_(layout.FORMAT_NAME)
        file.attrs["format_version"] = version
        file.attrs["kind"] = np.bytes_(kind)
        file.attrs["checksum"] = np.bytes_(layout.checksum([description, *arrays]))
        file["description"] = description
        group = file.create_group("arrays")
        for index, array in enumerate(arrays):
            group[str(index)] = array
    with writing(path, kind) as temporary:
        temporary.write_bytes(image.getvalue())


def _split(tree: Mapping[str, Any]) -> tuple[Array, list[Array]]:
    """The bytes of `tree`'s JSON description, and the arrays to which it refers."""
    arrays: list[Array] = []

    def describe(value: object) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"cannot store a {type(value).__name__}: only plain data and arrays")
        if not layout.is_storable(value.dtype):
            raise TypeError(f"cannot store {value.dtype}: only booleans, integers and floats")
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(np.asarray(value, value.dtype.newbyteorder("<"), order="C"))
        return layout.reference(len(arrays) - 1, arrays[-1])

    text = json.dumps(dict(tree), default=describe)
    if text.count(f'"{layout.REFERENCE_KEY}":') > len(arrays):
        raise ValueError(f"cannot store the key {layout.REFERENCE_KEY}, which marks an array")
    return np.frombuffer(text.encode(), np.uint8), arrays
