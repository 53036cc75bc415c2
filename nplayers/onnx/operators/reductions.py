"""Reductions, softmax, matrix products and normalizations."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nplayers import functional as F
from nplayers.autograd import Tensor, einsum
from nplayers.autograd.backend import Array
from nplayers.layers import BatchNorm, GroupNorm, LayerNorm, Linear

from ..builder import MIXES_SAMPLES, Builder, Computed, Operand
from .elementwise import Converter, clip, variadic
from .shaping import flatten, pad_axes, take, transpose

Function = Callable[[Tensor], Tensor]


def reduce(
    b: Builder, x: Computed, method: str, axes: Sequence[int], keepdims: bool = True
) -> Computed:
    """The "sum", "mean", "max" or "min" over some axes."""
    axes = b.axes(axes, x.ndim)
    shape = [1 if axis in axes else size for axis, size in enumerate(b.file_shape(x))]
    if long := [axis for axis in axes if b.file_shape(x)[axis] > 1]:
        x, places = b.along(x, long)
        x = b.apply(operator.methodcaller(method, tuple(places), keepdims=True), x)
    return b.reshaped(x, [n for axis, n in enumerate(shape) if keepdims or axis not in axes])


def reduction(
    method: str, first: Function | None = None, last: Function | None = None
) -> Callable[..., Computed]:
    """The converter of a reduction, with element-wise functions before and after it."""

    def convert(
        b: Builder,
        x: Computed,
        /,
        axes: Array = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Computed:
        if axes is None or np.size(axes) == 0:
            axes = [] if noop_with_empty_axes else range(x.ndim)
        x = x if first is None else b.broadcast(first, x)
        y = reduce(b, x, method, np.ravel(axes).tolist(), bool(keepdims))
        return y if last is None else b.broadcast(last, y)

    return convert


def log_sum_exp(
    b: Builder,
    x: Computed,
    /,
    axes: Array = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Computed:
    """log Σ eˣ, with the largest x taken out first so that nothing overflows."""
    over = {"axes": axes, "noop_with_empty_axes": noop_with_empty_axes}
    top = reduction("max")(b, x, **over)
    rest = reduction("sum", operator.methodcaller("exp"), operator.methodcaller("log"))
    y = rest(b, b.broadcast(operator.sub, x, top), **over, keepdims=keepdims)
    return b.broadcast(operator.add, y, b.reshaped(top, b.file_shape(y)))


def global_pool(method: str) -> Converter:
    """The converter of a pool over all the axes after the channels."""

    def convert(b: Builder, x: Computed, /) -> Computed:
        return reduce(b, x, method, range(2, x.ndim))

    return convert


def softmax(log: bool) -> Converter:
    """The converter of a softmax. Up to opset 12, that runs over all the axes from `axis` on."""

    def convert(b: Builder, x: Computed, /, *, axis: int | None = None) -> Computed:
        shape, last = b.file_shape(x), -1 if axis is None else axis
        if b.opset < 13:
            x, last = flatten(b, x, axis=1 if axis is None else axis), -1
        x, (place,) = b.along(x, [last])
        function = functools.partial(F.log_softmax if log else F.softmax, dim=place)
        return b.reshaped(b.apply(function, x), shape)

    return convert


def square(x: Tensor) -> Tensor:
    """x²."""
    return x * x


def gemm(
    b: Builder,
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Computed:
    """alpha·x·weight + beta·bias, as one `Linear` in the usual case."""
    x = _swapped(b, x) if transA and x.ndim > 1 else x
    weight = _swapped(b, weight) if transB else weight
    bias = None if bias is None or beta == 0 else _scaled(b, bias, beta)
    if isinstance(x, Computed) and not isinstance(weight, Computed):
        weight = _scaled(b, weight, alpha)
        if isinstance(bias, np.ndarray) and bias.shape in (weight.shape[1:], (1, weight.shape[1])):
            return _dense(b, x, weight, bias.ravel())
        y = _dense(b, x, weight)
    elif isinstance(weight, Computed):
        y = _scaled(b, matmul(b, x, weight), alpha)
    else:
        y = alpha * b.floats(x) @ b.floats(weight)
    return y if bias is None else b.broadcast(operator.add, y, bias)


def matmul(b: Builder, x: Operand, y: Operand, /) -> Computed:
    """NumPy's `x @ y`. A constant matrix on either side becomes a `Linear`."""
    if y.ndim == 1:
        if isinstance(y, Computed) and b.batch > 1:
            raise ValueError(MIXES_SAMPLES)
        column = matmul(b, x, y.reshape((*y.shape, 1)))
        return column.reshape(column.shape[:-1])
    if not isinstance(y, Computed) and y.ndim == 2:
        return _dense(b, x, y)
    if x.ndim == 1:
        if isinstance(x, Computed) and b.batch > 1:
            raise ValueError(MIXES_SAMPLES)
        row = matmul(b, x.reshape((1, *x.shape)), y)
        return row.reshape((*row.shape[:-2], row.shape[-1]))
    if not isinstance(x, Computed) and x.ndim == 2:
        swapped: Computed = _swapped(b, _dense(b, _swapped(b, y), x.T))
        return swapped
    if b.batch > 1 and isinstance(y, Computed) and y.ndim == 2:
        raise ValueError(MIXES_SAMPLES)
    if x.shape[-1] != y.shape[-2]:
        raise ValueError(f"it cannot multiply the shapes {x.shape} and {y.shape}")
    rank = max(x.ndim, y.ndim)
    if b.batch > 1 and any(isinstance(each, Computed) and each.ndim < rank for each in (x, y)):
        raise ValueError(MIXES_SAMPLES)
    x, y = (b.of_one_sample(each, rank) for each in (x, y))
    shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    skipped = int(rank > 2 and shape[0] == 1)

    def operand(each: Operand) -> Any:
        held = ((1,) * (rank - each.ndim) + each.shape)[skipped:]
        return b.hold(each, held) if isinstance(each, Computed) else b.parameter(each.reshape(held))

    return b.apply(operator.matmul, operand(x), operand(y)).reshape(shape)


def contraction(b: Builder, /, *operands: Operand, equation: str) -> Computed:
    """NumPy's `einsum`. Our own batch axis gets a letter that the equation lacks."""
    from opt_einsum import get_symbol
    from opt_einsum.parser import parse_einsum_input

    shaped = [np.broadcast_to(0.0, each.shape) for each in operands]
    joined, result, _ = parse_einsum_input([equation.replace(" ", ""), *shaped])
    own = next(s for s in map(get_symbol, range(len(joined) + 1)) if s not in joined)
    terms, arguments = list[str](), list[Any]()
    for term, each in zip(joined.split(","), operands, strict=True):
        if len(set(term)) < len(term):
            raise ValueError(f"its equation {equation!r} takes a diagonal, which is not supported")
        is_computed = isinstance(each, Computed)
        keeps_batch = term[:1] == result[:1] != "" if is_computed else result[:1] not in [*term]
        if b.batch > 1 and not keeps_batch:
            raise ValueError(MIXES_SAMPLES)
        terms.append(own * is_computed + term)
        arguments.append(b.hold(each, each.shape) if is_computed else b.parameter(each))
    y = b.apply(functools.partial(einsum, f"{','.join(terms)}->{own}{result}"), *arguments)
    return y.reshape(y.held)


def _dense(b: Builder, x: Computed, weight: Array, bias: Array = None) -> Computed:
    inputs, outputs = weight.shape
    layer = b.layer(Linear(inputs, outputs, bias is not None), weight=weight.T, bias=bias)
    return b.apply(layer, b.along(x, [-1])[0])


def _swapped(b: Builder, x: Operand) -> Operand:
    order = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    return transpose(b, x, perm=order) if isinstance(x, Computed) else x.transpose(order)


def _scaled(b: Builder, x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    if isinstance(x, Computed):
        return b.broadcast(operator.mul, x, np.array(factor))
    return np.asarray(factor * b.floats(x))


def batch_norm(
    b: Builder,
    x: Computed,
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
) -> Computed:
    """A `BatchNorm`. With one statistic for each channel, `spatial` has only one meaning."""
    if training_mode or b.outputs > 1:
        raise ValueError("it is in training_mode: export the model in evaluation mode")
    if scale.ndim != 1:
        raise ValueError(
            f"its spatial={spatial} statistics of shape {scale.shape} are not supported"
        )
    # ONNX's momentum is the fraction that is kept, and PyTorch's the fraction that is replaced.
    layer = BatchNorm(len(scale), epsilon, 1 - momentum)
    b.layer(layer, weight=scale, bias=bias, running_mean=mean, running_var=variance)
    return b.apply(layer, b.samples(x))


def layer_norm(
    b: Builder,
    x: Computed,
    scale: Array,
    bias: Array = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Computed:
    """A `LayerNorm` over the axes from `axis` on. `stash_type` only asks for enough precision."""
    (axis,) = b.axes([axis], x.ndim)
    x, _ = b.along(x, range(axis, x.ndim))
    shape, lead = x.shape[axis:], (1,) * axis
    given = [each for each in (scale, bias) if each is not None]
    if np.broadcast_shapes(lead + shape, *(each.shape for each in given)) != lead + shape:
        # They also differ along the axes that are not normalized.
        y = b.broadcast(operator.mul, b.apply(b.layer(LayerNorm(shape, epsilon, False)), x), scale)
        return y if bias is None else b.broadcast(operator.add, y, bias)
    scale, bias = (
        np.broadcast_to(0 if each is None else each, lead + shape).reshape(shape)
        for each in (scale, bias)
    )
    layer = b.layer(LayerNorm(shape, epsilon), weight=scale, bias=bias)
    return b.apply(layer, x)


def group_norm(
    b: Builder,
    x: Computed,
    scale: Array,
    bias: Array,
    /,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Computed:
    """A `GroupNorm`. Up to opset 20, the scale and the bias have one number for each group."""
    layer = GroupNorm(num_groups, x.shape[1], epsilon)
    if len(scale) == num_groups:
        scale, bias = (np.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return b.apply(b.layer(layer, weight=scale, bias=bias), b.samples(x))


def instance_norm(
    b: Builder, x: Computed, scale: Array, bias: Array, /, *, epsilon: float = 1e-5
) -> Computed:
    """A `GroupNorm` with a group for each channel."""
    return group_norm(b, x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


def local_response_norm(
    b: Builder,
    x: Computed,
    /,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Computed:
    """x / (bias + alpha · the mean square of `size` neighboring channels)^beta."""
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


def lp_norm(b: Builder, x: Computed, /, *, axis: int = -1, p: int = 2) -> Computed:
    """x over its norm along an axis, and 0 where that is 0."""
    if p not in (1, 2):
        raise ValueError(f"its p must be 1 or 2, not {p}")
    total = reduce(b, b.broadcast(abs if p == 1 else square, x), "sum", [axis])
    total = clip(b, total, np.finfo(np.float32).tiny)
    return b.broadcast(operator.mul, x, b.broadcast(operator.pow, total, np.array(-1 / p)))
