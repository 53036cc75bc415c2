"""What a chain of primitives does, from what each of them does."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape

from .primitive import Field, Join, Place, Primitive, Stages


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


def run(stages: Stages, x: Array) -> Array:
    """Run a chain on a batch."""
    for stage in stages:
        x = stage.run(x)
    return x


def shapes(stages: Stages, shape: Shape) -> list[Shape]:
    """The shape before each stage, and after the last."""
    found = [shape]
    for stage in stages:
        found.append(stage.output_shape(found[-1]))
    return found


def placed(stages: Stages, shape: Shape) -> list[Place]:
    """Each stage with the shape of its input."""
    return list(zip(stages, shapes(stages, shape), strict=False))


def walk(stages: Stages, shape: Shape) -> Iterator[Place]:
    """As `placed`, and also the primitives inside the stages. A graph answers for its joins."""
    waiting = placed(stages, shape)[::-1]
    while waiting:
        yield (place := waiting.pop())
        waiting += place[0].placed_inner(place[1])[::-1]


def live(stages: Stages, shape: Shape) -> int:
    """The most numbers that a chain's values hold, for each sample, apart from a stage's input."""
    return max((stage.live(before) for stage, before in placed(stages, shape)), default=0)


def multiply_adds(stages: Stages, shape: Shape) -> int:
    """The arithmetic of a chain for one sample."""
    return sum(stage.multiply_adds(before) for stage, before in walk(stages, shape))


def transpose(places: Sequence[Place], g: Array) -> Array:
    """The transpose of a `placed` linear chain, applied to a batch of outputs."""
    for stage, before in reversed(places):
        g = stage.transpose(g, before)
    return g


def matrix(stages: Stages, shape: Shape) -> Any:
    """The sparse matrix of a linear chain."""
    from scipy import sparse

    product = sparse.identity(math.prod(shape), np.float32, "csr")
    for stage, before in placed(stages, shape):
        product = stage.matrix(before) @ product
    return sparse.csr_matrix(product)


def norm(stages: Stages, shape: Shape) -> float:
    """An upper bound on a linear chain's largest singular value."""
    return math.prod(stage.norm(before) for stage, before in placed(stages, shape))


def field(stages: Stages, shape: Shape, axis: int) -> Field | None:
    """The receptive field of a chain."""
    whole = Field()
    for stage, before in placed(stages, shape):
        if (own := stage.field(before, axis)) is None:
            return None
        whole = whole.then(own)
    return whole
