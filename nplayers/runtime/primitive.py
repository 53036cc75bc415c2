"""What every primitive can do, and the same for a chain of them."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host


class Field(NamedTuple):
    """A receptive field on one axis: output i reads inputs from i·step + low to i·step + high."""

    step: Fraction = Fraction(1)
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(0)


@dataclasses.dataclass(frozen=True, eq=False)
class Primitive:
    """One step of a model in evaluation mode, as plain data: numbers, arrays and other primitives.

    `shape` always means the shape of one input sample; `run` and `transpose` take batches.
    A *linear* primitive computes `U x + b`. It also has `transpose`, `matrix` and `norm`, which
    describe U, and keeps b, if it has one, in a field named `bias`.
    """

    kind: ClassVar[str]
    """The primitive's name in a file."""

    @property
    def linear(self) -> bool:
        """Whether this is `U x + b`."""
        return False

    def output_shape(self, shape: Shape) -> Shape:
        """The shape of one output sample. Raises ShapeError if `shape` does not fit."""
        return shape

    def run(self, x: Array) -> Array:
        """The output for a batch."""
        raise NotImplementedError

    def multiply_adds(self, shape: Shape) -> int:
        """The arithmetic for one sample, apart from that of the primitives inside."""
        return 0

    def workspace(self, shape: Shape) -> int:
        """The most numbers that one array holds, for each sample, while this runs."""
        return max(math.prod(shape), math.prod(self.output_shape(shape)))

    def inner(self) -> Stages:
        """The primitives inside this one, in the order in which they run."""
        return ()

    def transpose(self, g: Array, shape: Shape) -> Array:
        """Uᵀ g for a batch of outputs."""
        raise NotImplementedError(f"{self.kind} is not linear")

    def matrix(self, shape: Shape) -> Any:
        """U as a SciPy sparse matrix over flattened samples."""
        raise NotImplementedError(f"{self.kind} is not linear")

    def norm(self, shape: Shape) -> float:
        """An upper bound on U's largest singular value."""
        raise NotImplementedError(f"{self.kind} is not linear")

    def field(self, shape: Shape, axis: int) -> Field | None:
        """The receptive field along a spatial axis of the sample; None if it may be anything."""
        return None

    def scaled(self, scale: Array, bias: Array, shape: Shape) -> Primitive | None:
        """This followed by a scale and a bias for each channel, as one primitive, or None."""
        return None

    def values(self) -> dict[str, Any]:
        """The fields, by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def arrays(self) -> list[Array]:
        """The arrays among the fields."""
        return [value for value in self.values().values() if _is_array(value)]

    def map_arrays(self, change: Callable[[Array], Array]) -> Self:
        """A copy with every array changed, also in the primitives inside."""
        changed = {name: change(v) for name, v in self.values().items() if _is_array(v)}
        return dataclasses.replace(
            self.map_inner(lambda stages: [each.map_arrays(change) for each in stages]), **changed
        )

    def map_inner(self, change: Callable[[Stages], Stages]) -> Self:
        """A copy with every chain of primitives inside it changed."""
        return self

    def unbiased(self) -> Self:
        """`U x` alone."""
        bare = self.map_inner(lambda stages: [each.unbiased() for each in stages])
        changes: dict[str, Any] = {"bias": None} if "bias" in self.values() else {}
        return dataclasses.replace(bare, **changes)

    def _set(self, **fields: Any) -> None:
        """Tidy a field of a frozen primitive while it is being made."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True, eq=False)
class LinearPrimitive(Primitive):
    """A primitive that is always linear."""

    @property
    def linear(self) -> bool:
        return True


Stages: TypeAlias = Sequence[Primitive]


class ShapeError(ValueError):
    """A sample's shape does not suit a layer or a primitive."""

    def __init__(self, who: str, shape: Shape, expected: str) -> None:
        given = ", ".join(map(str, ("N", *shape)))
        super().__init__(f"{who} got shape ({given}), but expects {expected}")
        self.shape, self.expected = shape, expected


def as_shape(values: Any, name: str, least: int = 1) -> Shape:
    """`values` as a tuple of Python integers, none below `least`."""
    shape = tuple(values)
    if any(isinstance(n, bool) or not isinstance(n, int | np.integer) or n < least for n in shape):
        raise ValueError(f"{name} must be whole numbers of at least {least}, not {shape}")
    if max(shape, default=0) >= 2**31:
        raise ValueError(f"{name} must be below 2**31, not {shape}")
    return tuple(int(n) for n in shape)


def as_number(value: Any, name: str, finite: bool = True) -> float:
    """`value` as a Python float."""
    if not isinstance(value, numbers.Real) or (finite and not math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def as_stages(values: Any) -> Stages:
    """`values` as a tuple of primitives."""
    if not isinstance(values, list | tuple):
        raise TypeError(f"stages must be a list of primitives, not {type(values).__name__}")
    for value in (stages := tuple(values)):
        if not isinstance(value, Primitive):
            raise TypeError(f"a stage must be a primitive, not {type(value).__name__}")
    return stages


def check_array(
    array: Array, name: str, shape: Sequence[int | None], optional: bool = False
) -> None:
    """Insist on floats of a shape, in which None is any size but 0."""
    if array is None and optional:
        return
    if not _is_array(array) or array.dtype.kind != "f":
        raise ValueError(f"{name} must be an array of floats, not {type(array).__name__}")
    if len(shape) != array.ndim or any(
        size == 0 or wanted not in (None, size)
        for wanted, size in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {array.shape}, expected ({wanted})")


def host_float64(array: Array) -> Array:
    """An array on the host in double precision."""
    return to_host(array).astype(np.float64)


def run(stages: Stages, x: Array) -> Array:
    """Run a chain on a batch."""
    for stage in stages:
        x = stage.run(x)
    return x


def shapes(stages: Stages, shape: Shape) -> list[Shape]:
    """The shape before each stage, and after the last."""
    found = [shape]
    for stage in stages:
        found.append(stage.output_shape(found[-1]))
    return found


def placed(stages: Stages, shape: Shape) -> list[tuple[Primitive, Shape]]:
    """Each stage with the shape of its input."""
    return list(zip(stages, shapes(stages, shape), strict=False))


def walk(stages: Stages, shape: Shape) -> Iterator[tuple[Primitive, Shape]]:
    """As `placed`, and also the primitives inside the stages."""
    for stage, before in placed(stages, shape):
        yield stage, before
        yield from walk(stage.inner(), before)


def multiply_adds(stages: Stages, shape: Shape) -> int:
    """The arithmetic of a chain for one sample."""
    return sum(stage.multiply_adds(before) for stage, before in walk(stages, shape))


def transpose(places: Sequence[tuple[Primitive, Shape]], g: Array) -> Array:
    """The transpose of a `placed` linear chain, applied to a batch of outputs."""
    for stage, before in reversed(places):
        g = stage.transpose(g, before)
    return g


def matrix(stages: Stages, shape: Shape) -> Any:
    """The sparse matrix of a linear chain."""
    from scipy import sparse

    product = sparse.identity(math.prod(shape), np.float32, "csr")
    for stage, before in placed(stages, shape):
        product = stage.matrix(before) @ product
    return sparse.csr_matrix(product)


def norm(stages: Stages, shape: Shape) -> float:
    """An upper bound on a linear chain's largest singular value."""
    return math.prod(stage.norm(before) for stage, before in placed(stages, shape))


def field(stages: Stages, shape: Shape, axis: int) -> Field | None:
    """The receptive field of a chain."""
    step, low, high = Field()
    for stage, before in placed(stages, shape):
        if (own := stage.field(before, axis)) is None:
            return None
        step, low, high = step * own.step, low + step * own.low, high + step * own.high
    return Field(step, low, high)


def _is_array(value: Any) -> bool:
    return hasattr(value, "strides") and not isinstance(value, np.generic)
