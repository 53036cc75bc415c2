"""What every primitive can do, and the checks of its fields."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module, current_gpu, to_host

_T = TypeVar("_T")
_INTEGER = int | np.integer

INT32 = 2**31 - 1
"""The largest magnitude of an integer field, or of a sum in an int8 program."""


class cached(Generic[_T]):
    """As `functools.cached_property`, whose lock in Python 3.11 a forked child may find held.

    Two threads may both compute the value; both get the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


class ShapeError(ValueError):
    """A sample's shape does not suit a layer or a primitive."""

    def __init__(self, who: str, shape: Shape, expected: str) -> None:
        self.shape, self.expected = shape, expected
        super().__init__(self.told_of(who))

    def told_of(self, who: str, batch: int | str = "N") -> str:
        """The message, for the layer `who` and a batch of that size."""
        given = f"({', '.join(map(str, (batch, *self.shape)))})" if self.shape else f"({batch},)"
        return f"{who} got shape {given}, but expects {self.expected}"


def as_shape(values: Any, name: str, least: int = 1) -> Shape:
    """`values` as a tuple of Python integers, none below `least`."""
    shape = tuple(values)
    if any(isinstance(n, bool) or not isinstance(n, _INTEGER) or n < least for n in shape):
        raise ValueError(f"{name} must be whole numbers of at least {least}, not {shape}")
    if max(shape, default=0) >= 2**31:
        raise ValueError(f"{name} must be below 2**31, not {shape}")
    return tuple(map(int, shape))


def as_whole(value: Any, name: str, least: int = -INT32, most: int = INT32) -> int:
    """`value` as a Python integer from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, _INTEGER):
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def as_number(value: Any, name: str, finite: bool = True) -> float:
    """`value` as a Python float."""
    if not isinstance(value, numbers.Real) or (finite and not math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def check_array(
    array: Array, name: str, shape: Sequence[int | None], optional: bool = False, dtype: Any = None
) -> None:
    """Insist on floats, or else on a `dtype`, and on a shape, in which None is any size but 0."""
    if array is None and optional:
        return
    if dtype and not (is_array(array) and array.dtype == dtype):
        raise ValueError(f"{name} must be an array of {np.dtype(dtype)}")
    if not dtype and not (is_array(array) and array.dtype.kind == "f"):
        raise ValueError(f"{name} must be an array of floats, not {type(array).__name__}")
    if len(shape) != array.ndim or any(
        size == 0 or wanted not in (None, size)
        for wanted, size in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {array.shape}, expected ({wanted})")


def check_batch(batch: Any, shape: Shape) -> None:
    """Insist on a batch of samples of `shape`, for a whole model."""
    if batch.shape[1:] != shape or not batch.shape:
        wanted = ", ".join(map(str, ("N", *shape)))
        raise ValueError(f"the model got shape {batch.shape}, but expects ({wanted})")


def check_rank(who: str, shape: Shape, rank: int) -> None:
    """Insist on samples of `rank` axes."""
    if len(shape) != rank:
        raise ShapeError(who, shape, f"{rank} axes after the batch")


def check_features(who: str, shape: Shape, count: int) -> None:
    """Insist on `count` numbers along the last axis."""
    if shape[-1:] != (count,):
        raise ShapeError(who, shape, f"(N, ..., {count})")


def check_channels(who: str, shape: Shape, count: int) -> Shape:
    """`shape`, if `count` numbers are one for all of its channels or one for each."""
    if count != 1 and shape[:1] != (count,):
        raise ShapeError(who, shape, f"(N, {count}, ...)")
    return shape


def check_image(who: str, shape: Shape, rank: int, depth: int | None) -> None:
    """Insist on `rank` spatial axes after `depth` channels, or with None any number of them."""
    if len(shape) != rank + 1 or depth not in (None, shape[0]):
        names = {1: "L", 2: "H, W", 3: "D, H, W"}.get(rank, f"{rank} sizes")
        raise ShapeError(who, shape, f"(N, {depth or 'C'}, {names})")


def broadcast(who: str, *shapes: Shape) -> Shape:
    """The shape that samples of one rank broadcast to."""
    if len(set(map(len, shapes))) > 1 or any(
        len({*sizes, 1}) > 2 for sizes in zip(*shapes, strict=True)
    ):
        raise ValueError(f"{who} cannot combine samples of shapes {', '.join(map(str, shapes))}")
    return tuple(map(max, zip(*shapes, strict=True)))


def is_array(value: Any) -> bool:
    """Whether `value` is an array, on any device."""
    return hasattr(value, "strides") and not isinstance(value, np.generic)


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

    def total_multiply_adds(self, shape: Shape) -> int:
        """The arithmetic for one sample, with that of the primitives inside."""
        inside = (stage.multiply_adds(before) for stage, before in self.walk(shape))
        return self.multiply_adds(shape) + sum(inside)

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

    def walk(self, shape: Shape) -> Iterator[Place]:
        """As `placed_inner`, at any depth: each primitive, and then those inside it."""
        waiting = self.placed_inner(shape)[::-1]
        while waiting:
            yield (place := waiting.pop())
            waiting += place[0].placed_inner(place[1])[::-1]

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
        """The constructor's arguments, by name."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}

    def arrays(self) -> list[Array]:
        """The arrays among the fields."""
        return [value for value in self.values().values() if is_array(value)]

    def _beside(self, like: Array, name: str) -> Array:
        """An attribute that stays on the host, as an array on the device of `like`.

        It goes to each GPU once.
        """
        xp = array_module(like)
        if (key := (name, current_gpu(xp))) not in self._uploads:
            self._uploads[key] = xp.asarray(getattr(self, name))
        return self._uploads[key]

    @cached
    def _uploads(self) -> dict[tuple[str, int | None], Array]:
        return {}

    def map_arrays(self, change: Callable[[Array], Array]) -> Self:
        """A copy with every array changed, also in the primitives inside.

        An array or a primitive that is used twice is changed once, and so stays one.
        """
        done: dict[int, tuple[Any, Any]] = {}  # Holding each original keeps its id its own.

        def changed(value: Any) -> Any:
            if id(value) not in done:
                convert = copied if isinstance(value, Primitive) else change
                done[id(value)] = value, convert(value)
            return done[id(value)][1]

        def copied(primitive: Any) -> Any:
            arrays = {name: changed(v) for name, v in primitive.values().items() if is_array(v)}
            mapped = primitive.map_inner(lambda stages: list(map(changed, stages)))
            return (
                dataclasses.replace(mapped, **arrays) if arrays or mapped is primitive else mapped
            )

        try:
            return copied(self)  # type: ignore[no-any-return]
        finally:
            done.clear()  # The two closures form a cycle, which would hold on to the old arrays.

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

    def terms(self, shapes: Sequence[Shape]) -> list[Primitive | None]:
        """For each input, the primitive that gives its term; None if it is the term itself."""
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
