"""A fold compared with its model."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Array, to_device, to_host
from nplayers.layers import Module
from nplayers.runtime import Binarize, Program, as_floats, chains

# The difference, over the largest output, that rounding and the default tolerance stay well within.
AGREEMENT = 2e-3
# A fold may lose this many times what the model itself loses to rounding.
_NOISE_MARGIN = 8
# Samples that go through the model at once, which bounds its memory.
_CHUNK = 64


class FoldError(ValueError):
    """A folded program does not give its model's outputs."""


def check_fold(program: Program, model: Module, samples: Any) -> None:
    """Raise `FoldError` unless `program` gives `model`'s outputs on a batch of samples.

    They may differ by what the fold's tolerance allows, and by a few times what the model
    itself loses to rounding. The model runs in evaluation mode, and is left as it was.
    """
    batch = to_host(samples.data if isinstance(samples, Tensor) else samples)
    found = program(batch)
    if not len(found):
        raise ValueError("a fold cannot be checked on no samples")
    x = as_floats(np.asarray(batch), model.dtype)
    with evaluating(model):
        expected = model_outputs(model, x)
    if not np.isfinite(expected).all():
        raise ValueError("a fold cannot be checked on samples for which the model gives NaN or inf")
    if found.shape != expected.shape:
        raise FoldError(f"the folded model gives shape {found.shape}, the model {expected.shape}")

    # Rounding can flip a sign, so with such a layer a few samples may differ by any amount.
    places = chains.walk(program.stages, program.input_shape)
    share = 0.9 if any(isinstance(stage, Binarize) for stage, _ in places) else 1.0

    def difference(outputs: Array) -> float:
        return float(np.quantile(differences(outputs, expected), share, method="higher"))

    error, largest = difference(found), float(np.abs(expected).max())
    allowed = largest * max(AGREEMENT, 10 * program.report.get("tolerance", 0))
    if error > allowed:
        with evaluating(exact := copy.deepcopy(model).to(dtype=np.float64)):
            allowed += _NOISE_MARGIN * difference(model_outputs(exact, x.astype(np.float64)))
    if not error <= allowed:
        raise FoldError(
            f"the folded model differs from the model by {error:.3g} on outputs of up to "
            f'{largest:.3g}: fold it with a lower tolerance, or with strategy="layers"'
        )


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Evaluation mode and no tape, after which each module has its own mode again."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def model_outputs(model: Module, x: Array) -> Array:
    """The outputs for a batch of any size, on the host."""
    chunks = (
        to_device(x[start : start + _CHUNK], model.device) for start in range(0, len(x), _CHUNK)
    )
    return np.concatenate([model(chunk).numpy() for chunk in chunks])


def differences(a: Array, b: Array) -> Array:
    """The largest difference in each sample."""
    return np.abs(a.astype(np.float64) - b).reshape(len(a), -1).max(axis=1)
