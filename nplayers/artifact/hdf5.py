"""Reading a file that may be damaged, or something else altogether.

Nothing is allocated until every dataset's size is known to be within the limits and the file,
and the description is not parsed until the checksum matches.
"""

import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from nplayers.autograd.backend import Array
from nplayers.files import guess_format

from . import layout
from .layout import ArtifactError, Kind, Limits

_KINDS = {
    "artifact": "an artifact (a folded model, which nplayers.load opens)",
    "checkpoint": "a checkpoint (a training run's state; `nplayers fold` makes an artifact of it)",
}

# h5py turns HDF5's errors into these, and the checks below raise ValueError.
_DAMAGE = (OSError, RuntimeError, LookupError, ValueError, TypeError, OverflowError)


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
                if _attribute(file, "checksum") != layout.checksum([description, *arrays]):
                    raise ValueError("its checksum does not match its contents")
            return _join(description, arrays)
        except ArtifactError as error:
            raise ArtifactError(f"{path} {error}") from None
        except _DAMAGE as error:
            raise ArtifactError(f"{path} is damaged: {error}") from error


def _check_signature(stream: BinaryIO, kind: Kind) -> None:
    head = stream.read(512)
    if not head.startswith(b"\x89HDF\r\n\x1a\n"):
        raise ArtifactError(f"is not an nplayers {kind}: it is {guess_format(head)}")


def _check_header(file: h5py.File, kind: Kind) -> None:
    if _attribute(file, "format") != layout.FORMAT_NAME:
        keras = {"keras_version", "model_config", "layer_names"} & set(file.attrs)
        what = "a Keras file" if keras or "vars" in list(file) else "another program's HDF5 file"
        raise ArtifactError(f"is not an nplayers {kind}: it is {what}")
    version = _attribute(file, "format_version")
    if not isinstance(version, int) or version < 1:
        raise ValueError("it has no valid format version")
    if version > layout.FORMAT_VERSION:
        raise ArtifactError(
            f"has format version {version}, newer than the {layout.FORMAT_VERSION} that this "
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
    if shape is None or not layout.is_storable(dtype):
        raise ValueError(f"its dataset {name!r} is not an array of numbers")
    declared, stored = math.prod(shape) * dtype.itemsize, dataset.get_storage_size()
    if declared != stored:
        raise ValueError(f"its dataset {name!r} declares {declared:,} bytes and holds {stored:,}")
    return dataset


def _join(description: Array, arrays: list[Array]) -> dict[str, Any]:
    """The tree, with each reference replaced by its array."""
    unused = dict(enumerate(arrays))

    def resolve(node: dict[str, Any]) -> Any:
        if layout.REFERENCE_KEY not in node:
            return node
        index = node[layout.REFERENCE_KEY]
        if index not in unused:
            raise ValueError(f"its description refers to array {index!r}, missing or used twice")
        array = unused.pop(index)
        if node != layout.reference(index, array):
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
