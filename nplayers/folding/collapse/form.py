"""The quadratic form of a block: Q = Σ w_l P_lᵀ P_l, with P_l the layers before ReSPro l."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module, to_device, to_host
from nplayers.kernels import banded, pointwise
from nplayers.kernels.threads import TILE_BYTES, map_tiles, tiles
from nplayers.progress import progress_bar
from nplayers.runtime import Block, Graph
from nplayers.runtime.graph import chain
from nplayers.runtime.primitive import Stages

from ..cost import Target

# The fraction of the tolerance that deep terms may use up. More would build Q sooner, and leave
# less for narrowing its band.
_TAIL_FRACTION = 0.1
# Rows of Q that are computed beforehand, to foresee its size and its band.
_SAMPLE_ROWS = 6
# Weights beyond this factor from 1 would take float32 products out of range.
_FLOAT32_SPAN = 1e20

Operator: TypeAlias = Callable[[Array], Array]


def _unbiased(stages: Stages, dtype: Any, device: str) -> Graph:
    """A linear chain without its biases, in a type and on a device."""
    bare = chain([stage.unbiased() for stage in stages])
    return bare.map_arrays(lambda array: to_device(array.astype(dtype), device))


def _for_probes(
    work: Callable[[slice], None], count: int, probe_bytes: int, device: str, title: str
) -> None:
    """Call `work` on slices of `count` probes, in parallel. A long wait gets a progress bar."""
    like = to_device(np.empty(0), device)
    with progress_bar(title, "probes", count) as advance:

        def counted(part: slice) -> None:
            work(part)
            advance(part.stop - part.start)

        # A tile passes through many layers, so that a large one costs the cache little.
        map_tiles(counted, tiles(count, probe_bytes, like, 8 * TILE_BYTES), like)


def dense_matrix(stages: Stages, shape: Shape, device: str) -> Array:
    """A linear chain's matrix in float64, by rows or by columns, whichever are fewer."""
    bare = _unbiased(stages, np.float64, device)
    shapes = bare.shapes(shape)
    matrix = np.empty((math.prod(shapes[-1]), math.prod(shape)))
    by_rows = matrix.shape[0] <= matrix.shape[1]
    lines = matrix if by_rows else matrix.T

    def work(part: slice) -> None:
        units = to_device(np.eye(part.stop - part.start, len(lines), part.start), device)
        if by_rows:
            found = bare.transpose(units.reshape(-1, *shapes[-1]), shape)
        else:
            found = bare.run(units.reshape(-1, *shape))
        lines[part] = to_host(found).reshape(len(units), -1)

    _for_probes(work, len(lines), 32 * max(map(math.prod, shapes)), device, "building M")
    return matrix


def offset(stages: Stages, shape: Shape) -> Array | None:
    """What a linear chain makes of 0, flattened; None if that is 0."""
    found = chain(stages).run(np.zeros((1, *shape))).reshape(-1)
    return found if found.any() else None


class Form:
    """Q as an operator, without the deep terms that provably do not matter.

    A *stencil* holds rows of Q on the grid of `kernels.banded`: for a point, its couplings
    (2·reach[0] + 1, depth, 2·reach[1] + 1) to the points around it.

    Attributes:
        terms: How many of the ReSPros are kept.
        tail: A bound on the largest absolute row sum of the others' terms.
        reach: The most rows and columns by which two coupled points can lie apart.
        wanted: The rows, levels of depth and columns whose stencils are built; by default all.
    """

    def __init__(
        self, block: Block, shape: Shape, target: Target, wanted: Sequence[Array] = ()
    ) -> None:
        self.block, self.shape, self.target = block, shape, target
        self.grid = banded.grid(shape)
        rows, columns = wanted or map(np.arange, self.grid[::2])
        self.wanted = rows, np.arange(self.grid[1]), columns
        self.boundaries = block.boundaries(shape)
        self.terms, self.tail = self._truncate()
        self.reach = self._reach(self.kept)
        self.window = (2 * self.reach[0] + 1, self.grid[1], 2 * self.reach[1] + 1)

    @property
    def kept(self) -> Block:
        """The block as far as its last kept term."""
        return leading(self.block, self.terms)

    @property
    def probes(self) -> list[Array]:
        """The rows, levels and columns of the probes.

        Impulses a window apart cannot meet, and so share one.
        """
        return list(map(np.unique, map(np.mod, self.wanted, self.window)))

    def sample(self) -> Array:
        """The stencils of a few points near the middle, in float64."""
        points = self._middle()
        found = self._respond(operator(self.kept, self.shape), self._impulses(points), "cpu")
        return np.stack([found[i, row, column] for i, (row, _, column) in enumerate(points)])

    def stencils(self, scale: float) -> Array:
        """The stencils of Q / scale for the wanted points, as (rows, depth, columns, *window)."""
        dtype, device = self.target.dtype, self.target.device
        weights = np.array(self.block.weights[: self.terms]) / scale
        in_range = ((weights > 1 / _FLOAT32_SPAN) & (weights < _FLOAT32_SPAN)).all()
        precision = np.dtype(dtype if in_range else np.float64)
        apply = operator(self.kept, self.shape, precision, scale, device)
        found = np.empty((*map(len, self.wanted), *self.window), dtype)
        (rows, _, columns), points = self.wanted, list(itertools.product(*self.probes))

        def work(part: slice) -> None:
            impulses = self._impulses(points[part], shared=True).astype(precision)
            responses = self._respond(apply, impulses, device)
            for response, (row, level, column) in zip(responses, points[part], strict=True):
                down, across = np.ix_(
                    rows % self.window[0] == row, columns % self.window[2] == column
                )
                found[down, level, across] = response[rows[down], columns[across]]

        held = sum(map(math.prod, self.boundaries[: self.terms + 1])) * precision.itemsize
        _for_probes(work, len(points), held, device, "building Q")
        return found

    def _truncate(self) -> tuple[int, float]:
        """Drop the last terms while ‖tail‖∞ ≤ √n · Σ w_l ‖P_l‖₂² stays within its part.

        n counts the entries of a row. Q's largest row sum is at least any entry on the diagonal
        of its first term.
        """
        block, count = self.block, len(self.block.weights)
        if count < 2 or not self.target.tolerance:
            return count, 0.0
        impulses = banded.from_grid(self._impulses(self._middle()), self.shape)
        first = _unbiased(block.segments[0], np.float64, "cpu").run(impulses)
        least = block.weights[0] * np.square(first).reshape(len(first), -1).sum(axis=1).max()
        norms = map(Graph.norm, block.chains[:count], self.boundaries)
        rows, columns = (2 * each + 1 for each in self._reach(leading(block, count)))
        entries = math.prod(map(min, (rows, self.grid[1], columns), self.grid))
        with np.errstate(over="ignore", invalid="ignore"):
            bounds = np.array(block.weights) * np.cumprod(list(norms)) ** 2
            tails = math.sqrt(entries) * np.append(np.cumsum(bounds[::-1])[::-1], 0)
        terms = 1 + int(np.argmax(tails[1:] <= _TAIL_FRACTION * self.target.tolerance * least))
        return terms, float(tails[terms])

    def _reach(self, block: Block) -> Shape:
        """Two points are coupled only if one output of some P_l reads them both."""
        layers, reach = chain(block.inner()), []
        for axis, size in ((1, self.grid[0]), (2, self.grid[2])):
            field = layers.field(self.shape, axis) if size > 1 else None
            reach.append(min(size - 1, math.floor(field.high - field.low) if field else size))
        return tuple(reach)

    def _middle(self) -> list[Shape]:
        """A few points near the middle, which differ in channel and in their phase of a stride."""
        rows, depth, columns = self.grid
        return [
            ((rows // 2 + i) % rows, i * depth // _SAMPLE_ROWS, (columns // 2 + i) % columns)
            for i in range(_SAMPLE_ROWS)
        ]

    def _comb(self, row: int, level: int, column: int) -> tuple[slice, int, slice]:
        """The points that share a probe."""
        return slice(row, None, self.window[0]), level, slice(column, None, self.window[2])

    def _impulses(self, points: list[Shape], shared: bool = False) -> Array:
        impulses = np.zeros((len(points), *self.grid))
        for impulse, at in zip(impulses, points, strict=True):
            impulse[self._comb(*at) if shared else at] = 1
        return impulses

    def _respond(self, apply: Operator, impulses: Array, device: str) -> Array:
        """The window of Q times each impulse at each place: (impulses, rows, columns, *window)."""
        x = to_device(banded.from_grid(impulses, self.shape), device)
        (rows, columns), none = ((n, n) for n in self.reach), (0, 0)
        padded = np.pad(banded.to_grid(to_host(apply(x))), (none, rows, none, columns))
        return np.lib.stride_tricks.sliding_window_view(padded, (1, *self.window))[:, :, 0, :, 0]


def leading(block: Block, terms: int) -> Block:
    """A block with the same first `terms` terms in its denominator, and nothing after them."""
    return Block([*block.segments[:terms], ()], block.weights[:terms], 1.0)


def operator(
    block: Block, shape: Shape, dtype: Any = np.float64, scale: float = 1.0, device: str = "cpu"
) -> Operator:
    """x ↦ Qx / scale = U₁ᵀ(w₁ + U₂ᵀ(w₂ + …)U₂)U₁ x: one pass up, and one down."""
    segments = [_unbiased(each, dtype, device) for each in block.segments[:-1]]
    boundaries = block.boundaries(shape)

    def apply(x: Array) -> Array:
        zs = list(itertools.accumulate(segments, lambda z, s: s.run(z), initial=x))
        total = None
        for term in reversed(range(len(segments))):
            own = zs.pop() * (block.weights[term] / scale)
            own = own if total is None else pointwise.add(own, total)
            total = segments[term].transpose(own, boundaries[term])
        return array_module(x).zeros_like(x) if total is None else total

    return apply


def bias_terms(block: Block, shape: Shape) -> tuple[Array | None, float]:
    """With z_l = P_l x + p_l, the denominator gains q·x + k. Returns q, or None for 0, and k.

    q = 2 Σ w_l P_lᵀ p_l, and k = Σ w_l ‖p_l‖².
    """
    segments, boundaries = block.chains[:-1], block.boundaries(shape)
    zero = np.zeros((1, *shape))
    offsets = list(itertools.accumulate(segments, lambda p, s: s.run(p), initial=zero))
    constant = sum(w * np.square(p).sum() for w, p in zip(block.weights, offsets[1:], strict=True))
    if not constant:
        return None, 0.0
    total: Array = 0
    for term in reversed(range(len(segments))):
        total = total + 2 * block.weights[term] * offsets[term + 1]
        total = segments[term].transpose(total, boundaries[term])
    return total.reshape(-1), float(constant)
