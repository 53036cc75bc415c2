"""A user's `lower`, compared with its layer's `forward`."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nplayers.artifact.precision import AGREEMENT
from nplayers.autograd.backend import Array, Shape
from nplayers.layers import Module, lower
from nplayers.layers.module import hook
from nplayers.runtime import Primitive, chains, primitive

from .checking import model_outputs

# The sizes of the inputs on which a `lower` is tried: limits and saturation show only at some.
_PROBE_SIZES = (0.1, 0.1, 1.0, 1.0, 1.0, 1.0, 10.0, 10.0, 100.0, 100.0)


class LoweringError(ValueError):
    """A layer's `lower` describes another function than its `forward`."""


class _Lowered(NamedTuple):
    """What a layer's `lower` returned for samples of `shape`."""

    layer: Module
    stages: primitive.Stages
    shape: Shape


def checked_lower(model: Module, shape: Shape) -> list[Primitive]:
    """`lower`, with each user's `lower` that it calls compared with that layer's `forward`."""
    names = {id(layer): name for name, layer in model.named_modules()}
    calls: list[_Lowered] = []
    try:
        with contextlib.ExitStack() as stack:
            for layer in model.modules():
                if not hook(layer, "lower").__module__.startswith("nplayers."):
                    stack.enter_context(_recording(layer, calls))
            return lower(model, shape)
    finally:  # A wrong shape fails in a later layer, and the cause should be named instead.
        for call in calls:
            if problem := _contradiction(*call):
                place = f" (layer {name})" if (name := names[id(call.layer)]) else ""
                raise LoweringError(
                    f"{type(call.layer).__name__}{place} has a lower() of your own that "
                    f"contradicts its forward(): {problem}"
                )


@contextlib.contextmanager
def _recording(layer: Module, calls: list[_Lowered]) -> Iterator[None]:
    """Note each call of `layer.lower`: only its callers know the shape that the layer gets."""
    lowering, attributes = layer.lower, vars(layer)
    overridden = "lower" in attributes

    def recorded(input_shape: Shape) -> list[Primitive]:
        stages = lowering(input_shape)
        chains.shapes(chains.as_stages(stages), input_shape)
        calls.append(_Lowered(layer, tuple(stages), input_shape))
        return stages

    attributes["lower"] = recorded
    try:
        yield
    finally:
        del attributes["lower"]
        if overridden:
            attributes["lower"] = lowering


def _contradiction(layer: Module, stages: primitive.Stages, shape: Shape) -> str | None:
    """How `stages` differ from `layer` on random inputs, if they do."""
    after = chains.shapes(stages, shape)[-1]
    x = np.random.default_rng(0).standard_normal((len(_PROBE_SIZES), *shape))
    x = (x.T * _PROBE_SIZES).T.astype(layer.dtype)
    x[4:6] = np.abs(x[4:6])  # For a layer that is only meant for positive inputs.
    exact = [stage.map_arrays(primitive.host_float64) for stage in stages]
    with np.errstate(all="ignore"):
        expected, found = model_outputs(layer, x), chains.run(exact, x.astype(np.float64))
        if expected.shape[1:] != after:
            return f"it gives shape {after}, and forward() {expected.shape[1:]}"
        sizes = _differences(expected, np.zeros(()))
        errors = _differences(found, expected)
    # Rounding can flip a sign in one sample, but a wrong formula shows in several.
    wrong = np.isfinite(sizes) & ~(errors <= AGREEMENT * sizes + np.finfo(layer.dtype).tiny)
    if wrong.sum() < 2:
        return None
    return f"they differ by {errors[wrong][0]:.3g} on outputs of up to {sizes[wrong][0]:.3g}"


def _differences(a: Array, b: Array) -> Array:
    """The largest difference in each sample."""
    return np.abs(a.astype(np.float64) - b).reshape(len(a), -1).max(axis=1)
