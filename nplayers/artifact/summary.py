"""A program's stages as a table."""

from collections.abc import Iterator, Sequence

from nplayers.autograd.backend import Shape
from nplayers.reports import plain_table
from nplayers.runtime import chains
from nplayers.runtime.graph import Graph
from nplayers.runtime.primitive import Join, Place, Stages


def stage_table(stages: Stages, shape: Shape) -> str:
    """Each primitive's output, size and arithmetic. Those inside another are indented."""
    heading = "stage", "output", "bytes", "multiply-adds"
    return plain_table([heading, *_rows(chains.placed(stages, shape))])


def _rows(places: Sequence[Place], indent: str = "") -> Iterator[tuple[str, ...]]:
    for stage, before in places:
        size = sum(array.nbytes for array in stage.arrays())
        cost = stage.multiply_adds(before)
        yield indent + stage.kind, str(stage.output_shape(before)), f"{size:,}", f"{cost:,}"
        if isinstance(stage, Graph):
            yield from _node_rows(stage, before, indent + "  ")
        else:
            yield from _rows(stage.placed_inner(before), indent + "  ")


def _node_rows(graph: Graph, shape: Shape, indent: str) -> Iterator[tuple[str, ...]]:
    """Each node as `value = kind(inputs)`. The joins' cost stands in the graph's own row."""
    shapes = graph.shapes(shape)
    for value, (primitive, inputs) in enumerate(graph.nodes, 1):
        rows: list[tuple[str, ...]] = [("", str(shapes[value]), "", "")]
        if not isinstance(primitive, Join):
            rows = list(_rows([(primitive, shapes[inputs[0]])], indent))
        yield f"{indent}{value} = {primitive.kind}({', '.join(map(str, inputs))})", *rows[0][1:]
        yield from rows[1:]
