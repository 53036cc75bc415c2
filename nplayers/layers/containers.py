"""Layers in sequence, and the ReSPro blocks that they form."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Shape
from nplayers.kernels import pointwise
from nplayers.kernels.threads import serial_blas
from nplayers.runtime import Block, Primitive, Skip, chains, checks
from nplayers.runtime.skip import check_kept

from .module import Module, acts_as, lower
from .rescale import Rescale
from .respro import ReSPro, ReSProBlock, total_gain


class _Container(Module):
    """Layers in order, named by their indices."""

    def __init__(self, *layers: Module) -> None:
        for place, layer in enumerate(layers):
            if not isinstance(layer, Module):
                raise TypeError(
                    f"{type(self).__name__} takes layers as separate arguments, "
                    f"but argument {place} is {layer!r}"
                )
        self.layers = list(layers)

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
        return {"type": self._type_name(), "layers": [layer.config() for layer in self.layers]}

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
        return all(layer.linear for layer in self.layers)

    def gain(self) -> Tensor | float:
        return total_gain(self.layers)

    def forward(self, x: Tensor) -> Tensor:
        return _run(self.layers, x)

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return _lower(self.layers, input_shape)


class Residual(_Container):
    """x plus the output of its layers, which form their own blocks. Linear if they all are."""

    @property
    def linear(self) -> bool:
        return all(layer.linear for layer in self.layers)

    def gain(self) -> Tensor | float:
        return 1 + total_gain(self.layers)

    def forward(self, x: Tensor) -> Tensor:
        y = _run(self.layers, x)
        check_kept("Residual", x.shape[1:], y.shape[1:])
        return record(pointwise.add(y.data, x.data), [y, x], lambda g: [g, g])

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return [Skip(_lower(self.layers, input_shape))]


class ConformalLayers(_Container):
    """Exactly one ReSPro block: linear layers and ReSPros, and perhaps a last `Rescale`.

    It is never spliced into a `Sequential`, and divides by ‖x‖ even without a ReSPro.
    """

    def __init__(self, *layers: Module) -> None:
        super().__init__(*layers)
        for layer in self._block().layers:
            if not _associative(layer):
                raise ValueError(
                    f"ConformalLayers cannot hold {type(layer).__name__}: it takes only linear "
                    "layers, ReSPro and a final Rescale. Use Sequential for other layers"
                )

    def forward(self, x: Tensor) -> Tensor:
        return self._block()(x)

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return self._block().lower(input_shape)

    def matrices(self, input_shape: Sequence[int]) -> tuple[Any, Any]:
        """The paper's sparse L_M and bottom slice of L_T, in float64, for a block with no bias.

        With X = (x, ‖x‖) for a flattened sample, Y = L_M X, and Y[-1] += Xᵀ L_T X; the output is
        Y[:-1] / Y[-1]. These fill in with depth: `fold` is the fast way to run a block.
        """
        shape = checks.as_shape(input_shape, "input_shape")
        (block,) = lower(self, shape)
        assert isinstance(block, Block)
        l_m, l_t = block.matrices(shape)
        return self._placed(l_m), self._placed(l_t)

    def _block(self) -> ReSProBlock:
        return ReSProBlock(list(spliced(self.layers)))


def spliced(layers: Iterable[Module], blocks_too: bool = False) -> Iterator[Module]:
    """The layers, with each `Sequential`, and on request each `ConformalLayers`, opened up."""
    for layer in layers:
        if acts_as(layer, Sequential) or (blocks_too and acts_as(layer, ConformalLayers)):
            yield from spliced(layer.layers, blocks_too)
        else:
            yield layer


def find_blocks(layers: Iterable[Module]) -> list[Module | ReSProBlock]:
    """The layers, with those that form a block grouped. Training and lowering both use this."""
    steps: list[Module | ReSProBlock] = []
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
        steps += [ReSProBlock(run[:end]), *run[end:]] if end else run
        run = []
    return steps


def _associative(layer: Module) -> bool:
    return layer.linear or acts_as(layer, ReSPro)


def _run(layers: Sequence[Module], x: Tensor) -> Tensor:
    steps: list[Callable[[Tensor], Tensor]] = []
    for step in find_blocks(layers):
        last = steps[-1] if steps else None
        if isinstance(last, Module) and isinstance(step, Module) and (both := last.fuse(step)):
            steps[-1] = both
        else:
            steps.append(step)
    with serial_blas:  # Once for all layers is quicker than once for each kernel.
        for run in steps:
            x = run(x)
    return x


def _lower(layers: Sequence[Module], shape: Shape) -> list[Primitive]:
    stages: list[Primitive] = []
    for step in find_blocks(layers):
        own = lower(step, shape) if isinstance(step, Module) else step.lower(shape)
        stages += own
        shape = chains.shapes(own, shape)[-1]
    return stages
