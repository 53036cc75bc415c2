"""The list of what a step does on a GPU: launches of our kernels, and calls of CuPy's.

Our kernels are only listed. CuPy's functions also run, on the dummies, to show what they return;
each is then listed in a form that writes into a fixed buffer, where it has one. What depends on the
host's changing values, such as the labels, is recorded as on the CPU.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, device_of, fused_kernel, write_each

from ..cuda.launching import BLOCK
from .gpu_placeholder import GpuMemory, GpuPlaceholder, writing_into
from .placeholder import NotRecordable, Placeholder, View, as_views, leaves, replaced
from .recorder import BY_MASK, Callback, Recorder, as_recorder

_Form = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]

# Python's operators, as CuPy's ufuncs.
_UFUNCS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power",
    "floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul", "and_": "bitwise_and",
    "or_": "bitwise_or", "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal",
    "ne": "not_equal", "neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert",
}  # fmt: skip
_IN_PLACE = {f"i{name.rstrip('_')}": ufunc for name, ufunc in _UFUNCS.items()}
_WRITE_FIRST = {"at", "copyto", "put_along_axis", "setitem"}
_TAKE_OUT = {
    "all", "any", "clip", "concatenate", "dot", "max", "mean", "min", "prod", "sum", "take",
}  # fmt: skip
# Each gives its first argument's elements in C order, or a view.
_COPIES = {"array", "asarray", "ascontiguousarray", "astype", "copy", "flatten", "ravel", "reshape"}
_FILLS = {"empty": None, "zeros": 0, "ones": 1}


class Launch(Callback):
    """A call of a `RawKernel`, whose last argument holds the kernel's own."""


class _WritesConstant(NotRecordable):
    """No other way of recording the same step could mend this."""


class GpuRecorder(Recorder):
    """Its `calls` are all callbacks."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: list[tuple[Placeholder, Array]] = []  # Targets and sources.

    @contextmanager
    def recording(self) -> Iterator[None]:
        with super().recording():
            yield
            if self._copies:
                targets, sources = zip(*self._copies, strict=True)
                write_each(*targets, sources=sources)

    def given(self, source: Callable[[], Array], like: Array, readable: bool = False) -> Any:
        if device_of(like) == "cpu":
            return super().given(source, like, readable)
        dummy = like.copy(order="K")
        memory = GpuMemory(dummy, source, written=True)
        # Some kernels are chosen by whether 16 bytes can be moved at once.
        if like.data.ptr % 16 or not (like.flags.c_contiguous or like.strides == dummy.strides):
            self.refuse("has a parameter or a buffer that is a part of another array")
        if readable:
            self._readable[memory] = like
        return GpuPlaceholder(memory, dummy)

    def unchanged(self, source: Callable[[], Array]) -> Placeholder:
        if device_of(array := source()) == "cpu":
            return super().unchanged(source)
        return GpuPlaceholder(GpuMemory(array, source, written=False), array)

    def value_of(self, array: Placeholder) -> Any:
        return array.dummy.item() if _on_gpu(array) else super().value_of(array)

    def copy(self, source: Array, target: Placeholder) -> None:
        """All such copies come at the end of the step, in one launch."""
        self._copies.append((target, source))

    def launch(self, kernel: Any, grid: tuple[int], arguments: Sequence[Any]) -> None:
        """Record a launch of one of our kernels."""
        self.calls.append(Launch(kernel, as_views([grid, (BLOCK,), arguments]), {}, []))

    def upload(self, array: Placeholder) -> Placeholder:
        """Record the copy of a host array to the GPU."""
        target = self._temporary(sys.modules["cupy"].zeros(array.shape, array.dtype))
        self._add((_upload, (target, array.as_array()), {}))
        return target

    def kernel(
        self,
        function: Callable[..., Any],
        replacement: Callable[..., Any] | None,
        arguments: Sequence[Any],
        options: dict[str, Any],
    ) -> Any:
        """Record a `replaceable` function: its launches, or CuPy's calls, or else one callback."""
        given = leaves([arguments, options])
        if not (any(map(_on_gpu, given)) and any(isinstance(x, Placeholder) for x in given)):
            return super().kernel(function, None, arguments, options)
        arguments, options = replaced([arguments, options], self._known)
        before = len(self.calls), self._refusal
        try:
            return function.unrecorded(*arguments, **options)  # type: ignore[attr-defined]
        except (_WritesConstant, MemoryError):
            raise
        except Exception:  # Such as CuPy's, for a placeholder. A real fault comes again below.
            del self.calls[before[0] :]
            self._refusal = before[1]
        return self._call("callback", function, arguments, options)

    def fused(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Record an element-wise function."""
        cupy = sys.modules["cupy"]
        result, new = self._try(fused_kernel(function, cupy), arguments, {})
        if any(isinstance(each, Placeholder) for each in arguments):
            into = writing_into(function, len(new)) if new else function
            self._add((fused_kernel(into, cupy), [*arguments, *new], {}))
        return result

    def operation(
        self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        if not any(map(_on_gpu, leaves([arguments, options]))):
            return super().operation(function, arguments, options)
        return self.function(function.__name__, function, arguments, options)

    def call_back(
        self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        if not any(map(_on_gpu, leaves([arguments, options]))):
            return super().call_back(function, arguments, options)
        name = function.__name__
        if isinstance(function, np.ufunc):
            out = {"out": options["out"][0]} if "out" in options else {}
            return self.ufunc(name, arguments, options | out)
        if getattr(operator, name, None) is not function:
            return self._call("callback", function, arguments, options)
        if name in _UFUNCS:
            return self.ufunc(_UFUNCS[name], arguments, {})
        if name in _IN_PLACE:
            return self.ufunc(_IN_PLACE[name], arguments, {"out": arguments[0]})
        return self.function(name, function, arguments, options)

    def ufunc(self, name: str, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """Record one of CuPy's ufuncs."""
        cupy, inputs = sys.modules["cupy"], getattr(np, name).nin
        if len(arguments) == inputs + 1:
            arguments, options = arguments[:inputs], options | {"out": arguments[inputs]}
        out = options.get("out")
        if name == "matmul" and all(each.ndim == 2 for each in arguments):
            # `matmul` comes to this in the end, through much Python.
            name = "dot" if out is None or out.flags.c_contiguous else name
        return self._call("ufunc", getattr(cupy, name), arguments, options)

    def function(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        options: dict[str, Any],
    ) -> Any:
        """Record one of CuPy's other functions, or an array's method."""
        if name in _COPIES and type(arguments[0]) is Placeholder:
            arguments = self.upload(arguments[0]), *arguments[1:]
        if name == "where" and len(arguments) == 1:
            self.refuse("calls where on a mask alone, so a shape depends on values")
        if name == "getitem" and any(getattr(x, "dtype", 0) == "?" for x in leaves(arguments[1])):
            self.refuse(BY_MASK)
        return self._call(name, function, arguments, options)

    def _call(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        options: dict[str, Any],
    ) -> Any:
        target = arguments[0] if name in _WRITE_FIRST else options.get("out")
        if target is not None and not (isinstance(target, Placeholder) and target.memory.size):
            self._refusal = _WritesConstant("writes into an array that is not part of the step")
            raise self._refusal
        creates = name.removesuffix("_like") in (*_FILLS, "full")
        result, new = self._try(function, arguments, options, creates)
        if name == "callback" and _has_empty(result) and not _has_empty([arguments, options]):
            self.refuse(BY_MASK)
        if not new and target is None and name != "callback":
            return result  # A view, or a constant.
        if not new:
            self._add((function, arguments, options))
        elif name.startswith("empty"):
            new[0].dummy.fill(0)  # It may be read as indices while the step is recorded.
        elif form := len(new) == 1 and _into(new[0], name, function, arguments, options):
            self._add(form)
        else:
            fresh = set(map(id, new))
            results = [each.as_view() if id(each) in fresh else None for each in leaves(result)]
            self._add((function, arguments, options), results)
        return result

    def _try(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        options: dict[str, Any],
        creates: bool = False,
    ) -> tuple[Any, list[Placeholder]]:
        """The result of a call on the dummies, and those of its placeholders that are no views.

        A result that owes nothing to a placeholder is a constant, unless the call `creates` an
        array to be written into.
        """
        given = [each for each in leaves([arguments, options]) if isinstance(each, Placeholder)]
        values = replaced([arguments, options], self._zeroed)
        with as_recorder(None):
            result = function(*values[0], **values[1])
        if not (given or creates):
            return result, []
        memories: list[Any] = [each.memory for each in given if _on_gpu(each)]
        new: list[Placeholder] = []

        def adopted(value: Any) -> Any:
            if value is None:
                return None
            if not _on_gpu(value):
                self.refuse(f"gets a {type(value).__name__} on the host from an array on the GPU")
            if memory := next((each for each in memories if each.holds(value)), None):
                return GpuPlaceholder(memory, value)
            made = self._temporary(value)
            new.extend([made] * (value.size > 0))
            return made

        return replaced(result, adopted), new

    def _zeroed(self, value: Any) -> Any:
        return value.dummy if type(value) is GpuPlaceholder else super()._zeroed(value)

    def _temporary(self, dummy: Array) -> Placeholder:
        return GpuPlaceholder(GpuMemory(dummy, None, written=True), dummy)

    def _known(self, value: Any) -> Any:
        """A constant on the GPU as a placeholder, so that what meets it is recorded."""
        is_constant = _on_gpu(value) and not isinstance(value, Placeholder)
        return self.unchanged(lambda: value) if is_constant else value

    def _add(self, form: _Form, results: Sequence[View | None] = ()) -> None:
        function, arguments, options = as_views(form)
        self.calls.append(Callback(function, arguments, options, list(results)))


def _into(
    target: Array,
    name: str,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    options: dict[str, Any],
) -> _Form | None:
    """The form of a call that writes its one result into `target`, if it has one."""
    first, kind = arguments[0], name.removesuffix("_like")
    reorders = any(isinstance(each, str) for each in leaves([arguments, options]))  # As "F" does.
    if (name == "ufunc" or name in _TAKE_OUT) and target.flags.c_contiguous:
        return function, arguments, options | {"out": target}
    if kind in _FILLS:
        return operator.setitem, (target, ..., _FILLS[kind]), {}
    if kind == "full" and len(arguments) > 1 and np.isscalar(arguments[1]):
        return sys.modules["cupy"].copyto, (target, arguments[1]), {"casting": "unsafe"}
    if name in _COPIES and _on_gpu(first) and first.shape == target.shape:
        return operator.setitem, (target, ..., first), {}
    if name in _COPIES and _on_gpu(first) and target.flags.c_contiguous and not reorders:
        return operator.setitem, (target.reshape(first.shape), ..., first), {}
    return None


def _has_empty(value: Any) -> bool:
    return any(isinstance(each, Placeholder) and not each.size for each in leaves(value))


def _on_gpu(value: Any) -> bool:
    return device_of(value) == "cuda"


def _upload(target: Array, source: Array) -> None:
    target.set(np.asarray(source, order="C"))
