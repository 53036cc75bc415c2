"""The base of every layer."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import MethodType
from typing import Any, ClassVar, Self, TypeGuard, TypeVar, cast

import numpy as np

from nplayers.artifact.info import ModelInfo
from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import Shape, sparse_module, to_device
from nplayers.autograd.parameter import generator
from nplayers.runtime import Graph, Primitive, ShapeError, chains, primitive
from nplayers.runtime.cutting import cut
from nplayers.runtime.primitive import Stages
from nplayers.tracing import Symbol, Trace, TraceError, trace
from nplayers.tracing.recording import Origin, refusal
from nplayers.tracing.tracer import Snapshot, equal

from . import summary
from .arguments import PerAxis, converted, floats
from .state import Buffer, Stateful, not_a_parameter, places

_Layer = TypeVar("_Layer", bound="Module")

LIBRARY: dict[str, type[Module]] = {}
"""The library's own layers by name: all that `from_config` will ever build."""

# PyTorch's layers obey these attributes, so setting one that a layer here lacks must not pass.
_PYTORCH_OPTIONS = frozenset(
    ["track_running_stats", "return_indices", "divisor_override", "padding_mode", "threshold"]
)

# The modes that modules have for the thread that traces them, by their ids.
_traced_modes: ContextVar[dict[int, bool] | None] = ContextVar("traced_modes", default=None)


class _InMemory:
    """A value that copies of its owner share, and that a pickle leaves out."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _InMemory, ()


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
            return cut(
                borrower._trace(MethodType(forward, borrower), input_shape).graph, input_shape
            )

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
    """

    linear: Any = False
    statistics_frozen = False
    trained_on: ModelInfo | None = None

    _samples = _InMemory()
    _built = False
    """Whether this is a library layer whose constructor has finished."""
    _built_with: Mapping[str, str] = {}
    """The children that such a constructor made, as text."""
    _watches_arguments: ClassVar[bool] = True
    _defined_forward: ClassVar[Any] = None

    _optional: ClassVar[tuple[str, ...]] = ()
    """The arguments that `config` leaves out at their defaults, so that older readers take it."""

    def __init_subclass__(cls, buildable: bool = False) -> None:
        public = not cls.__name__.startswith("_") and cls.forward is not Module.forward
        if buildable or (public and is_library(cls)):
            LIBRARY[cls.__name__] = cls
            cls.__init__ = _noting_completion(cls.__init__)  # type: ignore[method-assign]
        cls._defined_forward = cls.forward
        # As a new `__eq__` cancels an inherited `__hash__`: these would describe another function.
        for name in ("lower", "linear"):
            if _outdated(cls, name):
                setattr(cls, name, vars(Module)[name])

    def __setattr__(self, name: str, value: Any) -> None:
        """An argument of a library layer acts as if the constructor had been given it."""
        if not self._built or isinstance(value, Parameter | Buffer | Module):
            return super().__setattr__(name, value)
        kind, own = _library_class(type(self)), vars(self)
        if name in ("weight", "bias") and name in own:
            if own[name] is None and value is not None:
                raise not_a_parameter(self, name, value)
        elif name in _signature(cast(type, kind)):
            return self._set_argument(kind, name, value)
        elif name in _PYTORCH_OPTIONS and kind is type(self):
            raise AttributeError(f"{kind.__name__} has no option {name}, so it would be ignored")
        return super().__setattr__(name, value)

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
        forward = self.forward if self._has_own_lower() else _entry(self)
        owners = [base for base in type(self).__mro__ if "lower" in vars(base)]
        default = [vars(base)["lower"] for base in owners].index(vars(Module)["lower"])
        if default and self._has_own_lower():
            # That method called this one through `super()`, and so asks of the bases' `forward`.
            bases: Any = super(owners[default - 1], self)
            forward = forward if bases.forward.__func__ is Module.forward else bases.forward
        shape = primitive.as_shape(input_shape, "input_shape")
        return cut(self._trace(forward, shape).graph, shape)

    @property
    def training(self) -> bool:
        """Whether this is in training mode. A trace changes it only for its own thread."""
        if (modes := _traced_modes.get()) and id(self) in modes:
            return modes[id(self)]
        return bool(vars(self).get("training", True))

    @training.setter
    def training(self, mode: bool) -> None:
        if (modes := _traced_modes.get()) and id(self) in modes:
            modes[id(self)] = bool(mode)
        else:
            vars(self)["training"] = mode

    @property
    def sample_inputs(self) -> np.ndarray | None:
        """A few training samples, on which `fold` checks itself. No file or pickle holds them."""
        return self._samples.value  # type: ignore[no-any-return]

    @sample_inputs.setter
    def sample_inputs(self, samples: np.ndarray | None) -> None:
        self._samples = _InMemory(samples)

    def gain(self) -> Tensor | float:
        """A linear layer's factor in the automatic α of the next ReSPro."""
        return 1.0

    def fuse(self, following: Module) -> Callable[[Tensor], Tensor] | None:
        """A faster way to run this layer and then `following`, if there is one."""
        return None

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        """The shape of one output sample."""
        shape = primitive.as_shape(input_shape, "input_shape")
        return chains.shapes(lower(self, shape), shape)[-1]

    def matrix(self, input_shape: Sequence[int]) -> Any:
        """A linear layer's sparse matrix over one flattened sample, bias left out."""
        if not is_linear(self):
            raise TypeError(f"{type(self).__name__} is not linear, so it has no matrix")
        shape = primitive.as_shape(input_shape, "input_shape")
        return self._placed(chains.matrix(lower(self, shape), shape).astype(self.dtype))

    def summary(self, input_shape: Sequence[int]) -> str:
        """A table of the layers' output shapes, parameters and multiply-adds for one sample."""
        shape = primitive.as_shape(input_shape, "input_shape")

        def row(name: str, layer: Module, before: Shape) -> summary.Row:
            size = sum(math.prod(parameter.shape) for parameter in layer.parameters())
            return summary.Row(name, size, lower(layer, before), before)

        whole = row("total", self, shape)
        return summary.table([row(describe(at[0]), *at) for at in self._parts(shape)], whole)

    def config(self) -> dict[str, Any]:
        """The layer's name, as `type`, and its arguments, as JSON-ready data.

        Each argument is read from the attribute of its own name. `parts` has the children that
        differ from those that the constructor made, and `shared` what stands in several places.
        """
        config = {"type": self._type_name(), **_arguments(self, type(self))}
        if self._built_with:
            made, now = self._built_with, _children(self)
            changed = [name for name in {**made, **now} if made.get(name) != now.get(name)]
            if parts := {name: _plain(getattr(self, name, None)) for name in changed}:
                config["parts"] = parts
        return config | self._sharing()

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
        """Switch to training mode, or out of it, through each child's own `train`."""
        self.training = mode
        for child in self.children():
            hook(child, "train")(mode)
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode: no dropout, and running statistics."""
        hook(self, "train")(False)
        return self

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
        if self._has_own_lower() and not _has_own_call(self):
            y: Tensor = x.then(*recording.leaf(self, x.sample_shape, lower))
        else:
            y = self.forward(x)
        if isinstance(y, Symbol) and x.batch_axis == y.batch_axis == 0:
            recording.calls[first:] = [(self, x.sample_shape)]
        return y

    def _has_own_lower(self) -> bool:
        return getattr(hook(self, "lower"), "__func__", None) is not Module.lower

    def _trace(self, forward: Callable[[Tensor], Tensor], input_shape: Shape) -> Trace:
        shape = primitive.as_shape(input_shape, "input_shape")
        with _tracing(self):
            return trace(forward, type(self).__name__, shape, self.dtype, self.device)

    def _set_argument(self, kind: type[Module], name: str, value: Any) -> None:
        """Take the settings of a twin that was built with `value`, if the weights here suit it."""
        arguments = self._given_arguments(kind)
        twin = _twin(kind, arguments | {name: value})
        own, wanted = _layout(self), _layout(twin)
        if own != wanted:
            before = _layout(_twin(kind, arguments))
            for key in wanted | before:
                if wanted.get(key) not in (own.get(key), before.get(key)):
                    raise AttributeError(
                        f"{kind.__name__}.{name} cannot become {value!r}, since its {key} would "
                        "have to change too: build a new layer"
                    )
        # Tensors and children stay, and so does the absence of one that was set to None.
        kept = {"weight", "bias", *wanted}
        vars(self).update({key: each for key, each in vars(twin).items() if key not in kept})

    def _given_arguments(self, kind: type[Module]) -> dict[str, Any]:
        """The arguments with which `kind` would build this layer."""
        return _arguments(self, kind)

    def _sharing(self) -> dict[str, Any]:
        """For `config`: each later place of a layer or a weight, and its first place."""
        first: dict[int, str] = {}
        pairs = [(path, first.setdefault(id(each), path)) for path, _, _, each in places(self)]
        shared = {path: original for path, original in pairs if path != original}
        return {"shared": shared} if shared else {}

    def _replace(self, name: str, member: Any) -> None:
        """Put a layer or a tensor in the place that `_members` calls `name`."""
        setattr(self, name, member)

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
        if "forward" in vars(self):
            return f"{name} with a forward of your own"
        return name if LIBRARY.get(name, type(self)) is type(self) else f"{self.__module__}.{name}"

    def _placed(self, matrix: Any) -> Any:
        """A SciPy matrix on this module's device."""
        return sparse_module(to_device(np.empty(0), self.device)).csr_matrix(matrix)


def graph_of(model: Module, input_shape: Sequence[int]) -> Graph:
    """What `model` computes in evaluation mode, for samples of one shape, as one flat graph."""
    return Graph.of(_meaning(model, primitive.as_shape(input_shape, "input_shape")))


def lower(model: Module, input_shape: Sequence[int]) -> list[Primitive]:
    """`model.lower`, checked against the shape, with errors that name the layer."""
    shape = primitive.as_shape(input_shape, "input_shape")
    return (
        list(_meaning(model, shape))
        if model._has_own_lower()
        else cut(graph_of(model, shape), shape)
    )


def _meaning(model: Module, shape: Shape) -> Stages:
    """The stages that the model's own `lower` gives, or else its trace as the only stage."""

    def run() -> Stages:
        if model._has_own_lower():
            return chains.as_stages(hook(model, "lower")(shape))
        return [model._trace(_entry(model), shape).graph]

    try:
        with _tracing(model) as snapshot:
            stages = run()
            with suppress(IndexError):  # A counter may be a place in a log.
                if snapshot and snapshot.advance_counters(run) and not equal(stages, run()):
                    raise _refusal(model, "depends on how often it has been called")
        chains.shapes(stages, shape)
    except ShapeError as error:
        if error.shape != shape:
            raise
        raise ValueError(error.told_of(describe(model))) from None
    return stages


@contextmanager
def evaluation_mode(model: Module) -> Iterator[None]:
    """Run the block after `model.eval()`, then give each module the mode that it had."""
    modes = [(module, module.training) for _, module in model.named_modules()]
    if not any(mode for _, mode in modes):
        yield
        return
    try:
        hook(model, "eval")()
        yield
    finally:
        # An overridden `train` may do more than set the mode, and must get to undo it.
        for module, mode in modes:
            if module is model or module.training != mode:
                hook(module, "train")(mode)
        for module, mode in modes:
            module.training = mode


@contextmanager
def preserved(model: Module) -> Iterator[Snapshot | None]:
    """Undo what the block does to the model and to random generators, if it has a user's code."""
    modules = model.modules()
    if all(type(each).__module__.startswith("nplayers.") for each in modules) and not any(
        map(is_patched, modules)
    ):
        yield None
        return
    snapshot = Snapshot(modules)
    try:
        yield snapshot
    finally:
        snapshot.restore()


@contextmanager
def _tracing(model: Module) -> Iterator[Snapshot | None]:
    """Evaluation mode for this thread alone, after which the model is as it was."""
    outer = _traced_modes.get() or {}
    if id(model) in outer:
        yield None
        return
    modules = model.modules()  # Holding them keeps their ids their own.
    token = _traced_modes.set(outer | {id(each): each.training for each in modules})
    try:
        with preserved(model) as snapshot, evaluation_mode(model):
            yield snapshot
            if snapshot is not None and snapshot.drew_random_numbers():
                raise _refusal(model, "draws random numbers")
    finally:
        _traced_modes.reset(token)


def _refusal(model: Module, habit: str) -> TraceError:
    origin = Origin.of(model.forward, type(model).__name__)
    return refusal(f"{habit}, in evaluation mode too: do that only if self.training", origin)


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
    return isinstance(layer, kind) and type(layer).forward is kind.forward and not is_patched(layer)


def is_patched(layer: Module) -> bool:
    """Whether calling `layer` runs anything but the `forward` that its class was defined with."""
    kind = type(layer)
    replaced = "forward" in vars(layer) or kind.forward is not kind._defined_forward
    return replaced or kind.__call__ is not Module.__call__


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


def _entry(layer: Module) -> Callable[[Tensor], Tensor]:
    """The method at which the layer's own code starts."""
    return layer.__call__ if _has_own_call(layer) else layer.forward


def _has_own_call(layer: Module) -> bool:
    return type(layer).__call__ is not Module.__call__


def _library_class(cls: type[Module]) -> type[Module]:
    """The library's layer that a class is, or derives from."""
    return next((base for base in cls.__mro__ if LIBRARY.get(base.__name__) is base), cls)


@functools.lru_cache(maxsize=256)
def _signature(cls: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(cls).parameters


def _arguments(layer: Module, kind: type[Module]) -> dict[str, Any]:
    """The arguments of the constructor of `kind` that `layer` keeps under their names."""
    arguments = {}
    for name, argument in _signature(cast(type, kind)).items():
        value = getattr(layer, name, argument.empty)
        if value is None and isinstance(argument.default, bool):
            value = False  # A switch, such as `bias`, for a tensor that was not made.
        if value is not argument.empty and not (
            name in layer._optional and value == argument.default
        ):
            arguments[name] = _plain(value)
    return arguments


def _noting_completion(construct: Any) -> Any:
    """A library layer's constructor, after which its arguments are watched."""
    if construct is object.__init__ or hasattr(construct, "__wrapped__"):
        return construct

    @functools.wraps(construct)
    def __init__(self: Module, *arguments: Any, **options: Any) -> None:
        construct(self, *arguments, **options)
        if _library_class(type(self)).__init__ is __init__ and self._watches_arguments:
            if children := _children(self):
                self._built_with = children
            self._built = True

    return __init__


def _twin(kind: type[Module], arguments: dict[str, Any]) -> Module:
    """A layer that is only looked at, so its weights must not use up random numbers."""
    bits = generator().bit_generator
    state = bits.state
    try:
        return kind(**arguments)
    finally:
        bits.state = state


def _children(layer: Module) -> dict[str, str]:
    members = vars(layer).items()
    return {name: repr(config_of(each)) for name, each in members if isinstance(each, Module)}


def _layout(layer: Module) -> dict[str, Any]:
    """The shapes of a layer's own tensors, and its children."""
    members = vars(layer).items()
    return {k: v.shape for k, v in members if isinstance(v, Tensor)} | _children(layer)


def _outdated(cls: type[Module], name: str) -> bool:
    """Whether a user's `forward` overrides the one that the inherited `name` was written for."""
    for base in cls.__mro__:
        if name in (members := vars(base)):
            break
        if "forward" in members or (name == "lower" and "__call__" in members):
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
