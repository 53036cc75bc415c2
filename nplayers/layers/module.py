"""The base of every layer."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any, ClassVar, Self, TypeGuard, TypeVar

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Shape, sparse_module, to_device
from nplayers.runtime import Primitive, ShapeError, chains, checks
from nplayers.runtime.info import ModelInfo
from nplayers.tracing import Symbol, Trace, is_tracing, trace

from . import summary
from .applying import converted, floats
from .arguments import PerAxis
from .state import Stateful

_Layer = TypeVar("_Layer", bound="Module")

LIBRARY: dict[str, type[Module]] = {}
"""The library's own layers by name: all that `from_config` will ever build."""


class _TracingLower:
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


class Module(Stateful):
    """A layer or a model. Call it on a batch of floats, as an array or a Tensor.

    A subclass defines `forward`, and keeps its `Parameter`s, `Buffer`s and modules as attributes,
    or in lists and dicts at any depth. That is enough to train, fold, save and export it. If it
    computes `U x + b` in evaluation mode, it sets `linear = True` and can then stand inside a
    ReSPro block.

    Attributes:
        statistics_frozen: See `freeze_statistics`.
        trained_on: The record of its training data, once it has been trained.
        sample_inputs: A few of those samples, on which `fold` checks itself. No file holds them.
    """

    linear: Any = False
    statistics_frozen = False
    trained_on: ModelInfo | None = None
    sample_inputs: np.ndarray | None = None

    _optional: ClassVar[tuple[str, ...]] = ()
    """The arguments that `config` leaves out at their defaults, so that older readers take it."""

    def __init_subclass__(cls, buildable: bool = False) -> None:
        public = not cls.__name__.startswith("_") and cls.forward is not Module.forward
        if buildable or (public and is_library(cls)):
            LIBRARY[cls.__name__] = cls
        # As a new `__eq__` cancels an inherited `__hash__`: these would describe another function.
        for name in ("lower", "linear"):
            if _outdated(cls, name):
                setattr(cls, name, vars(Module)[name])

    def __call__(self, x: Any, *others: Any, **options: Any) -> Tensor:
        """`forward`, once `x` has the type and device of the module's weights."""
        x = floats(x, type(self).__name__)
        try:
            if isinstance(x, Symbol):
                return self._call_on_symbol(x, others, options)
            if (like := self._weights()) is not None:
                x = converted(x, like)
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

    @_TracingLower
    def lower(self, input_shape: Shape) -> list[Primitive]:
        """The layer's meaning in evaluation mode, for samples of one shape, as a snapshot.

        This traces `forward`. A layer that computes on arrays itself overrides it.
        """
        forward = self.forward
        owners = [base for base in type(self).__mro__ if "lower" in vars(base)]
        default = [vars(base)["lower"] for base in owners].index(vars(Module)["lower"])
        if default and self._has_own_lower():
            # That method called this one through `super()`, and so asks of the bases' `forward`.
            bases: Any = super(owners[default - 1], self)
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

    def children(self) -> list[Module]:
        """The modules directly inside this one, each once."""
        return list({id(each): each for _, each in self.named_children()}.values())

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all inside it, by dotted name."""
        yield prefix, self
        for name, child in self.named_children():
            yield from child.named_modules(f"{prefix}.{name}" if prefix else name)

    def modules(self) -> list[Module]:
        """This module and all inside it, each once."""
        return list({id(each): each for _, each in self.named_modules()}.values())

    def freeze_statistics(self, mode: bool = True) -> Self:
        """Make each BatchNorm and Rescale use and keep its running statistics, in any mode."""
        for module in self.modules():
            module.statistics_frozen = mode
        return self

    def train(self, mode: bool = True) -> Self:
        """Switch to training mode, or out of it."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode: no dropout, and running statistics."""
        return self.train(False)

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
    """An optional method, or `Module`'s if the layer uses its name for something else.

    PyTorch's models often do: `self.fuse = Conv2d(...)`, `self.lower = 0.1`, `self.config = {}`.
    """
    if callable(found := getattr(layer, name)) and not isinstance(found, Module):
        return found
    return getattr(Module, name).__get__(layer)


def config_of(layer: Module) -> dict[str, Any]:
    """`layer.config()`, also for a layer that keeps its settings under that name."""
    return hook(layer, "config")()  # type: ignore[no-any-return]


def is_linear(layer: Module) -> bool:
    """Whether `layer` says that it computes `U x + b`, as `self.linear = Linear(...)` does not."""
    claim = layer.linear
    return not isinstance(claim, (Module, Tensor, list, tuple, dict)) and bool(claim)


def acts_as(layer: Module | None, kind: type[_Layer]) -> TypeGuard[_Layer]:
    """Whether `layer` is a `kind` with that class's own `forward`, which may then be bypassed."""
    return isinstance(layer, kind) and type(layer).forward is kind.forward


def is_library(cls: type) -> bool:
    """Whether a class is one of this package's, and not a user's."""
    return cls.__module__.startswith(f"{__package__}.")


def describe(layer: Module) -> str:
    """The layer as it would be typed, without the arguments that are at their defaults."""
    shown, config = [], config_of(layer)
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


def _outdated(cls: type[Module], name: str) -> bool:
    """Whether a user's `forward` overrides the one that the inherited `name` was written for."""
    for base in cls.__mro__:
        if name in (members := vars(base)):
            break
        if "forward" in members:
            return not is_library(base)
    return False


def _plain(value: Any) -> Any:
    if isinstance(value, Module):
        return config_of(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Tensor):
        return True
    return value if isinstance(value, str | int | float | None) else type(value).__name__
