"""What the layers' functions share. Each runs on a tensor, and adds a node for a symbol."""

from typing import Any

import numpy as np

from nplayers.autograd import Tensor, record
from nplayers.autograd.tensor import as_tensor
from nplayers.runtime import Primitive
from nplayers.tracing import Symbol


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


def apply_linear(primitive: Primitive, x: Tensor) -> Tensor:
    """A linear primitive with nothing to learn, whose gradient is its transpose."""
    if isinstance(x, Symbol):
        return x.then(primitive)
    shape = x.shape[1:]
    primitive.output_shape(shape)
    return record(primitive.run(x.data), [x], lambda g: [primitive.transpose(g, shape)])
