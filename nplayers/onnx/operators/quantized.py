"""Quantized operators. A value of whole numbers is held as floats, and folding finds its bytes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers import runtime as rt
from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, to_device, to_host
from nplayers.layers.shaping import where
from nplayers.tracing import traced_as

from ..builder import Builder, Computed, Operand
from .reductions import matmul, reduce
from .windows import convolution

_KEEP_INTEGERS = frozenset(
    """
    Identity Reshape Flatten Squeeze Unsqueeze Transpose DepthToSpace SpaceToDepth Concat Slice
    Split Gather GatherND Expand Tile Pad MaxPool Clip Relu Max Min ReduceMax ReduceMin
    ArrayFeatureExtractor
    """.split()  # noqa: SIM905
)
_EXACT = {np.int32: ("Add", "Sub"), np.int64: ("Add", "Sub", "Mul", "Neg", "Abs", "ReduceSum")}
_TRUTHS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "And", "Or")
TRUNCATED = "truncated"
"""The type of floats that a file casts to integers. Only an embedding can take them as they are."""
_READ_INTEGERS = ("Cast", "CastLike", "Shape", "Size", "DequantizeLinear", "Scaler", "Normalizer")

_UINT8, _INT8 = 2, 3
_TO_BYTES = rt.Quantize(1.0), rt.Dequantize(1.0)
# What each type's numbers are below the bytes that stand for them.
_SHIFTS = {np.dtype(np.uint8): 0, np.dtype(np.int8): 128}


def whole_type(name: str, inputs: Sequence[Any], types: Sequence[Any], attributes: Any) -> Any:
    """The integer type of an operator's first output, from those of its inputs; None for floats.

    It refuses to do to whole numbers what may wrap or truncate in their own type.
    """
    if name == "Gather" and not isinstance(inputs[0], Computed):
        return np.int64 if inputs[0].dtype.kind in "iu" else None
    if TRUNCATED in types:
        if name not in _KEEP_INTEGERS:
            raise ValueError("it reads a Cast of floats to integers, which only Gather can look up")
        return TRUNCATED
    if name in _TRUTHS:
        return np.bool_
    if name == "Where":
        is_whole = any(getattr(each, "dtype", None) in (np.int32, np.int64) for each in inputs[1:])
        return next(filter(None, types[1:]), np.int64 if is_whole else None)
    kind = next((each for each in types if each is not None), None)
    if name == "QuantizeLinear":
        return _zero_point([*inputs, None][2], attributes.get("output_dtype", 0)).dtype.type
    if name == "DynamicQuantizeLinear":
        return np.uint8
    if name in ("MatMulInteger", "ConvInteger"):
        return np.int32
    if kind is None or name in _READ_INTEGERS:
        return None
    if name in _KEEP_INTEGERS or name in _EXACT.get(kind, ()):
        return kind
    raise ValueError("it is not supported on whole numbers that depend on the input")


def quantize(
    b: Builder,
    x: Computed,
    scale: Array,
    zero_point: Array = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Computed:
    """round(x / scale) + zero_point, kept within int8 or uint8."""
    zero_point = _zero_point(zero_point, output_dtype)
    if (shift := _SHIFTS.get(zero_point.dtype)) is None:
        raise ValueError("activations can be quantized only to int8 or uint8")
    scale, zero = _along(b, x, axis, block_size, scale, zero_point)
    if scale.size == zero.size == 1:
        steps = rt.Quantize(scale.item(), int(zero.item()) + shift), rt.Dequantize(1.0, shift)
        return _mapped(b, x, *steps)
    return _quantized(b, x, scale, zero, shift)


def dequantize(
    b: Builder,
    x: Computed,
    scale: Array,
    zero_point: Array = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Computed:
    """(x − zero_point)·scale."""
    zero_point = np.zeros((), np.int32) if zero_point is None else zero_point
    shift = _SHIFTS.get(zero_point.dtype)
    scale, zero = _along(b, x, axis, block_size, scale, zero_point)
    if shift is not None and scale.size == zero.size == 1 and scale.item() > 0:
        steps = rt.Quantize(1.0, shift), rt.Dequantize(scale.item(), int(zero.item()) + shift)
        return _mapped(b, x, *steps)
    return b.broadcast(operator.mul, _less(b, x, zero), scale)


def dynamic_quantize(b: Builder, x: Computed, /) -> list[Computed]:
    """x as uint8 over its own range, with that scale and that zero point."""
    low, high = (reduce(b, x, end, range(x.ndim), keepdims=False) for end in ("min", "max"))
    below = b.broadcast(lambda low: (-low).clip(0, np.inf), low)
    scale = b.broadcast(_dynamic_scale, below, high)
    zero = _quantized(b, below, scale, np.zeros(()), 0)
    return [_quantized(b, x, scale, zero, 0), scale, zero]


def matmul_integer(
    b: Builder, x: Operand, y: Operand, x_zero: Operand = None, y_zero: Operand = None, /
) -> Computed:
    """The product of two matrices, each less its zero point."""
    if x_zero is not None and x_zero.ndim == 1:  # One for each row.
        x_zero = x_zero.reshape((*x_zero.shape, 1))
    return matmul(b, _less(b, x, x_zero), _less(b, y, y_zero))


def convolution_integer(
    b: Builder,
    x: Computed,
    weight: Array,
    x_zero: Operand = None,
    weight_zero: Array = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Computed:
    """The convolution of an input and a weight, each less its zero point."""
    return convolution(
        b,
        _less(b, x, x_zero),
        _less(b, weight.T, weight_zero).T,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )


def look_up(b: Builder, table: Array, x: Computed) -> Computed:
    """The entries of a table of 256 bytes, for indices that are uint8."""
    if table.shape != (256,) or table.dtype != np.uint8:
        raise ValueError("with indices that depend on the input, its data must be 256 of uint8")
    return _mapped(b, x, _TO_BYTES[0], rt.Lookup(table), _TO_BYTES[1])


def _zero_point(given: Array, code: int) -> Array:
    types = {0: np.uint8, _UINT8: np.uint8, _INT8: np.int8}
    return np.zeros((), types.get(code, np.int64)) if given is None else given


def _along(b: Builder, x: Computed, axis: int, block_size: int, *arrays: Array) -> list[Array]:
    """Scales or zero points as floats that broadcast along an axis of x."""
    if block_size:
        raise ValueError("only weights can be quantized in blocks")
    if all(each.size == 1 for each in arrays):
        return [b.floats(each).reshape(()) for each in arrays]
    (axis,) = b.axes([axis], x.ndim)
    return [b.floats(each).reshape(-1, *(1,) * (x.ndim - 1 - axis)) for each in arrays]


def _less(b: Builder, x: Operand, zero: Operand) -> Any:
    if isinstance(x, Computed) or isinstance(zero, Computed):
        idle = not isinstance(zero, Computed) and not np.any(zero)
        return x if idle else b.broadcast(operator.sub, x, zero)
    return b.floats(x) - (0 if zero is None else b.floats(zero))


def _dynamic_scale(below: Tensor, high: Tensor) -> Tensor:
    """A 255th of the range, rounded as a true division would; 1 if there is no range."""
    span = high.clip(0, np.inf) + below
    rough = span * (1 / 255)
    return where(span > 0, rough + (span - 256 * rough + rough) * (1 / 255), 1.0)


def _quantized(b: Builder, x: Computed, scale: Operand, zero: Operand, shift: int) -> Computed:
    """round(x / scale) + zero within a type, for a scale that is not one fixed number.

    A program divides by multiplying, which breaks ties another way, and pixels from -1 to 1 are all
    ties. So the quotient is corrected by its remainder, which is exact with the scale in two parts.
    """

    def rounded(x: Tensor) -> Tensor:
        return _through(x, _TO_BYTES) - _through(-x, _TO_BYTES)

    def quantized(x: Tensor, scale: Any, zero: Any) -> Any:
        inverse, high = 1 / scale, 513 * scale
        high = high - (high - scale)
        near = rounded(x * inverse - 0.5) + 0.5  # The nearest tie.
        rest = x - near * high - near * (scale - high)
        return (rounded(near + rest * inverse) + zero).clip(-shift, 255 - shift)

    return b.broadcast(quantized, x, scale, zero)


def _mapped(b: Builder, x: Computed, *steps: rt.Primitive) -> Computed:
    y = b.apply(_through, x, steps)
    return Computed(y.slot, x.shape, y.held, x.batch_axis)


@traced_as(lambda x, steps: x.map(*steps))
def _through(x: Tensor, steps: Sequence[Any]) -> Tensor:
    """x after a `Quantize` and a `Dequantize`. The gradient takes no notice of the rounding."""
    first, *tables, last = steps
    inputs = to_host(x.data)
    y = to_device(rt.Graph.of(steps).run(inputs).astype(x.dtype, copy=False), x.device)

    def backward(g: Array) -> list[Array]:
        places = np.rint(inputs / first.scale).astype(np.float64) + first.zero
        slope = (places >= 0) & (places <= 255)
        for lookup in tables:
            slope = slope * np.gradient(lookup.table.astype(np.float64))[first.run(inputs)]
        return [g * to_device((slope * (last.scale / first.scale)).astype(g.dtype), x.device)]

    return record(y, [x], backward)
