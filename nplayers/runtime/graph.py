"""Primitives wired together: what a network with branches is."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import pointwise

from . import chains
from .joins import Add
from .primitive import Field, Join, Place, Primitive, Stages, as_shape, cached
from .skip import Skip

_Value = TypeVar("_Value")


class Node(NamedTuple):
    """A primitive and the values that it reads: 0 is the graph's input, i + 1 node i's output."""

    primitive: Primitive
    inputs: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph(Primitive):
    """Nodes in the order in which they run. The last value is the output, and all lead to it.

    It is linear if all its nodes are.
    """

    kind, version = "graph", 2
    nodes: Sequence[Node]

    def __post_init__(self) -> None:
        if not isinstance(self.nodes, list | tuple):
            raise TypeError(f"nodes must be a list, not {type(self.nodes).__name__}")
        self._set(nodes=tuple(_checked(place, *node) for place, node in enumerate(self.nodes)))
        if unread := set(range(len(self.nodes))).difference(*self.last_uses):
            raise ValueError(f"no node reads value {min(unread)}, and it is not the graph's output")

    @classmethod
    def of(cls, stages: Stages) -> Graph:
        """A chain as one flat graph, with the skips and graphs in it opened up."""
        nodes: list[Node] = []
        splice(nodes, stages, 0)
        return cls(nodes)

    @classmethod
    def pruned(cls, nodes: Sequence[Node], output: int) -> Graph:
        """The graph of the nodes that the value `output` depends on."""
        kept = needed(nodes, output)
        numbers = {0: 0} | {place + 1: number for number, place in enumerate(kept, 1)}
        return cls([renumbered(nodes[place], numbers.__getitem__) for place in kept])

    @cached
    def last_uses(self) -> Sequence[Sequence[int]]:
        """For each node, the values that no later node reads."""
        readers = {value: place for place, node in enumerate(self.nodes) for value in node.inputs}
        found: list[list[int]] = [[] for _ in self.nodes]
        for value, place in readers.items():
            found[place].append(value)
        return found

    @property
    def linear(self) -> bool:
        return all(node.primitive.linear for node in self.nodes)

    def shapes(self, shape: Shape) -> list[Shape]:
        """The shape of each value."""
        found = [shape]
        for primitive, inputs in self.nodes:
            found.append(primitive.output_shape(*(found[value] for value in inputs)))
        return found

    def output_shape(self, shape: Shape) -> Shape:
        return self.shapes(shape)[-1]

    def run(self, x: Array) -> Array:
        return self._evaluate(x, lambda node, inputs: node.primitive.run(*inputs))

    def multiply_adds(self, shape: Shape) -> int:
        shapes = self.shapes(shape)
        return sum(
            primitive.multiply_adds(*(shapes[value] for value in inputs))
            for primitive, inputs in self.nodes
            if isinstance(primitive, Join)
        )

    def workspace(self, shape: Shape) -> int:
        return max(map(math.prod, self.shapes(shape)))

    def live(self, shape: Shape) -> int:
        shapes = self.shapes(shape)
        sizes = list(map(math.prod, shapes))
        peak = held = sizes[0]
        for (primitive, inputs), made, dead in zip(
            self.nodes, sizes[1:], self.last_uses, strict=True
        ):
            own = made if isinstance(primitive, Join) else primitive.live(shapes[inputs[0]])
            peak = max(peak, held + own)
            held += made - sum(sizes[value] for value in dead)
        return peak

    def inner(self) -> Stages:
        return [node.primitive for node in self.nodes if not isinstance(node.primitive, Join)]

    def placed_inner(self, shape: Shape) -> list[Place]:
        shapes = self.shapes(shape)
        return [
            (primitive, shapes[inputs[0]])
            for primitive, inputs in self.nodes
            if not isinstance(primitive, Join)
        ]

    def map_inner(self, change: Callable[[Stages], Stages]) -> Self:
        nodes: list[Node] = []
        numbers = [0]
        for node in self.nodes:
            primitive, inputs = renumbered(node, numbers.__getitem__)
            for stage in [primitive] if isinstance(primitive, Join) else change([primitive]):
                nodes.append(Node(stage, inputs))
                inputs = (len(nodes),)
            numbers.append(inputs[0])
        return dataclasses.replace(self, nodes=nodes)

    def transpose(self, g: Array, shape: Shape) -> Array:
        shapes, pending = self.shapes(shape), {len(self.nodes): g}
        for made, (primitive, inputs) in reversed(list(enumerate(self.nodes, 1))):
            before = [shapes[value] for value in inputs]
            if isinstance(primitive, Join):
                shares = primitive.transposes(pending.pop(made), before)
            else:
                shares = [primitive.transpose(pending.pop(made), *before)]
            for value, share in zip(inputs, shares, strict=True):
                pending[value] = pointwise.add(pending[value], share) if value in pending else share
        return pending[0]

    def matrix(self, shape: Shape) -> Any:
        return self._over_paths(
            shape,
            chains.matrix([], shape),
            lambda before, term, at: chains.matrix(term, at) @ before,
            operator.add,
        )

    def norm(self, shape: Shape) -> float:
        return self._over_paths(
            shape, 1.0, lambda before, term, at: before * chains.norm(term, at), operator.add
        )

    def field(self, shape: Shape, axis: int) -> Field | None:
        def extend(before: Field | None, term: Stages, at: Shape) -> Field | None:
            own = chains.field(term, at, axis) if before else None
            return before and own and before.then(own)

        if not self.linear:
            return None
        start: Field | None = Field()
        return self._over_paths(shape, start, extend, lambda a, b: a and b and a.beside(b))

    def _over_paths(
        self,
        shape: Shape,
        start: _Value,
        extend: Callable[[_Value, Stages, Shape], _Value],
        add: Callable[[_Value, _Value], _Value],
    ) -> _Value:
        """A property of a linear graph, from how it grows along a chain and adds up in a sum."""
        shapes = self.shapes(shape)

        def step(node: Node, inputs: list[_Value]) -> _Value:
            before, primitive = [shapes[value] for value in node.inputs], node.primitive
            terms = primitive.terms(before) if isinstance(primitive, Join) else [[primitive]]
            return functools.reduce(add, map(extend, inputs, terms, before))

        return self._evaluate(start, step)

    def _evaluate(self, x: _Value, step: Callable[[Node, list[_Value]], _Value]) -> _Value:
        """The last value, with each of the others dropped after its last use."""
        values = {0: x}
        for made, (node, dead) in enumerate(zip(self.nodes, self.last_uses, strict=True), 1):
            values[made] = step(node, [values[value] for value in node.inputs])
            for value in dead:
                del values[value]
        return values[len(self.nodes)]


def splice(nodes: list[Node], stages: Stages, value: int) -> int:
    """Append the flat nodes that apply `stages` to `value`, and give the number of the result."""
    for stage in stages:
        if isinstance(stage, Graph):
            numbers = [value]
            for node in stage.nodes:
                node = renumbered(node, numbers.__getitem__)
                if isinstance(node.primitive, Join):
                    nodes.append(node)
                    numbers.append(len(nodes))
                else:
                    numbers.append(splice(nodes, [node.primitive], *node.inputs))
            value = numbers[-1]
            continue
        if isinstance(stage, Skip):
            nodes.append(Node(Add(), (splice(nodes, stage.stages, value), value)))
        else:
            nodes.append(Node(stage, (value,)))
        value = len(nodes)
    return value


def needed(nodes: Sequence[Node], output: int) -> list[int]:
    """The places of the nodes that the value `output` depends on, in order."""
    wanted = {output}
    for place in reversed(range(output)):
        if place + 1 in wanted:
            wanted.update(nodes[place].inputs)
    return sorted(value - 1 for value in wanted if value)


def renumbered(node: Node, number: Callable[[int], int]) -> Node:
    """`node`, with another number for each of its inputs."""
    return Node(node.primitive, tuple(map(number, node.inputs)))


def _checked(place: int, primitive: Primitive, inputs: Iterable[int]) -> Node:
    if not isinstance(primitive, Primitive):
        raise TypeError(f"node {place} must hold a primitive, not {type(primitive).__name__}")
    inputs = as_shape(inputs, f"the inputs of node {place}", 0)
    arity = primitive.arity if isinstance(primitive, Join) else 1
    if not inputs or arity not in (None, len(inputs)):
        raise ValueError(f"node {place}, a {primitive.kind}, cannot take {len(inputs)} inputs")
    if max(inputs) > place:
        raise ValueError(
            f"node {place} reads value {max(inputs)}, which no node before it makes: "
            "a graph can have no cycle and no dangling input"
        )
    return Node(primitive, inputs)
