"""`cupy.fuse`: the function sees tracers, which allow arithmetic and nothing else."""

import functools
import operator
import threading

import numpy as np

from tests.support.mock_cupy.array import (
    BINARY_OPERATORS,
    COMPARISONS,
    ndarray,
    operand,
    reflected,
    traffic,
    wrap,
)

FUSABLE = "where clip copyto"
"""The functions other than ufuncs that take tracers."""


class _State(threading.local):
    tracing = False


_state = _State()


class Tracer:
    """An array or a number inside a fused function. It has no shape, truth or value."""

    __array_priority__ = 100
    __hash__ = None

    def __init__(self, values):
        self._values = values

    @property
    def dtype(self):
        return np.asarray(self._values).dtype

    @property
    def ndim(self):
        return np.ndim(self._values)

    def astype(self, dtype, copy=True):
        return Tracer(np.asarray(self._values).astype(dtype, copy=copy))

    def __setitem__(self, index, value):
        if index is not ... and index != slice(None):
            raise ValueError("The fusion supports `[...]` or `[:]`.")
        self._values[...] = _traced(value)

    def __bool__(self):
        raise TypeError("Cannot convert to Python scalar in cupy.fuse")

    def __array__(self, dtype=None, copy=None):
        raise TypeError("NumPy's functions cannot be traced in cupy.fuse")


def _traced(argument):
    if isinstance(argument, Tracer):
        return argument._values
    if isinstance(argument, int | float | complex | np.generic):
        return argument
    raise TypeError(f"Unsupported type {type(argument)} in cupy.fuse")


def _check_python_numbers(values):
    """With no typed operand of its kind, CuPy 14.2 computes a Python number in float16 or int8."""
    kinds = {value.dtype.kind for value in values if isinstance(value, np.ndarray | np.generic)}
    for value in values:
        if type(value) in (int, float) and not kinds & set("f" if type(value) is float else "fiu"):
            raise TypeError(
                "in cupy.fuse a Python number must meet a float array at once: before CuPy 14.3, "
                "1 - beta, sqrt(beta) and (x > 0) * beta are float16. Compute them outside"
            )


def _apply(function, *arguments, out=None):
    values = [_traced(argument) for argument in arguments]
    _check_python_numbers(values)
    keywords = {} if out is None else {"out": _traced(out)}
    with np.errstate(all="ignore"):
        result = Tracer(function(*values, **keywords))
    if result.dtype == bool and int in map(type, values):
        raise TypeError("CuPy 14.1 fuses x > 0 into one element-wise kernel only as x > 0.0")
    return result


def traceable(name, plain, function=None):
    """`plain` outside a fused function. Inside, NumPy's `function` on tracers, if there is one."""

    def call(*arguments, **keywords):
        if not _state.tracing:
            return plain(*arguments, **keywords)
        if function is None:
            raise TypeError(f"{name} cannot be traced in cupy.fuse")
        return _apply(function, *arguments, **keywords)

    return call


def fuse(function=None, *, kernel_name=None):
    if function is None:
        return functools.partial(fuse, kernel_name=kernel_name)
    if not (kernel_name or function.__name__).isidentifier():
        raise ValueError(f"Invalid kernel name: {kernel_name or function.__name__}")

    def call(*arguments):
        if _state.tracing or not any(isinstance(item, ndarray) for item in arguments):
            return function(*arguments)
        tracers = [None if item is None else Tracer(operand(item)) for item in arguments]
        shape = np.broadcast_shapes(*(getattr(item, "shape", ()) for item in arguments))
        traffic.launches += 1
        _state.tracing = True
        try:
            result = function(*tracers)
        finally:
            _state.tracing = False

        def output(tracer):
            if not isinstance(tracer, Tracer):
                raise TypeError(f"Fusion function can't return {type(tracer)}")
            # One element-wise kernel: every output has the shape of all inputs broadcast.
            return wrap(np.broadcast_to(tracer._values, shape).copy())

        if result is None:
            return None
        return tuple(map(output, result)) if isinstance(result, tuple) else output(result)

    return call


def _add_operators():
    def lift(name):
        return lambda *operands: _apply(getattr(operator, f"__{name}__"), *operands)

    # CuPy's tracers have neither abs() nor a reflected power.
    for name in f"{BINARY_OPERATORS} {COMPARISONS} neg invert".split():
        setattr(Tracer, f"__{name}__", lift(name))
    for name in BINARY_OPERATORS.split():
        setattr(Tracer, f"__i{name}__", lift(f"i{name}"))
        if name != "pow":
            setattr(Tracer, f"__r{name}__", reflected(lift(name)))


_add_operators()
