"""A table whose rows the input names, and samples that suit a network which has one."""

import dataclasses
import math

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module, to_device
from nplayers.kernels.embedding import MOST_ROWS, checked_indices

from .graph import Graph
from .primitive import Primitive, check_array


@dataclasses.dataclass(frozen=True, eq=False)
class Embedding(Primitive):
    """In place of each number, the row of `weight` that has it as its index, along a new last axis.

    Any number that is no row's index raises IndexError.
    """

    kind, version = "embedding", 3
    weight: Array

    def __post_init__(self) -> None:
        check_array(self.weight, "weight", (None, None))
        if len(self.weight) > MOST_ROWS:
            raise ValueError(f"an embedding has at most {MOST_ROWS:,} rows")

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape, self.weight.shape[1])

    def run(self, x: Array) -> Array:
        rows = self.weight.take(checked_indices(x, len(self.weight)), axis=0)
        return rows.reshape(*x.shape, self.weight.shape[1]).astype(x.dtype, copy=False)

    def multiply_adds(self, shape: Shape) -> int:
        return math.prod(self.output_shape(shape))


def lookups(graph: Graph) -> list[tuple[int, int]]:
    """For each embedding in a flat graph, the value that holds its indices, and its rows."""
    layers = ((each, inputs[0]) for step, inputs in graph.nodes for each in (step, *step.inner()))
    return [(value, len(each.weight)) for each, value in layers if isinstance(each, Embedding)]


def as_indices(noise: Array, graph: Graph) -> Array | None:
    """Random samples as they are, or if a flat graph has embeddings, indices that it accepts.

    None if it accepts none of those tried: it may add to its input before it looks that up.
    """
    if not (tables := lookups(graph)):
        return noise
    fewest, rng = min(rows for _, rows in tables), np.random.default_rng(0)
    weights = (a for stage, _ in graph.walk(noise.shape[1:]) for a in stage.arrays())
    device = "cpu" if array_module(next(weights)) is np else "cuda"
    for low, high in (0, fewest), (1, max(fewest, 2)), (0, 2), (1, 2):
        x = rng.integers(low, high, noise.shape).astype(noise.dtype)
        try:
            with np.errstate(all="ignore"):
                graph.run(to_device(x, device))
        except IndexError:
            continue
        return x
    return None
