"""A ReSPro block, layer by layer."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import samples

from . import chains, primitive
from .chains import as_stages
from .checks import as_number
from .primitive import Primitive, Stages


@dataclasses.dataclass(frozen=True, eq=False)
class Block(Primitive):
    """y = scale · z / (‖x‖ + Σ weights[l] · ‖z_l‖²), and 0 where the denominator is 0.

    z_l is x after the linear `segments` 0 to l, where ReSPro l stands, and z is x after them all.
    So there is one more segment than there are weights; any may be empty.
    """

    kind = "block"
    segments: Sequence[Stages]
    weights: Sequence[float]
    scale: float

    def __post_init__(self) -> None:
        self._set(
            segments=tuple(map(as_stages, self.segments)),
            weights=tuple(as_number(weight, "a ReSPro's weight") for weight in self.weights),
            scale=as_number(self.scale, "a block's scale"),
        )
        if len(self.segments) != len(self.weights) + 1 or min(self.weights, default=0) < 0:
            raise ValueError("a block needs one weight, not negative, between each two segments")
        for stage in self.inner():
            if not stage.linear:
                raise ValueError(f"a block cannot hold a {stage.kind}, which is not linear")

    def output_shape(self, shape: Shape) -> Shape:
        return chains.shapes(self.inner(), shape)[-1]

    def run(self, x: Array) -> Array:
        z, o = self.fraction(x)
        return samples.scale(z, self.scale * samples.reciprocal(o))

    def fraction(self, x: Array) -> tuple[Array, Array]:
        """The numerator z, and the denominator in float64."""
        o = samples.norms(x)
        for segment, weight in zip(self.segments, self.weights, strict=False):
            x = chains.run(segment, x)
            o += weight * samples.norms(x) ** 2
        return chains.run(self.segments[-1], x), o

    def multiply_adds(self, shape: Shape) -> int:
        return sum(math.prod(each) for each in self.boundaries(shape))

    def boundaries(self, shape: Shape) -> list[Shape]:
        """The shape before each segment, and after the last."""
        found = [shape]
        for segment in self.segments:
            found.append(chains.shapes(segment, found[-1])[-1])
        return found

    def inner(self) -> Stages:
        return [stage for segment in self.segments for stage in segment]

    def map_inner(self, change: Callable[[Stages], Stages]) -> Self:
        return dataclasses.replace(self, segments=[change(each) for each in self.segments])

    def matrices(self, shape: Shape) -> tuple[Any, Any]:
        """The paper's L_M = diag(M, c) and bottom slice of L_T = diag(cQ, 0), in float64.

        Both are sparse, and act on X = (x, ‖x‖). c is 1 / scale.
        """
        from scipy import sparse

        exact = self.map_arrays(primitive.host_float64)
        if any(
            chains.run(segment, np.zeros((1, *before))).any()
            for segment, before in zip(exact.segments, self.boundaries(shape), strict=False)
        ):
            raise ValueError("L_M and L_T describe a block without biases; `fold` takes any block")
        product = chains.matrix([], shape).astype(np.float64)
        form = sparse.csr_matrix(product.shape)
        for segment, weight, before in zip(
            exact.segments, (*self.weights, 0), self.boundaries(shape), strict=False
        ):
            product = chains.matrix(segment, before) @ product
            if weight:
                form = form + weight / self.scale * (product.T @ product)
        l_m = sparse.block_diag([product, np.array([[1 / self.scale]])], "csr")
        return l_m, sparse.block_diag([form, sparse.csr_matrix((1, 1))], "csr")
