"""Functions of several tensors. Arrays and numbers may stand among them, as constants."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nplayers.autograd import DeviceError, Tensor, record
from nplayers.autograd.backend import Array, array_module
from nplayers.autograd.shaping import as_axis, either
from nplayers.autograd.tensor import as_tensor
from nplayers.kernels import moving, pointwise
from nplayers.runtime import Where
from nplayers.tracing import Symbol


def cat(tensors: Iterable[Any], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """The tensors one after another along an axis that they have, by default the first."""
    parts = _tensors(tensors, "cat")
    along = as_axis(either(axis, dim, 0), parts[0].ndim)
    if len({(each.ndim, each.shape[:along], each.shape[along + 1 :]) for each in parts}) > 1:
        shapes = ", ".join(str(each.shape) for each in parts)
        raise ValueError(f"cat needs shapes that differ only along axis {along}, not {shapes}")
    if (symbol := _symbol(parts)) is not None:
        return symbol.concatenate(parts, along)
    ends = list(itertools.accumulate((each.shape[along] for each in parts), initial=0))

    def backward(g: Array) -> list[Array]:
        return [g[(*[slice(None)] * along, slice(*part))] for part in itertools.pairwise(ends)]

    return record(moving.concatenate(_arrays(parts), along), parts, backward)


def stack(tensors: Iterable[Any], axis: int | None = None, *, dim: int | None = None) -> Tensor:
    """Tensors of one shape side by side along a new axis, by default the first."""
    parts, along = _tensors(tensors, "stack"), either(axis, dim, 0)
    if len({each.shape for each in parts}) > 1:
        shapes = ", ".join(str(each.shape) for each in parts)
        raise ValueError(f"stack needs tensors of one shape, not {shapes}")
    return cat([each.unsqueeze(along) for each in parts], along)


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """`a` where the condition holds, and `b` elsewhere. The three broadcast."""
    if (symbol := _symbol([a, b, condition])) is not None:
        return symbol.join(Where(), [condition, a, b])
    test = as_tensor(condition).data
    xp, chosen = array_module(test), test.astype(bool, copy=False)
    first, second = _arrays([a, b], chosen)

    def backward(g: Array) -> list[Array]:
        return [xp.where(chosen, g, 0), xp.where(chosen, 0, g)]

    return record(xp.where(chosen, first, second), [a, b], backward)


def maximum(a: Any, b: Any) -> Tensor:
    """The larger of each pair of elements. Ties share the gradient."""
    return _extreme("maximum", operator.gt, a, b)


def minimum(a: Any, b: Any) -> Tensor:
    """The smaller of each pair of elements. Ties share the gradient."""
    return _extreme("minimum", operator.lt, a, b)


def add(a: Tensor, b: Tensor) -> Tensor:
    """a + b for two batches of one shape, on the kernels' threads."""
    if a.symbolic or b.symbolic or (a.dtype, a.device) != (b.dtype, b.device):
        return a + b
    return record(pointwise.add(a.data, b.data), [a, b], lambda g: [g, g])


def _extreme(name: str, beats: Callable[[Any, Any], Any], a: Any, b: Any) -> Tensor:
    if _symbol([a, b]) is not None:
        return where(beats(a, b), a, b)
    first, second = _arrays([a, b])

    def backward(g: Array) -> list[Array]:
        share = g * beats(first, second) + g * (first == second) / 2
        return [share, g - share]

    return record(getattr(array_module(first), name)(first, second), [a, b], backward)


def _tensors(values: Iterable[Any], who: str) -> list[Tensor]:
    if isinstance(values, Tensor) or not (found := [as_tensor(each) for each in values]):
        raise ValueError(f"{who} takes a list of one or more tensors")
    return found


def _symbol(operands: Sequence[Any]) -> Symbol | None:
    return next((each for each in operands if isinstance(each, Symbol)), None)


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
        xp.full((), each, dtype)
        if np.isscalar(each)
        else as_tensor(each).data.astype(dtype, copy=False)
        for each in operands
    ]
