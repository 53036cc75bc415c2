"""Atomic, checked HDF5 files, for artifacts and checkpoints alike. See docs/format.md."""

from nplayers.storage.layout import FORMAT_VERSION, ArtifactError, Limits
from nplayers.storage.reading import read
from nplayers.storage.replacing import atomic
from nplayers.storage.writing import write

__all__ = ["FORMAT_VERSION", "ArtifactError", "Limits", "atomic", "read", "write"]
