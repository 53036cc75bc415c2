"""A flat graph as a chain of stages, which is how programs keep it and files hold it."""

from collections.abc import Iterator

from nplayers.autograd.backend import Shape

from .graph import Graph, Node
from .joins import Add
from .primitive import Join, Primitive
from .skip import Skip

# Skips within skips are walked by recursion, so those deeper than this stay a flat graph.
_DEEPEST_SKIP = 24


def cut(graph: Graph, shape: Shape, depth: int = 0) -> list[Primitive]:
    """`graph`, cut wherever only one value is live: into plain primitives, skips and graphs."""
    shapes, stages = graph.shapes(shape), list[Primitive]()
    for start, stop in _spans(graph):
        *body, last = nodes = [
            Node(primitive, tuple(value - start for value in inputs))
            for primitive, inputs in graph.nodes[start:stop]
        ]
        if not body and not isinstance(last.primitive, Join):
            stages.append(last.primitive)
        elif (
            isinstance(last.primitive, Add)
            and sorted(last.inputs) == [0, len(body)]
            and shapes[start] == shapes[stop - 1]
            and depth < _DEEPEST_SKIP
        ):
            stages.append(Skip(cut(Graph(body), shapes[start], depth + 1)))
        else:
            stages.append(Graph(nodes))
    return stages


def _spans(graph: Graph) -> Iterator[tuple[int, int]]:
    """The runs of nodes after which nothing is live but the run's own output."""
    start, live = 0, 1
    for stop, dead in enumerate(graph.last_uses, 1):
        live += 1 - len(dead)
        if live == 1:
            yield start, stop
            start = stop
