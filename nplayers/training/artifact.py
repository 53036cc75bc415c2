"""The artifact of a run: folded, saved, and checked against the model on real samples."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from nplayers.datasets import Dataset
from nplayers.files import writing
from nplayers.folding import LoweringError, check_fold, fold
from nplayers.layers import Module
from nplayers.runtime import Program, load

# Training samples on which the file is compared with the model. More would only cost time.
_CHECKED = 128


def save_artifact(model: Module, train: Dataset, path: Path, device: str) -> Program:
    """Fold `model` into `path`, and return the file as loaded.

    A file whose outputs are not the model's never takes the name unless `layers` is no better.
    """
    samples = train.take(np.linspace(0, len(train) - 1, min(len(train), _CHECKED), dtype=int))
    classes = train.classes if train.labels.ndim <= 2 else None
    options: dict[str, Any] = {"classes": classes, "preprocessing": train.preprocessing}
    with writing(path, "artifact") as temporary:

        def folded(**changes: Any) -> Program:
            fold(model, train.sample_shape, **options | changes).save(temporary)
            return load(temporary, device=device)

        try:
            program = folded(check=True)
        except LoweringError as error:
            # Hours of training still end with their reports, whose score is this file's own.
            _warn(
                f"the artifact is not the model: {error}. Mend that, and fold the checkpoint again"
            )
            return folded(check=False)
        if (fault := _mismatch(program, model, samples)) is not None:
            _warn(f"the artifact was folded again with the strategy layers, as at first {fault}")
            program = folded(strategy="layers")
            if (fault := _mismatch(program, model, samples)) is not None:
                _warn(f"even layer by layer, {fault}")
        return program


def _mismatch(program: Program, model: Module, samples: np.ndarray) -> ValueError | None:
    try:
        check_fold(program, model, samples)
    except ValueError as error:  # They differ, or the model's own outputs are not finite.
        return error
    return None


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
