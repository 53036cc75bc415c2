"""Batch normalization of (N, C, ...), with the activation that may follow it.

The arithmetic on per-channel numbers is fused too: on a GPU each operation would cost a launch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import (
    Array,
    as_array,
    fused,
    multiply,
    replaceable,
    try_replacement,
    ufuncs,
)

from .buffers import empty, scratch
from .channels import Activation, Channels, Limits, prelu_rows_gradient
from .pointwise import where_between
from .threads import map_tiles

SumEach = Callable[[list[Array]], list[Array]]
"""Sums each array over the processes that share a batch."""


class Norm(NamedTuple):
    """y = scale·x + shift = scale·(x − mean) + bias, where scale = weight·inverse_std."""

    mean: Array
    inverse_std: Array
    scale: Array
    shift: Array
    bias: Array


class Running(NamedTuple):
    """The running averages of the mean and of the unbiased variance, and their count of batches."""

    means: Array
    variances: Array
    seen: Array


def statistics(x: Array, size: int, sum_each: SumEach) -> tuple[Array, Array]:
    """The float64 mean and variance of each channel, which has `size` values in the whole batch."""
    total, squares = sum_each(list(moments(x)))
    return _mean_and_variance(total, squares, float(size))


@replaceable
def moments(x: Array) -> tuple[Array, Array]:
    """Each channel's sum and its sum of squares, in float64.

    Values are centered on the first tile's mean, so that a large mean costs float32 no digits.
    """
    view = Channels(x, x.shape[1])
    first = view.x[view.tiles[0]] if view.tiles else view.x
    pivot = view.sums(first) / max(first.size // view.count, 1)
    center = view.spread(pivot)

    def work(part: slice) -> list[Array]:
        rows = view.x[part]
        centered = view.xp.subtract(rows, center, out=scratch("centered", rows.shape, x))
        return [view.sums(centered), view.dots(centered, centered)]

    total, squares = view.totals(work)
    return _uncenter(pivot.astype(np.float64), total, squares, float(x.size // view.count))


def norm(mean: Array, variance: Array, eps: float, weight: Array, bias: Array) -> Norm:
    """The per-channel numbers of the forward and backward passes, in the weight's type."""
    return Norm(*_norm(weight, bias, mean, variance, eps), bias)


def track(
    weight: Array,
    bias: Array,
    eps: float,
    sums: Sequence[Array],
    size: int,
    running: Running,
    momentum: float | None,
) -> tuple[Norm, Running]:
    """From the whole batch's `moments`, its `norm` and the moved averages: one launch on a GPU.

    Without a `momentum`, all batches weigh alike.
    """
    found = try_replacement(track, weight, bias, eps, sums, size, running, momentum)
    if found is not NotImplemented:
        return found  # type: ignore[no-any-return]
    mean, variance = _mean_and_variance(sums[0], sums[1], float(size))
    seen, share = map(as_array, _count_batch(running.seen))
    share = share if momentum is None else momentum
    moved = blend(running.means, running.variances, mean, variance, size / (size - 1), share)
    return norm(mean, variance, eps, weight, bias), Running(*moved, seen)


@replaceable
def gradients(
    x: Array, g: Array, by: Norm, activation: Activation, size: int, sum_each: SumEach | None
) -> list[Array]:
    """The gradients for x, the weight, the bias and, if a PReLU follows, each channel's slope.

    `sum_each` is None if the statistics were not the batch's own. Only x was saved, so the
    activation's input is computed again.
    """
    view = Channels(x, x.shape[1])
    g, out = view.of(g), empty(view.x.shape, x)
    center, gain = view.spread(by.mean), view.spread(by.scale)
    shift = None if activation is None else view.spread(by.shift)
    slope = None if isinstance(activation, Limits | None) else view.spread(activation)

    def sums(part: slice) -> list[Array]:
        rows, upstream, to_slope = view.x[part], g[part], []
        centered = scratch("centered", rows.shape, x)
        if activation is None:
            view.xp.subtract(rows, center, out=centered)
        else:
            normal, upstream = scratch("normal", rows.shape, x), out[part]
            _normalize(rows, center, gain, shift, centered, normal)
            if isinstance(activation, Limits):
                where_between(normal, g[part], *activation, upstream)
            else:
                to_slope = [prelu_rows_gradient(view, normal, g[part], slope, upstream)]
        return [view.sums(upstream), view.dots(upstream, centered), *to_slope]

    to_bias, along, *to_slope = view.totals(sums)
    from_x, constant = statistics_terms(by, to_bias, along, size, sum_each)
    from_x, constant = view.spread(from_x), view.spread(constant)
    upstream = g if activation is None else out

    def combine(part: slice) -> None:
        rows = view.x[part]
        spare = scratch("normal", rows.shape, x)
        _combine(upstream[part], gain, rows, from_x, constant, spare, out[part])

    map_tiles(combine, view.tiles, x)
    return [view.layout.restore(out), along * by.inverse_std, to_bias, *to_slope]


def statistics_terms(
    by: Norm, total: Array, along: Array, size: int, sum_each: SumEach | None
) -> tuple[Array, Array]:
    """The statistics depend on x, which adds from_x·x + constant to its gradient.

    `total` and `along` are this process's sums of g and of g·(x − mean).
    """
    sums = [total, along]
    total, along = [multiply(each, 0) for each in sums] if sum_each is None else sum_each(sums)
    return _terms(by.scale, by.inverse_std, by.mean, total, along, float(max(size, 1)))


@fused
def blend(
    means: Array, variances: Array, mean: Array, variance: Array, unbias: float, momentum: float
) -> tuple[Array, Array]:
    """The running averages, moved by `momentum` of the way to `mean` and to variance·unbias."""
    return (
        (means + (mean - means) * momentum).astype(means.dtype),
        (variances + (variance * unbias - variances) * momentum).astype(variances.dtype),
    )


@fused
def _count_batch(seen: Array) -> tuple[Array, Array]:
    """The count with one more batch, and the momentum that weighs all those batches alike."""
    return seen + 1, 1.0 / (seen.astype(np.float64) + 1.0)


@fused
def _uncenter(pivot: Array, total: Array, squares: Array, count: float) -> tuple[Array, Array]:
    """From Σ(x − pivot) and Σ(x − pivot)² to Σx and Σx²."""
    whole = pivot * count + total
    return whole, pivot * (whole + total) + squares


@fused
def _mean_and_variance(total: Array, squares: Array, size: float) -> tuple[Array, Array]:
    mean = total / size
    return mean, ufuncs(total).maximum(squares / size - mean * mean, 0.0)


@fused
def _norm(
    weight: Array, bias: Array, mean: Array, variance: Array, eps: float
) -> tuple[Array, Array, Array, Array]:
    inverse_std = 1.0 / ufuncs(weight).sqrt(variance + eps)
    scale, kind = weight * inverse_std, weight.dtype
    shift = bias - scale * mean
    return mean.astype(kind), inverse_std.astype(kind), scale.astype(kind), shift.astype(kind)


@fused
def _normalize(
    x: Array, mean: Array, scale: Array, shift: Array, centered: Array, y: Array
) -> None:
    ufuncs(x).subtract(x, mean, centered)
    ufuncs(x).multiply(x, scale, y)
    y += shift


@fused
def _terms(
    scale: Array, inverse_std: Array, mean: Array, total: Array, along: Array, size: float
) -> tuple[Array, Array]:
    from_x = -scale * inverse_std * (inverse_std * along / size)
    constant = -scale * (total / size) - from_x * mean
    return from_x.astype(scale.dtype), constant.astype(scale.dtype)


@fused
def _combine(
    g: Array, scale: Array, x: Array, from_x: Array, constant: Array, spare: Array, out: Array
) -> None:
    ufuncs(g).multiply(x, from_x, spare)
    spare += constant
    ufuncs(g).multiply(g, scale, out)
    out += spare
