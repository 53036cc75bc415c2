"""What float32 can bear: shifts that cancel, and outputs compared on samples."""

import math
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_device, to_host
from nplayers.runtime import Affine, Block, Convolution, Dense, Graph, Primitive, ScaleShift
from nplayers.runtime.embedding import as_indices

from .info import ModelInfo

AGREEMENT = 2e-3
"""The relative difference that rounding and the default tolerance stay well within."""

LARGE_SHIFT = 100.0
"""Activations are of about unit size, so a shift beyond this removes an offset, or is a mask."""

LARGE_TERM = 1e3
"""A term of this size costs the sum that it is in 6e-5 in float32. Less would merge less."""

# The multiply-adds of one check, about a tenth of a second. More samples would only cost time.
_CHECK_WORK = 1 << 31
_FEWEST_SAMPLES, _SYNTHETIC_SAMPLES = 2, 8
# Outputs this many times larger than the small ones are masked, and do not set the others' scale.
_MASKED = 1e3


def largest(array: Array | None) -> float:
    """The largest magnitude in an array, and 0 for none."""
    return 0.0 if array is None else max(float(array.max()), -float(array.min()))


def gain(primitive: Primitive) -> float:
    """The largest factor that a primitive gives one of its inputs; 1 if it has no weights."""
    match primitive:
        case ScaleShift(scale=factors) | Affine(scale=factors):
            return largest(factors)
        case Dense(weight=factors) | Convolution(weight=factors):
            return largest(factors)
    return 1.0


def later_gains(graph: Graph) -> list[float]:
    """For each value, the most by which the steps that follow enlarge an error in it.

    That looks past one non-linearity. Over a whole network such a bound would mean nothing.
    """
    near, far = [1.0] * (len(graph.nodes) + 1), [1.0] * (len(graph.nodes) + 1)
    for made, (primitive, inputs) in reversed(list(enumerate(graph.nodes, 1))):
        factor = gain(primitive)
        for value in inputs:
            if primitive.linear:
                near[value] = max(near[value], factor * near[made])
            far[value] = max(far[value], factor * (far if primitive.linear else near)[made])
    return far


def is_large(shift: Array | None, later_gain: float = 1.0) -> bool:
    """Whether a shift must cancel by itself, before any later step multiplies it."""
    size = largest(shift)
    return size > LARGE_SHIFT or size * later_gain > LARGE_TERM


def large_shifts(graph: Graph) -> list[bool]:
    """For each node, whether it adds a large shift."""
    gains = zip(graph.nodes, later_gains(graph)[1:], strict=True)
    return [is_large(getattr(node.primitive, "bias", None), later) for node, later in gains]


def affordable(samples: Array, multiply_adds: int) -> Array:
    """The first of some samples, as many as a quick check can run."""
    return samples[: max(_CHECK_WORK // max(multiply_adds, 1), _FEWEST_SAMPLES)]


def synthetic_samples(shape: Shape, record: ModelInfo, multiply_adds: int) -> Array:
    """Noise over the range of the training inputs, or else of unit size, in float64."""
    count = len(affordable(np.empty(_SYNTHETIC_SAMPLES), multiply_adds + math.prod(shape)))
    rng = np.random.default_rng(0)
    x = rng.random((count, *shape))
    x[1::4] = x[1::4] > 0.25  # Like a mask, which holds only the ends of its range.
    if record.range is not None:
        low, high = record.range
        return low + (high - low) * x
    x[2::4] = rng.standard_normal(x[2::4].shape)
    return x


def relative_errors(found: Array, expected: Array) -> Array:
    """Each sample's largest difference, over the largest output. An expected NaN takes anything.

    Masked outputs, such as -1e9, are each held to their own size, and infinite ones must match.
    """
    sizes = np.abs(expected.astype(np.float64))
    usual = sizes[np.isfinite(sizes) & (sizes > 0)]
    small = max(1.0, np.quantile(usual, 0.1)) if usual.size else 1.0
    scale = usual[usual <= _MASKED * small].max() if usual.size else 1.0
    least = float(np.finfo(expected.dtype).tiny) / AGREEMENT  # Programs drop denormals.
    with np.errstate(all="ignore"):
        errors = np.abs(found - expected.astype(np.float64)) / np.maximum(sizes, max(scale, least))
    errors[np.isnan(errors)] = np.inf
    errors[(found == expected) | np.isnan(expected)] = 0
    return errors.reshape(len(errors), -1).max(axis=1)


def outputs(graph: Graph, x: Array, device: str = "cpu") -> Array:
    """What a graph gives for a few samples of floats, on the host."""
    with np.errstate(all="ignore"):
        return to_host(graph.run(to_device(x, device)))


def float32_agrees(graph: Graph, x: Array) -> bool:
    """Whether a float64 graph gives its outputs for these samples in float32 too."""

    def run(dtype: Any) -> Array:
        return outputs(graph.map_arrays(lambda a: to_host(a).astype(dtype)), x.astype(dtype))

    with np.errstate(all="ignore"):
        expected, found = run(np.float64), run(np.float32)
    return bool(np.isfinite(expected).any() and relative_errors(found, expected).max() <= AGREEMENT)


def float32_problem(graph: Graph, shape: Shape, info: ModelInfo) -> str | None:
    """Why a float64 graph may not bear float32, as far as that shows without real samples.

    Synthetic samples cannot vouch for a large shift, since they miss the inputs that it cancels.
    """
    blocks = (Graph.of(stage.inner()) for stage, _ in graph.walk(shape) if isinstance(stage, Block))
    if any(any(large_shifts(each)) for each in (graph, *blocks)):
        return (
            "it adds a large constant, which float32 may lose (to test that, give fold real "
            "samples as check=)"
        )
    x = as_indices(synthetic_samples(shape, info, graph.total_multiply_adds(shape)), graph)
    agrees = x is not None and float32_agrees(graph, x)
    return None if agrees else "float32 gives other outputs on noise"
