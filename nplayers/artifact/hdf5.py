"""Checked HDF5 files of plain data and arrays, for artifacts and checkpoints. See docs/format.md.

attributes     format = "nplayers", format_version, kind, checksum
    description    UTF-8 JSON, as bytes; each array in it is replaced by a `reference`
    arrays/0, ...  one contiguous, unfiltered, little-endian dataset for each array

HDF5 checksums its own metadata from version 1.8 of its file format on, except for the heap of
variable-length strings, so the files have none. Our checksum covers the rest.

Nothing is allocated until every dataset's size is known to be within the limits and the file,
and the description is not parsed until the checksum matches.
"""

import hashlib
import io
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeAlias

import h5py
import numpy as np

from nplayers.autograd.backend import Array
from nplayers.files import guess_format, writing
from nplayers.runtime import KINDS

FORMAT_NAME = "nplayers"

FORMAT_VERSION = max(kind.version for kind in KINDS.values())
"""The newest version that this release reads. A file is written in the lowest that holds it."""

REFERENCE_KEY = "$array"

SHARING_VERSION = 3
"""From this version on, a description may refer to an array more than once."""

Kind: TypeAlias = Literal["artifact", "checkpoint"]

_KINDS = {
    "artifact": "an artifact (a folded model, which nplayers.load opens)",
    "checkpoint": "a checkpoint (a training run's state; `nplayers fold` makes an artifact of it)",
}

# h5py turns HDF5's errors into these, and the checks below raise ValueError.
_DAMAGE = (OSError, RuntimeError, LookupError, ValueError, TypeError, OverflowError)


class ArtifactError(ValueError):
    """An artifact or a checkpoint is refused: damaged, too large, or another kind of file."""


@dataclass(frozen=True)
class Limits:
    """The largest file that is read. Pass larger values to read a larger one.

    Attributes:
        max_bytes: The size of all the arrays together; also the memory to run one sample.
        max_arrays: The number of arrays.
        max_description_bytes: The size of the JSON description.
        max_nodes: The number of primitives in an artifact of version 2, at any depth.
        max_nesting: How deep they lie inside one another.
    """

    max_bytes: int = 4 * 2**30
    max_arrays: int = 50_000
    max_description_bytes: int = 16 * 2**20
    max_nodes: int = 50_000
    max_nesting: int = 64

    def check(self, name: str, amount: int, unit: str) -> None:
        """Refuse a file that has more of something than the limit `name` allows."""
        if amount > getattr(self, name):
            raise ArtifactError(
                f"has {amount:,} {unit}, over the limit of {getattr(self, name):,}: "
                f"to raise it, pass limits=nplayers.Limits({name}={amount})"
            )


def is_storable(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is a boolean, an integer or a float that every platform has."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def reference(index: int, array: Array) -> dict[str, Any]:
    """What stands in the description for the dataset `arrays/{index}`."""
    return {REFERENCE_KEY: index, "dtype": array.dtype.str, "shape": list(array.shape)}


def checksum(arrays: Iterable[Array]) -> str:
    """The SHA-256 of the bytes of C-ordered `arrays`, one after another, in hexadecimal."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array)
    return digest.hexdigest()


def write(
    path: str | os.PathLike[str], kind: Kind, tree: Mapping[str, Any], version: int = 1
) -> None:
    """Save `tree` to `path` atomically, as an "artifact" or a "checkpoint".

    `tree` holds what JSON can (and infinities and NaN), with NumPy arrays of numbers anywhere in
    it. As in JSON, tuples are read back as lists, and keys as strings. `version` is the lowest
    format version that can hold it. If that allows, an array in several places is stored once.
    """
    description, arrays = _split(tree, version >= SHARING_VERSION)
    # HDF5 does not recover from a failed write, so it writes to memory and Python to the disk.
    # Version 1.8 of its format is the oldest whose metadata has checksums.
    image = io.BytesIO()
    with h5py.File(image, "w", libver=("v108", "v108")) as file:
        file.attrs["format"] = np.bytes_(FORMAT_NAME)
        file.attrs["format_version"] = version
        file.attrs["kind"] = np.bytes_(kind)
        file.attrs["checksum"] = np.bytes_(checksum([description, *arrays]))
        file["description"] = description
        group = file.create_group("arrays")
        for index, array in enumerate(arrays):
            group[str(index)] = array
    with writing(path, kind) as temporary:
        temporary.write_bytes(image.getvalue())


def _split(tree: Mapping[str, Any], shares: bool) -> tuple[Array, list[Array]]:
    """The bytes of `tree`'s JSON description, and the arrays to which it refers."""
    arrays, places, references = list[Array](), dict[int, int](), list[int]()

    def describe(value: object) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"cannot store a {type(value).__name__}: only plain data and arrays")
        if not is_storable(value.dtype):
            raise TypeError(f"cannot store {value.dtype}: only booleans, integers and floats")
        if isinstance(value, np.generic):
            return value.item()
        if not shares or id(value) not in places:
            places[id(value)] = len(arrays)
            arrays.append(np.asarray(value, value.dtype.newbyteorder("<"), order="C"))
        references.append(index := places[id(value)])
        return reference(index, arrays[index])

    text = json.dumps(dict(tree), default=describe)
    if text.count(f'"{REFERENCE_KEY}":') > len(references):
        raise ValueError(f"cannot store the key {REFERENCE_KEY}, which marks an array")
    return np.frombuffer(text.encode(), np.uint8), arrays


def read(path: str | os.PathLike[str], kind: Kind, limits: Limits | None = None) -> dict[str, Any]:
    """The tree that `write` saved to `path` as an "artifact" or a "checkpoint".

    Raises:
        ArtifactError: The file is damaged, is over `limits`, or is not of this kind.
        OSError: The file cannot be opened.
    """
    # Through a Python file, HDF5 takes no lock, so it works in a read-only folder and on NFS.
    with Path(path).open("rb") as stream:
        try:
            _check_signature(stream, kind)
            size = os.fstat(stream.fileno()).st_size
            with h5py.File(stream, "r") as file:
                _check_header(file, kind)
                description, *arrays = _read_datasets(file, size, limits or Limits())
                if _attribute(file, "checksum") != checksum([description, *arrays]):
                    raise ValueError("its checksum does not match its contents")
                shares = _attribute(file, "format_version") >= SHARING_VERSION
            return _join(description, arrays, shares)
        except ArtifactError as error:
            raise ArtifactError(f"{path} {error}") from None
        except _DAMAGE as error:
            raise ArtifactError(f"{path} is damaged: {error}") from error


def _check_signature(stream: BinaryIO, kind: Kind) -> None:
    head = stream.read(512)
    if not head.startswith(b"\x89HDF\r\n\x1a\n"):
        raise ArtifactError(f"is not an nplayers {kind}: it is {guess_format(head)}")


def _check_header(file: h5py.File, kind: Kind) -> None:
    if _attribute(file, "format") != FORMAT_NAME:
        keras = {"keras_version", "model_config", "layer_names"} & set(file.attrs)
        what = "a Keras file" if keras or "vars" in list(file) else "another program's HDF5 file"
        raise ArtifactError(f"is not an nplayers {kind}: it is {what}")
    version = _attribute(file, "format_version")
    if not isinstance(version, int) or version < 1:
        raise ValueError("it has no valid format version")
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"has format version {version}, newer than the {FORMAT_VERSION} that this "
            "release reads: upgrade nplayers"
        )
    found = _attribute(file, "kind")
    if found not in _KINDS:
        raise ValueError("it does not say whether it is an artifact or a checkpoint")
    if found != kind:
        raise ArtifactError(f"is {_KINDS[found]}, not {_KINDS[kind]}")


def _attribute(file: h5py.File, name: str) -> Any:
    """A root attribute that is one integer or one fixed-length string, or else None."""
    if name not in file.attrs:
        return None
    attribute = file.attrs.get_id(name)
    if attribute.shape != () or attribute.dtype.kind not in "iuS":
        return None
    value = file.attrs[name].item()
    return value.decode() if isinstance(value, bytes) else value


def _read_datasets(file: h5py.File, file_size: int, limits: Limits) -> list[Array]:
    """The description's bytes, then the arrays in order."""
    group = _open(file.id, "arrays", h5py.h5g.GroupID)
    count = group.get_num_objs()
    limits.check("max_arrays", count, "arrays")
    datasets = [_open_dataset(file.id, "description")]
    datasets += [_open_dataset(group, str(index)) for index in range(count)]
    if len(file) != 2:
        raise ValueError("it has members other than its description and its arrays")

    sizes = [dataset.get_storage_size() for dataset in datasets]
    if sum(sizes) > file_size:
        raise ValueError(f"it declares {sum(sizes):,} bytes and is {file_size:,} bytes long")
    limits.check("max_description_bytes", sizes[0], "bytes of description")
    limits.check("max_bytes", sum(sizes[1:]), "bytes of arrays")

    arrays = [np.empty(dataset.shape, dataset.dtype) for dataset in datasets]
    for dataset, array in zip(datasets, arrays, strict=True):
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return arrays


def _open(group: h5py.h5g.GroupID, name: str, expected: type) -> Any:
    """A member of `group`, as one of h5py's low-level objects, which open faster."""
    key = name.encode()
    if not group.links.exists(key):
        raise ValueError(f"its member {name!r} is missing")
    if group.links.get_info(key).type != h5py.h5l.TYPE_HARD:
        raise ValueError(f"its member {name!r} is a soft or external link")
    member = h5py.h5o.open(group, key)
    if not isinstance(member, expected):
        raise ValueError(f"its member {name!r} is the wrong kind of HDF5 object")
    return member


def _open_dataset(group: h5py.h5g.GroupID, name: str) -> h5py.h5d.DatasetID:
    """A dataset whose numbers lie in this file, in full and as they are."""
    dataset = _open(group, name, h5py.h5d.DatasetID)
    storage = dataset.get_create_plist()
    # Before asking for the shape, for which a virtual dataset may open its sources.
    if storage.get_layout() != h5py.h5d.CONTIGUOUS or storage.get_nfilters():
        raise ValueError(f"its dataset {name!r} is virtual, chunked, compact or filtered")
    if storage.get_external_count():
        raise ValueError(f"its dataset {name!r} is in external storage")
    shape, dtype = dataset.shape, dataset.dtype
    if shape is None or not is_storable(dtype):
        raise ValueError(f"its dataset {name!r} is not an array of numbers")
    declared, stored = math.prod(shape) * dtype.itemsize, dataset.get_storage_size()
    if declared != stored:
        raise ValueError(f"its dataset {name!r} declares {declared:,} bytes and holds {stored:,}")
    return dataset


def _join(description: Array, arrays: list[Array], shares: bool) -> dict[str, Any]:
    """The tree, with each reference replaced by its array."""
    unused = dict(enumerate(arrays))
    allowed = dict(unused) if shares else unused

    def resolve(node: dict[str, Any]) -> Any:
        if REFERENCE_KEY not in node:
            return node
        index = node[REFERENCE_KEY]
        if index not in allowed:
            raise ValueError(f"its description refers to array {index!r}, missing or used twice")
        array = allowed[index]
        unused.pop(index, None)
        if node != reference(index, array):
            raise ValueError(
                f"array {index} is {array.dtype.str} of shape {list(array.shape)}, but its "
                f"description says {node.get('dtype')} of shape {node.get('shape')}"
            )
        return array

    tree = json.loads(description.tobytes().decode(), object_hook=resolve)
    if not isinstance(tree, dict):
        raise ValueError("its description is not a JSON object")
    if unused:
        raise ValueError(f"its description leaves out array {min(unused)}")
    return tree
