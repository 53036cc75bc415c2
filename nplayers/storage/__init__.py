"""Atomic, checked HDF5 files, for artifacts and checkpoints alike. See docs/format.md."""

from .layout import FORMAT_VERSION, ArtifactError, Limits
from .reading import read
from .writing import write

__all__ = [
    "FORMAT_VERSION",
    "ArtifactError",
    "Limits",
    "read",
    "write",
]
