"""A block, and the linear layers after it, as one matrix and one quadratic form."""

import functools
import math
from typing import NamedTuple

import numpy as np

from nplayers.autograd.backend import Shape
from nplayers.runtime import Block, Collapsed, SplitBlock, Stencil, chains
from nplayers.runtime.primitive import Stages

from .. import cost
from ..target import Target
from .banding import Miniature
from .banding_folding import Band, choose_band
from .conditioning import split
from .form import Form, bias_terms
from .probing import dense_matrix, offset

# What is dropped from Q grows by cancellation as rounding does. Ordinary networks stay below this
# factor; beyond it the tolerance is tightened to match, which widens the band.
_USUAL_GROWTH = 4.0


class _Forecast(NamedTuple):
    """The size of Q's entries and its band, as a few of its rows suggest."""

    scale: float
    band: Band


class Collapse:
    """The plan for one collapse, which tells its cost before anything large is allocated.

    With a `front`, `block` is the rest of a split block, and `shape` is what the front gives.
    """

    def __init__(
        self, block: Block, head: Stages, shape: Shape, target: Target, front: Block | None = None
    ) -> None:
        self.block, self.head, self.shape, self.target = block, head, shape, target
        self.front = front
        self.chain = [*block.inner(), *head]
        self.output_shape = chains.shapes(self.chain, shape)[-1]
        self.inputs, self.outputs = math.prod(shape), math.prod(self.output_shape)

    @functools.cached_property
    def form(self) -> Form:
        """Q, not yet built."""
        return Form(self.block, self.shape, self.target)

    @functools.cached_property
    def miniature(self) -> Miniature:
        """The small picture on which Q is built."""
        return Miniature(self.form)

    def accurate(self) -> "Collapse":
        """This plan, or one in its place that loses no accuracy to inputs with a large offset."""
        front, rest, growth = split(self.block, self.shape, self.form.terms, self.target.dtype)
        if front is None and growth <= _USUAL_GROWTH:
            return self
        tolerance = self.target.tolerance * min(1.0, _USUAL_GROWTH / growth)
        shape = self.shape if front is None else front.output_shape(self.shape)
        return Collapse(rest, self.head, shape, self.target._replace(tolerance=tolerance), front)

    def memory(self) -> int:
        """The bytes that building takes. Each part is estimated only if those before it fit."""
        size = self.target.dtype.itemsize
        needed = self.outputs * self.inputs * (8 + 2 * size)
        if needed <= self.target.max_memory:
            small = self.miniature.form
            needed += math.prod(map(len, small.wanted)) * math.prod(small.window) * size
        if needed <= self.target.max_memory:
            needed += 3 * math.prod(self.miniature.stored(self._forecast.band).blocks) * size
        return int(needed)

    def build_seconds(self) -> float:
        """The time that building takes."""
        lines = cost.seconds(self.chain, self.shape, min(self.inputs, self.outputs))
        small = self.miniature.form
        probes = math.prod(map(len, small.probes))
        return 2 * (lines + cost.seconds(small.kept.inner(), small.shape, probes))

    def pays(self) -> bool:
        """Whether the result would run faster than the layers do."""
        batch = self.target.batch_size
        saved = cost.seconds([self.block, *self.head], self.shape, batch)
        saved -= cost.matrix_seconds(self.outputs, self.inputs, batch)
        return (
            saved > 0
            and self.memory() <= self.target.max_memory
            and saved > cost.form_seconds(self._forecast.band.layout, batch)
        )

    def build(self) -> Collapsed | SplitBlock:
        """Build M and Q."""
        form_scale = self._forecast.scale
        stencils = self.miniature.form.stencils(form_scale)
        band = self._band(stencils.reshape(-1, *stencils.shape[3:]), form_scale)
        blocks, repeated = self.miniature.blocks(stencils, band)
        form_bias, constant = bias_terms(self.block, self.shape)

        # The block's biases are divided by the denominator; those of the head are not.
        numerator = dense_matrix(self.chain, self.shape, self.target.device)
        inside = offset([*self.block.inner(), *(each.unbiased() for each in self.head)], self.shape)
        extremes = [0.0] if inside is None else np.abs(inside)
        size = max(numerator.max(), -numerator.min(), np.max(extremes)) or 1.0
        numerator /= size
        make = Collapsed if repeated is None else functools.partial(Stencil, repeated=repeated)
        collapsed = make(
            shape=self.output_shape,
            numerator=numerator.astype(self.target.dtype, copy=False),
            numerator_bias=None if inside is None else inside / size,
            scale=self.block.scale * size,
            form=blocks,
            form_bias=None if form_bias is None else form_bias / form_scale,
            form_scale=form_scale,
            constant=constant,
            tile=band.layout.tile,
            band=band.layout.band,
            bias=offset(self.head, self.block.output_shape(self.shape)),
            dropped=band.dropped,
        )
        return collapsed if self.front is None else SplitBlock(self.front, collapsed)

    @functools.cached_property
    def _forecast(self) -> _Forecast:
        sample = self.miniature.form.sample()
        scale = float(np.abs(sample).max()) or max(self.block.weights, default=0) or 1.0
        return _Forecast(scale, self._band(sample / scale, scale))

    def _band(self, stencils: np.ndarray, scale: float) -> Band:
        tail, periods = self.form.tail / scale, self.miniature.periods
        return choose_band(stencils, tail, self.form.grid, periods, self.target)
