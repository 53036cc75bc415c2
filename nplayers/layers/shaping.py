"""Layers and functions that only move numbers: reshaping, joining and padding."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from nplayers.autograd import DeviceError, Tensor, record
from nplayers.autograd.backend import Array, Shape, array_module, as_type, compute, fused
from nplayers.autograd.tensor import as_tensor, symbol_among, unshared
from nplayers.autograd.views import as_axis, either, link_view
from nplayers.kernels import layout, pointwise
from nplayers.runtime import Pad, Reshape, ShapeError, Take, Where
from nplayers.tracing import traced_as

from .arguments import Size, apply_linear, floats, per_axis
from .module import Module
from .pending import Pending

# PyTorch's name for each way to extend an axis, NumPy's, and how far past an axis it may reach.
_EXTENSIONS = {"reflect": ("reflect", -1), "replicate": ("edge", None), "circular": ("wrap", 0)}

_LEAST = -(2**31)


class Identity(Module):
    """x itself."""

    linear = True

    def forward(self, x: Tensor) -> Tensor:
        return x


class Flatten(Module):
    """The axes from `start_dim` to `end_dim` as one, in C order. The batch axis stays."""

    linear = True

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        if start_dim == 0:
            raise ValueError("Flatten cannot include the batch axis: start_dim must not be 0")
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        shape = x.shape[1:]
        first, last = (d - 1 if d >= 0 else len(shape) + d for d in (self.start_dim, self.end_dim))
        if not 0 <= first <= last < len(shape):
            raise ShapeError("Flatten", shape, f"axes {self.start_dim} to {self.end_dim} after N")
        flat = (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])
        return _reshaped(x, flat)


class Unflatten(Module):
    """The axis `dim` as several, of the sizes `unflattened_size`. One of them may be -1."""

    linear = True

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        sizes = tuple(per_axis(unflattened_size, len(unflattened_size), "unflattened_size", -1))
        if dim == 0 or not sizes or 0 in sizes or sizes.count(-1) > 1:
            raise ValueError(f"Unflatten cannot turn axis {dim} into {sizes}")
        self.dim, self.unflattened_size = dim, sizes

    def forward(self, x: Tensor) -> Tensor:
        shape, axis = x.shape[1:], self.dim - 1 if self.dim > 0 else x.ndim - 1 + self.dim
        size = shape[axis] if 0 <= axis < len(shape) else 0
        rest = size // abs(math.prod(self.unflattened_size))
        sizes = [rest if n == -1 else n for n in self.unflattened_size]
        if not 0 < size == math.prod(sizes):
            wanted = f"an axis {self.dim} that splits into {self.unflattened_size}"
            raise ShapeError("Unflatten", shape, wanted)
        return _reshaped(x, (*shape[:axis], *sizes, *shape[axis + 1 :]))


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    """As `x.reshape`, through the kernel that is quick on channels-last strides."""
    y = apply_linear(x, Reshape(shape))
    return link_view(y, x, "_reshape", y.shape)  # type: ignore[no-any-return]


def cat(tensors: Iterable[Any], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """The tensors one after another along an axis that they have, by default the first."""
    parts = _tensors(tensors, "cat")
    along = as_axis(either(axis, dim, 0), parts[0].ndim)
    if len({(each.ndim, each.shape[:along], each.shape[along + 1 :]) for each in parts}) > 1:
        shapes = ", ".join(str(each.shape) for each in parts)
        raise ValueError(f"cat needs shapes that differ only along axis {along}, not {shapes}")
    return _cat(along, *parts)


@traced_as(lambda along, *parts: symbol_among(parts).concatenate(parts, along), inputs=None)
def _cat(along: int, *parts: Tensor) -> Tensor:
    ends = list(itertools.accumulate((each.shape[along] for each in parts), initial=0))

    def backward(g: Array) -> list[Array]:
        return [g[(*[slice(None)] * along, slice(*part))] for part in itertools.pairwise(ends)]

    return record(layout.concatenate(_arrays(parts), along), parts, backward)


def stack(tensors: Iterable[Any], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Tensors of one shape side by side along a new axis, by default the first."""
    parts, along = _tensors(tensors, "stack"), either(axis, dim, 0)
    if len({each.shape for each in parts}) > 1:
        shapes = ", ".join(str(each.shape) for each in parts)
        raise ValueError(f"stack needs tensors of one shape, not {shapes}")
    return cat([each.unsqueeze(along) for each in parts], along)


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """`a` where the condition holds, and `b` elsewhere. The three broadcast."""
    return _where(condition, a, b)


@traced_as(lambda test, a, b: symbol_among([a, b, test]).join(Where(), [test, a, b]), inputs=None)
def _where(condition: Any, a: Any, b: Any) -> Tensor:
    test = as_tensor(condition).data
    xp, chosen = array_module(test), as_type(test, bool)
    first, second = _arrays([a, b], chosen)

    def backward(g: Array) -> list[Array]:
        return [compute(xp.where, chosen, g, 0), compute(xp.where, chosen, 0, g)]

    return record(compute(xp.where, chosen, first, second), [a, b], backward)


def maximum(a: Any, b: Any) -> Tensor:
    """The larger of each pair of elements. Ties share the gradient."""
    return _extreme("maximum", operator.gt, a, b)


def minimum(a: Any, b: Any) -> Tensor:
    """The smaller of each pair of elements. Ties share the gradient."""
    return _extreme("minimum", operator.lt, a, b)


@traced_as(operator.add, inputs=None)
def add(a: Tensor, b: Tensor) -> Tensor:
    """a + b for two batches of one shape, on the kernels' threads."""
    if (a.dtype, a.device) != (b.dtype, b.device) or isinstance(a, Pending):
        return a + b
    return record(pointwise.add(a.data, b.data), [a, b], lambda g: [g, g])


@traced_as(lambda name, beats, a, b: where(beats(a, b), a, b), inputs=None)
def _extreme(name: str, beats: Callable[[Any, Any], Any], a: Any, b: Any) -> Tensor:
    first, second = _arrays([a, b])

    def backward(g: Array) -> tuple[Array, Array]:
        return _shares(g, compute(beats, first, second), compute(operator.eq, first, second))

    return record(compute(getattr(array_module(first), name), first, second), [a, b], backward)


@fused
def _shares(g: Array, wins: Array, ties: Array) -> tuple[Array, Array]:
    to_first = g * wins + g * ties / 2.0
    return to_first, g - to_first


def _tensors(values: Iterable[Any], who: str) -> list[Tensor]:
    if isinstance(values, Tensor) or not (found := [as_tensor(each) for each in values]):
        raise ValueError(f"{who} takes a list of one or more tensors")
    return found


def _arrays(operands: Sequence[Any], beside: Array = None) -> list[Array]:
    """The operands on one device and in one type, which numbers and integers do not widen."""
    arrays = [as_tensor(each).data for each in operands if not np.isscalar(each)]
    modules = {array_module(each) for each in (*arrays, beside) if each is not None}
    if len(modules) > 1:
        raise DeviceError("cannot combine cpu and cuda arrays")
    xp = modules.pop() if modules else np
    types = [each.dtype for each in arrays if each.dtype.kind == "f"]
    numbers = [np.asarray(each).item() for each in operands if np.isscalar(each)]
    dtype = np.result_type(*(types or [*(each.dtype for each in arrays), *numbers]))
    return [
        xp.full((), each, dtype) if np.isscalar(each) else as_type(as_tensor(each).data, dtype)
        for each in operands
    ]


def pad(x: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """x with borders: `pad` has a width before and after the last axis, then the one before it.

    A negative width crops. `mode` is "constant", for `value` or 0, "reflect", "replicate" or
    "circular".
    """
    x, widths = floats(x, "pad"), per_axis(pad, len(pad), "pad", _LEAST)
    if mode != "constant" and (mode not in _EXTENSIONS or value):
        raise ValueError(f'mode must be "constant", or without a value one of {[*_EXTENSIONS]}')
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ValueError(f"pad needs two widths each for at most {x.ndim} axes, not {widths}")
    unpadded = (0,) * (x.ndim - len(widths) // 2)
    before, after = unpadded + widths[-2::-2], unpadded + widths[::-2]
    if min(n + b + a for n, b, a in zip(x.shape, before, after, strict=True)) < min(1, x.size):
        raise ShapeError("pad", x.shape[1:], f"a size larger than its padding {widths} removes")
    if any(before[:1] + after[:1]):  # Primitives leave the first axis alone.
        return unshared(_pad(x[None], (0, *before), (0, *after), mode, value or 0.0)[0])
    y = _pad(x, before, after, mode, value or 0.0)
    return y if min(widths, default=0) >= 0 and any(widths) else unshared(y)


def _pad(x: Tensor, before: Sequence[int], after: Sequence[int], mode: str, value: float) -> Tensor:
    front, back = (tuple(max(width, 0) for width in side[1:]) for side in (before, after))
    if mode == "circular":  # In PyTorch, only this mode repeats what is left after cropping.
        x = _crop(x, before, after)
    if mode != "constant":
        for axis, widths in enumerate(zip(front, back, strict=True)):
            x = _extend(x, axis, widths, mode) if any(widths) else x
    elif any(front + back):
        x = apply_linear(x, Pad(front, back, value))
    return x if mode == "circular" else _crop(x, before, after)


def _crop(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    if min(*before, *after, 0) == 0:
        return x
    return x[
        tuple(slice(max(-b, 0), min(a, 0) or None) for b, a in zip(before, after, strict=True))
    ]


def _extend(x: Tensor, axis: int, widths: tuple[int, int], mode: str) -> Tensor:
    (name, reach), size = _EXTENSIONS[mode], x.shape[axis + 1]
    if reach is not None and max(widths) > size + reach:
        raise ShapeError("pad", x.shape[1:], f"an axis long enough to {mode} by {max(widths)}")
    return apply_linear(x, _extension(axis, size, widths, name))


@functools.lru_cache(maxsize=64)  # So that its indices go to a GPU once.
def _extension(axis: int, size: int, widths: tuple[int, int], mode: Any) -> Take:
    return Take(axis, tuple(np.pad(np.arange(size), widths, mode).tolist()))


class _ZeroPad(Module):
    linear = True
    rank: ClassVar[int]

    def __init__(self, padding: Size) -> None:
        self.padding = per_axis(padding, 2 * self.rank, "padding", _LEAST)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim <= self.rank:
            raise ShapeError("ZeroPad", x.shape[1:], f"at least {self.rank} axes after the batch")
        return pad(x, self.padding)


class ZeroPad1d(_ZeroPad):
    """Zeros around (N, C, L): one width, or (left, right)."""

    rank = 1


class ZeroPad2d(_ZeroPad):
    """Zeros around (N, C, H, W): one width, or (left, right, top, bottom). A negative one crops."""

    rank = 2


class ZeroPad3d(_ZeroPad):
    """Zeros around (N, C, D, H, W): one width, or (left, right, top, bottom, front, back)."""

    rank = 3
