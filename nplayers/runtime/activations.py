"""Element-wise activations, the softmax, and reductions along a sample's axes."""

import dataclasses
import math
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module
from nplayers.autograd.elementwise import FUNCTIONS, function_named
from nplayers.kernels import channels, pointwise
from nplayers.kernels.softmax import softmax

from .affine import Affine
from .primitive import (
    Field,
    Primitive,
    ShapeError,
    as_number,
    as_shape,
    check_array,
    check_channels,
)

OPERATIONS = ("sum", "mean", "max", "min")


@dataclasses.dataclass(frozen=True, eq=False)
class Rectifier(Primitive):
    """x where it is positive, and `slope`·x elsewhere: ReLU without a slope, PReLU with one.

    The slope has one number for each channel, or one for all.
    """

    kind = "rectifier"
    slope: Array | None = None

    def __post_init__(self) -> None:
        check_array(self.slope, "slope", [None], optional=True)

    def output_shape(self, shape: Shape) -> Shape:
        return shape if self.slope is None else check_channels(self.kind, shape, len(self.slope))

    def run(self, x: Array) -> Array:
        return pointwise.relu(x) if self.slope is None else channels.prelu(x, self.slope)


@dataclasses.dataclass(frozen=True, eq=False)
class Clip(Primitive):
    """x, kept between `low` and `high`."""

    kind = "clip"
    low: float
    high: float

    def __post_init__(self) -> None:
        self._set(low=as_number(self.low, "low", False), high=as_number(self.high, "high", False))
        if not self.low < self.high:
            raise ValueError(f"the lower limit {self.low} must be below the upper {self.high}")

    def run(self, x: Array) -> Array:
        return pointwise.hardtanh(x, self.low, self.high)


@dataclasses.dataclass(frozen=True, eq=False)
class Binarize(Primitive):
    """1 where x ≥ 0, and -1 elsewhere."""

    kind = "binarize"

    def run(self, x: Array) -> Array:
        return pointwise.sign(x)


@dataclasses.dataclass(frozen=True, eq=False)
class Elementwise(Primitive):
    """One of `autograd.elementwise.FUNCTIONS`, by name, with its `parameter` if it has one."""

    kind, version = "elementwise", 2
    function: str
    parameter: float = 0.0

    def __post_init__(self) -> None:
        function_named(self.function)
        self._set(parameter=as_number(self.parameter, "parameter"))

    def run(self, x: Array) -> Array:
        return pointwise.evaluate(x, FUNCTIONS[self.function], self.parameter)


@dataclasses.dataclass(frozen=True, eq=False)
class Reduce(Primitive):
    """The "sum", "mean", "max" or "min" over `axes`, which stay, with size 1."""

    kind, version = "reduce", 2
    operation: str
    axes: Shape

    def __post_init__(self) -> None:
        self._set(axes=tuple(sorted(as_shape(self.axes, "axes", 0))))
        if self.operation not in OPERATIONS:
            raise ValueError(f"operation must be one of {OPERATIONS}, not {self.operation!r}")
        if not 0 < len(self.axes) == len(set(self.axes)):
            raise ValueError(f"axes must name one or more axes, each once, not {self.axes}")

    @property
    def linear(self) -> bool:
        return self.operation in ("sum", "mean")

    def output_shape(self, shape: Shape) -> Shape:
        _check_axis(self.kind, shape, self.axes[-1])
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))

    def run(self, x: Array) -> Array:
        axes = tuple(axis + 1 for axis in self.axes)
        if not self.linear:
            return getattr(x, self.operation)(axis=axes, keepdims=True)
        # Across a strided axis NumPy adds one number at a time, which float32 cannot bear for long.
        total = x.sum(axis=axes, keepdims=True, dtype=np.float64)
        return (total * self._weight(x.shape[1:])).astype(x.dtype, copy=False)

    def multiply_adds(self, shape: Shape) -> int:
        return math.prod(shape) if self.linear else 0

    def transpose(self, g: Array, shape: Shape) -> Array:
        return array_module(g).broadcast_to(g * self._weight(shape), (len(g), *shape)).copy()

    def matrix(self, shape: Shape) -> Any:
        return Affine(np.full(shape, self._weight(shape))).matrix(self.output_shape(shape)).T

    def norm(self, shape: Shape) -> float:
        return self._weight(shape) * math.sqrt(math.prod(shape[axis] for axis in self.axes))

    def field(self, shape: Shape, axis: int) -> Field | None:
        return None if axis in self.axes else Field()

    def _weight(self, shape: Shape) -> float:
        """What each number counts for."""
        return 1 / math.prod(shape[axis] for axis in self.axes) if self.operation == "mean" else 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Softmax(Primitive):
    """exp(x) / Σ exp(x) along `axis`, or with `log` its logarithm."""

    kind, version = "softmax", 2
    axis: int = 0
    log: bool = False

    def __post_init__(self) -> None:
        self._set(axis=as_shape([self.axis], "axis", 0)[0], log=bool(self.log))

    def output_shape(self, shape: Shape) -> Shape:
        _check_axis(self.kind, shape, self.axis)
        return shape

    def run(self, x: Array) -> Array:
        return softmax(x, self.axis + 1, self.log)


def _check_axis(who: str, shape: Shape, axis: int) -> None:
    if len(shape) <= axis:
        raise ShapeError(who, shape, f"at least {axis + 1} axes after the batch")
