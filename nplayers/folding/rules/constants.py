"""Scales and shifts, such as BatchNorm's, merged into the weights beside them.

A model may subtract an offset exactly and only then multiply: s·(x − c). As s·x − s·c, each term is
rounded before they cancel. So no rule moves a shift past a factor that would make it large.
"""

import dataclasses
import math

import numpy as np

from nplayers.artifact.precision import LARGE_SHIFT, gain, is_large, largest
from nplayers.autograd.backend import Array
from nplayers.runtime import Affine, Convolution, Dense, Primitive, ScaleShift

from ..rewriting import Value, apply


def join_constants(value: Value) -> Value | None:
    """Two scales and shifts as one, unless their arrays would multiply out."""
    last = value.changeable
    if not isinstance(last, ScaleShift | Affine):
        return None
    first, rank = value.source.absorbable, len(value.shape)
    if not isinstance(first, ScaleShift | Affine) or _cancels(first, last, value):
        return None
    (inner, shift), (outer, bias) = (_spread(each, rank) for each in (first, last))
    scale, bias = inner * outer, shift * outer + bias
    if scale.size > max(inner.size, outer.size):
        return None
    bias = bias if bias.any() else None
    if isinstance(first, ScaleShift) and isinstance(last, ScaleShift):
        both = ScaleShift(scale.reshape(-1), None if bias is None else bias.reshape(-1))
        return apply(both, value.source.source)
    return apply(Affine(scale, bias), value.source.source)


def by_channel(value: Value) -> Value | None:
    """An `Affine` that varies only by channel, as a `ScaleShift`."""
    if not isinstance(step := value.primitive, Affine):
        return None
    if value.shape != value.source.shape or step.scale.size != len(step.scale):
        return None
    bias = None if step.bias is None else step.bias.reshape(-1)
    return apply(ScaleShift(step.scale.reshape(-1), bias), value.source)


def into_earlier_weights(value: Value) -> Value | None:
    """A scale and a shift of a layer's outputs."""
    last, merged = value.primitive, None
    if not isinstance(last, ScaleShift | Affine):
        return None
    is_alike = value.source.followed_alike
    first = value.source.primitive if is_alike else value.source.absorbable
    # Merged into another scale, a shared one would be copied for each use.
    is_copy = value.shared and isinstance(first, ScaleShift) and not is_alike
    if first is None or is_copy or _cancels(first, last, value):
        return None
    if isinstance(last, ScaleShift):
        merged = first.scaled(last.scale, _bias(last), value.source.source.shape)
    elif isinstance(first, Dense) and last.scale.size == last.scale.shape[-1] <= len(first.weight):
        merged = first.scaled(last.scale.ravel(), _bias(last).ravel(), first.weight.shape[1:])
    return None if merged is None else apply(merged, value.source.source)


def into_later_weights(value: Value) -> Value | None:
    """A scale and a shift of a layer's inputs, unless the layer pads them with unshifted zeros."""
    layer = value.changeable
    if not isinstance(layer, Convolution | Dense):
        return None
    first, shape = value.source.absorbable, value.source.shape
    if not isinstance(first, ScaleShift) or _cancels(first, layer, value):
        return None
    if isinstance(layer, Dense):
        groups, channels = 1, shape[-1]
        if len(shape) > 1 and first.scale.size > 1:
            return None
    else:
        groups, channels = layer.groups, shape[0]
        if any(layer.padding) and _bias(first).any():
            return None
    weight = layer.weight.reshape(groups, -1, channels // groups, math.prod(layer.weight.shape[2:]))
    scale, shift = (
        np.broadcast_to(each, channels).reshape(groups, 1, -1, 1)
        for each in (first.scale, _bias(first))
    )
    bias = (weight * shift).sum(axis=(2, 3)).reshape(-1) + (0 if layer.bias is None else layer.bias)
    merged = dataclasses.replace(
        layer,
        weight=(weight * scale).reshape(layer.weight.shape),
        bias=bias if bias.any() else None,
    )
    return apply(merged, value.source.source)


def _cancels(first: Primitive, last: Primitive, value: Value) -> bool:
    """Whether two steps, of which `last` makes `value`, would lose digits or give NaN as one."""
    shift, own = getattr(first, "bias", None), largest(getattr(last, "bias", None))
    if not math.isfinite(gain(first) + gain(last) + own):
        return True
    moved = largest(shift) * gain(last)
    if isinstance(first, ScaleShift | Affine):
        return is_large(shift, gain(last) * value.later_gain) or moved > LARGE_SHIFT
    # A layer's bias meets sums that are rounded already, so only the next factor counts. Beside a
    # shift as large, such as a BatchNorm's or a regression's, it adds no error of another order.
    return moved > LARGE_SHIFT + own and is_large(shift, gain(last))


def _bias(stage: ScaleShift | Affine) -> Array:
    return np.zeros_like(stage.scale) if stage.bias is None else stage.bias


def _spread(stage: ScaleShift | Affine, rank: int) -> list[Array]:
    """The scale and the bias, with a sample's rank."""
    arrays = stage.scale, _bias(stage)
    return [array.reshape(*array.shape, *(1,) * (rank - array.ndim)) for array in arrays]
