"""Layers in sequence and side by side, and the ReSPro blocks that they form."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self, overload

from nplayers.artifact.info import ModelInfo
from nplayers.autograd import Tensor
from nplayers.autograd.backend import Shape
from nplayers.autograd.tensor import unshared
from nplayers.kernels.threads import serial_blas
from nplayers.runtime import Block, ShapeError, primitive
from nplayers.runtime.graph import chain, check_kept
from nplayers.tracing import is_library, traced_as

from .config import config_of
from .module import Module, acts_as, hook, is_linear, is_patched, is_stock, lower
from .respro import Rescale, ReSPro, ReSProBlock, total_gain
from .shaping import add

_INPUT_FACTS = ("input_shape", "dtype", "preprocessing", "low", "high", "guessed_scale")


class _Container(Module):
    """Layers in order, named by their indices."""

    _watches_arguments = False  # `forward` and `config` read the layers afresh.
    _named_layers: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *layers: Module) -> None:
        self.layers = [self._checked(layer, place) for place, layer in enumerate(layers)]

    def __setattr__(self, name: str, value: Any) -> None:
        """A layer that is assigned takes the place of that number, or else would never run."""
        if name.isdecimal():
            self.layers[int(name)] = self._checked(value, name)
            return
        is_stray = isinstance(value, Module) and name not in self._named_layers
        if is_stray and is_library(type(self).forward.__module__) and not is_patched(self):
            raise AttributeError(
                f"a {type(self).__name__} runs only its numbered layers, so {name} would be "
                "ignored: add it to its .layers, or write a forward of your own"
            )
        super().__setattr__(name, value)

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> "Sequential": ...
    def __getitem__(self, index: int | slice) -> Module:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Module]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def config(self) -> dict[str, Any]:
        layers = list(map(config_of, self.layers))
        return {"type": self._type_name(), "layers": layers} | self._sharing()

    def _checked(self, layer: Module, place: int | str) -> Module:
        if not isinstance(layer, Module):
            raise TypeError(
                f"{type(self).__name__} takes layers as separate arguments, "
                f"but argument {place} is {layer!r}"
            )
        return layer

    def _parts(self, shape: Shape) -> Iterator[tuple[Module, Shape]]:
        if not (acts_as(self, Sequential) or acts_as(self, ConformalLayers)):
            yield self, shape
            return
        for layer in self.layers:
            yield from layer._parts(shape)
            shape = chain(lower(layer, shape)).output_shape(shape)

    def _weights(self) -> Tensor | None:
        for layer in self.layers:  # Every call asks, and this is quicker than searching the state.
            if (found := layer._weights()) is not None:
                return found
        return super()._weights()

    def _members(self) -> Iterator[tuple[str, Any]]:
        return ((name.removeprefix("layers."), each) for name, each in super()._members())


class Sequential(_Container):
    """Layers applied in order. It finds its ReSPro blocks by itself.

    In each unbroken run of linear layers and ReSPros, a block starts where the run starts, and ends
    at its last ReSPro or at a `Rescale` that ends the run. Nested `Sequential`s count as spliced
    in. So calling the layers one at a time gives other numbers than calling the model.
    """

    @property
    def linear(self) -> bool:
        return all(map(is_linear, self.layers))

    @property
    def trained_on(self) -> ModelInfo | None:
        """Its own record; or else what still holds of its layers', as after adding a Softmax."""
        own: ModelInfo | None = vars(self).get("trained_on")
        return own or (_inherited_record(self.layers) if acts_as(self, Sequential) else None)

    @trained_on.setter
    def trained_on(self, record: ModelInfo | None) -> None:
        vars(self)["trained_on"] = record

    def gain(self) -> Tensor | float:
        return total_gain(self.layers)

    def forward(self, x: Tensor) -> Tensor:
        return _run(self.layers, x)

    def append(self, layer: Module) -> Self:
        """Add a layer at the end."""
        self.layers.append(self._checked(layer, len(self)))
        return self


class Residual(_Container):
    """x, or `shortcut(x)`, plus the output of its layers, which form their own blocks.

    It is linear if they all are.
    """

    shortcut: Module | None = None
    _named_layers = ("shortcut",)

    def __init__(self, *layers: Module, shortcut: Module | None = None) -> None:
        super().__init__(*layers)
        if shortcut is not None:
            self.shortcut = self._checked(shortcut, "shortcut")

    @property
    def linear(self) -> bool:
        return all(map(is_linear, (*self.layers, *self._bypass())))

    def gain(self) -> Tensor | float:
        return total_gain(self._bypass()) + total_gain(self.layers)

    def forward(self, x: Tensor) -> Tensor:
        y = _run(self.layers, unshared(x))  # A layer may work in place.
        if self.shortcut is not None:
            return _sum(x, [y, self.shortcut(unshared(x))])
        check_kept("Residual", x.shape[1:], y.shape[1:])
        return add(y, x)

    def config(self) -> dict[str, Any]:
        own = {} if self.shortcut is None else {"shortcut": config_of(self.shortcut)}
        return super().config() | own

    def _bypass(self) -> list[Module]:
        return [] if self.shortcut is None else [self.shortcut]


class Parallel(_Container):
    """The sum of its branches, each of which gets x and forms its own blocks.

    It is linear if they all are.
    """

    def __init__(self, *branches: Module) -> None:
        if not branches:
            raise ValueError("Parallel needs at least one branch")
        super().__init__(*branches)

    def __getitem__(self, index: Any) -> Any:
        return Parallel(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    @property
    def linear(self) -> bool:
        return all(map(is_linear, self.layers))

    def gain(self) -> Tensor | float:
        return sum((total_gain([branch]) for branch in self.layers), 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return _sum(x, [branch(unshared(x)) for branch in self.layers])


class ConformalLayers(_Container):
    """Exactly one ReSPro block: linear layers and ReSPros, and perhaps a last `Rescale`.

    It is never spliced into a `Sequential`, and divides by ‖x‖ even without a ReSPro.
    """

    def __init__(self, *layers: Module) -> None:
        super().__init__(*layers)
        self._block()

    def forward(self, x: Tensor) -> Tensor:
        return self._block()(x)

    def matrices(self, input_shape: Sequence[int]) -> tuple[Any, Any]:
        """The paper's sparse L_M and bottom slice of L_T, in float64, for a block with no bias.

        With X = (x, ‖x‖) for a flattened sample, Y = L_M X, and Y[-1] += Xᵀ L_T X; the output is
        Y[:-1] / Y[-1]. These fill in with depth: `fold` is the fast way to run a block.
        """
        shape = primitive.as_shape(input_shape, "input_shape")
        (block,) = lower(self, shape)
        assert isinstance(block, Block)
        l_m, l_t = block.matrices(shape)
        return self._placed(l_m), self._placed(l_t)

    def _block(self) -> ReSProBlock:
        """The layers are checked each time, since they may have been changed."""
        block = ReSProBlock(list(spliced(self.layers)))
        for layer in block.layers:
            if not _associative(layer):
                raise ValueError(
                    f"ConformalLayers cannot hold {layer._type_name()}: it takes only linear "
                    "layers, ReSPro and a final Rescale. Use Sequential for other layers"
                )
        return block


def spliced(layers: Iterable[Module]) -> Iterator[Module]:
    """The layers, with each `Sequential` opened up."""
    for layer in layers:
        if acts_as(layer, Sequential):
            yield from spliced(layer.layers)
        else:
            yield layer


def find_blocks(layers: Iterable[Module]) -> list[Module | ReSProBlock]:
    """The layers, with those that form a block grouped."""
    parts: list[Module | ReSProBlock] = []
    run: list[Module] = []
    for layer in itertools.chain(spliced(layers), [None]):
        if layer is not None and _associative(layer):
            run.append(layer)
            continue
        end = max((i + 1 for i, each in enumerate(run) if isinstance(each, ReSPro)), default=0)
        if layer is not None:
            run.append(layer)
        if end and acts_as(layer, Rescale):
            end = len(run)
        parts += [ReSProBlock(run[:end]), *run[end:]] if end else run
        run = []
    return parts


def _inherited_record(layers: Sequence[Module]) -> ModelInfo | None:
    """The first layer's inputs, and the outputs of the last one that may give them a meaning."""
    facts: dict[str, Any] = {}
    if layers and (first := layers[0].trained_on):
        facts = {name: getattr(first, name) for name in _INPUT_FACTS}
    for layer in reversed(layers):
        if last := layer.trained_on:
            facts |= {"task": last.task, "classes": last.classes}
            break
        if layer.parameters() or not all(map(is_stock, layer.modules())):
            break
    return ModelInfo(**facts) if facts else None


def _associative(layer: Module) -> bool:
    return is_linear(layer) or acts_as(layer, ReSPro)


def _run(layers: Sequence[Module], x: Tensor) -> Tensor:
    calls = _fused_calls(x, find_blocks(layers))
    with serial_blas:  # Once for all layers is quicker than once for each kernel.
        for call in calls:
            x = call(x)
    return x


@traced_as(lambda x, parts: parts)
def _fused_calls(x: Tensor, parts: list[Module | ReSProBlock]) -> list[Callable[[Tensor], Tensor]]:
    """What to call on x in turn, with neighbors fused where they can be. A trace fuses none."""
    calls: list[Callable[[Tensor], Tensor]] = []
    for part in parts:
        last = calls[-1] if calls else None
        if isinstance(last, Module) and isinstance(part, Module) and (both := _fused(last, part)):
            calls[-1] = both
        else:
            calls.append(part)
    return calls


def _fused(layer: Module, following: Module) -> Any:
    """`layer.fuse(following)`. RepVGG's own kind of `fuse()`, which takes no layer, is left be."""
    fuse = hook(layer, "fuse")
    both = None if inspect.ismethod(fuse) and _takes_only_self(fuse.__func__) else fuse(following)
    return None if both is None or is_patched(layer) or is_patched(following) else both


@functools.lru_cache(maxsize=256)
def _takes_only_self(method: Callable[..., Any]) -> bool:
    first, *others = inspect.signature(method).parameters.values()
    return not others and first.kind is not first.VAR_POSITIONAL


def _sum(x: Tensor, outputs: Sequence[Tensor]) -> Tensor:
    """The sum of what some branches made of x."""
    if len(set(shapes := [y.shape[1:] for y in outputs])) > 1:
        given = " and ".join(map(str, shapes))
        raise ShapeError(
            "a sum", x.shape[1:], f"its branches to agree; they give {given} per sample"
        )
    return functools.reduce(add, outputs)
