"""Convolution over any number of axes, its transpose and its gradients.

Shapes are PyTorch's: images (N, C, *size) and weights (O, C / groups, *taps). Results have
channels-last strides, which the next convolution takes without a copy.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from nplayers.autograd.backend import (
    Array,
    Shape,
    array_module,
    replaceable,
    reshaped,
    try_replacement,
    write,
)

from . import grouped, im2col, piecewise, winograd
from .buffers import empty
from .layout import channels_first, channels_last, contiguous, strided
from .window import Axes, Axis, Phase, count_phases, counts, phases, sizes

# Up to this many phases of a transpose run one by one, which spares interleaving them afterwards.
_FEW_PHASES = 9
# A transpose swaps the roles of kernel and gradient if that cuts its work this many times.
_SWAP_GAIN = 16


@replaceable
def held(x: Array, weight: Array, axes: Axes, groups: int, modes: int | None = None) -> list[Array]:
    """`x` and the weight for one call of `convolve`, and then for its gradients.

    Each is reordered once for all. On a GPU the windows are kept too, where memory allows. With
    `modes`, the weight is a tensor convolution's, and comes back as its `image_weight`.
    """
    weight = weight if modes is None else image_weight(weight, modes)
    return [channels_first(channels_last(x)), weight]


@replaceable
def convolve(x: Array, weight: Array, axes: Axes, groups: int = 1, bias: Array = None) -> Array:
    """y[n, o, i] = bias[o] + Σ weight[o, c, tap] · x[n, c, start + i·stride + tap·dilation]."""
    return _prepared(weight, bias, axes, groups)(x)


def convolver(
    weight: Array, bias: Array | None, axes: Axes, groups: int = 1
) -> Callable[[Array], Array]:
    """`convolve` for many batches, with the weights rearranged once."""
    if array_module(weight) is not np and groups == 1:  # The order in which cuBLAS reads it.
        weight = as_weight(contiguous(as_kernel(weight)))
    reference = _prepared(weight, bias, axes, groups)

    def run(x: Array) -> Array:
        y = try_replacement(convolve, x, weight, axes, groups, bias)
        return reference(x) if y is NotImplemented else y

    return run


@replaceable
def transpose(g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    """The transpose of `convolve`: from an output's gradient to its input's."""
    if not len(g):
        return channels_first(empty((0, *sizes(axes), weight.shape[1] * groups), g))
    if suits_phases(axes):
        return transpose_by_phases(g, weight, axes, groups)
    method = _transpose_exchanged if _suits_exchanging(axes) else _transpose_phases_together
    return method(g, weight, axes, groups)


def suits_phases(axes: Axes) -> bool:
    """Whether `transpose_by_phases` is the best way."""
    return math.prod(map(count_phases, axes)) <= _FEW_PHASES and not _suits_exchanging(axes)


def transpose_by_phases(g: Array, weight: Array, axes: Axes, groups: int) -> Array:
    """`transpose`, with no zeros multiplied.

    The inputs that are equal modulo the stride meet the same taps, so each such phase is a
    convolution of stride 1.
    """
    out, found = empty((len(g), *sizes(axes), weight.shape[1] * groups), g), phases(axes)
    if len(found) < math.prod(min(axis.stride, axis.size) for axis in axes):
        write(out, 0)  # No tap reaches some phases.
    fill_phases(channels_last(g), weight, found, groups, out)
    return channels_first(out)


@replaceable
def fill_phases(g: Array, weight: Array, found: Sequence[Phase], groups: int, out: Array) -> None:
    """Write each phase of a transpose into `out`. Both it and `g` are channels-last."""
    swapped = as_kernel(_swap_channels(weight, groups))
    for places, taps, back in found:
        kernel, target = swapped[taps], out[(slice(None), *places)]
        method = _method(back, kernel, groups, scattered=not target.flags.c_contiguous)
        method.run(g, method.prepare(kernel), None, target)


@replaceable
def weight_gradient(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> Array:
    """The gradient of `convolve` for its weight."""
    xp = array_module(x)
    if not len(x):
        return xp.zeros_like(weight)
    method = _method_for(axes, x.shape[1], len(weight), groups, xp is np)
    return as_weight(method.kernel_gradient(channels_last(x), channels_last(g)))


@replaceable
def gradients(x: Array, g: Array, weight: Array, axes: Axes, groups: int = 1) -> list[Array]:
    """The gradients of `convolve` for its input and for its weight."""
    if len(x) and winograd.suits(axes, as_kernel(weight), groups):
        # ⟨g, convolve(x)⟩ = ⟨x, transpose(g)⟩, so the transpose can give both.
        ((_, taps, back),) = phases(axes)
        method, x = winograd.method_for(back), channels_last(x)
        matrices = method.prepare(as_kernel(weight)[taps].swapaxes(-1, -2))
        out = empty(x.shape, x)
        flipped = method.run_with_gradient(channels_last(g), matrices, out, x)
        return [channels_first(out), as_weight(flipped[taps].swapaxes(-1, -2))]
    return [transpose(g, weight, axes, groups), weight_gradient(x, g, weight, axes, groups)]


def to_images(x: Array, modes: int) -> Array:
    """(N, C, H, W, *kept, *tail) as (N·Π kept, C·Π tail, H, W), where the tail has `modes` axes.

    A tensor convolution is an ordinary one over these images, one for each kept index.
    """
    split = x.ndim - modes
    moved = contiguous(x.transpose(0, *range(4, split), 2, 3, 1, *range(split, x.ndim)))
    images, channels = len(x) * math.prod(x.shape[4:split]), math.prod(moved.shape[split - 1 :])
    return channels_first(moved.reshape(images, *x.shape[2:4], channels))


def from_images(y: Array, shape: Shape, modes: int) -> Array:
    """The inverse of `to_images` for a result of `shape`, and so also its transpose."""
    split = len(shape) - modes
    moved = channels_last(y).reshape(
        shape[0], *shape[4:split], *shape[2:4], shape[1], *shape[split:]
    )
    kept = range(1, split - 3)
    return moved.transpose(0, split - 1, split - 3, split - 2, *kept, *range(split, len(shape)))


def image_weight(weight: Array, modes: int) -> Array:
    """(O, C, kh, kw, *reversed(contract), *produce) as (O·Π produce, C·Π contract, kh, kw).

    `modes` is the length of `contract`.
    """
    # The one copy goes straight to the order in which a matrix product takes the weight.
    moved = contiguous(by_taps(weight, modes))
    return as_weight(moved.reshape(*moved.shape[:2], math.prod(moved.shape[2 : 3 + modes]), -1))


def from_image_weight(weight: Array, shape: Shape, modes: int) -> Array:
    """The inverse of `image_weight` for a result of `shape`, as a view."""
    order = _neuron_order(len(shape), modes)
    moved = reshaped(as_kernel(weight), [shape[axis] for axis in order])
    return moved.transpose([order.index(axis) for axis in range(len(order))])


def by_taps(weight: Array, modes: int) -> Array:
    """A view of a tensor convolution's weight as (kh, kw, C, *contract, O, *produce)."""
    return weight.transpose(_neuron_order(weight.ndim, modes))


def _neuron_order(ndim: int, modes: int) -> Shape:
    return 2, 3, 1, *reversed(range(4, 4 + modes)), 0, *range(4 + modes, ndim)


def _prepared(
    weight: Array, bias: Array | None, axes: Axes, groups: int
) -> Callable[[Array], Array]:
    kernel, sample = as_kernel(weight), (*counts(axes), len(weight))
    method = _method(axes, kernel, groups)
    matrices = method.prepare(kernel)
    if bias is not None and array_module(bias) is np:
        bias = np.tile(bias, (*counts(axes), 1))  # One long inner loop an image.

    def run(x: Array) -> Array:
        out = empty((len(x), *sample), x)
        if len(x):
            method.run(channels_last(x), matrices, bias, out)
        return channels_first(out)

    return run


def _method(
    axes: Axes, kernel: Array, groups: int, scattered: bool = False
) -> piecewise.Method | winograd.Winograd:
    if not scattered and winograd.suits(axes, kernel, groups):
        return winograd.method_for(axes)
    channels, outputs = kernel.shape[-2:]
    on_host = array_module(kernel) is np
    return _method_for(axes, channels * groups, outputs, groups, on_host)


@functools.lru_cache(maxsize=256)
def _method_for(
    axes: Axes, channels: int, outputs: int, groups: int, on_host: bool
) -> piecewise.Method:
    def whole(axes: Axes) -> piecewise.Method:
        method_for = (
            grouped.method_for if grouped.suits(axes, channels, groups) else im2col.method_for
        )
        return method_for(axes, channels, outputs, groups, on_host)

    length = piecewise.piece_length(axes, channels, on_host)
    return whole(axes) if length >= axes[0].count else piecewise.Piecewise(axes, length, whole)


def _transpose_exchanged(g: Array, weight: Array, axes: Axes, groups: int) -> Array:
    """For a kernel far longer than `g`, most of whose taps would meet padding.

    A transpose is symmetric in the two, so `g` is the kernel here, and the kernel the batch.
    """
    swapped = transpose(weight.swapaxes(0, 1), g.swapaxes(0, 1), _exchanged(axes), groups)
    by_group = swapped.reshape(len(swapped), groups, len(g), *sizes(axes))
    return by_group.swapaxes(0, 2).reshape(len(g), -1, *sizes(axes))


def _transpose_phases_together(g: Array, weight: Array, axes: Axes, groups: int) -> Array:
    """For a long stride: one transpose of stride 1, in which the phases are further channels."""
    xp, rank = array_module(g), len(axes)
    lengths = [count_phases(axis) for axis in axes]
    inner, spans = [], []
    for axis, count in zip(axes, lengths, strict=True):
        taps = -(-axis.taps // count)
        dilation = axis.dilation // math.gcd(axis.stride, axis.dilation)
        size = axis.count + (taps - 1) * dilation
        inner.append(Axis(size, axis.count, taps, 1, dilation, 0))
        spans.append(axis._replace(count=size, taps=count))

    split = [n for axis, count in zip(inner, lengths, strict=True) for n in (axis.taps, count)]
    filled = xp.zeros((*weight.shape[:2], *split), weight.dtype)
    whole = filled.reshape(*weight.shape[:2], *map(operator.mul, split[::2], lengths))
    whole[tuple(map(slice, weight.shape))] = weight
    order = (0, 1, *range(3, 2 + 2 * rank, 2), *range(2, 2 + 2 * rank, 2))
    stacked = filled.transpose(order).reshape(len(weight), -1, *split[::2])
    result = channels_last(transpose(g, stacked, tuple(inner), groups))

    channels = weight.shape[1] * groups
    padded = xp.zeros((len(g), *(span.extent for span in spans), channels), g.dtype)
    image, *pitch = (math.prod(padded.shape[place:]) for place in range(1, rank + 2))
    strides = (axis.stride * step for axis, step in zip(axes, pitch, strict=True))
    dilations = (axis.dilation * step for axis, step in zip(axes, pitch, strict=True))
    shape = (*result.shape[:-1], channels, *lengths)
    strided(padded, shape, (image, *strides, 1, *dilations))[...] = result.reshape(shape)

    out = xp.zeros((len(g), *sizes(axes), channels), g.dtype)
    inputs, places = zip(*(span.overlap for span in spans), strict=True)
    out[(slice(None), *inputs)] = padded[(slice(None), *places)]
    return channels_first(out)


def _suits_exchanging(axes: Axes) -> bool:
    return _taps_met(axes) > _SWAP_GAIN * _taps_met(_exchanged(axes))


def _exchanged(axes: Axes) -> Axes:
    """The same reads, with outputs for taps and taps for outputs."""
    return tuple(Axis(a.size, a.taps, a.count, a.dilation, a.stride, a.start) for a in axes)


def _taps_met(axes: Axes) -> int:
    """The most taps that a transpose multiplies for one input."""
    return math.prod(-(-axis.taps // count_phases(axis)) for axis in axes)


def as_kernel(weight: Array) -> Array:
    """(O, C, *taps) as (*taps, C, O)."""
    return weight.transpose(*range(2, weight.ndim), 1, 0)


def as_weight(kernel: Array) -> Array:
    """(*taps, C, O) as (O, C, *taps)."""
    return kernel.transpose(kernel.ndim - 1, kernel.ndim - 2, *range(kernel.ndim - 2))


def _swap_channels(weight: Array, groups: int) -> Array:
    """Inputs for outputs within each group: (O, C / groups, *taps) as (C, O / groups, *taps)."""
    outputs, channels, *taps = weight.shape
    grouped = weight.reshape(groups, outputs // groups, channels, *taps)
    return grouped.swapaxes(1, 2).reshape(groups * channels, outputs // groups, *taps)
