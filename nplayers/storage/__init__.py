"""Atomic, checked HDF5 files, for artifacts and checkpoints alike. See docs/format.md."""

from .kinds import check_replaceable
from .layout import FORMAT_VERSION, ArtifactError, Limits
from .reading import read
from .replacing import atomic
from .writing import write

__all__ = [
    "FORMAT_VERSION",
    "ArtifactError",
    "Limits",
    "atomic",
    "check_replaceable",
    "read",
    "write",
]
