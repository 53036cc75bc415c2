"""The ordinary activations."""

import dataclasses

from nplayers.autograd.backend import Array, Shape
from nplayers.autograd.elementwise import FUNCTIONS, function_named
from nplayers.kernels import channels, pointwise

from .checks import as_number, check_array, check_channels
from .primitive import Primitive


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
