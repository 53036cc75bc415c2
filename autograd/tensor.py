"""Arrays that remember how they were computed."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, TypeAlias, TypeVar, cast

import numpy as np

from . import arithmetic
from .backend import (
    RECORDER,
    Array,
    DeviceError,
    Shape,
    add,
    array_module,
    as_array,
    as_type,
    compute,
    copied,
    device_of,
    extreme,
    filled,
    matmul,
    multiply,
    reshaped,
    to_device,
    to_host,
    total,
    write_each,
)
from .elementwise import FUNCTIONS, formulas
from .tape import Backward, Node, no_grad, recording, walk_back
from .views import (
    Index,
    Shaping,
    View,
    as_axes,
    as_axis,
    assign,
    either,
    is_contiguous,
    link_detached,
    split_index,
)

Axes: TypeAlias = int | Sequence[int] | None

_Op = TypeVar("_Op", bound=Callable[..., Any])


def traced_as(recorder: Callable[..., Any], inputs: int | None = 1) -> Callable[[_Op], _Op]:
    """Give an op its meaning in a trace. This is where running and recording part.

    The op runs on tensors that have data. If one of its first `inputs` arguments, or with None of
    all, is a symbol, then `recorder` is called with the same arguments, and adds primitives.
    """

    def decorate(run: _Op) -> _Op:
        @functools.wraps(run)
        def op(*arguments: Any) -> Any:
            for each in arguments[:inputs]:
                if getattr(each, "symbolic", False):
                    return recorder(*arguments)
            return run(*arguments)

        return cast(_Op, op)

    return decorate


def symbol_among(values: Sequence[Any]) -> Any:
    """The first of the values that is a symbol, or None."""
    return next((each for each in values if getattr(each, "symbolic", False)), None)


# An operator that leaves the answer to a symbol on its right, as Python then asks it.
_binary = traced_as(lambda *_: NotImplemented, inputs=None)


def _in_place(operation: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Tensor]:
    def call(self: Tensor, other: Any) -> Tensor:
        # Outside a forward, `layer.weight *= 0.1` can only mean a new value for the weight.
        is_edit = self._is_weight and recording.get() and not _in_forward()
        with no_grad() if is_edit and not _needs_gradient(other) else contextlib.nullcontext():
            return assign(self, operation(self, other))  # type: ignore[no-any-return]

    return call


class Extremes(NamedTuple):
    """What `max(dim)` and `min(dim)` give."""

    values: Tensor
    indices: Tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            "max(dim) and min(dim) give (values, indices): for the values, use amax or amin"
        )


class Tensor(Shaping["Tensor"]):
    """A NumPy or CuPy array, `data`, whose operations are recorded for differentiation.

    After `backward()`, each tensor made with `requires_grad=True` has its gradient in `grad`,
    a plain array of its own shape and type. An in-place operation, such as `+=`, gives the tensor
    and its views new arrays: a backward pass that is still to come keeps the numbers that its
    forward pass saw, and the array that the tensor was made from stays as it is.
    """

    __slots__ = ("__weakref__", "_node", "_view", "_views", "data", "grad", "requires_grad")
    __array_ufunc__ = None  # So that `array * tensor` is handled here, and not by the array.

    symbolic: ClassVar[bool] = False
    """Whether this has no data, and only stands for a batch while a model is traced."""

    def __init__(self, array: Any, requires_grad: bool = False) -> None:
        if type(array) is not np.ndarray:
            array = as_array(array.data if isinstance(array, Tensor) else array)
        self.data: Array = array
        if requires_grad and self.data.dtype.kind != "f":
            raise TypeError(f"only floats can require a gradient, not {self.data.dtype}")
        self.requires_grad = requires_grad
        self.grad: Array | None = None
        self._node: Node | None = None
        self._view: View | None = None
        self._views: Any = None

    @property
    def shape(self) -> Shape:
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return int(self.data.ndim)

    @property
    def size(self) -> int:
        """The number of elements."""
        return int(self.data.size)

    @property
    def dtype(self) -> Any:
        """The NumPy type of the elements."""
        return self.data.dtype

    @property
    def device(self) -> str:
        """Where the data is: "cpu" or "cuda"."""
        return device_of(self.data)

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded operation made it. Only a leaf is given a `grad`."""
        return self._node is None

    def numpy(self) -> Array:
        """The value as a NumPy array, which on the CPU shares this tensor's memory."""
        return to_host(self.data)

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self.data.item()

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Set `requires_grad` of a leaf, and return it."""
        if requires_grad and self.dtype.kind != "f":
            raise TypeError(f"only floats can require a gradient, not {self.dtype}")
        if not (requires_grad or self.is_leaf):
            raise RuntimeError("only a leaf can stop requiring a gradient: use detach()")
        self.requires_grad = requires_grad
        return self

    def detach(self) -> Tensor:
        """The same data, outside any graph."""
        return link_detached(Tensor(self.data), self)  # type: ignore[no-any-return]

    def clone(self) -> Tensor:
        """A copy, through which the gradient passes."""
        return record(copied(self.data), [self], lambda g: [g])

    def contiguous(self) -> Tensor:
        """The same values. As in PyTorch, of a view that is out of order it is no longer a view."""
        return self if is_contiguous(self) else self._unshared()

    def backward(self, grad: Any = None, retain_graph: bool = False) -> None:
        """Add the gradient of `sum(self * grad)` to each leaf's `grad`; a scalar needs no grad."""
        on_gpu: dict[int, Tensor] = {}
        try:
            for node, gradient in _walk(self, grad, retain_graph):
                if (leaf := node.leaf) is None:
                    continue
                leaf.grad = as_array(gradient if leaf.grad is None else add(leaf.grad, gradient))
                # An op may hand one array to several inputs. A recorded step writes into none.
                if RECORDER.get() and leaf.grad.flags.c_contiguous:
                    continue
                if device_of(gradient) == "cpu":
                    leaf.grad = copied(leaf.grad)
                else:
                    on_gpu[id(leaf)] = leaf
        finally:
            if on_gpu:
                _copy_gradients(list(on_gpu.values()))

    def to(self, device: str | None = None, dtype: Any = None) -> Tensor:
        """This tensor on another device or of another type; itself if nothing would change.

        Only floats keep their gradient.
        """
        home = self.device
        data = to_device(self.data, device or home)
        if dtype is not None:
            data = as_type(data, dtype)
        if data is self.data:
            return self
        if data.dtype.kind != "f":
            return Tensor(data)
        return record(data, [self], lambda g: [to_device(g, home)])

    def cpu(self) -> Tensor:
        """`to("cpu")`."""
        return self.to("cpu")

    def cuda(self) -> Tensor:
        """`to("cuda")`."""
        return self.to("cuda")

    @_binary
    def __add__(self, other: Any) -> Tensor:
        return record(add(self.data, self._operand(other)), [self, other], lambda g: [g, g])

    @_binary
    def __sub__(self, other: Any) -> Tensor:
        y, both = compute(operator.sub, self.data, self._operand(other)), _tracked(other)
        return record(y, [self, other], lambda g: [g, compute(operator.neg, g) if both else None])

    def __rsub__(self, other: Any) -> Tensor:
        y = compute(operator.sub, self._operand(other), self.data)
        return record(y, [self], lambda g: [compute(operator.neg, g)])

    def __neg__(self) -> Tensor:
        y = compute(operator.neg, self.data)
        return record(y, [self], lambda g: [compute(operator.neg, g)])

    @_binary
    def __mul__(self, other: Any) -> Tensor:
        a, b, both = self.data, self._operand(other), _tracked(other)

        def backward(g: Array) -> list[Array | None]:
            return [multiply(g, b), multiply(g, a) if both else None]

        return record(multiply(a, b), [self, other], backward)

    __radd__ = __add__
    __rmul__ = __mul__

    @_binary
    def __truediv__(self, other: Any) -> Tensor:
        b, both = self._operand(other), _tracked(other)
        y = compute(operator.truediv, self.data, b)

        def backward(g: Array) -> list[Array | None]:
            to_divisor = compute(arithmetic.divisor_gradient, g, y, b) if both else None
            return [compute(operator.truediv, g, b), to_divisor]

        return record(y, [self, other], backward)

    def __rtruediv__(self, other: Any) -> Tensor:
        x = self.data
        y = compute(operator.truediv, self._operand(other), x)
        return record(y, [self], lambda g: [compute(arithmetic.divisor_gradient, g, y, x)])

    @_binary
    def __pow__(self, exponent: Any) -> Tensor:
        x, p, both = self.data, self._operand(exponent), _tracked(exponent)
        if isinstance(p, int | float) and x.dtype.kind == "f":
            return self._elementwise("power", p)
        y = compute(operator.pow, x, p)

        def backward(g: Array) -> list[Array | None]:
            to_exponent = compute(arithmetic.exponent_gradient, g, x, y) if both else None
            return [compute(arithmetic.base_gradient, g, x, p), to_exponent]

        return record(y, [self, exponent], backward)

    def __rpow__(self, base: Any) -> Tensor:
        return Tensor(add(filled(self.data, self.shape, 0), self._operand(base))) ** self

    def __lt__(self, other: Any) -> Tensor:
        return self._compare(operator.lt, other)

    def __le__(self, other: Any) -> Tensor:
        return self._compare(operator.le, other)

    def __gt__(self, other: Any) -> Tensor:
        return self._compare(operator.gt, other)

    def __ge__(self, other: Any) -> Tensor:
        return self._compare(operator.ge, other)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return self._compare(operator.eq, other) if _is_numeric(other) else NotImplemented

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return self._compare(operator.ne, other) if _is_numeric(other) else NotImplemented

    __hash__ = object.__hash__

    @_binary
    def __and__(self, other: Any) -> Tensor:
        return Tensor(compute(operator.and_, self.data, self._operand(other)))

    @_binary
    def __or__(self, other: Any) -> Tensor:
        return Tensor(compute(operator.or_, self.data, self._operand(other)))

    def __invert__(self) -> Tensor:
        return Tensor(compute(operator.invert, self.data))

    @_binary
    def __matmul__(self, other: Any) -> Tensor:
        a, b = self.data, self._operand(other)

        def backward(g: Array) -> list[Array]:
            left, right = (a[None] if a.ndim == 1 else a), (b[:, None] if b.ndim == 1 else b)
            g = g[..., None] if b.ndim == 1 else g
            g = g[..., None, :] if a.ndim == 1 else g
            to_b = matmul(left.swapaxes(-1, -2), g)
            return [matmul(g, right.swapaxes(-1, -2)), to_b[..., 0] if b.ndim == 1 else to_b]

        return record(matmul(a, b), [self, other], backward)

    def __rmatmul__(self, other: Any) -> Tensor:
        return Tensor(self._operand(other)) @ self

    _is_weight: ClassVar[bool] = False
    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
    __ipow__ = _in_place(operator.pow)

    def __setitem__(self, index: Any, value: Any) -> None:
        first, parts = split_index(index)
        target, value = self if first is None else self[first], as_tensor(value)
        if not target.symbolic and (symbol := symbol_among([value, *parts])) is not None:
            raise symbol._cannot_replace_constant()
        assign(target, target._put(parts, value))

    def abs(self) -> Tensor:
        """|x|, with gradient 0 at 0."""
        return self._elementwise("abs")

    __abs__ = abs

    def exp(self) -> Tensor:
        """e to the power of each element."""
        return self._elementwise("exp")

    def log(self) -> Tensor:
        """The natural logarithm of each element."""
        return self._elementwise("log")

    def tanh(self) -> Tensor:
        """The hyperbolic tangent of each element."""
        return self._elementwise("tanh")

    def sigmoid(self) -> Tensor:
        """1 / (1 + exp(−x))."""
        return self._elementwise("sigmoid")

    def erf(self) -> Tensor:
        """The error function of each element."""
        return self._elementwise("erf")

    def sqrt(self) -> Tensor:
        """The square root of each element."""
        return self**0.5

    def pow(self, exponent: Any) -> Tensor:
        """PyTorch's name for `**`."""
        return self.__pow__(exponent)

    def clip(self, min: float | None = None, max: float | None = None) -> Tensor:
        """Each element kept between two numbers. As in PyTorch, the gradient passes at both."""
        if _tracked(min) or _tracked(max):
            raise TypeError("clip's limits get no gradient: use maximum and minimum to learn them")
        low = -math.inf if min is None else float(min)
        high = math.inf if max is None else float(max)
        if math.isnan(low) or math.isnan(high):
            raise ValueError(f"clip's limits must be numbers, not {min} and {max}")
        return self._clip(low, high)

    clamp = clip

    def sum(
        self, dim: Axes = None, keepdim: bool = False, *, axis: Axes = None, keepdims: bool = False
    ) -> Tensor:
        """The sum over some axes, or over everything."""
        return self._reduce("sum", self._axes(axis, dim), keepdims or keepdim)

    def mean(
        self, dim: Axes = None, keepdim: bool = False, *, axis: Axes = None, keepdims: bool = False
    ) -> Tensor:
        """The mean over some axes, or over everything."""
        return self._reduce("mean", self._axes(axis, dim), keepdims or keepdim)

    def amax(
        self, dim: Axes = None, keepdim: bool = False, *, axis: Axes = None, keepdims: bool = False
    ) -> Tensor:
        """The largest value over some axes, or over everything. Ties share the gradient."""
        return self._reduce("max", self._axes(axis, dim), keepdims or keepdim)

    def amin(
        self, dim: Axes = None, keepdim: bool = False, *, axis: Axes = None, keepdims: bool = False
    ) -> Tensor:
        """The smallest value over some axes, or over everything. Ties share the gradient."""
        return self._reduce("min", self._axes(axis, dim), keepdims or keepdim)

    def max(
        self, dim: Axes = None, keepdim: bool = False, *, axis: Axes = None, keepdims: bool = False
    ) -> Any:
        """Along one `dim`, the values and their first indices, as in PyTorch; else `amax`."""
        return self._extremes("max", axis, dim, keepdims or keepdim)

    def min(
        self, dim: Axes = None, keepdim: bool = False, *, axis: Axes = None, keepdims: bool = False
    ) -> Any:
        """Along one `dim`, the values and their first indices, as in PyTorch; else `amin`."""
        return self._extremes("min", axis, dim, keepdims or keepdim)

    def var(
        self,
        dim: Axes = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
        axis: Axes = None,
        keepdims: bool = False,
    ) -> Tensor:
        """Σ (x − mean)² / (n − correction) over some axes, or over everything, as in PyTorch."""
        if isinstance(dim, bool):  # PyTorch's `var(unbiased)`.
            return self.var(None, dim, keepdim or keepdims, correction=correction, axis=axis)
        axes, lost = self._axes(axis, dim), 1 if correction is None else correction
        freedom = math.prod(self.shape[each] for each in axes) - (lost if unbiased else 0)
        centered = self - self._reduce("mean", axes, True)
        squares = (centered * centered)._reduce("sum", axes, keepdims or keepdim)
        return squares / (freedom if freedom > 0 else 0)

    def argmax(
        self, axis: Any = None, keepdims: bool = False, *, dim: Any = None, keepdim: bool = False
    ) -> Tensor:
        """The index of the first largest value along `axis`, or in the flattened tensor."""
        along = None if (given := either(axis, dim)) is None else as_axis(given, self.ndim)
        return Tensor(arithmetic.first_extreme(self.data, along, "max", keepdims or keepdim))

    def expand(self, *shape: Any) -> Tensor:
        """Broadcast to a shape, given as `reshape` takes it. A size of -1 stays as it is."""
        sizes, own = [int(size) for size in np.ravel(shape)], self.shape
        own = (1,) * (len(sizes) - len(own)) + own
        if len(sizes) < len(own) or any(
            m != 1 and n not in (-1, m) for n, m in zip(sizes, own, strict=True)
        ):
            raise ValueError(f"cannot expand shape {self.shape} to {tuple(sizes)}")
        wanted = tuple(m if n == -1 else n for n, m in zip(sizes, own, strict=True))
        return self._as_view("_expand", wanted)

    def expand_as(self, other: Any) -> Tensor:
        """Broadcast to the shape of another tensor."""
        return self.expand(other.shape)

    def __len__(self) -> int:
        return len(self.data)

    def __bool__(self) -> bool:
        return bool(self.data)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if _needs_gradient(self) and _in_forward():
            raise _untracked("NumPy")
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        """NumPy's functions run as on arrays, unless their floats would lack a gradient."""
        result = np.empty(0).__array_function__(function, (np.ndarray,), arguments, options)
        reads_values = not function.__name__.endswith("_like")
        if reads_values and _has_floats(result) and _needs_gradient([arguments, options]):
            raise _untracked(f"np.{function.__name__}")
        return result

    def __getstate__(self) -> Any:
        """A copy is no view, and has none."""
        members, slots = cast(Any, super().__getstate__())
        return members, slots | {"_view": None, "_views": None}

    def __repr__(self) -> str:
        flag = ", requires_grad=True" if self.requires_grad else ""
        return f"{type(self).__name__}({self.data!r}{flag})"

    def _reshape(self, shape: Any) -> Tensor:
        before = self.shape
        return record(reshaped(self.data, shape), [self], lambda g: [reshaped(g, before)])

    def _permute(self, order: Sequence[int]) -> Tensor:
        undo = sorted(range(self.ndim), key=order.__getitem__)
        return record(self.data.transpose(order), [self], lambda g: [g.transpose(undo)])

    def _expand(self, shape: Shape) -> Tensor:
        own = (1,) * (len(shape) - self.ndim) + self.shape
        copies = [1 if n == m else n for n, m in zip(shape, own, strict=True)]
        return self * Tensor(to_device(np.ones(copies, self.dtype), self.device))

    def _index(self, parts: Index) -> Tensor:
        parts, shape = _plain(parts), self.shape
        y = arithmetic.select(self.data, parts)
        return record(y, [self], lambda g: [arithmetic.spread(g, shape, parts)])

    def _put(self, parts: Index, value: Tensor) -> Tensor:
        """A copy with `value` at an index."""
        parts, value, rank = _plain(parts), value.to(self.device, self.dtype), value.ndim

        def backward(g: Array) -> list[Array]:
            taken = arithmetic.select(g, parts)
            return [arithmetic.replaced(g, parts, 0), taken[(None,) * (rank - taken.ndim) + (...,)]]

        return record(arithmetic.replaced(self.data, parts, value.data), [self, value], backward)

    def _unshared(self) -> Tensor:
        result = Tensor(self.data)
        if self.requires_grad and recording.get():
            result._node, result.requires_grad = self._source(), True
        return result

    def _become(self, value: Self, tracked: bool) -> None:
        """Take another tensor's array, and if `tracked` its place on the tape."""
        self.data = value.data
        if tracked and value._node is not None:
            self._node, self.requires_grad = value._node, True

    def _axes(self, axis: Axes, dim: Axes) -> Shape:
        if isinstance(dim, Sequence) and not dim and self.ndim:
            raise ValueError(
                "an empty list of axes means all to PyTorch and none to NumPy: "
                "pass None for all, or axis=() for none"
            )
        return as_axes(either(axis, dim), self.ndim)

    def _extremes(self, operation: str, axis: Axes, dim: Axes, keepdims: bool) -> Any:
        axes = self._axes(axis, dim)
        if dim is None or isinstance(dim, Sequence):
            return self._reduce(operation, axes, keepdims)
        return self._first_extremes(operation, axes[0], keepdims)

    def _first_extremes(self, operation: str, axis: int, keepdims: bool) -> Extremes:
        x, places = self.data, arithmetic.places(self.data, axis)
        found, kept = (
            arithmetic.first_extreme(x, axis, operation, True),
            extreme(x, (axis,), operation),
        )

        def backward(g: Array) -> list[Array]:
            return [compute(arithmetic.where_equal, reshaped(g, found.shape), places, found)]

        values = record(kept if keepdims else kept.squeeze(axis), [self], backward)
        return Extremes(values, Tensor(found if keepdims else found.squeeze(axis)))

    def _elementwise(self, name: str, parameter: float = 0.0) -> Tensor:
        (value, gradient), x = formulas(FUNCTIONS[name], parameter), self.data
        if x.dtype.kind != "f" and name != "abs":  # NumPy would wrap bytes, or take float16.
            x = as_type(x, np.result_type(x.dtype, np.float32))
        y = compute(value, x)
        return record(y, [self], lambda g: [compute(gradient, x, y, g)])

    def _clip(self, low: float, high: float) -> Tensor:
        x = self.data
        if x.dtype.kind != "f":  # Whole numbers stay whole between whole limits.
            whole = np.iinfo(x.dtype)
            low, high = (_whole(each, whole.min, whole.max) for each in (low, high))
        y = compute(arithmetic.clip, x, low, high)
        return record(y, [self], lambda g: [compute(arithmetic.clip_gradient, g, x, low, high)])

    @_binary
    def _compare(self, relation: Callable[[Any, Any], Any], other: Any) -> Tensor:
        return Tensor(compute(relation, self.data, self._operand(other)))

    def _reduce(self, operation: str, axes: Shape, keepdims: bool) -> Tensor:
        x, xp, shape = self.data, array_module(self.data), self.shape
        if operation == "mean":
            return self._reduce("sum", axes, keepdims) / math.prod(shape[each] for each in axes)
        is_sum = operation == "sum"
        if is_sum and x.dtype.kind == "u":  # A difference of two sums must not wrap.
            x = as_type(x, np.int64)
        kept = total(x, axes) if is_sum else extreme(x, axes, operation)

        def spread(g: Array) -> list[Array]:
            return [xp.broadcast_to(reshaped(g, kept.shape), shape)]

        def split(g: Array) -> list[Array]:
            winners = as_type(compute(operator.eq, x, kept), x.dtype)
            shares = compute(operator.truediv, reshaped(g, kept.shape), total(winners, axes))
            return [multiply(winners, shares)]

        y = kept if keepdims else kept.squeeze(axes)
        return record(y, [self], spread if is_sum else split)

    def _operand(self, other: Any) -> Any:
        """The other side of an operator, in a form that does not widen float32 by accident."""
        if isinstance(other, int | float | np.generic):
            return other.item() if isinstance(other, np.generic) else other
        array = Tensor(other).data
        if not isinstance(other, Tensor) and array.ndim == 0 and device_of(array) == "cpu":
            return array.item()
        if device_of(array) != self.device:
            raise DeviceError(f"cannot combine {self.device} and {device_of(array)} arrays")
        is_exact = array.dtype.kind != "f" or isinstance(other, list | tuple)
        return as_type(array, self.dtype) if is_exact and self.dtype.kind == "f" else array

    def _source(self) -> Node:
        # A leaf gets a new node for each use, as a lasting one would form a reference cycle.
        return self._node or Node(self.data, leaf=self)

    def long(self) -> Tensor:
        """`to(dtype=np.int64)`."""
        return self.to(dtype=np.int64)

    def double(self) -> Tensor:
        """`to(dtype=np.float64)`."""
        return self.to(dtype=np.float64)

    def float(self) -> Tensor:  # It stands last, since it hides the type from what follows.
        """`to(dtype=np.float32)`."""
        return self.to(dtype=np.float32)


def as_tensor(value: Any) -> Tensor:
    """`value` itself if it is a tensor, so that its graph is kept; else a new one."""
    return value if isinstance(value, Tensor) else Tensor(value)


def unshared(x: Tensor) -> Tensor:
    """x for code that may change it in place: a `clone()` that copies nothing."""
    return x._unshared()


def record(output: Array, inputs: Sequence[Any], backward: Backward) -> Tensor:
    """Add an op to the tape, and return its result as a tensor.

    `output` was computed from `inputs`, of which only the tensors count. `backward` maps the
    output's gradient, which it must not change, to one gradient or None for each input. The tape
    sums each over any broadcast axes and gives it the input's type.
    """
    result = Tensor(output)
    if recording.get():
        # This is `_tracked`, spelt out: every op comes through here.
        parents = [
            each._source() if isinstance(each, Tensor) and each.requires_grad else None
            for each in inputs
        ]
        if any(parents):
            result._node, result.requires_grad = Node(result.data, parents, backward), True
    return result


def grad(output: Tensor, inputs: Tensor | Sequence[Tensor], output_grad: Any = None) -> list[Array]:
    """The gradient of `sum(output * output_grad)` for each of `inputs`. No `.grad` changes."""
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    totals = [array_module(each.data).zeros_like(each.data) for each in inputs]
    for node, gradient in _walk(output, output_grad, retain=False):
        for each, found in zip(inputs, totals, strict=True):
            if node.leaf is each or node is each._node:
                found += gradient
    return totals


def _tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _needs_gradient(value: Any) -> bool:
    """Whether a tensor, or one among lists and dicts, is being recorded."""
    if isinstance(value, list | tuple | dict):
        return any(map(_needs_gradient, value.values() if isinstance(value, dict) else value))
    return _tracked(value) and recording.get()


def _has_floats(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_has_floats, result))
    return isinstance(result, np.ndarray | np.generic) and result.dtype.kind in "fc"


def _in_forward() -> bool:
    """Elsewhere, `np.asarray(output)` is a way to look at a result."""
    return any(frame.f_code.co_name == "forward" for frame, _ in traceback.walk_stack(None))


def _untracked(who: str) -> TypeError:
    return TypeError(
        f"{who} would cut a tensor off from its gradient, and what came before it would not "
        "learn: use nplayers' functions, such as nl.cat, or .numpy() if only the values matter"
    )


def _plain(parts: Index) -> Index:
    return tuple(part.data if isinstance(part, Tensor) else part for part in parts)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | list | tuple | Tensor) or hasattr(value, "strides")


def _whole(limit: float, least: int, most: int) -> float:
    """A limit as an integer within a type's range, unless it has a fraction."""
    return limit if math.isfinite(limit) and limit % 1 else int(max(least, min(limit, most)))


def _copy_gradients(leaves: Sequence[Tensor]) -> None:
    """Give each leaf on a GPU a gradient of its own in C order, all in one launch."""
    shared: list[Array] = [each.grad for each in leaves]
    own = [array_module(each).empty(each.shape, each.dtype) for each in shared]
    write_each(*own, sources=shared)
    for leaf, gradient in zip(leaves, own, strict=True):
        leaf.grad = gradient


def _walk(output: Tensor, gradient: Any, retain: bool) -> Iterator[tuple[Node, Array]]:
    if not output.requires_grad:
        raise RuntimeError(
            "this tensor has no graph: none of its inputs requires a gradient, "
            "or it was computed under no_grad()"
        )
    if gradient is None:
        if output.size != 1:
            raise ValueError(f"backward from shape {output.shape} needs a gradient of that shape")
        gradient = filled(output.data, output.shape, 1)
    gradient = Tensor(gradient).to(output.device, output.dtype).data
    if gradient.shape != output.shape:
        raise ValueError(f"the gradient has shape {gradient.shape}, expected {output.shape}")
    return walk_back(output._source(), gradient, retain)
