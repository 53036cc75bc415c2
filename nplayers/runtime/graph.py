"""A network as a graph of primitives, and the same network seen as a chain of stages.

Tracing, folding, `Program`, ONNX and C all work on a flat `Graph`. Files, `Module.lower` and a
block's segments hold *stages*: a chain in which each branch lies inside a `Skip` or a `Graph`.
`Graph.of` opens stages up, and `cut` gives them back.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import pointwise

from .joins import Add
from .primitive import Field, Join, Place, Primitive, ShapeError, Stages, as_shape, cached

_T = TypeVar("_T")

# A node's function, with the numbers of the newest value, of its inputs and of those that die
# there. Most nodes need none of that, as they alone read the newest value; so they run sooner.
_Call: TypeAlias = tuple[Callable[..., Any], tuple[int, Sequence[int], Sequence[int]] | None]

# Skips within skips are walked by recursion, so those deeper than this stay a flat graph.
_DEEPEST_SKIP = 24


class Node(NamedTuple):
    """A primitive and the values that it reads: 0 is the graph's input, i + 1 node i's output."""

    primitive: Primitive
    inputs: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Graph(Primitive):
    """Nodes in the order in which they run. The last value is the output, and all lead to it.

    It is linear if all its nodes are, and *flat* if none of them is a graph or a skip.
    """

    kind, version = "graph", 2
    nodes: Sequence[Node]

    def __post_init__(self) -> None:
        if not isinstance(self.nodes, list | tuple):
            raise TypeError(f"nodes must be a list, not {type(self.nodes).__name__}")
        self._set(nodes=tuple(_checked(place, *node) for place, node in enumerate(self.nodes)))
        if unread := set(range(len(self.nodes))).difference(*self.last_uses):
            raise ValueError(f"no node reads value {min(unread)}, and it is not the graph's output")

    @staticmethod
    def of(stages: Stages) -> Graph:
        """A chain as one flat graph, with the skips and graphs in it opened up."""
        nodes: list[Node] = []
        splice(nodes, stages, 0)
        return _wired(nodes)

    @staticmethod
    def pruned(nodes: Sequence[Node], output: int) -> Graph:
        """The graph of the nodes that the value `output` depends on."""
        kept = needed(nodes, output)
        numbers = {0: 0} | {place + 1: number for number, place in enumerate(kept, 1)}
        return Graph([_renumbered(nodes[place], numbers.__getitem__) for place in kept])

    def after(self, place: int) -> Graph:
        """The nodes after that at `place`, whose output must be all that they read from before."""
        later = self.nodes[place + 1 :]
        return Graph([_renumbered(node, lambda value: value - place - 1) for node in later])

    @cached
    def last_uses(self) -> Sequence[Sequence[int]]:
        """For each node, the values that no later node reads."""
        readers = {value: place for place, node in enumerate(self.nodes) for value in node.inputs}
        found: list[list[int]] = [[] for _ in self.nodes]
        for value, place in readers.items():
            found[place].append(value)
        return found

    @cached
    def reader_counts(self) -> Counter[int]:
        """How often each value is read, where being the output counts once."""
        return Counter([len(self.nodes), *(value for node in self.nodes for value in node.inputs)])

    @property
    def linear(self) -> bool:
        return all(node.primitive.linear for node in self.nodes)

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        """The shape of each value."""
        if (shape := tuple(shape)) not in self._shapes:
            found = [shape]
            for primitive, inputs in self.nodes:
                found.append(primitive.output_shape(*map(found.__getitem__, inputs)))
            self._shapes[shape] = tuple(found)
        return self._shapes[shape]

    def output_shape(self, shape: Shape) -> Shape:
        return self.shapes(shape)[-1]

    def run(self, x: Array) -> Array:
        return _evaluate(self._calls, x)

    def with_functions(self, functions: Iterable[Callable[..., _T]]) -> Callable[[_T], _T]:
        """What `run` would be with these functions, one for each node, in place of theirs."""
        return functools.partial(_evaluate, self._paired(functions))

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
            primitive, inputs = _renumbered(node, numbers.__getitem__)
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
                parts = primitive.transposes(pending.pop(made), before)
            else:
                parts = [primitive.transpose(pending.pop(made), *before)]
            for value, part in zip(inputs, parts, strict=True):
                pending[value] = pointwise.add(pending[value], part) if value in pending else part
        return pending[0]

    def matrix(self, shape: Shape) -> Any:
        from scipy import sparse

        identity = sparse.identity(math.prod(shape), np.float32, "csr")
        return sparse.csr_matrix(
            self._over_paths(shape, identity, lambda before, term, at: term.matrix(at) @ before)
        )

    def norm(self, shape: Shape) -> float:
        return self._over_paths(shape, 1.0, lambda before, term, at: before * term.norm(at))

    def field(self, shape: Shape, axis: int) -> Field | None:
        def extend(before: Field | None, term: Primitive, at: Shape) -> Field | None:
            own = term.field(at, axis) if before else None
            return before and own and before.then(own)

        if not self.linear:
            return None
        start: Field | None = Field()
        return self._over_paths(shape, start, extend, lambda a, b: a and b and a.beside(b))

    def _over_paths(
        self,
        shape: Shape,
        start: _T,
        extend: Callable[[_T, Primitive, Shape], _T],
        add: Callable[[_T, _T], _T] = operator.add,
    ) -> _T:
        """A property of a linear graph, from how it grows along a path and adds up in a sum."""
        shapes = self.shapes(shape)

        def through(node: Node, *inputs: _T) -> _T:
            before, primitive = [shapes[value] for value in node.inputs], node.primitive
            terms = primitive.terms(before) if isinstance(primitive, Join) else [primitive]
            paths = zip(inputs, terms, before, strict=True)
            return functools.reduce(add, (extend(x, t, at) if t else x for x, t, at in paths))

        return self.with_functions(functools.partial(through, node) for node in self.nodes)(start)

    def _paired(self, functions: Iterable[Callable[..., Any]]) -> list[_Call]:
        rows = enumerate(zip(functions, self.nodes, self.last_uses, strict=True))
        return [
            (function, None if inputs == (place,) and dead else (place, inputs, dead))
            for place, (function, (_, inputs), dead) in rows
        ]

    @cached
    def _calls(self) -> list[_Call]:
        return self._paired(node.primitive.run for node in self.nodes)

    @cached
    def _shapes(self) -> dict[Shape, Sequence[Shape]]:
        return {}


@dataclasses.dataclass(frozen=True, eq=False)
class Skip(Graph):
    """x plus what `stages` make of it: the one graph that version 1 of the format can hold."""

    kind, version = "skip", 1
    nodes: Sequence[Node] = dataclasses.field(init=False, repr=False)
    stages: Stages

    def __post_init__(self) -> None:
        self._set(stages=as_stages(self.stages))
        self._set(nodes=(*self._branch.nodes, Node(Add(), (len(self.stages), 0))))

    def output_shape(self, shape: Shape) -> Shape:
        return check_kept(self.kind, shape, self._branch.output_shape(shape))

    def workspace(self, shape: Shape) -> int:
        return math.prod(shape)

    def live(self, shape: Shape) -> int:
        inside = (stage.live(before) for stage, before in self.placed_inner(shape))
        return math.prod(shape) + max(inside, default=0)

    def map_inner(self, change: Callable[[Stages], Stages]) -> Self:
        return dataclasses.replace(self, stages=change(self.stages))

    @cached
    def _branch(self) -> Graph:
        return chain(self.stages)


def check_kept(who: str, before: Shape, after: Shape) -> Shape:
    """`before`, if a residual's branch kept that shape."""
    if after != before:
        raise ShapeError(
            who, before, f"its layers to keep that shape; they give {after} per sample"
        )
    return before


def as_stages(values: Any) -> Stages:
    """`values` as a tuple of primitives."""
    if not isinstance(values, list | tuple):
        raise TypeError(f"stages must be a list of primitives, not {type(values).__name__}")
    for value in (stages := tuple(values)):
        if not isinstance(value, Primitive):
            raise TypeError(f"a stage must be a primitive, not {type(value).__name__}")
        if isinstance(value, Join):
            raise TypeError(f"a join, such as {value.kind}, can only be a node of a graph")
    return stages


def chain(stages: Stages) -> Graph:
    """The graph with one node for each stage, so value i is what stage i takes."""
    return _wired(Node(stage, (place,)) for place, stage in enumerate(stages))


def splice(nodes: list[Node], stages: Stages, value: int) -> int:
    """Append the flat nodes that apply `stages` to `value`, and give the number of the result."""
    for stage in stages:
        if isinstance(stage, Graph):
            numbers = [value]
            for node in stage.nodes:
                node = _renumbered(node, numbers.__getitem__)
                if isinstance(node.primitive, Graph):
                    numbers.append(splice(nodes, [node.primitive], *node.inputs))
                else:
                    nodes.append(node)
                    numbers.append(len(nodes))
            value = numbers[-1]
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


def cut(graph: Graph, shape: Shape) -> list[Primitive]:
    """A flat graph as stages: it is cut wherever only one value is live."""
    nodes, skips = graph.nodes, set(_skips(graph, shape))

    def stage(start: int, stop: int) -> Primitive:
        if (start, stop) in skips:
            return Skip([stage(*span) for span in _spans(nodes, start, stop - 1)])
        if stop - start == 1 and not isinstance(nodes[start].primitive, Join):
            return nodes[start].primitive
        return _wired(_renumbered(node, lambda value: value - start) for node in nodes[start:stop])

    return [stage(*span) for span in _spans(nodes, 0, len(nodes))]


def as_stored(graph: Graph, shape: Shape) -> Graph:
    """A flat graph as it comes back from a file, where a skip cannot tell x + f(x) from f(x) + x.

    So a program's exports are the same bytes before it is saved and after.
    """
    nodes = list(graph.nodes)
    for start, stop in _skips(graph, shape):
        nodes[stop - 1] = nodes[stop - 1]._replace(inputs=(stop - 1, start))
    return graph if tuple(nodes) == graph.nodes else _wired(nodes)


def _evaluate(calls: Sequence[_Call], x: _T) -> _T:
    """The last value, with each of the others dropped after its last use."""
    values: dict[int, _T] = {}
    for function, wiring in calls:
        if wiring is None:
            x = function(x)
        else:
            newest, inputs, dead = wiring
            values[newest] = x
            x = function(*map(values.__getitem__, inputs))
            for value in dead:
                del values[value]
    return x


def _spans(nodes: Sequence[Node], first: int, last: int) -> Iterator[tuple[int, int]]:
    """The parts of `nodes[first:last]` between the values that are live alone."""
    cuts, earliest = [last], last
    for place in reversed(range(first, last)):
        if (earliest := min(earliest, *nodes[place].inputs)) == place:
            cuts.append(place)
    return itertools.pairwise(reversed(cuts))


def _skips(graph: Graph, shape: Shape) -> Iterator[tuple[int, int]]:
    """The spans, and the spans in those, that end by adding their input to a branch."""
    shapes, waiting = graph.shapes(shape), [(0, len(graph.nodes), 0)]
    while waiting:
        first, last, depth = waiting.pop()
        for start, stop in _spans(graph.nodes, first, last):
            primitive, inputs = graph.nodes[stop - 1]
            adds_input = isinstance(primitive, Add) and sorted(inputs) == [start, stop - 1]
            if adds_input and shapes[start] == shapes[stop - 1] and depth < _DEEPEST_SKIP:
                yield start, stop
                waiting.append((start, stop - 1, depth + 1))


def _renumbered(node: Node, number: Callable[[int], int]) -> Node:
    return Node(node.primitive, tuple(map(number, node.inputs)))


def _wired(nodes: Iterable[Node]) -> Graph:
    """A graph that is right by construction. Folding makes too many of them to check each."""
    graph = object.__new__(Graph)
    graph._set(nodes=tuple(nodes))
    return graph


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
