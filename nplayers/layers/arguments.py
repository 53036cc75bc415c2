"""What the layers and functions do alike: check their arguments, and convert their inputs."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Shape, array_module
from nplayers.autograd.tensor import as_tensor
from nplayers.runtime import Primitive
from nplayers.runtime.primitive import as_shape
from nplayers.tracing import traced_as

Size: TypeAlias = int | Sequence[int]
"""One number for all spatial axes, or one for each."""


class PerAxis(tuple[Any, ...]):
    """A `Size` with a number for each axis, which is shown as one number where they all agree."""

    __slots__ = ()


def count(value: Any, name: str) -> int:
    """A whole number of at least 1."""
    return as_shape([value], name)[0]


def per_axis(value: Any, rank: int, name: str, least: int = 1) -> Shape:
    """A `Size` as a tuple of `rank` numbers."""
    values = as_shape([value] * rank if np.ndim(value) == 0 else value, name, least)
    if len(values) != rank:
        raise ValueError(f"{name} must be one number or {rank}, not {values}")
    return PerAxis(values)


def algorithm_name(value: str) -> str:
    """A valid `algorithm`."""
    if value not in ("auto", "toeplitz"):
        raise ValueError(f'algorithm must be "auto" or "toeplitz", not {value!r}')
    return value


def floats(x: Any, who: str) -> Tensor:
    """An input as a tensor of float32 or float64."""
    x = as_tensor(x)
    dtype = x.dtype
    if dtype.kind != "f":
        raise TypeError(f"{who} takes floats, not {dtype}: divide uint8 pixels by 255")
    return x if dtype.itemsize >= 4 else x.to(dtype=np.float32)  # type: ignore[no-any-return]


def converted(x: Tensor, like: Tensor) -> Tensor:
    """`x` with the type and on the device of `like`. Most inputs have them, so that is quick."""
    if type(x.data) is type(like.data) and x.data.dtype == like.data.dtype:
        return x
    return x.to(like.device, like.dtype)


def weight_for(x: Tensor, weight: Any) -> Any:
    """A weight, or None, as a tensor of the type and on the device of `x`."""
    return None if weight is None else as_tensor(weight).to(x.device, x.dtype)


@traced_as(lambda x: np)
def module_for_constants(x: Tensor) -> Any:
    """The array module in which to make a constant that will meet x. A trace's are on the host."""
    return array_module(x.data)


@traced_as(lambda x, primitive: x.then(primitive))
def apply_linear(x: Tensor, primitive: Primitive) -> Tensor:
    """A linear primitive with nothing to learn, whose gradient is its transpose."""
    shape = x.shape[1:]
    primitive.output_shape(shape)
    return record(primitive.run(x.data), [x], lambda g: [primitive.transpose(g, shape)])
