"""Normalisations."""

import operator

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.layers import BatchNorm, GroupNorm, LayerNorm

from ..builder import Builder, Value
from .elementwise import clip, variadic
from .reductions_importing import reduce, square
from .shaping import pad_axes, take


def batch_norm(
    b: Builder,
    x: Value,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    """A `BatchNorm`. With one statistic for each channel, `spatial` has only one meaning."""
    if training_mode or b.outputs > 1:
        raise ValueError("it is in training_mode: export the model in evaluation mode")
    if scale.ndim != 1:
        raise ValueError(
            f"its spatial={spatial} statistics of shape {scale.shape} are not supported"
        )
    # ONNX's momentum is the share that is kept, and PyTorch's the share that is replaced.
    layer = BatchNorm(len(scale), epsilon, 1 - momentum)
    b.layer(layer, weight=scale, bias=bias, running_mean=mean, running_var=variance)
    return b.apply(layer, b.samples(x))


def layer_norm(
    b: Builder,
    x: Value,
    scale: Array,
    bias: Array = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """A `LayerNorm` over the axes from `axis` on. `stash_type` only asks for enough precision."""
    (axis,) = b.axes([axis], x.ndim)
    x, _ = b.along(x, range(axis, x.ndim))
    shape = x.shape[axis:]
    lead = (1,) * axis
    scale, bias = (
        np.broadcast_to(0 if each is None else each, lead + shape).reshape(shape)
        for each in (scale, bias)
    )
    layer = b.layer(LayerNorm(shape, epsilon), weight=scale, bias=bias)
    return b.apply(layer, x)


def group_norm(
    b: Builder,
    x: Value,
    scale: Array,
    bias: Array,
    /,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """A `GroupNorm`. Up to opset 20, the scale and the bias have one number for each group."""
    layer = GroupNorm(num_groups, x.shape[1], epsilon)
    if len(scale) == num_groups:
        scale, bias = (np.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return b.apply(b.layer(layer, weight=scale, bias=bias), b.samples(x))


def instance_norm(
    b: Builder, x: Value, scale: Array, bias: Array, /, *, epsilon: float = 1e-5
) -> Value:
    """A `GroupNorm` with a group for each channel."""
    return group_norm(b, x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


def local_response_norm(
    b: Builder,
    x: Value,
    /,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Value:
    """x / (bias + alpha · the mean square of `size` neighbouring channels)^beta."""
    channels = x.shape[1]
    before, after = (min(each, channels - 1) for each in ((size - 1) // 2, size // 2))
    squares = pad_axes(b, b.broadcast(square, x), {1: (before, after)}, "constant", 0.0)
    shifted = [take(b, squares, 1, range(i, i + channels)) for i in range(before + after + 1)]
    y = variadic(operator.add)(b, *shifted)
    for function, number in (
        (operator.mul, alpha / size),
        (operator.add, bias),
        (operator.pow, -beta),
    ):
        y = b.broadcast(function, y, np.array(number))
    return b.broadcast(operator.mul, x, y)


def lp_norm(b: Builder, x: Value, /, *, axis: int = -1, p: int = 2) -> Value:
    """x over its norm along an axis, and 0 where that is 0."""
    if p not in (1, 2):
        raise ValueError(f"its p must be 1 or 2, not {p}")
    total = reduce(b, b.broadcast(abs if p == 1 else square, x), "sum", [axis])
    total = clip(b, total, np.finfo(np.float32).tiny)
    return b.broadcast(operator.mul, x, b.broadcast(operator.pow, total, np.array(-1 / p)))
