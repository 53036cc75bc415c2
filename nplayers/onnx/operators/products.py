"""Matrix products."""

import operator

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.layers import Linear

from ..builder import MIXES_SAMPLES, Builder, Operand, Value
from .reductions_importing import reduce
from .shaping import transpose


def gemm(
    b: Builder,
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """alpha·x·weight + beta·bias, as one `Linear` in the usual case."""
    x = _swapped(b, x) if transA and x.ndim > 1 else x
    weight = _swapped(b, weight) if transB else weight
    bias = None if bias is None or beta == 0 else _scaled(b, bias, beta)
    if isinstance(x, Value) and not isinstance(weight, Value):
        weight = _scaled(b, weight, alpha)
        if isinstance(bias, np.ndarray) and bias.shape in (weight.shape[1:], (1, weight.shape[1])):
            return _dense(b, x, weight, bias.ravel())
        y = _dense(b, x, weight)
    elif isinstance(weight, Value):
        y = _scaled(b, matmul(b, x, weight), alpha)
    else:
        y = alpha * b.floats(x) @ b.floats(weight)
    return y if bias is None else b.broadcast(operator.add, y, bias)


def matmul(b: Builder, x: Operand, y: Operand, /) -> Value:
    """NumPy's `x @ y`. A constant matrix on either side becomes a `Linear`."""
    if y.ndim == 1:
        if isinstance(y, Value) and b.batch > 1:
            raise ValueError(MIXES_SAMPLES)
        column = matmul(b, x, y.reshape((*y.shape, 1)))
        return column.reshape(column.shape[:-1])
    if not isinstance(y, Value) and y.ndim == 2:
        return _dense(b, x, y)
    if x.ndim == 1:
        if isinstance(x, Value) and b.batch > 1:
            raise ValueError(MIXES_SAMPLES)
        row = matmul(b, x.reshape((1, *x.shape)), y)
        return row.reshape((*row.shape[:-2], row.shape[-1]))
    if not isinstance(x, Value) and x.ndim == 2:
        swapped: Value = _swapped(b, _dense(b, _swapped(b, y), x.T))
        return swapped
    if b.batch > 1 and isinstance(y, Value) and y.ndim == 2:
        raise ValueError(MIXES_SAMPLES)
    if x.shape[-1] != y.shape[-2]:
        raise ValueError(f"it cannot multiply the shapes {x.shape} and {y.shape}")
    rows, columns = x.reshape((*x.shape, 1)), y.reshape((*y.shape[:-2], 1, *y.shape[-2:]))
    return reduce(b, b.broadcast(operator.mul, rows, columns), "sum", [-2], keepdims=False)


def _dense(b: Builder, x: Value, weight: Array, bias: Array = None) -> Value:
    inputs, outputs = weight.shape
    layer = b.layer(Linear(inputs, outputs, bias is not None), weight=weight.T, bias=bias)
    return b.apply(layer, b.along(x, [-1])[0])


def _swapped(b: Builder, x: Operand) -> Operand:
    order = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    return transpose(b, x, perm=order) if isinstance(x, Value) else x.transpose(order)


def _scaled(b: Builder, x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    if isinstance(x, Value):
        return b.broadcast(operator.mul, x, np.array(factor))
    return np.asarray(factor * b.floats(x))
