"""The residual connection."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import pointwise

from . import chains
from .chains import as_stages
from .primitive import Field, Primitive, ShapeError, Stages


@dataclasses.dataclass(frozen=True, eq=False)
class Skip(Primitive):
    """x plus what `stages` make of it. It is linear if they all are."""

    kind = "skip"
    stages: Stages

    def __post_init__(self) -> None:
        self._set(stages=as_stages(self.stages))

    @property
    def linear(self) -> bool:
        return all(stage.linear for stage in self.stages)

    def output_shape(self, shape: Shape) -> Shape:
        return check_kept(self.kind, shape, chains.shapes(self.stages, shape)[-1])

    def run(self, x: Array) -> Array:
        return pointwise.add(chains.run(self.stages, x), x)

    def live(self, shape: Shape) -> int:
        return math.prod(shape) + chains.live(self.stages, shape)

    def inner(self) -> Stages:
        return self.stages

    def map_inner(self, change: Callable[[Stages], Stages]) -> Self:
        return dataclasses.replace(self, stages=change(self.stages))

    def transpose(self, g: Array, shape: Shape) -> Array:
        return pointwise.add(chains.transpose(chains.placed(self.stages, shape), g), g)

    def matrix(self, shape: Shape) -> Any:
        return chains.matrix(self.stages, shape) + chains.matrix([], shape)

    def norm(self, shape: Shape) -> float:
        return 1 + chains.norm(self.stages, shape)

    def field(self, shape: Shape, axis: int) -> Field | None:
        branch = chains.field(self.stages, shape, axis)
        return branch and branch.beside(Field())


def check_kept(who: str, before: Shape, after: Shape) -> Shape:
    """`before`, if a residual's branch kept that shape."""
    if after != before:
        raise ShapeError(who, before, f"its layers to keep that shape; they give {after} a sample")
    return before
