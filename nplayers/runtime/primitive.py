"""What every primitive can do."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_host

from .checks import is_array


class Field(NamedTuple):
    """A receptive field on one axis: output i reads inputs from i·step + low to i·step + high."""

    step: Fraction = Fraction(1)
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(0)

    def then(self, later: Field) -> Field:
        """The field of this step followed by another."""
        step, low, high = self
        return Field(step * later.step, low + step * later.low, high + step * later.high)

    def beside(self, other: Field) -> Field | None:
        """The field of the sum of two branches; None if they move at different steps."""
        if self.step != other.step:
            return None
        return Field(self.step, min(self.low, other.low), max(self.high, other.high))


@dataclasses.dataclass(frozen=True, eq=False)
class Primitive:
    """One step of a model in evaluation mode, as plain data: numbers, arrays and other primitives.

    `shape` always means the shape of one input sample; `run` and `transpose` take batches.
    A *linear* primitive computes `U x + b`. It also has `transpose`, `matrix` and `norm`, which
    describe U, and keeps b, if it has one, in a field named `bias`, or overrides `unbiased`.
    """

    kind: ClassVar[str]
    """The primitive's name in a file."""

    version: ClassVar[int] = 1
    """The version of the file format that brought it in."""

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

    def live(self, shape: Shape) -> int:
        """The most numbers that its values hold together, for each sample, apart from its input."""
        inside = (stage.live(before) for stage, before in self.placed_inner(shape))
        return max([math.prod(self.output_shape(shape)), *inside])

    def remark(self) -> str | None:
        """What a program's summary should say of this primitive, beyond its size."""
        return None

    def inner(self) -> Stages:
        """The primitives inside this one, in the order in which they run, without the joins."""
        return ()

    def placed_inner(self, shape: Shape) -> list[Place]:
        """Each of `inner` with the shape of its input. By default they form a chain."""
        places = []
        for stage in self.inner():
            places.append((stage, shape))
            shape = stage.output_shape(shape)
        return places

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
        return [value for value in self.values().values() if is_array(value)]

    def map_arrays(self, change: Callable[[Array], Array]) -> Self:
        """A copy with every array changed, also in the primitives inside."""
        changed = {name: change(v) for name, v in self.values().items() if is_array(v)}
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


@dataclasses.dataclass(frozen=True, eq=False)
class Join(Primitive):
    """A primitive of several inputs. A linear one is a sum with one linear term for each."""

    version = 2

    arity: ClassVar[int | None] = None
    """How many inputs it takes; None for any number."""

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        raise NotImplementedError

    def run(self, x: Array, *others: Array) -> Array:
        raise NotImplementedError

    def multiply_adds(self, shape: Shape, *others: Shape) -> int:
        return 0

    def terms(self, shapes: Sequence[Shape]) -> list[Stages]:
        """For each input, the chain that gives its term."""
        raise NotImplementedError(f"{self.kind} is not linear")

    def transposes(self, g: Array, shapes: Sequence[Shape]) -> list[Array]:
        """The transpose of each term, applied to a batch of outputs."""
        raise NotImplementedError(f"{self.kind} is not linear")


Stages: TypeAlias = Sequence[Primitive]

Place: TypeAlias = tuple[Primitive, Shape]
"""A primitive, and the shape of its input."""


def host_float64(array: Array) -> Array:
    """An array on the host in double precision."""
    return to_host(array).astype(np.float64)


def as_floats(array: Array, dtype: Any) -> Array:
    """Samples as `dtype`: uint8 pixels are divided by 255, and other numbers keep their values."""
    if array.dtype == np.uint8:
        floats = array.astype(dtype)
        floats /= 255
        return floats
    if array.dtype.kind not in "fiub":
        raise TypeError(f"inputs must be real numbers, not {array.dtype}: convert them")
    return array.astype(dtype, copy=False)
