"""A block, and the linear layers after it, as one matrix and one quadratic form.

The terms of xᵀQx + q·x + constant cancel where the layers remove most of an input: a BatchNorm its
mean, or a filter that sums to 0 its level. Errors in Q then grow by the ratio of the terms to their
sum, which is the square of what the layers themselves lose. So the inputs that cancel most are
searched for, and what removes them is left in front of the form. No samples are needed.
"""

import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nplayers.artifact.precision import is_large
from nplayers.autograd.backend import Array, Shape
from nplayers.runtime import Block, Collapsed, Primitive, ScaleShift, SplitBlock, Stencil
from nplayers.runtime.graph import chain
from nplayers.runtime.primitive import Stages

from .. import cost
from ..cost import Machine, Target
from .banding import Band, Miniature, choose_band
from .form import Form, bias_terms, dense_matrix, leading, offset, operator

# The relative error that rounding may cause on the worst input. Less would split ordinary networks.
_MOST_ERROR = 5e-5
# An offset beside which ‖x‖ no longer counts in the denominator.
_FAR = 1e9
# With more channels than this, only an offset that they share is tried, to keep the search cheap.
_MOST_CHANNELS = 32
# Steps towards the input that cancels the biases. A large offset is gone within the first few.
_SEARCH_STEPS = 32

# What is dropped from Q grows by cancellation as rounding does. Ordinary networks stay below this
# factor; beyond it the tolerance is tightened to match, which widens the band.
_USUAL_GROWTH = 4.0
# A Q of up to this many numbers is too small to be worth another layout for each machine.
_TINY_FORM = 1 << 12


class Split(NamedTuple):
    """The `front` that stays as layers, if any, the `rest`, and the growth of errors in its Q."""

    front: Block | None
    rest: Block
    growth: float


def split(block: Block, shape: Shape, terms: int, dtype: Any) -> Split:
    """The shortest front after which the form is accurate. Only the first `terms` terms count."""
    limit = _MOST_ERROR / float(np.finfo(dtype).eps)
    if not terms:
        return Split(None, block, 1.0)
    with np.errstate(all="ignore"):  # The search may leave float64's range, and then finds nothing.
        for front, rest in _candidates(block, shape, terms, limit):
            start = shape if front is None else front.output_shape(shape)
            passed = 0 if front is None else len(front.weights)
            if (growth := _growth(leading(rest, terms - passed), start)) <= limit:
                break
    return Split(front, rest, growth)


def _candidates(
    block: Block, shape: Shape, terms: int, limit: float
) -> Iterator[tuple[Block | None, Block]]:
    """Ways to split, cheapest first. The last leaves a multiple of ‖z‖², which cannot cancel."""
    first = block.segments[0]
    # The terms of M x + m cancel too, so a large bias is kept out even where Q could bear it.
    large = _through_large_bias(block, shape)
    if large is None:
        yield None, block
    if first and isinstance(first[0], ScaleShift) and (large is None or is_large(first[0].bias)):
        yield _cut(block, 0, 1)
    if (center := _center(large or leading(block, terms), shape, limit)) is not None:
        ones = np.ones_like(center)
        segments = [(ScaleShift(ones, center), *first), *block.segments[1:]]
        front = Block([[ScaleShift(ones, -center)]], [], 1.0)
        yield front, Block(segments, block.weights, block.scale)
    if large is not None:
        yield None, block
    for term in range(terms):
        for place in range(bool(block.segments[term]), len(block.segments[term]) + 1):
            yield _cut(block, term, place)


def _through_large_bias(block: Block, shape: Shape) -> Block | None:
    """A block whose one term is ‖z‖² after the first segment with a large bias, if there is one."""
    stages: list[Primitive] = []
    for segment, before in zip(block.segments, block.boundaries(shape), strict=False):
        stages += segment
        if is_large(offset(segment, before)):
            return Block([stages, ()], [1.0], 1.0)
    return None


def _cut(block: Block, term: int, place: int) -> tuple[Block, Block]:
    """The block before and after `place` in one of its segments."""
    segments, weights = block.segments, block.weights
    front = Block([*segments[:term], segments[term][:place]], weights[:term], 1.0)
    rest = Block([segments[term][place:], *segments[term + 1 :]], weights[term:], block.scale)
    return front, rest


def _growth(block: Block, shape: Shape) -> float:
    """The largest ratio of the denominator's terms to their sum, over inputs with an offset."""
    levels = _FAR * np.concatenate([np.ones((1, *shape)), _channel_levels(shape)])
    ratios = [1.0, *_uncancelled(block, levels) / block.unbiased().fraction(levels)[1]]
    linear, constant = bias_terms(block, shape)
    if linear is not None and linear.any():
        for x in _descent(block, shape, linear):
            ratios.append(constant / block.fraction(x)[1][0])
            if np.linalg.norm(x) > constant:  # ‖x‖ only grows, and holds later ratios below 1.
                break
    return float(np.nanmax(ratios))


def _channel_levels(shape: Shape) -> Array:
    """For each channel, a sample that is 1 there and 0 elsewhere; none if there are too many."""
    if not shape or shape[0] > _MOST_CHANNELS:
        return np.zeros((0, *shape))
    return np.eye(shape[0]).repeat(math.prod(shape[1:]), axis=1).reshape(-1, *shape)


def _uncancelled(block: Block, inputs: Array) -> Array:
    """About Σ Q_ii x_i² for each input: its form once random factors have undone any cancelling."""
    rng, bare = np.random.default_rng(0), block.unbiased()
    draws = [inputs * rng.standard_normal(inputs.shape) for _ in range(2)]
    norms = (np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in draws)
    return np.mean([bare.fraction(x)[1] - n for x, n in zip(draws, norms, strict=True)], axis=0)


def _descent(block: Block, shape: Shape, linear: Array) -> Iterator[Array]:
    """Conjugate gradients from 0 towards the minimum of xᵀQx + q·x: each step's x, as a batch."""
    apply = operator(block, shape)
    direction = residual = -linear.reshape(1, *shape) / 2
    x, squares = np.zeros_like(residual), np.vdot(residual, residual)
    for _ in range(min(_SEARCH_STEPS, 2 * x.size)):
        response = apply(direction)
        step = squares / np.vdot(direction, response)
        if not 0 < step < math.inf:
            return
        x, residual = x + step * direction, residual - step * response
        previous, squares = squares, np.vdot(residual, residual)
        direction = residual + squares / previous * direction
        yield x


def _center(block: Block, shape: Shape, limit: float) -> Array | None:
    """The level of each channel at which the form is least.

    None if the form is blind to some mix of levels, since the data's own may then be anywhere.
    """
    levels, (linear, _) = _channel_levels(shape), bias_terms(block, shape)
    if linear is None or not len(levels):
        return None
    flat = levels.reshape(len(levels), -1)
    sizes = np.sqrt(_uncancelled(block, _FAR * levels)) / _FAR
    gram = flat @ operator(block, shape)(levels).reshape(flat.shape).T / np.outer(sizes, sizes)
    if not np.isfinite(gram).all() or np.linalg.eigvalsh(gram)[0] < 1 / limit:
        return None
    center = np.linalg.solve(gram, -flat @ linear / (2 * sizes)) / sizes
    return center.astype(np.float32).astype(np.float64)  # What the program will subtract, exactly.


class Collapse:
    """One collapse, which tells its cost before anything large is allocated.

    With a `front`, `block` is the rest of a split block, and `shape` is what the front gives.
    """

    def __init__(
        self, block: Block, head: Stages, shape: Shape, target: Target, front: Block | None = None
    ) -> None:
        self.block, self.head, self.shape, self.target = block, head, shape, target
        self.front, self._built = front, dict[Hashable, Collapsed | SplitBlock]()
        self._forecasts, self._bands = dict[Machine, Band](), dict[Machine, Band]()
        self.layers = [*block.inner(), *head]
        self.output_shape = chain(self.layers).output_shape(shape)
        self.inputs, self.outputs = math.prod(shape), math.prod(self.output_shape)

    @functools.cached_property
    def form(self) -> Form:
        """Q, not yet built."""
        return Form(self.block, self.shape, self.target)

    @functools.cached_property
    def miniature(self) -> Miniature:
        """The small image on which Q is built."""
        return Miniature(self.form)

    @functools.cached_property
    def accurate(self) -> "Collapse":
        """This, or one in its place that loses no accuracy to inputs with a large offset."""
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
            needed += 3 * math.prod(self.miniature.stored(self._forecast(cost.NUMPY)).blocks) * size
        return int(needed)

    def build_seconds(self) -> float:
        """The time that building takes, which is spent once for all machines."""
        if self._built:
            return 0.0
        lines = cost.seconds(self.layers, self.shape, min(self.inputs, self.outputs))
        small = self.miniature.form
        probes = math.prod(map(len, small.probes))
        return 2 * (lines + cost.seconds(small.kept.inner(), small.shape, probes))

    def gain(self, machine: Machine) -> float:
        """The layers' cost over that of M and Q; or of M alone, if that is too large already."""
        batch = self.target.batch_size
        layers = machine.layers([self.block, *self.head], self.shape, batch)
        collapsed = machine.matrix(self.outputs, self.inputs, batch)
        if collapsed < layers and self.memory() <= self.target.max_memory:
            band = self._forecast(machine)
            collapsed += machine.form(band.layout, band.stored, batch)
        return layers / collapsed

    def build(self, machine: Machine) -> Collapsed | SplitBlock:
        """M and Q, with Q laid out for a machine. All of its layouts share M."""
        band = self._band(cost.NUMPY)
        if machine.shares_blocks and math.prod(band.layout.blocks) > _TINY_FORM:
            band = self._band(machine)
            blocks = self.miniature.shared_blocks(self._stencils, band, self.target.tolerance)
        elif (band.layout, False) in self._built:
            return self._built[band.layout, False]
        else:
            machine, blocks = cost.NUMPY, self.miniature.blocks(self._stencils, band)
        fields = {"tile": band.layout.tile, "band": band.layout.band, **self._common}
        fields |= {"form": blocks.form, "dropped": blocks.dropped}
        repeated = blocks.repeated
        made = Collapsed(**fields) if repeated is None else Stencil(**fields, repeated=repeated)
        whole = made if self.front is None else SplitBlock(self.front, made)
        is_shared = machine.shares_blocks and repeated is not None
        return self._built.setdefault((band.layout, is_shared), whole)

    @functools.cached_property
    def _common(self) -> dict[str, Any]:
        """The fields of a `Collapsed` that do not depend on Q's layout."""
        form_scale = self._sample[0]
        form_bias, constant = bias_terms(self.block, self.shape)
        # The block's biases are divided by the denominator; those of the head are not.
        numerator = dense_matrix(self.layers, self.shape, self.target.device)
        inside = offset([*self.block.inner(), *(each.unbiased() for each in self.head)], self.shape)
        extremes = [0.0] if inside is None else np.abs(inside)
        size = max(numerator.max(), -numerator.min(), np.max(extremes)) or 1.0
        numerator /= size
        return {
            "shape": self.output_shape,
            "numerator": numerator.astype(self.target.dtype, copy=False),
            "numerator_bias": None if inside is None else inside / size,
            "scale": self.block.scale * size,
            "form_bias": None if form_bias is None else form_bias / form_scale,
            "form_scale": form_scale,
            "constant": constant,
            "bias": offset(self.head, self.block.output_shape(self.shape)),
        }

    @functools.cached_property
    def _sample(self) -> tuple[float, Array]:
        """The size of Q's entries, and a few of its rows over that."""
        sample = self.miniature.form.sample()
        scale = float(np.abs(sample).max()) or max(self.block.weights, default=0) or 1.0
        return scale, sample / scale

    @functools.cached_property
    def _stencils(self) -> Array:
        return self.miniature.form.stencils(self._sample[0])

    def _forecast(self, machine: Machine) -> Band:
        return self._chosen(self._forecasts, self._sample[1], machine)

    def _band(self, machine: Machine) -> Band:
        stencils = self._stencils.reshape(-1, *self._stencils.shape[3:])
        return self._chosen(self._bands, stencils, machine)

    def _chosen(self, known: dict[Machine, Band], stencils: Array, machine: Machine) -> Band:
        # A GPU takes NumPy's layout, so that a file holds only one large Q.
        machine = machine if machine.shares_blocks else cost.NUMPY
        if machine not in known:
            tail = self.form.tail / self._sample[0]
            known[machine] = choose_band(stencils, tail, self.miniature, self.target, machine)
        return known[machine]
