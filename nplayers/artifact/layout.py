"""What the writer and the reader agree on.

    attributes     format = "nplayers", format_version, kind, checksum
    description    UTF-8 JSON, as bytes; each array in it is replaced by a `reference`
    arrays/0, ...  one contiguous, unfiltered, little-endian dataset for each array

HDF5 checksums its own metadata from version 1.8 of its file format on, except for the heap of
variable-length strings, so the files have none. Our checksum covers the rest.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from nplayers.autograd.backend import Array

FORMAT_NAME = "nplayers"

FORMAT_VERSION = 2
"""The newest version that this release reads. A file is written in the lowest that holds it."""

REFERENCE_KEY = "$array"

Kind: TypeAlias = Literal["artifact", "checkpoint"]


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
