"""A tensor with a shape and no data, whose ops add nodes to a graph."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array, Shape
from nplayers.autograd.tensor import Extremes
from nplayers.autograd.views import Index, as_axis
from nplayers.runtime import (
    Add,
    Affine,
    Clip,
    Concat,
    Constant,
    Dense,
    Elementwise,
    Join,
    MatMul,
    Multiply,
    Primitive,
    Reduce,
    Reshape,
    ScaleShift,
    Slice,
    Take,
    Transpose,
    Where,
)
from nplayers.runtime.graph import chain

from . import batch_size
from .recording import Origin, Recording, TraceError, mixing, refusal

# Each comparison, as a function of the difference of its sides, and that difference's sign.
_COMPARISONS: dict[Any, tuple[str, int]] = {
    operator.gt: ("positive", 1),
    operator.ge: ("nonnegative", 1),
    operator.lt: ("positive", -1),
    operator.le: ("nonnegative", -1),
    operator.eq: ("zero", 1),
}


class Symbol(Tensor):
    """One value of a graph, as the batch that it stands for.

    The graph knows only samples. A symbol adds the batch axis to their shape, as axis
    `batch_axis`, and refuses whatever would merge, cut or reduce that axis.
    """

    __slots__ = ("_dtype", "batch_axis", "recording", "sample_shape", "value")
    symbolic = True

    def __init__(
        self, recording: Recording, value: int, sample_shape: Shape, dtype: Any, batch_axis: int = 0
    ) -> None:
        self.recording, self.value, self.sample_shape = recording, value, sample_shape
        self._dtype, self.batch_axis = np.dtype(dtype), batch_axis
        self.requires_grad, self.grad, self._node = False, None, None
        self._view = self._views = None

    @property
    def data(self) -> NoReturn:
        raise refusal(
            "reads the values of its input, where only the shape is known: use the library's "
            "functions, such as `where` for an `if`, or give the module a lower()"
        )

    @property
    def shape(self) -> Shape:
        sample, axis = self.sample_shape, self.batch_axis
        batch_size.note_use(sys._getframe(1), math.prod(sample))
        return (*sample[:axis], batch_size.of(self.recording.batch), *sample[axis:])

    @property
    def ndim(self) -> int:
        return len(self.sample_shape) + 1

    @property
    def size(self) -> int:
        batch_size.note_use(sys._getframe(1), math.prod(self.sample_shape))
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return self._dtype

    @property
    def device(self) -> str:
        return self.recording.device

    def __len__(self) -> int:
        batch_size.note_use(sys._getframe(1), math.prod(self.sample_shape))
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Symbol(shape={self.shape})"

    def then(self, *stages: Primitive) -> Symbol:
        """This after some primitives, as a layer applies them: with the batch as the first axis."""
        if self.batch_axis:
            raise mixing(f"calls a layer while the batch is axis {self.batch_axis}, not the first")
        return self.map(*stages)

    def map(self, *stages: Primitive) -> Symbol:
        """Each sample after some primitives. The batch axis stays where it is."""
        shape = chain(stages).output_shape(self.sample_shape)
        return self._at(self.recording.chain(stages, self.value), shape)

    def sample_axis(self, axis: int, use: str) -> int:
        """An axis as a sample numbers it. `use` says what is done along it, for the error."""
        if (axis := as_axis(axis, self.ndim)) == self.batch_axis:
            raise mixing(f"{use} the batch axis")
        return axis - (axis > self.batch_axis)

    def join(self, primitive: Join, operands: Sequence[Any]) -> Symbol:
        """A join of symbols and constants that broadcast, of which this is one."""
        rank = max(len(_shape(each)) for each in operands)
        like = self._with_rank(rank)
        symbols = [like._beside(each, rank) for each in operands]
        shape = primitive.output_shape(*(each.sample_shape for each in symbols))
        value = self.recording.join(primitive, tuple(each.value for each in symbols))
        floats = (each.dtype for each in (self, *symbols) if each.dtype.kind == "f")
        return like._at(value, shape, dtype=next(floats, self.dtype))

    def concatenate(self, operands: Sequence[Any], axis: int) -> Symbol:
        """Symbols and constants, of which this is one, joined along an axis."""
        return self.join(Concat(self.sample_axis(axis, "concatenates along")), operands)

    def detach(self) -> Tensor:
        return self

    def clone(self) -> Tensor:
        return self._unshared()

    def to(self, device: str | None = None, dtype: Any = None) -> Tensor:
        kind = self.dtype if dtype is None else np.dtype(dtype)
        if kind == self.dtype:
            return self
        if kind.kind == "b":
            return self != 0
        if self.dtype.kind == "f" and kind in (np.int32, np.int64):
            indices = self.map(Reshape(self.sample_shape))
            self.recording.truncated[indices.value] = kind.name, Origin.here()
            return self._at(indices.value, self.sample_shape, dtype=kind)
        if self.dtype.kind == "f" and kind not in (np.float32, np.float64):
            raise refusal(f"rounds to {kind}, and a program holds only float32 or float64")
        return self._at(self.value, self.sample_shape, dtype=kind)

    def __add__(self, other: Any) -> Tensor:
        if self.dtype == bool and getattr(other, "dtype", None) == np.dtype(bool):
            return self.__or__(other)
        if isinstance(other, Symbol):
            return self.join(Add(), [self, other])
        return self._affine(1.0, other)

    def __mul__(self, other: Any) -> Tensor:
        if isinstance(other, Symbol):
            return self.join(Multiply(), [self, other])
        return self._affine(other, None)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Tensor:
        return self * -1.0

    def __sub__(self, other: Any) -> Tensor:
        return self + (-other if isinstance(other, Symbol) else -_constant(other))

    def __rsub__(self, other: Any) -> Tensor:
        return self._affine(-1.0, other)

    def __truediv__(self, other: Any) -> Tensor:
        return self * (other if isinstance(other, Symbol) else _constant(other)) ** -1.0

    def __rtruediv__(self, other: Any) -> Tensor:
        return (self**-1.0).__mul__(other)

    def __pow__(self, exponent: Any) -> Tensor:
        if isinstance(exponent, Symbol):
            return _power(self, exponent)
        if (powers := _constant(exponent)).size > 1 or powers.ndim > self.ndim:
            return _power(self, Tensor(powers))
        return self._elementwise("power", powers.item())

    def __rpow__(self, base: Any) -> Tensor:
        if ((bases := _constant(base)) > 0).all():
            return self._affine(np.log(bases), None).exp()
        return _power(Tensor(bases), self)

    def __and__(self, other: Any) -> Tensor:
        return self.__mul__(other) != 0

    def __or__(self, other: Any) -> Tensor:
        return (self * 1.0).__add__(other) != 0

    def __invert__(self) -> Tensor:
        return self == 0

    __rand__ = __and__
    __ror__ = __or__

    def __matmul__(self, other: Any) -> Tensor:
        self.sample_axis(-1, "multiplies by a matrix along")
        if isinstance(other, Symbol) or (matrix := _constant(other)).ndim > 2:
            return _product(self, other)
        y = self.map(Dense(np.atleast_2d(matrix.T)))
        return y.squeeze(-1) if matrix.ndim == 1 else y

    def __rmatmul__(self, other: Any) -> Tensor:
        if self.ndim == 1 or (matrix := _constant(other)).ndim > 2:
            return _product(Tensor(_constant(other)), self)
        y = self.swapaxes(-1, -2) @ Tensor(matrix.T)
        return y if matrix.ndim == 1 else y.swapaxes(-1, -2)

    def _index(self, parts: Index) -> Symbol:
        stages, shape = _indexing(parts, self.shape, self.batch_axis)
        y = self.map(*stages)
        return y if y.shape == shape else y._reshape(shape)

    def _put(self, parts: Index, value: Tensor) -> Tensor:
        value, mask = value.to(dtype=self.dtype), parts[0] if len(parts) == 1 else None
        if isinstance(mask, Symbol) and mask.dtype == bool and not value.ndim:
            if mask.shape != self.shape[: mask.ndim]:
                raise IndexError(f"a mask of shape {mask.shape} does not fit {self.shape}")
            mask = mask._reshape(mask.shape + (1,) * (self.ndim - mask.ndim))
            return self.join(Where(), [mask, value, self]).to(dtype=self.dtype)
        old = self._index(parts)
        new = old.join(Where(), [True, value, old])
        if new.shape != old.shape:
            raise ValueError(f"cannot assign shape {value.shape} to shape {old.shape}")
        # Each element is then picked from the old ones followed by the new ones.
        sources = np.arange(size := math.prod(self.sample_shape))
        each = np.expand_dims(sources.reshape(self.sample_shape), self.batch_axis)
        places = np.broadcast_to(each, self.shape)[_plain_index(parts)].take(0, old.batch_axis)
        sources[places.flatten()] = size + np.arange(places.size)
        flat = self.map(Reshape((size,))).value, new.map(Reshape((places.size,))).value
        both = self._at(self.recording.join(Concat(0), flat), (size + places.size,))
        return both.map(Take(0, tuple(sources.tolist())), Reshape(self.sample_shape))

    def _unshared(self) -> Tensor:
        return self.map()

    def _become(self, value: Symbol, tracked: bool) -> None:
        self.value, self.sample_shape = value.value, value.sample_shape
        self.batch_axis = value.batch_axis

    def _cannot_replace_constant(self) -> TraceError:
        return refusal(
            "writes what it computes from its input into a constant, in place: "
            "write `a = a + x` for `a += x`, and join parts with `cat` or `stack`"
        )

    def _reshape(self, shape: Any) -> Symbol:
        # Asking NumPy resolves -1 and checks the sizes, in its words; this array takes no memory.
        after = np.broadcast_to(False, self.size).reshape(shape).shape
        before = math.prod(self.sample_shape[: self.batch_axis])
        for axis, size in enumerate(after):
            if size == self.recording.batch and math.prod(after[:axis]) == before:
                sample = (*after[:axis], *after[axis + 1 :])
                return self._at(self.map(Reshape(sample)).value, sample, axis)
        raise mixing("reshapes them together: keep the batch as an axis of size x.shape[0]")

    def _permute(self, order: Sequence[int]) -> Tensor:
        batch = self.batch_axis
        inner = tuple(axis - (axis > batch) for axis in order if axis != batch)
        y = self if list(inner) == sorted(inner) else self.map(Transpose(inner))
        return y._at(y.value, y.sample_shape, order.index(batch))

    def _elementwise(self, name: str, parameter: float = 0.0) -> Tensor:
        return self.map(Elementwise(name, parameter))

    def _clip(self, low: float, high: float) -> Tensor:
        return self.map(Clip(low, high)) if low < high else self._affine(0.0, high)

    def _compare(self, relation: Callable[[Any, Any], Any], other: Any) -> Tensor:
        if relation is operator.ne:
            y = 1.0 - (self == other)
        else:
            name, sign = _COMPARISONS[relation]
            at_zero = isinstance(other, int | float) and other == 0
            difference = self if at_zero else self - other
            y = (difference if sign > 0 else -difference)._elementwise(name)
        assert isinstance(y, Symbol)
        return y._at(y.value, y.sample_shape, dtype=bool)

    def _reduce(self, operation: str, axes: Shape, keepdims: bool) -> Tensor:
        inner = tuple(self.sample_axis(axis, f"takes a {operation} over") for axis in axes)
        y = self.map(Reduce(operation, inner)) if inner else self
        y = y._as_floats() if operation in ("sum", "mean") else y
        return y if keepdims else y.squeeze(axes)

    def _first_extremes(self, operation: str, axis: int, keepdims: bool) -> Extremes:
        return Extremes(self._reduce(operation, (axis,), keepdims), _Indices())

    def _at(
        self, value: int, sample_shape: Shape, batch_axis: int | None = None, dtype: Any = None
    ) -> Symbol:
        """A symbol like this one, for another value."""
        axis = self.batch_axis if batch_axis is None else batch_axis
        kind = self.dtype if dtype is None else dtype
        return Symbol(self.recording, value, sample_shape, kind, axis)

    def _with_rank(self, rank: int) -> Symbol:
        """With axes of size 1 in front, as broadcasting adds them."""
        if not (extra := rank - self.ndim):
            return self
        y = self.map(Reshape((1,) * extra + self.sample_shape))
        return y._at(y.value, y.sample_shape, self.batch_axis + extra)

    def _beside(self, other: Any, rank: int) -> Symbol:
        """Another operand as a symbol of this one's `rank`, with its batch on the same axis."""
        if not isinstance(other, Symbol):
            values = self._per_sample(_constant(other))
            y = self.map(Constant(values.shape, values.flatten()))
            return y if Tensor(other).dtype == bool else y._as_floats()
        if other.recording is not self.recording:
            raise refusal("uses a value that it kept from an earlier call")
        if (aligned := other._with_rank(rank)).batch_axis != self.batch_axis:
            raise mixing("lines up the batch axis of one operand with another axis of the other")
        return aligned

    def _per_sample(self, constant: Array) -> Array:
        """A constant of at most this rank, as it meets each sample."""
        constant = constant.reshape((1,) * (self.ndim - constant.ndim) + constant.shape)
        each = np.moveaxis(constant, self.batch_axis, 0)
        if len(each) not in (1, self.recording.batch) or (
            len(each) > 1 and (each != each[0]).any()
        ):
            raise mixing(f"lines up the batch axis with an axis of a constant of {constant.shape}")
        return np.array(each[0])

    def _affine(self, scale: Any, bias: Any) -> Symbol:
        """scale·x + bias, for two constants. The bias may be None."""
        arrays = [_constant(each) for each in (scale, bias) if each is not None]
        x = self._with_rank(max(self.ndim, *(each.ndim for each in arrays)))
        arrays = [x._per_sample(each) for each in arrays]
        arrays = [np.array(each) for each in np.broadcast_arrays(*arrays)]
        size, shape = arrays[0].size, arrays[0].shape
        if size == 1 or size == shape[0] == x.sample_shape[0]:
            y = x.map(ScaleShift(*(each.reshape(-1) for each in arrays)))
        else:
            y = x.map(Affine(*arrays))
        return y._as_floats()

    def _as_floats(self) -> Symbol:
        """As NumPy widens a comparison that meets a number."""
        if self.dtype.kind == "f":
            return self
        return self._at(self.value, self.sample_shape, dtype=np.float64)


class _Indices(Symbol):
    """Where the extremes lie. A `forward` may unpack them, but a program cannot compute them."""

    __slots__ = ()

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        raise refusal("uses the indices of a max or a min, and a program has only the values")


def _constant(value: Any) -> Array:
    """A float64 copy, on the host, of an operand that is no symbol."""
    return Tensor(value).numpy().astype(np.float64)


def _shape(operand: Any) -> Shape:
    return operand.shape if isinstance(operand, Tensor) else Tensor(operand).shape


def _product(a: Tensor, other: Any) -> Tensor:
    """a @ other for operands of which neither is one fixed matrix."""
    b = other if isinstance(other, Symbol) else Tensor(_constant(other))
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul cannot combine shapes {a.shape} and {b.shape}")
    symbols = [each for each in (a, b) if isinstance(each, Symbol)]
    if min(a.ndim, b.ndim) > 1 and all(each.batch_axis < each.ndim - 2 for each in symbols):
        return symbols[0].join(MatMul(), [a, b])
    # Each sample has only a vector on one side, so all the products take little room.
    if b.ndim == 1:
        return (a * b).sum(-1)
    return (a.unsqueeze(-1) * (b if a.ndim == 1 else b.unsqueeze(-3))).sum(-2)


def _power(x: Tensor, p: Tensor) -> Tensor:
    """x to the power p wherever that is finite, for a p that is not one number."""
    is_zero = x == 0
    magnitude = (p * (x.abs() + is_zero).log()).exp()
    sign = 1 + (x < 0) * ((p * math.pi)._elementwise("cos") - 1)
    return magnitude * sign * (1.0 - is_zero * (p != 0))


def _indexing(index: Index, shape: Shape, batch_axis: int) -> tuple[list[Primitive], Shape]:
    """The stages that pick what `index` picks from a batch, and the shape that it gives them."""
    parts = list(_plain_index(index))
    lists = [part for part in parts if isinstance(part, np.ndarray)]
    if lists and (lists[0].ndim != 1 or sum(isinstance(p, int | np.ndarray) for p in parts) > 1):
        raise refusal("indexes several axes at once by a list: index one axis at a time")
    # Asking NumPy checks the index, in its words; this array takes no memory.
    after = np.broadcast_to(False, shape)[tuple(parts)].shape
    if 0 in after:
        raise refusal("takes an empty slice")

    parts = _for_each_axis(parts, len(shape))
    if not _is_whole(parts.pop(batch_axis), shape[batch_axis]):
        raise mixing("indexes the batch axis")
    sizes = (*shape[:batch_axis], *shape[batch_axis + 1 :])
    spans, takes = [range(size) for size in sizes], list[Primitive]()
    for axis, (part, size) in enumerate(zip(parts, sizes, strict=True)):
        if isinstance(part, int):
            spans[axis] = range(part % size, part % size + 1)
        elif isinstance(part, slice) and range(size)[part].step > 0:
            spans[axis] = range(size)[part]
        else:
            takes.append(Take(axis, tuple(np.arange(size)[part].tolist())))
    if tuple(map(len, spans)) == sizes:
        return takes, after
    start, stop, step = zip(*((each.start, each.stop, each.step) for each in spans), strict=True)
    return [Slice(start, stop, step), *takes], after


def _plain_index(index: Index) -> Index:
    """An index without tensors."""
    return tuple(map(_plain_part, index))


def _plain_part(part: Any) -> Any:
    """A part of an index as None, an ellipsis, a slice, an integer or a NumPy array."""
    if part is None or part is ... or isinstance(part, slice):
        return part
    array = Tensor(part).numpy()
    return operator.index(array) if array.ndim == 0 and array.dtype != bool else array


def _for_each_axis(parts: list[Any], ndim: int) -> list[Any]:
    """Without the new axes, and with a whole slice for each axis that was left out."""
    given = [part for part in parts if part is not None]
    place = next((place for place, part in enumerate(given) if part is ...), len(given))
    named = [part for part in given if part is not ...]
    return [*named[:place], *[slice(None)] * (ndim - len(named)), *named[place:]]


def _is_whole(part: Any, size: int) -> bool:
    """Whether `part` keeps all of an axis, and would also if the axis were longer."""
    if not isinstance(part, slice):
        return False
    return part.start in (None, 0) and part.stop in (None, size) and part.step in (None, 1)
