"""Rules applied to a graph until none fits.

A rule looks at one value and those behind it, and returns an equal value or None. Values never
change, so a rule cannot disturb another reader of those that it looks at.

It builds its result with `apply`, may merge only an `absorbable` source, and must not match its own
result forever. Its weights are float64, on the host. A rule that merges layers goes in
rules/convolutions.py, which `INT8_RULES` leaves out. A rewrite that needs the tolerance or the
whole graph is no rule, but a pass that `_attempts` in pipeline.py calls.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Set
from typing import TypeAlias

from nplayers.artifact.precision import later_gains
from nplayers.autograd.backend import Shape
from nplayers.runtime import Graph, Node, Primitive
from nplayers.runtime.graph import chain, cut
from nplayers.runtime.primitive import Join, Stages
from nplayers.runtime.sharing import Pool, has_any, shared_weights, sharers

_ORDER = itertools.count()


class Value:
    """What a primitive makes of other values; without one, the graph's input.

    `readers` counts the uses of it. A rule that absorbs a value with several would repeat work.
    `later_gain` is the most by which the next steps enlarge an error in it. If it is `shared`, its
    weight is also used elsewhere, and a rule that changed that would copy it for each use; unless
    it is `followed_alike`, where each use has the same primitive as its only reader.
    """

    def __init__(
        self, primitive: Primitive | None, inputs: tuple[Value, ...], shape: Shape
    ) -> None:
        self.primitive, self.inputs, self.shape = primitive, inputs, shape
        self.readers, self.order, self.later_gain = 0, next(_ORDER), 1.0
        self.shared = self.followed_alike = False

    @property
    def source(self) -> Value:
        """The first input."""
        return self.inputs[0]

    @property
    def changeable(self) -> Primitive | None:
        """The primitive, if a rule may make other weights of its own."""
        return None if self.shared else self.primitive

    @property
    def absorbable(self) -> Primitive | None:
        """The same, if this value has only one reader."""
        return self.changeable if self.readers == 1 else None


Rule: TypeAlias = Callable[[Value], Value | None]


def apply(primitive: Primitive, *inputs: Value) -> Value:
    """A new value."""
    for value in inputs:
        value.readers += 1
    return Value(primitive, inputs, primitive.output_shape(*(value.shape for value in inputs)))


def rewrite(
    graph: Graph,
    shape: Shape,
    rules: Mapping[str, Rule],
    fired: Counter[str],
    outer: Set[int] = frozenset(),
) -> Graph:
    """A flat graph once no rule fits any more, also inside blocks. `fired` counts those used.

    In a block's segment, `outer` has the `shared_weights` of the whole network.
    """
    given, around = graph, outer | shared_weights(graph)

    def inside(block: Primitive, at: Shape) -> Primitive:
        def rewritten(segment: Stages) -> Stages:
            nonlocal at
            start, at = at, chain(segment).output_shape(at)
            return cut(rewrite(Graph.of(segment), start, rules, fired, around), start)

        return block.map_inner(rewritten)

    shapes = given.shapes(shape)
    graph = Graph([Node(inside(each, shapes[inputs[0]]), inputs) for each, inputs in given.nodes])
    while True:
        before = fired.total()
        graph = _sweep(graph, shape, rules, fired, outer)
        if fired.total() == before:
            return graph


def map_branches(graph: Graph, shape: Shape, change: Callable[[Stages, Shape], Stages]) -> Graph:
    """`change` applied to each run of nodes that has no fork and no join in it.

    Each run comes out in one piece, so C can fuse a convolution with the activation after it.
    """
    readers = graph.reader_counts
    runs: dict[int, tuple[list[Primitive], tuple[int, ...]]] = {}  # By their last value.
    for made, (primitive, inputs) in enumerate(graph.nodes, 1):
        run = runs.get(inputs[0]) if readers[inputs[0]] == 1 else None
        if run is None or isinstance(primitive, Join) or isinstance(run[0][0], Join):
            runs[made] = [primitive], inputs
        else:
            run[0].append(primitive)
            runs[made] = runs.pop(inputs[0])
    values = {0: Value(None, (), shape)}
    for made, (stages, inputs) in runs.items():
        read = [values[each] for each in inputs]
        for stage in stages if isinstance(stages[0], Join) else change(stages, read[0].shape):
            read = [apply(stage, *read)]
        values[made] = read[0]
    return _graph_of(values[len(graph.nodes)])


def _sweep(
    graph: Graph, shape: Shape, rules: Mapping[str, Rule], fired: Counter[str], outer: Set[int]
) -> Graph:
    """Offer each value in turn to the rules."""
    readers, values = graph.reader_counts, [Value(None, (), shape)]
    values[0].readers, gains = readers[0], later_gains(graph)
    shared, alike, pool = outer | shared_weights(graph), _followed_alike(graph, outer), Pool()
    for (primitive, inputs), after in zip(graph.nodes, graph.shapes(shape)[1:], strict=True):
        value = Value(primitive, tuple(values[each] for each in inputs), after)
        value.readers, value.later_gain = readers[len(values)], gains[len(values)]
        value.shared, value.followed_alike = has_any(primitive, shared), len(values) in alike
        for name, rule in rules.items():
            if (better := rule(value)) is not None:
                fired[name] += 1
                better.readers += value.readers
                better.later_gain = max(better.later_gain, value.later_gain)
                has_shared = value.shared or any(each.followed_alike for each in value.inputs)
                if better.primitive and has_shared:
                    better.primitive = pool.primitive(better.primitive)
                    better.shared = bool(better.primitive.arrays())
                _release(value)
                value = better
        values.append(value)
    return _graph_of(values[-1])


def _followed_alike(graph: Graph, outer: Set[int]) -> set[int]:
    """The values of each shared layer whose uses are all equal, and have equal only readers."""
    counts, pool, found = graph.reader_counts, Pool(), set[int]()
    readers = {value: step for step, inputs in graph.nodes for value in inputs}
    for parts in sharers(graph):
        keys = set(map(id, parts))
        uses = {made: step for made, (step, _) in enumerate(graph.nodes, 1) if id(step) in keys}
        if len(uses) == len(parts) and all(counts[made] == 1 and made in readers for made in uses):
            pairs = {tuple(map(pool.primitive, (uses[made], readers[made]))) for made in uses}
            if len(pairs) == 1 and not has_any(parts[0], outer):
                found.update(uses)
    return found


def _release(value: Value) -> None:
    """Take back the uses that a replaced value makes, and those of the values that die with it."""
    dead = [value]
    while dead:
        for read in dead.pop().inputs:
            read.readers -= 1
            if not read.readers:
                dead.append(read)


def _graph_of(output: Value) -> Graph:
    """The values that `output` needs, in the order of their making, which keeps few live."""
    needed, waiting = {output}, [output]
    while waiting:
        found = set(waiting.pop().inputs) - needed
        needed |= found
        waiting += found
    ordered = sorted(needed, key=lambda value: value.order)
    numbers = {value: number for number, value in enumerate(ordered)}
    return Graph(
        [
            Node(value.primitive, tuple(numbers[each] for each in value.inputs))
            for value in ordered
            if value.primitive is not None
        ]
    )
