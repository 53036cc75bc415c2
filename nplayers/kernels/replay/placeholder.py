"""An array that has a layout and no values, and so cannot be used without the recorder's knowing.

It is no subclass of NumPy's array. NumPy hands each operation on it back to this class, which has
it recorded, and every way to its values raises `NotRecordable`.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from nplayers.autograd.backend import RECORDER, Array, Deferred, Shape
from nplayers.native.pointers import address_of

# The shapes of their results depend on no values, as those of `nonzero` and `unique` do.
_METHODS = """
    all any argmax argmin argsort astype clip copy cumsum diagonal dot flatten max mean min prod
    ravel reshape round squeeze std sum swapaxes take transpose var view
"""
FUNCTIONS = frozenset(
    f"""{_METHODS} amax amin broadcast_to concatenate copyto einsum empty_like expand_dims flip
    full_like moveaxis nan_to_num norm ones_like outer pad put_along_axis roll searchsorted sort
    stack take_along_axis tensordot tile tril triu where zeros_like
    """.split()
)
_ABOUT_LAYOUT = frozenset(["can_cast", "may_share_memory", "ndim", "result_type", "shape", "size"])
_SLICES = frozenset([int, slice, type(None), type(...)])
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_OPERATORS = "lt le gt ge eq ne neg pos abs invert"


class NotRecordable(Exception):
    """A step does something that a replay could not repeat. The message says what."""


class Memory:
    """The bytes behind an array and its views.

    With a `source`, which gives the real array, they exist outside the step, and that array has
    the `layout` that was recorded. Without one they are temporary, and the player finds a place for
    them. `size` is how many the step may write into, and `start` is their dummy's address.
    The call that first writes them could as well write over any of `may_replace`.
    """

    __slots__ = ("layout", "may_replace", "size", "source", "start")

    def __init__(self, dummy: Array, size: int, source: Callable[[], Array] | None = None):
        self.start, self.layout = address_of(dummy), layout_of(dummy)
        self.size, self.source = size, source
        self.may_replace: Sequence[Memory] = ()

    def real(self) -> Array:
        """What the source gives now."""
        assert self.source is not None
        if not self._fits(array := self.source()):
            raise RuntimeError("an array has changed its layout since the step was recorded")
        return array

    def _fits(self, array: Array) -> bool:
        return layout_of(array) == self.layout


def layout_of(array: Array) -> tuple[Any, ...]:
    """What decides where an array's elements lie."""
    return array.shape, array.dtype, array.flags.c_contiguous or array.strides


def extent_of(array: Array) -> tuple[int, int]:
    """How many bytes of an array or a `View` lie before its first element, and how many in all."""
    if 0 in array.shape:
        return 0, 0
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    return -sum(min(each, 0) for each in reaches), sum(map(abs, reaches)) + array.dtype.itemsize


class View(NamedTuple):
    """An array as a recording holds it: its layout, from `offset` bytes into some memory."""

    memory: Memory
    offset: int
    shape: Shape
    strides: Shape
    dtype: Any
    is_scalar: bool


class Placeholder(Deferred):
    """What the step sees in place of an array, or with `is_scalar`, of a NumPy scalar.

    `dummy` is a real array of the same layout, whose values mean nothing.
    """

    __slots__ = ("__weakref__", "dummy", "is_scalar", "memory")

    def __init__(self, memory: Memory, dummy: Array, is_scalar: bool = False) -> None:
        self.memory, self.dummy, self.is_scalar = memory, dummy, is_scalar

    shape: Any = property(operator.attrgetter("dummy.shape"))
    strides: Any = property(operator.attrgetter("dummy.strides"))
    dtype: Any = property(operator.attrgetter("dummy.dtype"))
    flags: Any = property(operator.attrgetter("dummy.flags"))
    ndim: Any = property(operator.attrgetter("dummy.ndim"))
    size: Any = property(operator.attrgetter("dummy.size"))
    itemsize: Any = property(operator.attrgetter("dummy.itemsize"))
    nbytes: Any = property(operator.attrgetter("dummy.nbytes"))

    @property
    def T(self) -> "Placeholder":
        """The axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> "Placeholder":
        """A view with the axes in another order."""
        return Placeholder(self.memory, self.dummy.transpose(*axes), self.is_scalar)

    def as_array(self) -> "Placeholder":
        return Placeholder(self.memory, self.dummy) if self.is_scalar else self

    def as_view(self) -> View:
        """Its description, which keeps no dummy alive."""
        array = self.dummy
        offset = address_of(array) - self.memory.start
        return View(self.memory, offset, array.shape, array.strides, array.dtype, self.is_scalar)

    def item(self) -> Any:
        """The only element, if it is a setting that the step does not change."""
        return current_recorder().read(self)

    def fill(self, value: Any) -> None:
        """Set every element."""
        self[...] = value

    def __getitem__(self, index: Any) -> Any:
        if _SLICES.issuperset(map(type, index)) if type(index) is tuple else type(index) in _SLICES:
            view = self.dummy[index]
            if type(view) is np.ndarray:
                return Placeholder(self.memory, view)
        return current_recorder().operation(operator.getitem, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        current_recorder().call_back(operator.setitem, (self, index, value), {})

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **options: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        if method == "at" and not isinstance(arguments[0], Placeholder):  # It ignores the flag.
            current_recorder().refuse("adds to an array that is not part of the step")
        return current_recorder().call_back(function, arguments, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = function.__name__
        if name in _ABOUT_LAYOUT:
            return function(*replaced(arguments, _dummy), **options)
        if name not in FUNCTIONS or (name == "where" and len(arguments) == 1):
            current_recorder().refuse(f"calls np.{name} on an array")
        return current_recorder().operation(function, arguments, options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self.tolist()

    def tolist(self) -> NoReturn:
        """There are no values to give."""
        current_recorder().refuse("reads the values of an array")
        raise AssertionError

    def __len__(self) -> int:
        return len(self.dummy)

    def __iter__(self) -> Iterator[Any]:
        return (self[place] for place in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __repr__(self) -> str:
        return f"Placeholder(shape={self.shape}, dtype={self.dtype})"

    __hash__ = None  # type: ignore[assignment]


def replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to all that its tuples, lists and dicts hold."""
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return kind([replaced(each, change) for each in value])
    if kind is dict:
        return {key: replaced(each, change) for key, each in value.items()}
    if _is_record(kind):
        return kind._make([replaced(each, change) for each in value])
    return change(value)


def as_views(value: Any) -> Any:
    """`value` with a `View` for each placeholder."""
    return replaced(value, lambda x: x.as_view() if isinstance(x, Placeholder) else x)


def leaves(value: Any) -> list[Any]:
    """All that `replaced` would change, in its order."""
    found, waiting = [], [value]
    while waiting:
        kind: Any = type(each := waiting.pop())
        if kind is dict:
            waiting += each.values()
        elif kind is tuple or kind is list or _is_record(kind):
            waiting += each
        else:
            found.append(each)
    return found[::-1]


@functools.cache
def _is_record(kind: type) -> bool:
    return kind is not View and issubclass(kind, tuple) and hasattr(kind, "_make")


def _dummy(value: Any) -> Any:
    return value.dummy if isinstance(value, Placeholder) else value


def current_recorder() -> Any:
    """The one that is recording."""
    if (recorder := RECORDER.get()) is None:
        raise NotRecordable("uses an array that it has kept from the recording of a step")
    return recorder


def _method(name: str) -> Callable[..., Any]:
    def function(array: Array, *arguments: Any, **options: Any) -> Any:
        return getattr(array, name)(*arguments, **options)

    function.__name__ = name
    return lambda *arguments, **options: current_recorder().operation(function, arguments, options)


def _operator(name: str, order: int = 1) -> Callable[..., Any]:
    """The operator itself is recorded: NumPy's `x ** 2` is not its `power(x, 2)` to the bit."""
    function = getattr(operator, f"__{name}__")

    def method(*operands: Any) -> Any:
        if getattr(operands[-1], "__array_ufunc__", True) is None:  # A tensor answers for itself.
            return NotImplemented
        return current_recorder().call_back(function, operands[::order], {})

    return method


for _name in _METHODS.split():
    if _name not in vars(Placeholder):
        setattr(Placeholder, _name, _method(_name))
for _name in _OTHER_OPERATORS.split():
    setattr(Placeholder, f"__{_name}__", _operator(_name))
for _name in _ARITHMETIC.split():
    setattr(Placeholder, f"__{_name}__", _operator(_name))
    setattr(Placeholder, f"__i{_name}__", _operator(f"i{_name}"))
    setattr(Placeholder, f"__r{_name}__", _operator(_name, -1))
