"""Float steps between a `Dequantize` and a `Quantize`, as in a QDQ file, as integer primitives.

Every rounding of the model stays, and none is added. What has no integer form stays in float.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers import runtime as rt
from nplayers.autograd.backend import Array, Shape
from nplayers.runtime.primitive import INT32
from nplayers.runtime.quantized import IntegerPrimitive, moves_bytes, weight_names

from ..rewriting import Rule, Value, apply, rewrite

MOST_AXES = 2
"""Of an integer window: the C kernels slide those over signals and images."""

_BYTES = np.arange(256, dtype=np.uint8)
# The most steps in a row that become one table. The search may double with each.
_DEEPEST_TABLE = 8


def with_integers(graph: rt.Graph, shape: Shape, fired: Counter[str]) -> rt.Graph:
    """A flat graph with all the integer primitives and int8 weights that give its results."""
    rules: dict[str, Rule] = {
        "conversions moved": _move_conversion,
        "activations into tables": _into_table,
        "tables joined": _join_table,
        "layers into integers": _into_integers,
    }
    nodes = rewrite(graph, shape, rules, fired).nodes
    return rt.Graph([rt.Node(_with_int8_weights(step), inputs) for step, inputs in nodes])


def unrounded(graph: rt.Graph) -> rt.Graph:
    """A graph without its conversions and tables, in which a final softmax still sums to 1."""
    conversions = rt.Quantize | rt.Dequantize | rt.Lookup
    if not any(isinstance(step, conversions) for step, _ in graph.nodes):
        return graph
    return graph.map_inner(lambda steps: [s for s in steps if not isinstance(s, conversions)])


def int8_rows(weight: Array) -> tuple[Array, Array] | None:
    """Whole numbers from -127 to 127 and a scale for each row, if a weight is their product."""
    rows = weight.reshape(len(weight), -1).astype(np.float64)
    tops = np.abs(rows).max(axis=1)
    pending, scales = tops != 0, np.ones(len(rows))
    fractions = rows / np.where(pending, tops, 1)[:, None]
    for top in range(127, 0, -1):
        found = np.flatnonzero(pending)
        for width in 8, None:  # A few columns rule out most rows.
            steps = fractions[found, :width] * top
            found = found[(np.abs(steps - np.rint(steps)) <= 5e-7 * top).all(axis=1)]
        scales[found], pending[found] = tops[found] / top, False
    if pending.any() or scales.min() < np.finfo(np.float32).tiny:
        return None
    return np.rint(rows / scales[:, None]).astype(np.int8).reshape(weight.shape), scales


def _with_int8_weights(step: Any) -> Any:
    if weight_names(type(step)) == ("weight",) and (found := int8_rows(step.weight)):
        return rt.Int8Weights(step, [found[1].astype(np.float32)])
    return step


def _move_conversion(value: Value) -> Value | None:
    """A step that only picks among numbers, done on their bytes."""
    step = value.primitive
    if isinstance(step, rt.Quantize):
        move = value.source.absorbable
        if move is None or not moves_bytes(move):
            return None
        if isinstance(move, rt.Pad):
            move = dataclasses.replace(move, value=step.run(np.array([move.value])).item())
        return apply(move, *(apply(step, each) for each in value.source.inputs))
    if step is None or not moves_bytes(step) or not (grids := _grids(value.inputs)):
        return None
    if len({(each.scale, each.zero) for each in grids}) > 1:
        return None
    if isinstance(step, rt.Pad):
        if not len(found := np.flatnonzero(grids[0].run(_BYTES) == step.value)):
            return None
        step = dataclasses.replace(step, value=found[0])
    return apply(grids[0], apply(step, *(each.source for each in value.inputs)))


def _grids(values: Sequence[Value]) -> list[rt.Dequantize]:
    """The conversions that make some values; empty unless each is made by one."""
    found = [each.primitive for each in values if isinstance(each.primitive, rt.Dequantize)]
    return found if len(found) == len(values) else []


def _into_table(value: Value) -> Value | None:
    """Any function of one byte."""
    if not isinstance(value.primitive, rt.Quantize):
        return None
    with np.errstate(all="ignore"):
        if (found := _tabulated(value.source, _DEEPEST_TABLE)) is None:
            return None
        return _looked_up(value.primitive.run(found[1])[0], found[0])


def _tabulated(value: Value, depth: int) -> tuple[Value, Array] | None:
    """The bytes that a value is an element-wise function of, and that function at each byte."""
    if isinstance(step := value.primitive, rt.Dequantize):
        return value.source, step.run(_BYTES[None]).astype(np.float64)
    unary = rt.Rectifier | rt.ScaleShift | rt.Clip | rt.Elementwise | rt.Binarize
    if not depth or not isinstance(step, unary | rt.Add | rt.Multiply):
        return None
    if any(each.size > 1 for each in step.arrays()):
        return None
    parts = [part for each in value.inputs if (part := _tabulated(each, depth - 1))]
    if len(parts) < len(value.inputs) or len({source for source, _ in parts}) > 1:
        return None
    return parts[0][0], step.run(*(table for _, table in parts))


def _looked_up(table: Array, source: Value) -> Value:
    return source if (table == _BYTES).all() else apply(rt.Lookup(table), source)


def _join_table(value: Value) -> Value | None:
    """A table of a table, or one that only clips, as the limits of the step before it."""
    if not isinstance(value.primitive, rt.Lookup):
        return None
    table, first = value.primitive.table, value.source.absorbable
    if isinstance(first, rt.Lookup):
        return _looked_up(table[first.table], value.source.source)
    if not isinstance(first, IntegerPrimitive):
        return None
    if (table != _BYTES.clip(table[0], table[-1])).any():
        return None
    limits: dict[str, Any] = {end: int(table[getattr(first, end)]) for end in ("low", "high")}
    return apply(dataclasses.replace(first, **limits), *value.source.inputs)


def _into_integers(value: Value) -> Value | None:
    """A layer, an average, a sum or a product of dequantized values, perhaps clipped."""
    if not isinstance(out := value.primitive, rt.Quantize):
        return None
    limits = clip_limits(value.source.primitive)
    made = value.source.source if limits else value.source
    low, high = out.run(np.array(limits or (-np.inf, np.inf))).tolist()
    try:
        return _integer_form(made, out, {"low": low, "high": high})
    except OverflowError:
        return None


def _integer_form(value: Value, out: rt.Quantize, limits: dict[str, Any]) -> Value | None:
    step, grids = value.primitive, _grids(value.inputs)
    if len(value.shape) > MOST_AXES + 1:
        return None
    if isinstance(step, rt.Add) and len(value.inputs) == 2 and not grids:
        for layer, addend in value.inputs, value.inputs[::-1]:
            fits = isinstance(layer.absorbable, rt.Convolution) and layer.shape == addend.shape
            if fits and _grids([layer.source, addend]):
                return _layer(layer.primitive, layer.source, out, limits, addend)
    if not grids:
        return None
    gains = np.array([each.scale / out.scale for each in grids])
    zeros, sources = [each.zero for each in grids], [each.source for each in value.inputs]
    shape = value.source.shape
    if isinstance(step, rt.Reduce) and step.operation == "mean" and 0 not in step.axes:
        step = rt.AveragePool(reduced_window(step, shape))
    match step:
        case rt.Convolution() | rt.Dense():
            return _layer(step, value.source, out, limits)
        case rt.ScaleShift() if shape:
            # As a depthwise convolution, over at least one axis.
            image = shape if len(shape) > 1 else (*shape, 1)
            weight = np.broadcast_to(step.scale, shape[0]).reshape(-1, *(1,) * len(image))
            bias = np.broadcast_to(_or_zero(step.bias), shape[0])
            depthwise = rt.Convolution(weight, bias, groups=shape[0])
            found = _layer(depthwise, apply(grids[0], _reshaped(sources[0], image)), out, limits)
            return found and _reshaped(found, shape)
        case rt.AveragePool() if not step.ceil_mode and (
            step.count_include_pad or not any(step.padding)
        ):
            source, window = _bordered(sources[0], step.padding, zeros[0])
            multiplier = as_int32(gains[0] * 2**32 / math.prod(step.kernel_size)).item()
            offset = _offset(out, -gains[0] * zeros[0]).item()
            pool = rt.IntegerAveragePool(
                step.kernel_size, multiplier, offset, stride=step.stride, **window, **limits
            )
            return apply(pool, source)
        case rt.Add() if len(grids) == 2:
            offset = _offset(out, 1 / 512 - gains @ zeros).item()  # Both terms are rounded down.
            return apply(
                rt.IntegerAdd(as_int32(gains * 2**24).tolist(), offset, **limits), *sources
            )
        case rt.Multiply() if len(grids) == 2:
            multiplier = as_int32(gains[0] * grids[1].scale * 2**32).item()
            offset = _offset(out, 0).item()
            return apply(rt.IntegerMultiply(zeros, multiplier, offset, **limits), *sources)
    return None


def _layer(
    layer: Any, x: Value, out: rt.Quantize, limits: dict[str, Any], addend: Value | None = None
) -> Value | None:
    """A dense layer or a convolution of the dequantized `x`, if its weights are int8."""
    if (found := int8_rows(layer.weight)) is None:
        return None
    (weight, scales), (grid,) = found, _grids([x])
    rows = weight.reshape(len(weight), -1)
    multiplier = as_int32(rows.any(axis=1) * scales * grid.scale / out.scale * 2**32)
    level = _or_zero(layer.bias) / out.scale - multiplier / 2**32 * grid.zero * rows.sum(axis=1)
    if isinstance(layer, rt.Dense):
        return apply(rt.IntegerDense(weight, multiplier, _offset(out, level), **limits), x.source)
    source, fields = _bordered(x.source, layer.padding, grid.zero)
    fields |= limits | {"stride": layer.stride, "dilation": layer.dilation, "groups": layer.groups}
    if addend is None:
        offset = _offset(out, level)
        return apply(rt.IntegerConvolution(weight, multiplier, offset, **fields), source)
    (other,) = _grids([addend])
    gain = other.scale / out.scale
    fields["addend_multiplier"] = as_int32(gain * 2**24).item()
    offset = _offset(out, level - gain * other.zero)
    return apply(
        rt.ResidualConvolution(weight, multiplier, offset, **fields), source, addend.source
    )


def _reshaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else apply(rt.Reshape(shape), x)


def _or_zero(bias: Array | None) -> Array:
    return np.zeros(1) if bias is None else bias


def _offset(out: rt.Quantize, level: Array) -> Array:
    """The offset that adds `level` steps and the zero point, and rounds."""
    return as_int32(256 * (level + out.zero + 0.5))


def _bordered(x: Value, padding: Shape, zero: int) -> tuple[Value, dict[str, Any]]:
    """The bytes that a window reads, and its fields."""
    has_pad, fields = border(x.primitive, padding, zero)
    return x.source if has_pad else x, fields | {"zero": zero}


def border(source: Any, padding: Shape, zero: int) -> tuple[bool, dict[str, Any]]:
    """Whether a window's `source` only pads with `zero`, and the fields of the whole border."""
    before = after = np.array(padding)
    if has_pad := isinstance(source, rt.Pad) and source.is_spatial and source.value == zero:
        before, after = before + source.before[1:], after + source.after[1:]
    return has_pad, {"before": tuple(before), "after": tuple(after)}


def clip_limits(primitive: rt.Primitive | None) -> tuple[float, float] | None:
    """The bounds of a primitive that only clips."""
    if isinstance(primitive, rt.Rectifier) and primitive.slope is None:
        return 0.0, math.inf
    return (primitive.low, primitive.high) if isinstance(primitive, rt.Clip) else None


def reduced_window(reduce: rt.Reduce, shape: Shape) -> Shape:
    """The kernel of the pooling that reduces the same axes, or () if there is none."""
    if 0 in reduce.axes or len(shape) > MOST_AXES + 1:
        return ()
    return tuple(size if axis in reduce.axes else 1 for axis, size in enumerate(shape))[1:]


def as_int32(exact: Any) -> Any:
    """Numbers rounded to int32, or an OverflowError."""
    rounded = np.rint(exact)
    if not (np.abs(rounded) <= INT32).all():
        raise OverflowError("a multiplier or an offset does not fit 32 bits")
    return rounded.astype(np.int32)
