"""The primitives of an int8 program. What they give here defines what every C build must give.

Values between them are uint8, and each that sums ends in the same way:

    y = clip((((acc * multiplier) >> 24) + offset) >> 8, low, high)

The shifts round down, and the product has 64 bits. So `multiplier / 2**32` is what one unit of
`acc` is worth in the output, and `offset / 256` holds the bias, the zero points and the rounding.
Each primitive refuses fields for which some input would take a sum, or a part of one, past int32.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module, current_gpu, to_host
from nplayers.kernels import convolution, layout, pooling
from nplayers.kernels.window import Axes, Window, counts

from .affine import Dense
from .convolution import (
    Convolution,
    MaxPool,
    TensorConvolution,
    TransposedConvolution,
    image_axes,
    window_workspace,
)
from .embedding import Embedding
from .graph import Graph, Node
from .joins import Concat
from .primitive import (
    INT32,
    Field,
    Join,
    Primitive,
    Stages,
    as_number,
    as_shape,
    as_whole,
    broadcast,
    cached,
    check_array,
    check_features,
)
from .recurrent import Recurrent
from .respro import Collapsed
from .shaping import Pad, Selection


@dataclasses.dataclass(frozen=True, eq=False)
class _Conversion(Primitive):
    """The integer q stands for `scale · (q - zero)`. The scale is a float32."""

    version = 3
    scale: float
    zero: int = 0

    def __post_init__(self) -> None:
        if not 1e-36 <= as_number(self.scale, "scale") <= 1e36:
            raise ValueError(f"scale must be from 1e-36 to 1e36, not {self.scale}")
        self._set(scale=float(np.float32(self.scale)), zero=as_whole(self.zero, "zero", 0, 255))


@dataclasses.dataclass(frozen=True, eq=False)
class Quantize(_Conversion):
    """`clip(rint(x / scale) + zero, 0, 255)` in float32, as ONNX has it. NaN gives 0."""

    kind = "quantize"

    def run(self, x: Array) -> Array:
        xp = array_module(x)
        with np.errstate(over="ignore"):
            steps = xp.rint(x / np.float32(self.scale)) + np.float32(self.zero)
        return xp.fmin(xp.fmax(steps, 0), 255).astype(np.uint8)


@dataclasses.dataclass(frozen=True, eq=False)
class Dequantize(_Conversion):
    """`(x - zero) · scale`, in float32."""

    kind = "dequantize"

    def run(self, x: Array) -> Array:
        return (x.astype(np.float32) - np.float32(self.zero)) * np.float32(self.scale)


@dataclasses.dataclass(frozen=True, eq=False)
class IntegerPrimitive(Primitive):
    """A primitive from uint8 to uint8."""

    version = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Lookup(IntegerPrimitive):
    """`table[x]`, for a table of 256 bytes: any activation, or a change of scale."""

    kind = "lookup"
    table: Array

    def __post_init__(self) -> None:
        check_array(self.table, "table", (256,), dtype=np.uint8)

    def run(self, x: Array) -> Array:
        return self._beside(x, "table")[x]


@dataclasses.dataclass(frozen=True, eq=False)
class _Requantized(IntegerPrimitive):
    """A primitive whose output is a sum with 8 bits of fraction, kept from `low` to `high`."""

    low: int = dataclasses.field(default=0, kw_only=True)
    high: int = dataclasses.field(default=255, kw_only=True)

    def __post_init__(self) -> None:
        self._set(low=as_whole(self.low, "low", 0, 255))
        self._set(high=as_whole(self.high, "high", self.low, 255))

    def _bytes(self, total: Array) -> Array:
        total >>= 8
        return total.clip(self.low, self.high, out=total).astype(np.uint8)

    def _check_total(self, sums: Any, multiplier: Any, offset: Any, more: int = 0) -> None:
        """Insist that sums of such a magnitude, and all that is made of them, fit int32."""
        if np.max(sums) <= INT32:
            scaled = (sums * np.abs(np.asarray(multiplier, np.int64)) >> 24) + 1
            if np.max(scaled + np.abs(np.asarray(offset, np.int64))) + more <= INT32:
                return
        raise OverflowError(f"the sums of this {self.kind} could overflow 32 bits")


@dataclasses.dataclass(frozen=True, eq=False)
class _Weighted(_Requantized):
    """int8 weights from -127 to 127, and an int32 multiplier and offset for each output channel."""

    weight: Array
    multiplier: Array
    offset: Array

    def _check_weights(self, rank: int, more: int = 0) -> None:
        check_array(self.weight, "weight", (None,) * rank, dtype=np.int8)
        check_array(self.multiplier, "multiplier", self.weight.shape[:1], dtype=np.int32)
        check_array(self.offset, "offset", self.weight.shape[:1], dtype=np.int32)
        if self.weight.min() < -127:
            raise ValueError("weights must be from -127 to 127")
        self._check_total(self.largest_sums, self.multiplier, self.offset, more)

    @cached
    def largest_sums(self) -> Array:
        """For each output channel, `255 · Σ|weight|`: a bound on `acc` and on any part of it."""
        return 255 * np.abs(self.weight.reshape(len(self.weight), -1)).sum(1, dtype=np.int64)

    def _total(self, sums: Array) -> Array:
        """From exact sums with their channels last."""
        total = sums.astype(np.int64)
        total *= self._beside(sums, "multiplier").astype(np.int64)
        total >>= 24
        total += self._beside(sums, "offset").astype(np.int64)
        return total


@dataclasses.dataclass(frozen=True, eq=False)
class IntegerDense(_Weighted):
    """`acc = x @ weight.T` over the last axis; the weight is (out, in)."""

    kind = "integer_dense"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_weights(2)

    def output_shape(self, shape: Shape) -> Shape:
        check_features(self.kind, shape, self.weight.shape[1])
        return (*shape[:-1], len(self.weight))

    def run(self, x: Array) -> Array:
        matrix = self._beside(x, "_floats")
        return self._bytes(self._total(x.astype(matrix.dtype) @ matrix))

    def multiply_adds(self, shape: Shape) -> int:
        return math.prod(shape) * len(self.weight)

    @cached
    def _floats(self) -> Array:
        """BLAS is far quicker than NumPy's integers, and exact while the sums fit the mantissa."""
        return self.weight.T.astype(np.float32 if self.largest_sums.max() < 2**24 else np.float64)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Windowed(_Requantized):
    """A window over an image with a border of `zero`, as wide as `before` and `after` say."""

    stride: Shape = ()
    before: Shape = ()
    after: Shape = ()
    zero: int = 0

    def _set_window(self, kernel_size: Shape, dilation: Shape) -> None:
        ones, zeros = (1,) * len(kernel_size), (0,) * len(kernel_size)
        self._set(
            stride=as_shape(self.stride or ones, "stride"),
            before=as_shape(self.before or zeros, "before", 0),
            after=as_shape(self.after or zeros, "after", 0),
            zero=as_whole(self.zero, "zero", 0, 255),
        )
        if not len(self.before) == len(self.after) == len(kernel_size):
            raise ValueError(f"before and after must each be {len(kernel_size)} whole number(s)")
        self._set(_window=Window(kernel_size, self.stride, zeros, dilation or ones))
        self._set(_border=Pad((0, *self.before), (0, *self.after), self.zero))

    _window: ClassVar[Window]
    _border: ClassVar[Pad]

    def axes(self, shape: Shape) -> Axes:
        """The window placed over an input. What it reads outside that is `zero`."""

        def place(size: Shape) -> Axes:
            padded = self._window.axes(self._border.output_shape((1, *size))[1:])
            rows = zip(padded, size, self.before, strict=True)
            return tuple(axis._replace(size=n, start=-margin) for axis, n, margin in rows)

        return image_axes(self.kind, shape, self._window.rank, self._depth(), place)

    def workspace(self, shape: Shape) -> int:
        padded = math.prod(self._border.output_shape(shape))
        return max(padded, window_workspace(self.axes(shape), shape[0]), super().workspace(shape))

    def _depth(self) -> int | None:
        return None

    def _padded(self, x: Array) -> tuple[Array, Axes]:
        """In float64, where even Winograd's sums are right to far less than one half."""
        x = self._border.run(x) if any(self.before + self.after) else x
        return x.astype(np.float64), self._window.axes(x.shape[2:])


@dataclasses.dataclass(frozen=True, eq=False)
class IntegerConvolution(_Windowed, _Weighted):
    """`acc` is a convolution over any number of axes; the weight is (O, C / groups, *kernel)."""

    kind = "integer_convolution"
    dilation: Shape = dataclasses.field(default=(), kw_only=True)
    groups: int = dataclasses.field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_weights(max(getattr(self.weight, "ndim", 0), 3))
        self._set_window(self.weight.shape[2:], as_shape(self.dilation, "dilation"))
        self._set(dilation=self._window.dilation, groups=as_shape([self.groups], "groups")[0])
        if len(self.weight) % self.groups:
            raise ValueError(f"{self.groups} groups do not divide {len(self.weight)} channels")

    def output_shape(self, shape: Shape) -> Shape:
        return (len(self.weight), *counts(self.axes(shape)))

    def run(self, x: Array) -> Array:
        return self._bytes(self._convolved(x))

    def multiply_adds(self, shape: Shape) -> int:
        return int(self.weight.size) * math.prod(counts(self.axes(shape)))

    def _depth(self) -> int:
        return int(self.weight.shape[1]) * self.groups

    def _convolved(self, x: Array) -> Array:
        padded, axes = self._padded(x)
        xp = array_module(x)
        if (key := (axes, current_gpu(xp))) not in self._convolvers:
            weight = xp.asarray(self.weight.astype(np.float64))
            self._convolvers[key] = convolution.convolver(weight, None, axes, self.groups)
        sums = layout.channels_last(self._convolvers[key](padded))
        return layout.channels_first(self._total(xp.rint(sums)))

    @cached
    def _convolvers(self) -> dict[tuple[Axes, int | None], Callable[[Array], Array]]:
        return {}


@dataclasses.dataclass(frozen=True, eq=False)
class ResidualConvolution(IntegerConvolution, Join):
    """A convolution of the first input, plus the second, which has the output's shape.

    `(addend * addend_multiplier) >> 16` joins the offset.
    """

    kind = "residual_convolution"
    arity: ClassVar[int | None] = 2
    addend_multiplier: int = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(addend_multiplier=as_whole(self.addend_multiplier, "addend_multiplier"))
        self._check_weights(self.weight.ndim, _largest_term(self.addend_multiplier))

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        made = super().output_shape(shape)
        if any(other != made for other in others):
            raise ValueError(f"{self.kind} cannot add samples of shape {others[0]} to {made}")
        return made

    def run(self, x: Array, *others: Array) -> Array:
        return self._bytes(self._convolved(x) + _term(others[0], self.addend_multiplier))

    def multiply_adds(self, shape: Shape, *others: Shape) -> int:
        return super().multiply_adds(shape)


@dataclasses.dataclass(frozen=True, eq=False)
class IntegerAveragePool(_Windowed):
    """`acc` is the sum of a window. A stride left out is the kernel's size."""

    kind = "integer_average_pool"
    kernel_size: Shape
    multiplier: int
    offset: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            kernel_size=as_shape(self.kernel_size, "kernel_size"),
            stride=self.stride or self.kernel_size,
            multiplier=as_whole(self.multiplier, "multiplier"),
            offset=as_whole(self.offset, "offset"),
        )
        self._set_window(self.kernel_size, ())
        self._check_total(255 * math.prod(self.kernel_size), self.multiplier, self.offset)

    def output_shape(self, shape: Shape) -> Shape:
        size = counts(self.axes(shape))
        return (shape[0], *size)

    def run(self, x: Array) -> Array:
        means = pooling.average(*self._padded(x), True)
        sums = array_module(x).rint(means * math.prod(self.kernel_size))
        return self._bytes((sums.astype(np.int64) * self.multiplier >> 24) + self.offset)

    def multiply_adds(self, shape: Shape) -> int:
        return math.prod(self.output_shape(shape)) * math.prod(self.kernel_size)


@dataclasses.dataclass(frozen=True, eq=False)
class _Pair(_Requantized, Join):
    """A join of two inputs, which have one rank. An axis of size 1 is broadcast."""

    arity: ClassVar[int | None] = 2

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return broadcast(self.kind, shape, *others)


@dataclasses.dataclass(frozen=True, eq=False)
class IntegerAdd(_Pair):
    """`clip((((a * multipliers[0]) >> 16) + ((b * multipliers[1]) >> 16) + offset) >> 8)`."""

    kind = "integer_add"
    multipliers: Sequence[int]
    offset: int

    def __post_init__(self) -> None:
        super().__post_init__()
        first, second = (as_whole(each, "a multiplier") for each in self.multipliers)
        self._set(multipliers=(first, second), offset=as_whole(self.offset, "offset"))
        self._check_total(0, 0, self.offset, _largest_term(first) + _largest_term(second))

    def run(self, x: Array, *others: Array) -> Array:
        first, second = map(_term, (x, *others), self.multipliers)
        return self._bytes(first + second + self.offset)


@dataclasses.dataclass(frozen=True, eq=False)
class IntegerMultiply(_Pair):
    """`acc = (a - zeros[0]) * (b - zeros[1])`."""

    kind = "integer_multiply"
    zeros: Sequence[int]
    multiplier: int
    offset: int

    def __post_init__(self) -> None:
        super().__post_init__()
        first, second = (as_whole(each, "a zero point", 0, 255) for each in self.zeros)
        self._set(
            zeros=(first, second),
            multiplier=as_whole(self.multiplier, "multiplier"),
            offset=as_whole(self.offset, "offset"),
        )
        self._check_total(255 * 255, self.multiplier, self.offset)

    def run(self, x: Array, *others: Array) -> Array:
        a, b = (v.astype(np.int64) - zero for v, zero in zip((x, *others), self.zeros, strict=True))
        return self._bytes((a * b * self.multiplier >> 24) + self.offset)

    def multiply_adds(self, shape: Shape, *others: Shape) -> int:
        return math.prod(self.output_shape(shape, *others))


@dataclasses.dataclass(frozen=True, eq=False)
class Int8Weights(Primitive):
    """A float `layer` whose weights are whole multiples of a scale, and so are stored as int8.

    `scales` has an array for each of `weight_names`, with a float32 for each index of that weight's
    first axis. The layer's weights are rounded to those multiples as this is made.
    """

    kind, version = "int8_weights", 3
    layer: Primitive
    scales: Sequence[Array]

    def __post_init__(self) -> None:
        if not (names := weight_names(type(self.layer))) or len(names) != len(self.scales):
            raise ValueError("int8_weights needs a layer with weights, and scales for each of them")
        self._set(scales=tuple(self.scales))
        for name, scale in zip(names, self.scales, strict=True):
            check_array(scale, "a scale", getattr(self.layer, name).shape[:1], dtype=np.float32)
            if not (np.isfinite(scale) & (scale > 0)).all():
                raise ValueError("the scales of int8 weights must be positive and finite")
        rows = zip(self.integers.items(), self.scales, strict=True)
        rounded = {name: scaled_rows(integers, scale) for (name, integers), scale in rows}
        if not all(_is_same(getattr(self.layer, name), new) for name, new in rounded.items()):
            self._set(layer=dataclasses.replace(self.layer, **rounded))

    @property
    def integers(self) -> dict[str, Array]:
        """The int8 weights, by their names in the layer."""
        rows = zip(weight_names(type(self.layer)), self.scales, strict=True)
        return {
            name: rounded_rows(to_host(getattr(self.layer, name)), scale) for name, scale in rows
        }

    @property
    def linear(self) -> bool:
        return self.layer.linear

    def output_shape(self, shape: Shape) -> Shape:
        return self.layer.output_shape(shape)

    def run(self, x: Array) -> Array:
        return self.layer.run(x)

    def inner(self) -> Stages:
        return [self.layer]

    def map_inner(self, change: Callable[[Stages], Stages]) -> Self:
        (layer,) = change([self.layer])
        return dataclasses.replace(self, layer=layer)

    def transpose(self, g: Array, shape: Shape) -> Array:
        return self.layer.transpose(g, shape)

    def matrix(self, shape: Shape) -> Any:
        return self.layer.matrix(shape)

    def norm(self, shape: Shape) -> float:
        return self.layer.norm(shape)

    def field(self, shape: Shape, axis: int) -> Field | None:
        return self.layer.field(shape, axis)


def weight_names(kind: type[Primitive]) -> tuple[str, ...]:
    """The fields of a float primitive that `Int8Weights` stores as int8."""
    if issubclass(
        kind, Dense | Convolution | TransposedConvolution | TensorConvolution | Embedding
    ):
        return ("weight",)
    if issubclass(kind, Recurrent):
        return "weight_ih", "weight_hh"
    return ("numerator", "form") if issubclass(kind, Collapsed) else ()


def rounded_rows(weight: Array, scale: Array) -> Array:
    """A weight as int8 multiples of one scale for each index of its first axis."""
    return np.ascontiguousarray(np.rint(weight.T / scale).T.clip(-127, 127), np.int8)


def scaled_rows(integers: Array, scale: Array) -> Array:
    """The float32 weight that `rounded_rows` stands for."""
    return np.ascontiguousarray((integers.T * scale).T, np.float32)


def moves_bytes(primitive: Primitive) -> bool:
    """Whether a primitive only picks among its inputs' numbers, and so takes uint8 as well."""
    return isinstance(primitive, Selection | Pad | Concat | MaxPool)


def integer_values(graph: Graph) -> list[bool]:
    """For each value of a flat graph, whether it is uint8. A node given the wrong type raises."""
    found = [False]
    for place, (primitive, inputs) in enumerate(graph.nodes):
        moves = found[inputs[0]] and moves_bytes(primitive)
        takes = moves or isinstance(primitive, IntegerPrimitive | Dequantize)
        if any(found[value] != takes for value in inputs):
            wanted = "uint8" if takes else "floats"
            raise ValueError(f"node {place}, a {primitive.kind}, must be given {wanted}")
        if moves and isinstance(primitive, Pad) and primitive.value not in range(256):
            raise ValueError(f"node {place} cannot pad uint8 with {primitive.value}")
        found.append(moves or isinstance(primitive, IntegerPrimitive | Quantize))
    if found[-1]:
        raise ValueError("a program must give floats: end it with a dequantize")
    return found


def quantized_values(graph: Graph) -> list[int]:
    """The values of a flat graph that are turned into bytes."""
    return sorted({inputs[0] for step, inputs in graph.nodes if isinstance(step, Quantize)})


def keeping_nan(graph: Graph) -> Graph:
    """A flat graph as a program runs it: a sample whose NaN became a byte has NaN as its outputs.

    No file holds the added node.
    """
    if not (values := quantized_values(graph)):
        return graph
    return Graph([*graph.nodes, Node(_KeepNan(), (len(graph.nodes), *values))])


@dataclasses.dataclass(frozen=True, eq=False)
class _KeepNan(Join):
    kind = "keep_nan"

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return shape

    def run(self, x: Array, *others: Array) -> Array:
        xp = array_module(x)
        for each in others:
            lost = xp.isnan(each).any(axis=tuple(range(1, each.ndim)))
            x = xp.where(lost.reshape(-1, *[1] * (x.ndim - 1)), np.float32("nan"), x)
        return x


def is_quantized(graph: Graph, shape: Shape) -> bool:
    """Whether a graph has any integer steps or int8 weights."""
    return any(isinstance(stage, Quantize | Int8Weights) for stage, _ in graph.walk(shape))


def _is_same(old: Array, new: Array) -> bool:
    """Whether a weight is rounded already, and so stays the array that other layers may share."""
    return bool(old.dtype == new.dtype and np.array_equal(to_host(old), new))


def _term(x: Array, multiplier: int) -> Array:
    return x.astype(np.int64) * multiplier >> 16


def _largest_term(multiplier: int) -> int:
    return (255 * abs(multiplier) >> 16) + 1
