"""The base of every layer."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeGuard, TypeVar

import numpy as np

from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import Shape, resolve_device, sparse_module, to_device, to_host
from nplayers.runtime import Primitive, ShapeError, chains, checks
from nplayers.runtime.provenance import TrainedOn
from nplayers.tracing import Symbol, Trace, is_tracing, trace

from . import summary
from .applying import floats
from .arguments import PerAxis

_Layer = TypeVar("_Layer", bound="Module")

LIBRARY: dict[str, type[Module]] = {}
"""The library's own layers by name: all that `from_config` will ever build."""

_ABOUT_FORWARD = frozenset(["lower", "linear"])


_PLAIN_TYPES = frozenset([bool, int, float, str, type(None), type(np.dtype(np.float32))])


class Buffer(Tensor):
    """A tensor that a module keeps, saves and moves, but does not learn."""

    __slots__ = ("keeps_dtype",)

    def __init__(self, array: Any, keeps_dtype: bool = False) -> None:
        super().__init__(array)
        self.keeps_dtype = keeps_dtype or self.dtype.kind != "f"


class _Lendable:
    """The default `lower`. Taken from a class, as `ReLU.lower`, it traces that class's `forward`.

    So a layer that computes on arrays can borrow another's meaning: `lower = ReLU.lower`.
    """

    def __init__(self, method: Callable[[Any, Shape], list[Primitive]]) -> None:
        self.method, self.__doc__ = method, method.__doc__
        self._lent: dict[Any, Callable[..., list[Primitive]]] = {}

    def __get__(self, layer: Module | None, owner: type[Module]) -> Callable[..., list[Primitive]]:
        if layer is not None:
            return MethodType(self.method, layer)
        if (forward := owner.forward) is Module.forward:
            return self.method

        @functools.wraps(self.method)
        def lower(borrower: Module, input_shape: Shape) -> list[Primitive]:
            return borrower._trace(MethodType(forward, borrower), input_shape).stages

        return self._lent.setdefault(forward, lower)  # The same each time, as a method would be.


class Module:
    """A layer or a model. Call it on a batch of floats, as an array or a Tensor.

    A subclass defines `forward`, and keeps its `Parameter`s, `Buffer`s and modules as attributes,
    or in lists and dicts at any depth. That is enough to train, fold, save and export it. If it
    computes `U x + b` in evaluation mode, it sets `linear = True` and can then stand inside a
    ReSPro block.

    Attributes:
        statistics_frozen: See `freeze_statistics`.
        trained_on: The record of its training data, once it has been trained.
    """

    linear: Any = False
    statistics_frozen = False
    trained_on: TrainedOn | None = None
    _dtype: Any = np.dtype(np.float32)
    _device = "cpu"

    _optional: ClassVar[tuple[str, ...]] = ()
    """The arguments that `config` leaves out at their defaults, so that older readers take it."""

    def __init_subclass__(cls, buildable: bool = False) -> None:
        public = not cls.__name__.startswith("_") and cls.forward is not Module.forward
        if buildable or (public and _is_library(cls)):
            LIBRARY[cls.__name__] = cls

    if not TYPE_CHECKING:  # With this in sight, a type checker would let any attribute pass.

        def __getattribute__(self, name: str) -> Any:
            """A base's `lower` and `linear` describe its own `forward`, and no later one."""
            if name in _ABOUT_FORWARD and name not in vars(self) and _outdated(type(self), name):
                return Module.lower.__get__(self) if name == "lower" else False
            return object.__getattribute__(self, name)

    def __call__(self, x: Any, *others: Any, **options: Any) -> Tensor:
        """`forward`, once `x` has the type and device of the module's weights."""
        x = floats(x, type(self).__name__)
        try:
            if isinstance(x, Symbol):
                return self._call_on_symbol(x, others, options)
            if (like := self._weights()) is not None:
                x = x.to(like.device, like.dtype)
            if not x.ndim:
                raise ValueError(f"{type(self).__name__} got shape (), but expects (N, ...)")
            return self.forward(x, *others, **options)
        except ShapeError as error:
            if error.shape != x.shape[1:]:
                raise
            batch = "N" if x.symbolic else len(x)
            raise ValueError(error.told_of(describe(self), batch)) from None

    def forward(self, x: Tensor) -> Tensor:
        """The output for a batch."""
        raise NotImplementedError(f"{type(self).__name__} has no forward()")

    @_Lendable
    def lower(self, input_shape: Shape) -> list[Primitive]:
        """The layer's meaning in evaluation mode, for samples of one shape, as a snapshot.

        This traces `forward`. A layer that computes on arrays itself overrides it.
        """
        forward = self.forward
        owners = [base for base in type(self).__mro__ if "lower" in vars(base)]
        if self._has_own_lower() and owners[0] is not Module:
            # That method called this one through `super()`, and so asks of the bases' `forward`.
            bases: Any = super(owners[owners.index(Module) - 1], self)
            forward = forward if bases.forward.__func__ is Module.forward else bases.forward
        return self._trace(forward, input_shape).stages

    @property
    def training(self) -> bool:
        """Whether this is in training mode, which it never is for the thread that traces it."""
        return bool(vars(self).get("training", True)) and not is_tracing()

    @training.setter
    def training(self, mode: bool) -> None:
        vars(self)["training"] = mode

    def gain(self) -> Tensor | float:
        """A linear layer's factor in the automatic α of the next ReSPro."""
        return 1.0

    def fuse(self, following: Module) -> Callable[[Tensor], Tensor] | None:
        """A faster way to run this layer and then `following`, if there is one."""
        return None

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        """The shape of one output sample."""
        shape = checks.as_shape(input_shape, "input_shape")
        return chains.shapes(lower(self, shape), shape)[-1]

    def matrix(self, input_shape: Sequence[int]) -> Any:
        """A linear layer's sparse matrix over one flattened sample, bias left out."""
        if not is_linear(self):
            raise TypeError(f"{type(self).__name__} is not linear, so it has no matrix")
        shape = checks.as_shape(input_shape, "input_shape")
        return self._placed(chains.matrix(lower(self, shape), shape).astype(self.dtype))

    def summary(self, input_shape: Sequence[int]) -> str:
        """A table of the layers' output shapes, parameters and multiply-adds for one sample."""
        shape = checks.as_shape(input_shape, "input_shape")

        def row(name: str, layer: Module, before: Shape) -> summary.Row:
            size = sum(math.prod(parameter.shape) for parameter in layer.parameters())
            return summary.Row(name, size, lower(layer, before), before)

        whole = row("total", self, shape)
        return summary.table([row(describe(at[0]), *at) for at in self._parts(shape)], whole)

    def config(self) -> dict[str, Any]:
        """The layer's name, as `type`, and its arguments, as JSON-ready data.

        Each argument is read from the attribute of its own name.
        """
        arguments = {}
        for name, argument in inspect.signature(type(self)).parameters.items():
            value = getattr(self, name, argument.empty)
            if value is None and isinstance(argument.default, bool):
                value = False  # A switch, such as `bias`, for a tensor that was not made.
            if value is not argument.empty and not (
                name in self._optional and value == argument.default
            ):
                arguments[name] = _plain(value)
        return {"type": self._type_name(), **arguments}

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly inside this one."""
        return ((name, each) for name, each in self._members() if isinstance(each, Module))

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all inside it, by dotted name."""
        yield prefix, self
        for name, child in self.named_children():
            yield from child.named_modules(f"{prefix}.{name}" if prefix else name)

    def modules(self) -> list[Module]:
        """This module and all inside it, each once."""
        return list({id(each): each for _, each in self.named_modules()}.values())

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """The parameters in definition order, each once, with their `state_dict` keys."""
        found: dict[int, tuple[str, Parameter]] = {}
        for name, tensor in self._state():
            if isinstance(tensor, Parameter):
                found.setdefault(id(tensor), (name, tensor))
        return list(found.values())

    def parameters(self) -> list[Parameter]:
        """The parameters in definition order, each once."""
        return [parameter for _, parameter in self.named_parameters()]

    def register_buffer(self, name: str, array: Any) -> None:
        """PyTorch's way to write `self.name = Buffer(array)`."""
        setattr(self, name, None if array is None else Buffer(array))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze all the parameters, or thaw them. Statistics have their own switch."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
            if not requires_grad:
                parameter.grad = None  # An optimiser would go on stepping along a stale one.
        return self

    def freeze_statistics(self, mode: bool = True) -> Self:
        """Make each BatchNorm and Rescale use and keep its running statistics, in any mode."""
        for module in self.modules():
            module.statistics_frozen = mode
        return self

    def zero_grad(self) -> None:
        """Forget the parameters' gradients."""
        for parameter in self.parameters():
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """NumPy copies of the parameters and buffers, under PyTorch's keys."""
        return {name: snapshot(tensor) for name, tensor in self._state()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Copy `state` in. Every fault is reported before anything changes.

        Without `strict`, missing and unexpected keys are let pass.
        """
        own = dict(self._state())
        given = {name: to_host(Tensor(state[name]).data) for name in own if name in state}
        faults = [
            f"{name} is {array.dtype} of shape {array.shape}, expected {own[name].shape}"
            for name, array in given.items()
            if array.shape != own[name].shape or array.dtype.kind not in "fiub"
        ]
        if strict:
            faults += [f"{name} is missing" for name in own if name not in state]
            faults += [f"{name} is unexpected" for name in state if name not in own]
        if faults:
            raise ValueError(f"the state does not fit this model: {'; '.join(faults)}")
        for name, array in given.items():
            own[name].data = to_device(array.astype(own[name].dtype, "C"), own[name].device)

    def train(self, mode: bool = True) -> Self:
        """Switch to training mode, or out of it."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode: no dropout, and running statistics."""
        return self.train(False)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move to "cpu", "cuda" or "auto", or to float32 or float64, in place."""
        if dtype is None and device is not None and not isinstance(device, str):
            device, dtype = None, device  # As PyTorch's `to(dtype)`.
        device = self.device if device is None else resolve_device(device)
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        if dtype not in (np.float32, np.float64):
            raise ValueError(f"a model computes in float32 or float64, not {dtype}")
        for _, tensor in self._state():
            kind = tensor.dtype if getattr(tensor, "keeps_dtype", False) else dtype
            tensor.data = to_device(tensor.data, device).astype(kind, copy=False)
            if tensor.grad is not None:
                tensor.grad = to_device(tensor.grad, device).astype(kind, copy=False)
        for module in self.modules():
            module._device, module._dtype = device, dtype
        return self

    @property
    def device(self) -> str:
        """Where the weights are."""
        return next((tensor.device for _, tensor in self._state()), self._device)

    @property
    def dtype(self) -> Any:
        """The type of the weights."""
        like = self._weights()
        return self._dtype if like is None else like.dtype

    def __repr__(self) -> str:
        children = [f"({name}): {child!r}" for name, child in self.named_children()]
        if not children:
            return describe(self)
        body = "\n".join(children).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"

    def _call_on_symbol(self, x: Symbol, others: Sequence[Any], options: dict[str, Any]) -> Tensor:
        """A module with its own `lower` is a leaf of the trace, and any other is traced through."""
        if others or options:
            return self.forward(x, *others, **options)
        recording, first = x.recording, len(x.recording.calls)
        if self._has_own_lower():
            y: Tensor = x.then(*recording.leaf(self, x.sample_shape, lower))
        else:
            y = self.forward(x)
        if isinstance(y, Symbol) and x.batch_axis == y.batch_axis == 0:
            recording.calls[first:] = [(self, x.sample_shape)]
        return y

    def _has_own_lower(self) -> bool:
        return getattr(hook(self, "lower"), "__func__", None) is not Module.lower

    def _trace(self, forward: Callable[[Tensor], Tensor], input_shape: Shape) -> Trace:
        shape = checks.as_shape(input_shape, "input_shape")
        return trace(forward, type(self).__name__, shape, self.dtype, self.device)

    def _parts(self, shape: Shape) -> Iterator[tuple[Module, Shape]]:
        """The layers that a summary shows, each with the shape of its input."""
        traced = not self._has_own_lower() and any(self.named_children())
        calls = self._trace(self.forward, shape).calls if traced else []
        if not calls:
            yield self, shape
        for layer, before in calls:
            yield from layer._parts(before)

    def _type_name(self) -> str:
        """A user's layer that shares a name with one of the library's must not be taken for it."""
        name = type(self).__name__
        return name if LIBRARY.get(name, type(self)) is type(self) else f"{self.__module__}.{name}"

    def _members(self) -> Iterator[tuple[str, Any]]:
        return _find_members(vars(self).items())

    def _state(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for name, member in self._members():
            if isinstance(member, Module):
                yield from member._state(f"{prefix}{name}.")
            elif isinstance(member, Parameter | Buffer):
                yield prefix + name, member

    def _weights(self) -> Tensor | None:
        """The first tensor that has the module's type."""
        own = vars(self)
        if isinstance(weight := own.get("weight"), Parameter):
            return weight  # Most layers have one, and every call asks.
        if _PLAIN_TYPES.issuperset(map(type, own.values())):
            return None
        typed = (each for _, each in self._state() if not getattr(each, "keeps_dtype", False))
        return next(typed, None)

    def _placed(self, matrix: Any) -> Any:
        """A SciPy matrix on this module's device."""
        return sparse_module(to_device(np.empty(0), self.device)).csr_matrix(matrix)


def lower(model: Module, input_shape: Sequence[int]) -> list[Primitive]:
    """`model.lower`, checked against the shape, with errors that name the layer."""
    shape = checks.as_shape(input_shape, "input_shape")
    try:
        stages = chains.as_stages(hook(model, "lower")(shape))
        chains.shapes(stages, shape)
    except ShapeError as error:
        if error.shape != shape:
            raise
        raise ValueError(error.told_of(describe(model))) from None
    return list(stages)


def hook(layer: Module, name: str) -> Any:
    """An optional member, unless the layer keeps one of its parts under that name.

    PyTorch's models often do: `self.linear = Linear(...)`, `self.fuse = Conv2d(...)`.
    """
    if not isinstance(found := getattr(layer, name), Module | Tensor | list | dict):
        return found
    default = getattr(Module, name)
    return default.__get__(layer) if callable(default) else default


def is_linear(layer: Module) -> bool:
    """Whether `layer` says that it computes `U x + b` in evaluation mode."""
    return bool(hook(layer, "linear"))


def acts_as(layer: Module | None, kind: type[_Layer]) -> TypeGuard[_Layer]:
    """Whether `layer` is a `kind` with that class's own `forward`, which may then be bypassed."""
    return isinstance(layer, kind) and type(layer).forward is kind.forward


def describe(layer: Module) -> str:
    """The layer as it would be typed, without the arguments that are at their defaults."""
    shown, config = [], layer.config()
    for name, argument in inspect.signature(type(layer)).parameters.items():
        value = config.get(name, argument.default)
        if isinstance(value, list):
            same = isinstance(getattr(layer, name, None), PerAxis) and len(set(value)) == 1
            value = value[0] if same else tuple(value)
        if isinstance(child := getattr(layer, name, None), Module):
            shown.append(f"{name}={describe(child)}")
            continue
        if argument.kind is not argument.VAR_POSITIONAL and value != argument.default:
            required = argument.default is argument.empty
            shown.append(repr(value) if required else f"{name}={value!r}")
    return f"{type(layer).__name__}({', '.join(shown)})"


def snapshot(tensor: Tensor | None) -> Any:
    """A NumPy copy of a tensor's value; None for None."""
    return None if tensor is None else np.array(tensor.numpy())


def _find_members(items: Iterable[tuple[Any, Any]], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The modules and tensors among `items`, also in lists, tuples and dicts at any depth."""
    for key, value in items:
        if isinstance(value, (Module, Tensor)):
            yield f"{prefix}{key}", value
        elif isinstance(value, (list, tuple, dict)):
            inner = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _find_members(inner, f"{prefix}{key}.")


def _outdated(cls: type[Module], name: str) -> bool:
    """Whether a user's `forward` overrides the one that the inherited `name` was written for."""
    for base in cls.__mro__:
        if name in (members := vars(base)):
            break
        if "forward" in members:
            return not _is_library(base)
    return False


def _is_library(cls: type) -> bool:
    return cls.__module__.startswith(f"{__package__}.")


def _plain(value: Any) -> Any:
    if isinstance(value, Module):
        return value.config()
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Tensor):
        return True
    return value if isinstance(value, str | int | float | None) else type(value).__name__
