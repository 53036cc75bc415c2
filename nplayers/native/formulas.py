"""From an element-wise Python function to the `program` that `training/formulas.c` runs.

The function is called once on terms, which stand for its arrays and numbers and record what is done
to them. NumPy itself decides the type of each result, on arrays of one element.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from nplayers.autograd.backend import Shape

from .geometry import MOST_AXES, Size, struct

# These are as in formulas.c.
MOST_ARRAYS, _MOST_INSTRUCTIONS = 16, 96
_CODES = (
    *("load", "store", "number", "constant", "add", "subtract", "multiply", "divide", "negative"),
    *("maximum", "minimum", "less", "less_equal", "equal", "not_equal", "where", "sign", "narrow"),
    *("absolute", "floor", "sqrt", "power", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"),
)
_TYPES = {np.dtype(name): code for code, name in enumerate(("f4", "f8", "u1", "i4", "i8"))}
_TYPES[np.dtype(bool)] = _TYPES[np.dtype("u1")]

_Instruction = struct(
    "instruction",
    **dict.fromkeys(("code", "to", "a", "b", "c", "home"), ctypes.c_int32),
    constant=ctypes.c_double,
)
_Program = struct(
    "program",
    **dict.fromkeys(("wide", "length", "registers"), Size),
    code=_Instruction * _MOST_INSTRUCTIONS,
    types=Size * MOST_ARRAYS,
)
_Loops = struct("loops", rank=Size, counts=Size * MOST_AXES, steps=(Size * MOST_AXES) * MOST_ARRAYS)


class _Unsupported(Exception):
    """The function does something for which there is no instruction."""


class _Value:
    """One instruction's result. `sample` is a Python number, or an array of the result's type."""

    def __init__(self, sample: Any, code: str, *operands: "_Value", detail: Any = 0) -> None:
        self.sample, self.code, self.operands, self.detail = sample, code, operands, detail


class _Term(NDArrayOperatorsMixin):
    """An array or a number inside a function that is being traced."""

    def __init__(self, value: _Value) -> None:
        self.value = value

    @property
    def dtype(self) -> Any:
        return np.asarray(self.value.sample).dtype

    @property
    def itemsize(self) -> int:
        return int(self.dtype.itemsize)

    def astype(self, dtype: Any, copy: bool = True) -> "_Term":
        return _Term(_converted(self.value, np.dtype(dtype)))

    def __setitem__(self, index: Any, source: Any) -> None:
        if index is not ...:
            raise _Unsupported
        self.value = _converted(_value(source), self.dtype)

    def __bool__(self) -> bool:
        raise _Unsupported

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None) -> "_Term":
        if method != "__call__":
            raise _Unsupported
        result = _Term(_applied(ufunc, *map(_value, inputs)))
        if out is None or not isinstance(out[0].value.sample, np.ndarray):
            return result
        out[0][...] = result
        return out[0]  # type: ignore[no-any-return]

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> "_Term":
        if options or function not in (np.where, np.clip, np.zeros_like):
            raise _Unsupported
        first, *others = map(_value, inputs)
        if function is np.zeros_like:
            return _Term(_Value(first.sample, "constant"))
        if function is np.clip:
            return _Term(_applied(np.minimum, _applied(np.maximum, first, others[0]), others[1]))
        return _Term(_applied(np.where, first, *others))


def _value(operand: Any) -> _Value:
    if isinstance(operand, _Term):
        return operand.value
    if type(operand) not in (bool, int, float):
        raise _Unsupported
    return _Value(type(operand)(1), "constant", detail=operand)


# What has no instruction of its own, in terms of those that there are. Truths are 1 or 0.
_SPELLINGS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "greater": lambda a, b: ("less", b, a),
    "greater_equal": lambda a, b: ("less_equal", b, a),
    "isnan": lambda a: ("not_equal", a, a),
    "square": lambda a: ("multiply", a, a),
}
_ON_TRUTHS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "bitwise_and": lambda a, b: ("minimum", a, b),
    "bitwise_or": lambda a, b: ("maximum", a, b),
    "add": lambda a, b: ("maximum", a, b),
    "invert": lambda a: ("equal", a, _value(0)),
}
# Powers that are many times quicker as other operations.
_POWERS: dict[float, Callable[[Any], Any]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: np.sqrt,
    -0.5: lambda x: abs(1 / np.sqrt(x)),
    -1: lambda x: 1 / x,
    -1.5: lambda x: abs(1 / np.sqrt(x) / x),
    -2: lambda x: 1 / x / x,
}


def _applied(function: Any, *operands: _Value) -> _Value:
    samples, name = [each.sample for each in operands], function.__name__
    with np.errstate(all="ignore"):
        sample = function(*samples)
    if not any(isinstance(each, np.ndarray) for each in samples):
        sample = type(sample.item())(1)  # Python's numbers do not widen the arrays that they meet.
    dtype, last = np.asarray(sample).dtype, operands[-1]
    if name == "power" and last.code == "constant" and last.detail in _POWERS and dtype.kind == "f":
        return _value(_POWERS[last.detail](_Term(_converted(operands[0], dtype))))
    if spelling := _SPELLINGS.get(name) or (dtype.kind == "b" and _ON_TRUTHS.get(name)):
        name, *others = spelling(*operands)
        operands = tuple(others)
    if name not in _CODES or dtype not in (bool, np.int64, np.float32, np.float64):
        raise _Unsupported  # Narrow integers would have to wrap.
    return _Value(sample, name, *operands)


def _converted(value: _Value, dtype: Any) -> _Value:
    sample, before = np.ones(1, dtype), np.asarray(value.sample).dtype
    if dtype.kind == "b" and before.kind != "b":
        return _Value(sample, "not_equal", value, _value(0))
    if dtype not in _TYPES or not (dtype.kind == "f" or np.can_cast(before, dtype)):
        raise _Unsupported
    return _Value(sample, "narrow" if dtype == np.float32 != before else "same", value)


class Formula(NamedTuple):
    """A traced function. C takes the arrays among its arguments, and then its results.

    Attributes:
        program: The struct.
        written: The places among those arrays of the ones that it changes.
        results: The type of each result.
        returns: `tuple` or `list` if it gives one of those, or else None.
    """

    program: Any
    written: tuple[int, ...]
    results: tuple[Any, ...]
    returns: Any


@functools.lru_cache(maxsize=2048)
def trace(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Formula | None:
    """`function` for arguments of these dtypes and types of number, or None if C cannot run it."""
    types = [kind for kind in kinds if isinstance(kind, np.dtype)]
    if not types or not _TYPES.keys() >= set(types):
        return None
    arrays = [_Value(np.ones(1, dtype), "load", detail=at) for at, dtype in enumerate(types)]
    numbers = [kind(1) for kind in kinds if not isinstance(kind, np.dtype)]
    unused = iter(arrays), (_Value(each, "number", detail=at) for at, each in enumerate(numbers))
    terms = [_Term(next(unused[not isinstance(kind, np.dtype)])) for kind in kinds]
    given = [(term, term.value) for term in terms if term.value.code == "load"]
    try:
        result = function(*terms)
        returns = type(result) if type(result) in (tuple, list) else None
        results = [_value(each) for each in (result if returns else [result]) if each is not None]
    except _Unsupported:
        return None
    written = {first.detail: term.value for term, first in given if term.value is not first}
    stores = written | dict(enumerate(results, len(types)))
    made = [np.asarray(each.sample).dtype for each in results]
    if np.dtype(np.int64) in types and all(dtype.kind != "f" for dtype in types + made):
        return None  # Integers are held as doubles, which suits counts but not integer arithmetic.
    program = _assemble(stores, types + made, len(types))
    return program and Formula(ctypes.byref(program), tuple(written), tuple(made), returns)


def _assemble(stores: dict[int, _Value], types: Sequence[Any], arguments: int) -> Any:
    """The program that stores each value in the array of that number, unless it is too large."""
    order: dict[_Value, list[_Value]] = {}
    used = set()

    def visit(value: _Value) -> _Value:
        if isinstance(value.sample, np.ndarray):
            used.add(value.sample.dtype.char)
        if value.code == "same":
            return visit(value.operands[0])
        if value not in order:
            order[value] = [visit(each) for each in value.operands]
        return value

    # The stores come last, since the same array may be given as an input and as an output.
    last = {_Value(None, "store", detail=array): [visit(value)] for array, value in stores.items()}
    order |= last
    if len(order) > _MOST_INSTRUCTIONS or len(types) > MOST_ARRAYS:
        return None
    wide = not used <= set("fB?")

    # An argument is read in place if none is written, and a result is computed in place.
    fits = [dtype == (np.float64 if wide else np.float32) for dtype in types]
    reads_only = min(stores, default=arguments) >= arguments
    homes = {v: v.detail for v in order if v.code == "load" and reads_only and fits[v.detail]}
    for store, (value,) in last.items():
        if value.operands and store.detail >= arguments and fits[store.detail]:
            homes[store] = store.detail if value not in homes else -1
            homes.setdefault(value, store.detail)

    registers, code = _registers(order), []
    for value, operands in order.items():
        a, b, c = ([registers[each] for each in operands] * 3 or [0] * 3)[:3]
        b = value.detail if value.code in ("load", "store", "number") else b
        constant = value.detail if value.code == "constant" else 0
        operation = _CODES.index(value.code), registers[value]
        code.append((*operation, a, b, c, homes.get(value, -1), constant))
    count = max(registers.values(), default=0) + 1
    return _Program(wide, len(code), count, tuple(code), tuple(_TYPES[each] for each in types))


def _registers(order: dict[_Value, list[_Value]]) -> dict[_Value, int]:
    """A register for each value, reused after its last reader. A number keeps its own."""
    last_reader = {operand: value for value, operands in order.items() for operand in operands}
    numbers = [value for value in order if value.code in ("number", "constant")]
    registers = {value: place for place, value in enumerate(numbers)}
    free = list(range(len(order), len(numbers) - 1, -1))
    for value, operands in order.items():
        if value not in registers:
            registers[value] = 0 if value.code == "store" else free.pop()
        done = [each for each in dict.fromkeys(operands) if last_reader[each] is value]
        free += [registers[each] for each in done if each not in numbers]
    return registers


def loops(shape: Shape, steps: Sequence[Shape], along: Shape) -> Any:
    """The fewest loops over arrays with these `steps`, ordered by the steps `along`; or None."""
    counts: list[int] = []
    columns: list[Shape] = []
    for axis in sorted(range(len(shape)), key=lambda axis: abs(along[axis])):
        column = tuple(each[axis] for each in steps)
        if counts and column == tuple(step * counts[-1] for step in columns[-1]):
            counts[-1] *= shape[axis]
        elif shape[axis] > 1:
            counts.append(shape[axis])
            columns.append(column)
    while len(counts) < 2:
        counts.append(1)
        columns.append((0,) * len(steps))
    if len(counts) > MOST_AXES:
        return None
    return ctypes.byref(_Loops(len(counts), tuple(counts), tuple(zip(*columns, strict=True))))
