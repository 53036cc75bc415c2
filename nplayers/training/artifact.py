"""The artifact of a run: folded, checked against the model on real samples, and saved."""

import warnings
from pathlib import Path

from nplayers.artifact import Program, load
from nplayers.datasets import Dataset
from nplayers.folding import fold
from nplayers.layers import Module

from .checks import spread_samples

# Training samples on which the program is compared with the model. More would only cost time.
_CHECKED = 128


def save_artifact(model: Module, train: Dataset, path: Path, device: str) -> Program:
    """Fold `model` into `path`, and return the file as loaded. One that differs is not saved."""
    samples = spread_samples(train, _CHECKED)
    program = fold(model, train.sample_shape, check=samples)
    if fallback := program.report.get("fallback"):
        warnings.warn(f"the artifact is right, but may be slower: {fallback}", stacklevel=3)
    program.save(path)
    return load(path, device=device)
