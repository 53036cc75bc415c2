"""A depthwise convolution, which reads its windows and its weight where they lie."""

import math

from nplayers.autograd.backend import Array, Shape

from ..buffers import empty
from ..layout import channels_first, channels_last, contiguous
from ..window import Axes, counts, sizes
from .launching import MOST_ELEMENTS, MOST_SUMMERS, launch, window


def suits(weight: Array, axes: Axes, groups: int, *arrays: Array) -> bool:
    """Whether each channel has one filter, and the kernels can index these batches."""
    elements = [len(arrays[0]) * groups * math.prod(each(axes)) for each in (sizes, counts)]
    return (
        weight.shape[:2] == (groups, 1)
        and groups > 1
        and all(each.dtype == weight.dtype for each in arrays)
        and all(0 < size < MOST_ELEMENTS for size in (*elements, weight.size))
        and window(axes, groups) is not None
    )


def convolve(x: Array, weight: Array, axes: Axes, bias: Array | None) -> Array:
    """As `convolution.convolve`."""
    bias = None if bias is None else contiguous(bias.astype(x.dtype, copy=False))
    return _map("depthwise", x, axes, counts(axes), contiguous(weight), bias)


def transpose(g: Array, weight: Array, axes: Axes) -> Array:
    """As `convolution.transpose`."""
    return _map("depthwise_transpose", g, axes, sizes(axes), contiguous(weight))


def weight_gradient(x: Array, g: Array, weight: Array, axes: Axes) -> Array:
    """As `convolution.weight_gradient`."""
    count = max(1, min(MOST_SUMMERS // weight.size, g.size // len(weight)))
    parts, geometry = empty((*weight.shape, count), x), window(axes, len(weight))
    arrays = channels_last(x), channels_last(g)
    launch("depthwise_parts", parts.size, x, geometry, g.size, *arrays, count, parts)
    return parts.sum(axis=-1)


def _map(kernel: str, x: Array, axes: Axes, size: Shape, *weights: Array | None) -> Array:
    out, geometry = empty((len(x), *size, x.shape[1]), x), window(axes, x.shape[1])
    launch(kernel, out.size, x, geometry, out.size, channels_last(x), *weights, out)
    return channels_first(out)
