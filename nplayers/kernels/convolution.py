"""Convolution over any number of axes, its transpose and its gradients.

Shapes are PyTorch's: images (N, C, *size) and weights (O, C / groups, *taps). Results have
channels-last strides, which the next convolution takes without a copy.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from nplayers.autograd.backend import Array, array_module

from . import im2col, winograd
from .buffers import empty
from .layout import channels_first, channels_last
from .window import Axes, Axis, counts, sizes


def convolver(
    weight: Array, bias: Array | None, axes: Axes, groups: int = 1
) -> Callable[[Array], Array]:
    """A function that convolves batches, with the weights rearranged once."""
    kernel = _kernel(weight)
    method = _method(axes, kernel, groups)
    matrices = method.prepare(kernel)
    sample = (*counts(axes), len(weight))
    if bias is not None and array_module(bias) is np:
        bias = np.tile(bias, (*counts(axes), 1))  # One long inner loop an image.

    def run(x: Array) -> Array:
        out = empty((len(x), *sample), x)
        if len(x):
            method.run(channels_last(x), matrices, bias, out)
        return channels_first(out)

    return run


def convolve(x: Array, weight: Array, axes: Axes, groups: int = 1, bias: Array = None) -> Array:
    """y[n, o, i] = bias[o] + Σ weight[o, c, tap] · x[n, c, start + i·stride + tap·dilation]."""
    return convolver(weight, bias, axes, groups)(x)


def transpose(g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    """The transpose of `convolve`: from an output's gradient to its input's.

    The inputs that are equal modulo the stride meet the same taps, so each such phase is a
    convolution of stride 1, and no zeros are multiplied.
    """
    out = empty((len(g), *sizes(axes), weight.shape[1] * groups), g)
    if not len(g):
        return channels_first(out)
    g, swapped = channels_last(g), _kernel(_swap_channels(weight, groups))
    phases = list(itertools.product(*map(_phases, axes)))
    if len(phases) < math.prod(min(axis.stride, axis.size) for axis in axes):
        out.fill(0)  # No tap reaches some phases.
    for phase in phases:
        places, taps, back = zip(*phase, strict=True)
        kernel, target = swapped[taps], out[(slice(None), *places)]
        method = _method(back, kernel, groups, strided=not target.flags.c_contiguous)
        method.run(g, method.prepare(kernel), None, target)
    return channels_first(out)


def weight_gradient(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    """The gradient of `convolve` for its weight."""
    xp = array_module(x)
    if not len(x):
        return xp.zeros_like(weight)
    method = im2col.plan(axes, x.shape[1], len(weight), groups, xp is np)
    return _weight(method.kernel_gradient(channels_last(x), channels_last(g)))


def gradients(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> list[Array]:
    """The gradients of `convolve` for its input and for its weight."""
    if len(x) and winograd.suits(axes, _kernel(weight), groups):
        # ⟨g, convolve(x)⟩ = ⟨x, transpose(g)⟩, so the transpose can give both.
        _, taps, back = zip(*(next(_phases(axis)) for axis in axes), strict=True)
        method, x = winograd.plan(back), channels_last(x)
        matrices = method.prepare(_kernel(weight)[taps].swapaxes(-1, -2))
        out = empty(x.shape, x)
        flipped = method.run_with_gradient(channels_last(g), matrices, out, x)
        return [channels_first(out), _weight(flipped[taps].swapaxes(-1, -2))]
    return [transpose(g, weight, axes, groups), weight_gradient(x, g, weight, axes, groups)]


def _method(
    axes: Axes, kernel: Array, groups: int, strided: bool = False
) -> im2col.Im2col | winograd.Winograd:
    if not strided and winograd.suits(axes, kernel, groups):
        return winograd.plan(axes)
    channels, outputs = kernel.shape[-2:]
    on_host = array_module(kernel) is np
    return im2col.plan(axes, channels * groups, outputs, groups, on_host)


def _phases(axis: Axis) -> Iterator[tuple[slice, slice, Axis]]:
    """For each phase that a tap reaches: its inputs, its taps reversed, and their window."""
    step = axis.stride // math.gcd(axis.stride, axis.dilation)
    for first in range(min(step, axis.taps)):
        taps = range(first, axis.taps, step)
        shift, phase = divmod(axis.start + taps[-1] * axis.dilation, axis.stride)
        count = len(range(phase, axis.size, axis.stride))
        if count:
            back = Axis(
                axis.count, count, len(taps), 1, step * axis.dilation // axis.stride, -shift
            )
            yield slice(phase, None, axis.stride), slice(taps[-1], None, -step), back


def _kernel(weight: Array) -> Array:
    """(O, C, *taps) as (*taps, C, O)."""
    return weight.transpose(*range(2, weight.ndim), 1, 0)


def _weight(kernel: Array) -> Array:
    """(*taps, C, O) as (O, C, *taps)."""
    return kernel.transpose(kernel.ndim - 1, kernel.ndim - 2, *range(kernel.ndim - 2))


def _swap_channels(weight: Array, groups: int) -> Array:
    """Inputs for outputs within each group: (O, C / groups, *taps) as (C, O / groups, *taps)."""
    outputs, channels, *taps = weight.shape
    grouped = weight.reshape(groups, outputs // groups, channels, *taps)
    return grouped.swapaxes(1, 2).reshape(groups * channels, outputs // groups, *taps)
