"""What a chain of primitives does, from what each of them does."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape

from .primitive import Field, Primitive, Stages


def as_stages(values: Any) -> Stages:
    """`values` as a tuple of primitives."""
    if not isinstance(values, list | tuple):
        raise TypeError(f"stages must be a list of primitives, not {type(values).__name__}")
    for value in (stages := tuple(values)):
        if not isinstance(value, Primitive):
            raise TypeError(f"a stage must be a primitive, not {type(value).__name__}")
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


def placed(stages: Stages, shape: Shape) -> list[tuple[Primitive, Shape]]:
    """Each stage with the shape of its input."""
    return list(zip(stages, shapes(stages, shape), strict=False))


def walk(stages: Stages, shape: Shape) -> Iterator[tuple[Primitive, Shape]]:
    """As `placed`, and also the primitives inside the stages."""
    for stage, before in placed(stages, shape):
        yield stage, before
        yield from walk(stage.inner(), before)


def multiply_adds(stages: Stages, shape: Shape) -> int:
    """The arithmetic of a chain for one sample."""
    return sum(stage.multiply_adds(before) for stage, before in walk(stages, shape))


def transpose(places: Sequence[tuple[Primitive, Shape]], g: Array) -> Array:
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
    step, low, high = Field()
    for stage, before in placed(stages, shape):
        if (own := stage.field(before, axis)) is None:
            return None
        step, low, high = step * own.step, low + step * own.low, high + step * own.high
    return Field(step, low, high)
