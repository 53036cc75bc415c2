"""The base of every layer: calling it, its children and modes, and tracing it to a graph."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, ClassVar, Self, TypeGuard, TypeVar, cast

import numpy as np

from nplayers.artifact.info import ModelInfo
from nplayers.autograd import Tensor
from nplayers.autograd.backend import Shape, sparse_module, to_device
from nplayers.autograd.tensor import as_tensor
from nplayers.datasets.dataset import check_single
from nplayers.reports import plain_table
from nplayers.runtime import Graph, Primitive, ShapeError, primitive
from nplayers.runtime.graph import as_stages, chain, cut
from nplayers.runtime.primitive import Stages
from nplayers.tracing import Symbol, Trace, TraceError, is_library, trace, traced_as
from nplayers.tracing.recording import Origin, refusal
from nplayers.tracing.tracer import Snapshot, equal

from .arguments import converted, floats
from .config import Configured, build, describe, register

_Layer = TypeVar("_Layer", bound="Module")
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)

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


class Module(Configured):
    """A layer or a model. Call it on one batch of floats, as an array or a Tensor.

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
    _takes_integers = False
    _defined_forward: ClassVar[Any] = None

    def __init_subclass__(cls, buildable: bool = True) -> None:
        public = not cls.__name__.startswith("_") and cls.forward is not Module.forward
        if buildable and public and is_library(cls.__module__):
            register(cls)
        cls._defined_forward = cls.forward
        # As a new `__eq__` cancels an inherited `__hash__`: these would describe another function.
        for name in ("lower", "linear"):
            if _outdated(cls, name):
                setattr(cls, name, vars(Module)[name])

    def __call__(self, x: Any, *others: Any, **options: Any) -> Tensor:
        """`forward`, once `x` has the type and device of the module's weights."""
        if not (isinstance(x, Tensor) and x.dtype in _FLOATS):
            x = self._as_input(x)
        try:
            return _call(x, self, others, options)
        except ShapeError as error:
            if error.shape != x.shape[1:]:
                raise
            raise ValueError(error.told_of(describe(self), _batch_size(x))) from None

    def forward(self, x: Tensor) -> Tensor:
        """The output for a batch."""
        raise NotImplementedError(f"{type(self).__name__} has no forward()")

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
        return chain(lower(self, shape)).output_shape(shape)

    def matrix(self, input_shape: Sequence[int]) -> Any:
        """A linear layer's sparse matrix over one flattened sample, bias left out."""
        if not is_linear(self):
            raise TypeError(f"{type(self).__name__} is not linear, so it has no matrix")
        shape = primitive.as_shape(input_shape, "input_shape")
        return self._placed(chain(lower(self, shape)).matrix(shape).astype(self.dtype))

    def summary(self, input_shape: Sequence[int]) -> str:
        """A table of the layers' output shapes, parameters and multiply-adds for one sample."""
        shape = primitive.as_shape(input_shape, "input_shape")

        def row(name: str, layer: Module, before: Shape) -> tuple[str, ...]:
            graph = chain(layer._summarized(before))
            size = sum(math.prod(parameter.shape) for parameter in layer.parameters())
            cost = graph.total_multiply_adds(before)
            return name, str(graph.output_shape(before)), f"{size:,}", f"{cost:,}"

        header = ("layer", "output", "parameters", "multiply-adds")
        total = ("total", "", *row("", self, shape)[2:])
        layers = [row(describe(layer), layer, before) for layer, before in self._parts(shape)]
        return plain_table([header, ("input", str(shape), "", ""), *layers, total])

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

    def _as_input(self, given: Any) -> Tensor:
        """A batch as floats. Integers are indices, if there is an `Embedding` to take them."""
        check_single(given, f"{type(self).__name__} was given")
        x = as_tensor(given)
        if x.dtype.kind in "iu" and any(each._takes_integers for each in self.modules()):
            return x.to(dtype=self.dtype)
        return floats(x, type(self).__name__)

    def _has_own_lower(self) -> bool:
        return getattr(hook(self, "lower"), "__func__", None) is not Module.lower

    def _trace(self, forward: Callable[[Tensor], Tensor], input_shape: Shape) -> Trace:
        shape = primitive.as_shape(input_shape, "input_shape")
        with _tracing(self):
            return trace(forward, type(self).__name__, shape, self.dtype, self.device)

    def _parts(self, shape: Shape) -> Iterator[tuple[Module, Shape]]:
        """The layers that a summary shows, each with the shape of its input."""
        traced = not self._has_own_lower() and any(self.named_children())
        calls = self._trace(self.forward, shape).calls if traced else []
        if not calls:
            yield self, shape
        for layer, before in calls:
            yield from layer._parts(before)

    def _summarized(self, shape: Shape) -> Stages:
        """What this layer's row in a summary describes."""
        return lower(self, shape)

    def _placed(self, matrix: Any) -> Any:
        """A SciPy matrix on this module's device."""
        return sparse_module(to_device(np.empty(0), self.device)).csr_matrix(matrix)


def _trace_call(x: Symbol, layer: Module, others: Sequence[Any], options: dict[str, Any]) -> Tensor:
    """A module with its own `lower` is a leaf of the trace, and any other is traced through."""
    if others or options:
        return layer.forward(x, *others, **options)
    recording, first = x.recording, len(x.recording.calls)
    if layer._has_own_lower() and not _has_own_call(layer):
        y: Tensor = x.then(*recording.leaf(layer, x.sample_shape, _meaning))
    else:
        y = layer.forward(x)
    if isinstance(y, Symbol) and x.batch_axis == y.batch_axis == 0:
        recording.calls[first:] = [(layer, x.sample_shape)]
    return y


@traced_as(_trace_call)
def _call(x: Tensor, layer: Module, others: Sequence[Any], options: dict[str, Any]) -> Tensor:
    if (like := layer._weights()) is not None:
        x = converted(x, like)
    if not x.ndim:
        raise ValueError(f"{type(layer).__name__} got shape (), but expects (N, ...)")
    return layer.forward(x, *others, **options)


@traced_as(lambda x: "N")
def _batch_size(x: Tensor) -> int | str:
    return len(x)


def check_one_input(model: Module) -> None:
    """Refuse a model whose `forward` needs more than a batch."""
    try:
        inspect.signature(_entry(model)).bind(None)
    except TypeError as error:
        raise TypeError(
            f"a model has one input and one output, and the forward of {type(model).__name__} is "
            f"{error}: join its inputs into one array, and split that in the forward"
        ) from None


def one_output(model: Module, result: Any) -> Tensor:
    """What `model` returned, unless that is several tensors."""
    check_single(result, f"{type(model).__name__} returned")
    return result  # type: ignore[no-any-return]


def from_config(config: Mapping[str, Any], max_size: int | None = None) -> Module:
    """Build the library's layers from their `config()`, with fresh weights.

    Weights of more than `max_size` numbers in all are refused before they are allocated.
    """
    return cast(Module, build(config, max_size))


def graph_of(model: Module, input_shape: Sequence[int]) -> Graph:
    """What `model` computes in evaluation mode, for samples of one shape, as one flat graph."""
    return Graph.of(_meaning(model, primitive.as_shape(input_shape, "input_shape")))


def lower(model: Module, input_shape: Sequence[int]) -> list[Primitive]:
    """`model.lower`, checked against the shape, with errors that name the layer."""
    shape = primitive.as_shape(input_shape, "input_shape")
    if model._has_own_lower():
        return list(_meaning(model, shape))
    return cut(graph_of(model, shape), shape)


def _meaning(model: Module, shape: Shape) -> Stages:
    """The stages that the model's own `lower` gives, or else its trace as the only stage."""

    def run() -> Stages:
        if model._has_own_lower():
            return as_stages(hook(model, "lower")(shape))
        return [model._trace(_entry(model), shape).graph]

    try:
        with _tracing(model) as snapshot:
            stages = run()
            with suppress(IndexError):  # A counter may be a place in a log.
                if snapshot and snapshot.advance_counters(run) and not equal(stages, run()):
                    raise _refusal(model, "depends on how often it has been called")
        chain(stages).shapes(shape)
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
    if all(map(is_stock, modules)):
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


def is_stock(layer: Module) -> bool:
    """Whether `layer` itself, its children apart, runs only the library's code."""
    return is_library(layer.__module__) and not is_patched(layer)


def _entry(layer: Module) -> Callable[[Tensor], Tensor]:
    """The method at which the layer's own code starts."""
    return layer.__call__ if _has_own_call(layer) else layer.forward


def _has_own_call(layer: Module) -> bool:
    return type(layer).__call__ is not Module.__call__


def _outdated(cls: type[Module], name: str) -> bool:
    """Whether a user's `forward` overrides the one that the inherited `name` was written for."""
    for base in cls.__mro__:
        if name in (members := vars(base)):
            break
        if "forward" in members or (name == "lower" and "__call__" in members):
            return not is_library(base.__module__)
    return False
