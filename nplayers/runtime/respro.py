"""A ReSPro block: layer by layer, or collapsed into one matrix and one quadratic form."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from nplayers.autograd.backend import Array, Shape
from nplayers.kernels import banded, batch_last, dense, engine, layout, samples

from .convolution import AveragePool, Convolution
from .graph import Graph, as_stages, chain
from .primitive import (
    Primitive,
    ShapeError,
    Stages,
    as_number,
    as_shape,
    cached,
    check_array,
    host_float64,
)

# Where a block runs with the batch last. With fewer samples its products are too narrow, with more
# numbers it outgrows the cache, and with more channels the usual kernels' runs are long enough.
_LEAST_BATCH, _SMALL_IMAGE, _SMALL_BATCH, _FEW_CHANNELS = 16, 1 << 14, 1 << 19, 8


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

    @cached
    def chains(self) -> Sequence[Graph]:
        """Each segment as a graph."""
        return tuple(map(chain, self.segments))

    def output_shape(self, shape: Shape) -> Shape:
        return self.boundaries(shape)[-1]

    def run(self, x: Array) -> Array:
        return _divided(*self.fraction(x), self.scale)

    def fraction(self, x: Array) -> tuple[Array, Array]:
        """The numerator z, and the denominator in float64."""
        if _is_small(x) and self.runs_batch_last(x.shape[1:], len(x)):
            calls = batch_last.calls_for(self, x, self._add_layers)
            if samples.in_safe_range(squares := calls.run(x), x.dtype):
                o = np.sqrt(squares[0]) + np.dot(self.weights, squares[1:])
                return calls.image.transpose(3, 2, 0, 1).copy(), o
        o = samples.norms(x)
        for segment, weight in zip(self.chains, self.weights, strict=False):
            x = segment.run(x)
            o += weight * samples.norms(x) ** 2
        return self.chains[-1].run(x), o

    def multiply_adds(self, shape: Shape) -> int:
        return sum(math.prod(each) for each in self.boundaries(shape))

    def alphas(self) -> list[float]:
        """Each ReSPro's α, from weights[l] = 1 / (2 α_l c_l) with c_l = Π α_j / 2 up to l.

        Folding rescales the weights of a block of over 16 ReSPros, after which this does not hold.
        """
        found, inverse_c = [], 1.0
        for weight in self.weights:
            found.append(math.sqrt(inverse_c / weight) if weight and inverse_c else math.inf)
            inverse_c *= 2 / found[-1]
        return found

    def boundaries(self, shape: Shape) -> list[Shape]:
        """The shape before each segment, and after the last."""
        found = [shape]
        for segment in self.chains:
            found.append(segment.output_shape(found[-1]))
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

        exact = self.map_arrays(host_float64)
        if any(
            segment.run(np.zeros((1, *before))).any()
            for segment, before in zip(exact.chains, self.boundaries(shape), strict=False)
        ):
            raise ValueError("L_M and L_T describe a block without biases; `fold` takes any block")
        product = sparse.identity(math.prod(shape), np.float64, "csr")
        form = sparse.csr_matrix(product.shape)
        for segment, weight, before in zip(
            exact.chains, (*self.weights, 0), self.boundaries(shape), strict=False
        ):
            product = segment.matrix(before) @ product
            if weight:
                form = form + weight / self.scale * (product.T @ product)
        l_m = sparse.block_diag([product, np.array([[1 / self.scale]])], "csr")
        return l_m, sparse.block_diag([form, sparse.csr_matrix((1, 1))], "csr")

    def runs_batch_last(self, shape: Shape, count: int) -> bool:
        """Whether NumPy takes `count` samples through `kernels.batch_last`."""
        if count < _LEAST_BATCH or len(shape) != 3:
            return False
        if shape not in self._suited:
            fits = all(itertools.starmap(_has_batch_last, self.placed_inner(shape)))
            self._suited[shape] = fits and self.live(shape) <= _SMALL_IMAGE
        return self._suited[shape]

    @cached
    def _suited(self) -> dict[Shape, bool]:
        return {}

    def _add_layers(self, calls: batch_last.Calls) -> None:
        starts = self.boundaries(calls.source.shape[1:])
        for term, segment in enumerate(self.chains):
            for stage, before in segment.placed_inner(starts[term]):
                if isinstance(stage, Convolution):
                    calls.convolve(stage.weight, stage.bias, stage.axes(before))
                elif isinstance(stage, AveragePool):
                    calls.average(stage.axes(before))
            if term < len(self.weights):
                calls.sum_squares()


@dataclasses.dataclass(frozen=True, eq=False)
class Collapsed(Primitive):
    """y = scale · (M x + m) / o + bias, with o = ‖x‖ + form_scale · (xᵀQx + q·x) + constant.

    x and y are flattened samples, and y then takes `shape`. M is `numerator`, m `numerator_bias`,
    and q `form_bias`. Q is `form`, in the layout of `kernels.banded` with the given `tile` and
    `band`. The first term is 0 where o is 0. The two scales keep the arrays within float32's range.
    `dropped` bounds the largest absolute row sum left out of Q, as a fraction of Q's own.
    """

    kind = "collapsed"
    shape: Shape
    numerator: Array
    scale: float
    form: Array
    form_scale: float
    tile: Shape
    band: Shape
    numerator_bias: Array | None = None
    form_bias: Array | None = None
    constant: float = 0.0
    bias: Array | None = None
    dropped: float = 0.0

    def __post_init__(self) -> None:
        self._set(
            shape=as_shape(self.shape, "shape"),
            tile=as_shape(self.tile, "tile"),
            band=as_shape(self.band, "band", 0),
        )
        for name in ("scale", "form_scale", "constant", "dropped"):
            self._set(**{name: as_number(getattr(self, name), name)})
        if not len(self.tile) == len(self.band) == 2:
            raise ValueError(f"tile {self.tile} and band {self.band} must each be two numbers")
        outputs = math.prod(self.shape)
        check_array(self.numerator, "numerator", (outputs, None))
        check_array(self.form, "form", (None,) * 4)
        check_array(self.numerator_bias, "numerator_bias", [outputs], optional=True)
        check_array(self.form_bias, "form_bias", self.numerator.shape[1:], optional=True)
        check_array(self.bias, "bias", [outputs], optional=True)

    def layout(self, shape: Shape) -> banded.Layout:
        """How `form` covers a sample."""
        return banded.Layout(banded.grid(shape), self.tile, self.band)

    @property
    def middle(self) -> Shape:
        """The place in `form` of the block that serves the tiles without one of their own."""
        return 0, 0

    def covers(self, layout: banded.Layout) -> bool:
        """Whether `form` has the blocks for a layout."""
        return bool(layout.blocks == self.form.shape)

    def output_shape(self, shape: Shape) -> Shape:
        if math.prod(shape) != self.numerator.shape[1] or not self.covers(self.layout(shape)):
            raise ShapeError(self.kind, shape, "the shape that it was folded for")
        return self.shape

    def run(self, x: Array, start: Array | None = None) -> Array:
        """With a `start`, that stands in the denominator in place of ‖x‖."""
        flat = layout.reshape(x, self.numerator.shape[1:])
        norms, form = self._norms_and_form(flat.reshape(x.shape))
        if self.form_bias is not None:
            form += dense.matmul(flat, self.form_bias[:, None])[:, 0]
        o = (norms if start is None else start) + self.form_scale * form + self.constant
        z = dense.linear(flat, self.numerator.T, self.numerator_bias)
        y = _divided(z, o, self.scale)
        if self.bias is not None:
            y += self.bias
        return y.reshape(len(x), *self.shape)

    def _norms_and_form(self, x: Array) -> tuple[Array, Array]:
        """‖x‖ and xᵀQx for each sample."""
        if self.kind == Collapsed.kind and _is_small(x) and banded.is_one_task(self.form, len(x)):
            sums = batch_last.calls_for(self, x, self._add_form).run(x)
            if samples.in_safe_range(sums[0], x.dtype):
                return np.sqrt(sums[0]), sums[1]
        form = banded.quadratic(x, self.form, self.layout(x.shape[1:]), self.middle)
        return samples.norms(x), form

    def _add_form(self, calls: batch_last.Calls) -> None:
        calls.sum_form(self.form, self.layout(calls.source.shape[1:]))

    def multiply_adds(self, shape: Shape) -> int:
        return (
            int(self.numerator.size) + math.prod(self.layout(shape).blocks) + 2 * math.prod(shape)
        )

    def remark(self) -> str:
        return (
            f"collapsed: Q has tile {self.tile} and band {self.band};"
            f" dropped at most {self.dropped:.2g} of its largest row sum"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Stencil(Collapsed):
    """A `Collapsed` whose Q is stored once for all the tiles away from the border.

    `repeated` is the place of their block in `form`, across and down. The blocks before and after
    it are the border's own.
    """

    kind, version = "stencil", 2
    repeated: Shape = (0, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(repeated=as_shape(self.repeated, "repeated", 0))
        stored = self.form.shape[:2]
        if len(self.repeated) != 2 or any(map(operator.ge, self.repeated, stored)):
            raise ValueError(f"repeated {self.repeated} is not a place among {stored} blocks")

    @property
    def middle(self) -> Shape:
        return self.repeated

    def covers(self, layout: banded.Layout) -> bool:
        tiles, stored = layout.blocks, self.form.shape
        return tiles[2:] == stored[2:] and all(map(operator.ge, tiles, stored))

    def workspace(self, shape: Shape) -> int:
        # The file's size does not bound the windows, as it does where each has its own block.
        across, down, _, window = self.layout(shape).blocks
        return max(across * down * window, super().workspace(shape))


@dataclasses.dataclass(frozen=True, eq=False)
class SplitBlock(Primitive):
    """A block whose `front` runs layer by layer, and whose `rest` is collapsed.

    The rest takes the front's numerator as its x, and the front's denominator in place of ‖x‖.
    So a large offset is gone before anything is squared. The front's `scale` is not used.
    """

    kind, version = "split_block", 2
    front: Block
    rest: Collapsed

    def __post_init__(self) -> None:
        if not (isinstance(self.front, Block) and isinstance(self.rest, Collapsed)):
            raise TypeError("a split block's front must be a block, and its rest collapsed")

    def output_shape(self, shape: Shape) -> Shape:
        return self.rest.output_shape(self.front.output_shape(shape))

    def run(self, x: Array) -> Array:
        return self.rest.run(*self.front.fraction(x))

    def inner(self) -> Stages:
        return self.front, self.rest

    def map_inner(self, change: Callable[[Stages], Stages]) -> Self:
        parts: Sequence[Any] = change(self.inner())
        return type(self)(*parts)


def _divided(z: Array, o: Array, scale: float) -> Array:
    """scale · z / o for each sample, and 0 where o is 0."""
    if type(z) is np.ndarray and 0 < z.size <= _SMALL_IMAGE and o.all():  # In fewer calls.
        return (z.T * (scale / o)).T.astype(z.dtype)
    return samples.scale(z, scale * samples.reciprocal(o))


def _is_small(x: Array) -> bool:
    """Whether a batch is of images, for NumPy's kernels, and small."""
    is_images = type(x) is np.ndarray and x.ndim == 4
    return is_images and 0 < x.size <= _SMALL_BATCH and engine.library() is None


def _has_batch_last(stage: Primitive, shape: Shape) -> bool:
    if isinstance(stage, Convolution):
        is_plain = stage.groups == max(stage.dilation) == 1
        return is_plain and min(stage.weight.shape[:2]) <= _FEW_CHANNELS
    return isinstance(stage, AveragePool) and all(axis.is_tiled for axis in stage.axes(shape))
