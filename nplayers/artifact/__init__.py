"""The artifact: a program that runs, predicts, saves and loads with only numpy and h5py."""

from .hdf5 import ArtifactError, Limits
from .predicting import Prediction
from .program import Program, load

__all__ = ["ArtifactError", "Limits", "Prediction", "Program", "load"]
