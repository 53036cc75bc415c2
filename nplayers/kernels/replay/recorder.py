"""The list of what a step does: calls of C kernels, and callbacks into Python for the rest.

While a step is recorded it runs on placeholders, and nothing real is computed or changed. An
array that is no placeholder owes nothing to one, so it is a constant, as Python's numbers are.
"""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nplayers.autograd.backend import RECORDER, Array, Shape
from nplayers.native.geometry import Size
from nplayers.native.pointers import Pointer, address_of, pointer_to

from ..buffers import POOLED_BYTES
from ..threads import one_thread
from .placeholder import (
    Memory,
    NotRecordable,
    Placeholder,
    View,
    as_views,
    extent_of,
    leaves,
    replaced,
)

MOST_ARGUMENTS = 16
"""As in replay.c."""

WORD = ctypes.sizeof(Size)
BY_MASK = "picks elements by a mask, so a shape depends on values"


class Struct(NamedTuple):
    """The bytes of a C struct or array, and the array that each pointer among them is to."""

    content: bytes
    pointers: list[tuple[int, View]]


class Call(NamedTuple):
    """A call of an exported kernel."""

    name: str
    arguments: list[int | View | Struct]

    def views(self) -> list[View]:
        """The arrays that it reads or writes."""
        found = []
        for each in self.arguments:
            if type(each) is View:
                found.append(each)
            elif type(each) is Struct and each.pointers:
                found += [view for _, view in each.pointers]
        return found


class Callback(NamedTuple):
    """A call of a Python function. Each array that it returns is copied to one of `results`."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    options: dict[str, Any]
    results: list[View | None]

    @property
    def name(self) -> str:
        """The function's."""
        return str(getattr(self.function, "__name__", self.function))

    def views(self) -> list[View]:
        """The arrays that it reads or writes."""
        everything = leaves([self.arguments, self.options, self.results])
        return [each for each in everything if isinstance(each, View)]


class Recorder:
    """Lists `calls` within `recording()`.

    Attributes:
        constants: The plain arrays whose addresses C is given.
        settings: Each element of a given array that the step has read, with its value.
    """

    def __init__(self) -> None:
        self.calls: list[Call | Callback] = []
        self.constants: list[Array] = []
        self.settings: list[tuple[View, Any]] = []
        self.in_kernel = False
        self._readable: dict[Memory, Array] = {}
        self._filled: set[Memory] = set()
        self._pointed: dict[int, Array] = {}
        self._contents: dict[bytes, bytes] = {}  # Many calls have the same struct.
        self._refusal: NotRecordable | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the block. A refusal is raised even if the block has caught it."""
        with as_recorder(self), one_thread(), np.errstate(all="ignore"):
            yield
        if self._refusal is not None:
            raise self._refusal

    def refuse(self, what: str) -> NoReturn:
        """End the recording, since the step does `what`."""
        self._refusal = NotRecordable(what)
        raise self._refusal

    def given(
        self, source: Callable[[], Array], like: Array, readable: bool = False
    ) -> Placeholder:
        """For the array that `source` will give before a replay, which is laid out `like`.

        If `readable`, the step may read single elements of `like`, which then become `settings`.
        """
        dummy, _ = laid_out_like(like)
        memory = Memory(dummy, dummy.nbytes, source)
        if readable:
            self._readable[memory] = like
        return Placeholder(memory, dummy)

    def unchanged(self, source: Callable[[], Array]) -> Placeholder:
        """As `given`, for an array that the step never writes into, which may be of any size."""
        array = _read_only(source())
        self._filled.add(memory := Memory(array, 0, source))
        return Placeholder(memory, array)

    def empty(self, shape: Shape, dtype: Any) -> Placeholder:
        """For a temporary array in C order."""
        dummy = np.ndarray(shape, dtype, _untouched(math.prod(shape) * dtype.itemsize))
        return Placeholder(Memory(dummy, dummy.nbytes), dummy)

    def read(self, array: Placeholder) -> Any:
        """The value of one element of a readable array that no call has yet had."""
        view = array.as_view()
        used = (each.memory for call in self.calls for each in call.views())
        if array.size != 1 or array.memory not in self._readable or array.memory in used:
            self.refuse("reads a value that changes from step to step")
        self.settings.append((view, value := self.value_of(array)))
        return value

    def value_of(self, array: Placeholder) -> Any:
        """That of the one element of a readable array."""
        return real_array(array.as_view(), self._readable[array.memory]).item()

    def kernel(
        self,
        function: Callable[..., Any],
        replacement: Callable[..., Any] | None,
        arguments: Sequence[Any],
        options: dict[str, Any],
    ) -> Any:
        """Record a `replaceable` function: the calls of its replacement, or else a callback."""
        kinds = set(map(type, leaves([arguments, options])))
        if Placeholder not in kinds:
            with as_recorder(None):
                return function(*arguments, **options)
        if np.ndarray in kinds:
            arguments, options = replaced([arguments, options], _read_only)
        before = len(self.calls), self.in_kernel, self._refusal
        self.in_kernel = True
        try:
            result = replacement(*arguments, **options) if replacement else NotImplemented
        except NotRecordable:
            result = NotImplemented
        finally:
            self.in_kernel = before[1]
        if not self.in_kernel:
            self._pointed.clear()
        if result is not NotImplemented:
            return result
        del self.calls[before[0] :]
        self._refusal = before[2]
        return self.call_back(function, arguments, options)

    def pointer(self, array: Array) -> Pointer:
        """An address that `call` will know again, also inside a struct."""
        pointer = pointer_to(array.dummy if isinstance(array, Placeholder) else array)
        pointer.array = self._pointed[pointer.value or 0] = array
        return pointer

    def call(self, name: str, arguments: Sequence[Any]) -> None:
        """Record a call of an exported kernel."""
        if len(arguments) > MOST_ARGUMENTS:
            self.refuse(f"gives the kernel {name} more than {MOST_ARGUMENTS} arguments")
        self.calls.append(Call(name, [self._argument(each) for each in arguments]))

    def allow_in_place(self, out: Placeholder, inputs: Sequence[Array]) -> None:
        """The last call is element-wise, so `out` may replace an input that is laid out alike."""
        alike = [
            each.memory
            for each in inputs
            if type(each) is Placeholder
            and (each.memory.source, each.memory.size) == (None, out.memory.size)
            and (each.shape, each.strides, each.dtype) == (out.shape, out.strides, out.dtype)
        ]
        if alike:  # Not if the call also reads that memory in another way, as `x + x.T` does.
            used = [view.memory for view in self.calls[-1].views()]
            out.memory.may_replace = [one for one in alike if used.count(one) == alike.count(one)]

    def copy(self, source: Array, target: Placeholder) -> None:
        """Record a copy between two arrays of one shape and type, in C order."""
        self.calls.append(Call("copy_bytes", [target.nbytes, self._view(source), target.as_view()]))

    def operation(
        self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        """As `call_back`, for one of NumPy's functions, which may only make a view."""
        first, others = arguments[0], leaves([arguments[1:], options])
        if type(first) is Placeholder and Placeholder not in map(type, others):
            dummy = first.dummy[()] if first.is_scalar else first.dummy
            result = function(dummy, *replaced(arguments[1:], _read_only), **options)
            if type(result) is np.ndarray and _owner(result) is _owner(first.dummy):
                return Placeholder(first.memory, result)
        return self.call_back(function, arguments, options)

    def call_back(
        self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        """Record a call of `function`, which runs now on zeros to show what it returns."""
        given = replaced([arguments, options], _read_only)
        own = {id(each.dummy): each for each in leaves(given) if type(each) is Placeholder}
        on_zeros = replaced(given, self._zeroed)
        with as_recorder(None):
            result = function(*on_zeros[0], **on_zeros[1])
        results: list[View | None] = []

        def adopted(value: Any) -> Any:
            if value is None or id(value) in own:
                results.append(None)
                return own.get(id(value))
            if not isinstance(value, np.ndarray | np.generic):
                self.refuse(f"gets a Python {type(value).__name__} from {function.__name__}")
            if not value.size and all(each.size for each in own.values()):
                self.refuse(BY_MASK)
            dummy, block = laid_out_like(np.asarray(value))
            memory = Memory(block, block.size)
            made = Placeholder(memory, dummy, isinstance(value, np.generic))
            results.append(made.as_view())
            return made

        result = replaced(result, adopted)
        arguments, options = as_views(given)
        self.calls.append(Callback(function, arguments, options, results))
        return result

    def _zeroed(self, value: Any) -> Any:
        """Dummies are cleared only if a callback is to see them, since most stay untouched."""
        if type(value) is not Placeholder:
            return value
        if value.memory not in self._filled:
            self._filled.add(value.memory)
            _owner(value.dummy)[...] = 0
        return value.dummy[()] if value.is_scalar else value.dummy

    def _argument(self, value: Any) -> int | View | Struct:
        kind = type(value)
        if kind is Pointer:
            return self._view(value.array)
        if kind is Size:
            return value.value  # type: ignore[no-any-return]
        if value is None or kind is int:
            return value or 0
        value = getattr(value, "_obj", value)  # What `byref` was given.
        if not isinstance(value, ctypes.Structure | ctypes.Array):
            self.refuse(f"gives C a {kind.__name__} by value")
        content, pointers = bytes(value), []
        for offset in _pointer_offsets(type(value)):
            if address := int.from_bytes(content[offset : offset + WORD], sys.byteorder):
                if address not in self._pointed:
                    self.refuse("gives C an address that `pointer` did not make")
                pointers.append((offset, self._view(self._pointed[address])))
        return Struct(self._contents.setdefault(content, content), pointers)

    def _view(self, array: Array) -> View:
        if not isinstance(array, Placeholder):
            self.constants.append(constant := array)
            array = self.unchanged(lambda: constant)
        return array.as_view()  # type: ignore[no-any-return]


def real_array(view: View, origin: Array, shift: int = 0) -> Array:
    """The array that `view` describes, if its memory starts `shift` bytes into `origin`."""
    lead, span = extent_of(view)
    if not span:
        return np.empty(view.shape, view.dtype)
    start = address_of(origin) + shift + view.offset - lead
    block: Any = (ctypes.c_byte * span).from_address(start)
    block.origin = origin  # Kept alive.
    return np.ndarray(view.shape, view.dtype, block, lead, view.strides)


@contextmanager
def as_recorder(recorder: Recorder | None) -> Iterator[None]:
    """Let `recorder` record the block; with None, it really runs."""
    token = RECORDER.set(recorder)
    try:
        yield
    finally:
        RECORDER.reset(token)


def laid_out_like(array: Array) -> tuple[Array, Array]:
    """An uninitialized array with the same strides, and its bytes."""
    low, high = byte_bounds(array) if array.size else (address_of(array),) * 2
    block = _untouched(high - low)
    offset, strides = address_of(array) - low, array.strides if array.size else None
    return np.ndarray(array.shape, array.dtype, block, offset, strides), block


def _untouched(size: int) -> Array:
    """Bytes that take no RAM until they are written. malloc would touch a page or two of each."""
    if size < POOLED_BYTES:
        return np.empty(size, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)


def _owner(array: Array) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _read_only(value: Any) -> Any:
    """A constant must stay one."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.view()
        value.flags.writeable = False
    return value


@functools.cache
def _pointer_offsets(kind: Any) -> list[int]:
    """Where a ctypes type holds addresses."""
    if issubclass(kind, ctypes.Structure):
        parts = [(getattr(kind, field[0]).offset, field[1]) for field in kind._fields_]
    elif issubclass(kind, ctypes.Array):
        size = ctypes.sizeof(kind._type_)
        parts = [(place * size, kind._type_) for place in range(kind._length_)]
    else:
        return [0] if issubclass(kind, ctypes.c_void_p | ctypes.c_char_p | ctypes._Pointer) else []
    return [start + offset for start, part in parts for offset in _pointer_offsets(part)]
