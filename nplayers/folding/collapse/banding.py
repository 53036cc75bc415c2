"""Q as the cheapest banded blocks within the tolerance, and for a large image from a small one.

Sliding windows treat every place alike. So away from the border each row of Q is the same stencil,
or one of a few that take turns under strides, and an image needs only its two borders and one turn
between them to hold every row that there is. The border's effect also fades long before it ends,
so within the tolerance most of its rows can be the stencil too.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nplayers import runtime
from nplayers.autograd.backend import Array, Shape
from nplayers.kernels.banded import Layout
from nplayers.runtime import Graph, Primitive
from nplayers.runtime.primitive import Field

from ..cost import Machine, Target
from .form import Form

# Up to this many numbers, each tile keeps its own block: version 1 of the format can hold that.
_SMALL_FORM = 1 << 22

_SLIDING = (
    *(runtime.Convolution, runtime.TransposedConvolution, runtime.TensorConvolution),
    *(runtime.AveragePool, runtime.ScaleShift, runtime.Pad, runtime.Add),
)


class Band(NamedTuple):
    """The rows and columns within which couplings are `kept`, their layout, and the loss.

    That is `dropped`, as a fraction of `row_sum`, which Q's largest is not below. `stored` is about
    how many numbers its blocks will take.
    """

    kept: Shape
    layout: Layout
    dropped: float
    row_sum: float
    stored: int


class Blocks(NamedTuple):
    """Q as stored, the place of its repeated block if it has one, and its loss, as in `Band`."""

    form: Array
    repeated: Shape | None
    dropped: float


def choose_band(
    stencils: Array, tail: float, miniature: "Miniature", target: Target, machine: Machine
) -> Band:
    """The cheapest band whose dropped row sums, with `tail`, are within the tolerance.

    `stencils` is (points, *window). `tail` bounds the row sums of terms that they leave out.
    """
    outside, largest = _row_sums(stencils)
    least = largest - tail  # Of the largest row sum of the whole Q.
    allowed = outside + tail <= target.tolerance * least
    allowed[-1, -1] = True  # Nothing lies outside, and the tail was sized to fit.
    narrowest = [(rows, int(np.argmax(fits))) for rows, fits in enumerate(allowed) if fits.any()]
    corners = [next(group) for _, group in itertools.groupby(narrowest, key=lambda kept: kept[1])]
    shared = miniature.repeats if machine.shares_blocks else (None, None)
    periods = tuple(own or side.period for own, side in zip(shared, miniature.sides, strict=True))
    bands = (
        Band(
            kept,
            layout,
            float((outside[kept] + tail) / least) if least > 0 else 0.0,
            least,
            _stored_numbers(layout, shared),
        )
        for kept in corners
        for layout in _layouts(miniature.whole.grid, kept, periods)
    )
    return min(bands, key=lambda band: machine.form(band.layout, band.stored, target.batch_size))


def _stored_numbers(layout: Layout, repeats: Sequence[int | None]) -> int:
    """A forecast, for borders as wide as the band. Tiles share blocks on an axis that repeats."""
    across, down, *block = layout.blocks
    axes = zip((down, across), layout.tile, layout.band, repeats, strict=True)
    tiles = (min(n, 2 * -(-band // tile) + 1) if period else n for n, tile, band, period in axes)
    return math.prod([*tiles, *block])


def to_blocks(stencils: Array, band: Band) -> Array:
    """Stencils (rows, depth, columns, *window) as the blocks that `kernels.banded` multiplies."""
    (below, beside), layout = band.kept, band.layout
    (tall, wide), (height, span), depth = layout.tile, layout.window, layout.grid[1]
    middle_row, middle_column = stencils.shape[3] // 2, stencils.shape[5] // 2
    blocks = np.zeros((*layout.blocks[:2], tall, depth, wide, height, depth, span), stencils.dtype)
    for row, column in itertools.product(range(tall), range(wide)):
        own = column + layout.band[1]
        down = min(below + 1, height - row)
        left, right = min(beside, own), min(beside + 1, span - own)
        source = stencils[row::tall, :, column::wide].transpose(2, 0, 1, 3, 4, 5)
        target = blocks[: source.shape[0], : source.shape[1], row, :, column]
        target = target[..., row : row + down, :, own - left : own + right]
        target[...] = source[
            ..., middle_row : middle_row + down, :, middle_column - left : middle_column + right
        ]
        target[..., 1:, :, :] *= 2
    return blocks.reshape(layout.blocks)


def _row_sums(stencils: Array) -> tuple[Array, float]:
    """The largest absolute row sum outside each band (rows, columns), and over everything."""
    outside, largest = np.zeros((stencils.shape[1] // 2 + 1, stencils.shape[3] // 2 + 1)), 0.0
    for part in np.array_split(stencils, -(-stencils.size // 2**20)):
        sums = np.abs(part).sum(axis=2, dtype=np.float64)
        if not len(sums):
            continue
        rings = _by_distance(_by_distance(sums).swapaxes(1, 2)).swapaxes(1, 2)
        # Summed from the far end, so that a small remainder is not lost beside the whole.
        far_rows = _beyond(rings.sum(axis=2))[:, :, None]
        outside = np.maximum(outside, (far_rows + _beyond(rings).cumsum(axis=1)).max(axis=0))
        largest = max(largest, float(sums.sum(axis=(1, 2)).max()))
    return outside, largest


def _by_distance(sums: Array) -> Array:
    """Along the last axis, add what lies equally far on either side of the middle."""
    middle = sums.shape[-1] // 2
    folded = sums[..., middle:].copy()
    folded[..., 1:] += sums[..., :middle][..., ::-1]
    return folded


def _beyond(values: Array) -> Array:
    """Along the last axis, the sum of the entries after each one."""
    after = np.zeros_like(values)
    after[..., :-1] = values[..., :0:-1].cumsum(axis=-1)[..., ::-1]
    return after


def _layouts(grid: Shape, kept: Shape, periods: Shape) -> list[Layout]:
    """Tiles of several sizes. A tile as large as the grid needs nothing around it."""
    sides = grid[0], grid[2]
    choices = [
        {min(side, period * 2**power) for power in range(8)} | {side}
        for side, period in zip(sides, periods, strict=True)
    ]
    return [
        Layout(
            grid, tile, tuple(0 if t == n else k for t, n, k in zip(tile, sides, kept, strict=True))
        )
        for tile in itertools.product(*map(sorted, choices))
    ]


class _Side(NamedTuple):
    """The rows or the columns of an image of `size`.

    Those clear of the `head` and the `tail` have the rows of Q of an endless image, which come
    again every `period`.
    """

    size: int
    head: int
    tail: int
    period: int

    def distinct(self, size: int) -> Array:
        """The head, one period and the tail, in an image of another size."""
        return np.r_[: self.head + self.period, size - self.tail : size]

    def cheapest_size(self, window: int) -> int:
        """The size at which `distinct` is soonest probed.

        That is seldom the least: points a `window` apart share a probe, so a little more room
        lets each point of the tail share one with the head.
        """
        least = self.head + self.period + self.tail
        least += (self.size - least) % self.period
        sizes = range(least, min(least + window, self.size) + 1, self.period)
        return min(sizes, key=lambda size: size * len(np.unique(self.distinct(size) % window)))

    def sources(self) -> Array:
        """For each point, the place in `distinct` of the one with the same row of Q."""
        points, stop = np.arange(self.size), self.size - self.tail
        middle = np.minimum(points, self.head + (points - self.head) % self.period)
        return np.where(points < stop, middle, points - stop + self.head + self.period)

    def from_middle(self) -> Array:
        """For each point, itself in a border, or else the one of its phase at the very middle."""
        points, middle = (
            np.arange(self.size),
            (self.head + self.size - self.tail - self.period) // 2,
        )
        is_inner = (points >= self.head) & (points < self.size - self.tail)
        return np.where(is_inner, middle + (points - middle) % self.period, points)

    def spare(self, tile: int) -> range:
        """The tiles that have the same block as the tile before them."""
        return range(-(-self.head // tile) + 1, (self.size - self.tail) // tile)


class Miniature:
    """A small image that has every row of `whole`. It may be the whole image itself.

    Attributes:
        form: Q on that image, at one point for each distinct row.
        repeats: After how many rows, and columns, an endless image's Q repeats; None if never.
    """

    def __init__(self, whole: Form) -> None:
        self.whole, graph = whole, Graph.of(whole.kept.inner())
        endless = [_side(graph, whole, axis) for axis in (1, 2)]
        self.repeats = tuple(side and side.period for side in endless)
        self.sides = list(map(_or_all_border, endless, whole.grid[::2]))
        sizes = list(map(_Side.cheapest_size, self.sides, whole.window[::2]))
        shape = (*whole.shape[:1], *sizes, *whole.shape[3:])[: len(whole.shape)]
        exact = whole.target._replace(tolerance=0.0)
        self.form = Form(whole.kept, shape, exact, list(map(_Side.distinct, self.sides, sizes)))

    def stored(self, band: Band) -> Layout:
        """The layout of the blocks that `blocks` stores for `band`."""
        sources = [side.sources() for side in self.sides]
        rows, columns = map(len, _without_spares(sources, self._spare(band), band))
        return band.layout._replace(grid=(rows, band.layout.grid[1], columns))

    def blocks(self, stencils: Array, band: Band) -> Blocks:
        """Q from `form`'s stencils."""
        sources = [side.sources() for side in self.sides]
        return _blocks(self._near(stencils, band), band, sources, self._spare(band))

    def shared_blocks(self, stencils: Array, band: Band, tolerance: float) -> Blocks:
        """The same with the narrowest borders that leave Q within the tolerance."""
        near, exact = self._near(stencils, band), [side.sources() for side in self.sides]
        for border in range(1, max(self.whole.reach) + 1):
            sides = [
                _Side(side.size, border, border, period)
                if period and 2 * border + period < side.size
                else side
                for side, period in zip(self.sides, self.repeats, strict=True)
            ]
            spares = list(map(_Side.spare, sides, band.layout.tile))
            sources = [own[side.from_middle()] for own, side in zip(exact, sides, strict=True)]
            if not any(spares):
                break
            error = _change(near, band.kept, exact, sources)
            if error <= (tolerance - band.dropped) * band.row_sum:
                lost = band._replace(dropped=band.dropped + (error and error / band.row_sum))
                return _blocks(near, lost, sources, spares)
        return _blocks(near, band, exact, list(map(_Side.spare, self.sides, band.layout.tile)))

    def _near(self, stencils: Array, band: Band) -> Array:
        (below, beside), (row, column) = band.kept, self.form.reach
        return stencils[
            ..., row - below : row + below + 1, :, column - beside : column + beside + 1
        ]

    def _spare(self, band: Band) -> list[range]:
        if math.prod(band.layout.blocks) <= _SMALL_FORM:
            return [range(0)] * 2
        return list(map(_Side.spare, self.sides, band.layout.tile))


def _blocks(near: Array, band: Band, sources: list[Array], spares: list[range]) -> Blocks:
    """Q from the stencils that `sources` name for each row and column, less the spare tiles."""
    rows, columns = _without_spares(sources, spares, band)
    layout = band.layout._replace(grid=(len(rows), near.shape[1], len(columns)))
    if not all(np.array_equal(each, range(len(each))) for each in (rows, columns)) or (
        near.shape[:3] != layout.grid
    ):
        near = near[np.ix_(rows, np.arange(near.shape[1]), columns)]
    down, across = (spare.start - 1 if spare else 0 for spare in spares)
    repeated = None if layout == band.layout else (across, down)
    return Blocks(to_blocks(near, band._replace(layout=layout)), repeated, band.dropped)


def _without_spares(sources: list[Array], spares: list[range], band: Band) -> list[Array]:
    axes = zip(sources, band.layout.tile, spares, strict=True)
    return [np.delete(each, slice(s.start * tile, s.stop * tile)) for each, tile, s in axes]


def _change(near: Array, kept: Shape, exact: list[Array], sources: list[Array]) -> float:
    """A bound on the largest absolute row sum of what Q changes by, with these other stencils."""
    points, inside = [], []
    for own, other, reach in zip(exact, sources, kept, strict=True):
        points.append(np.unique(np.stack([own, other]), axis=1, return_index=True)[1])
        partners = points[-1][:, None] + np.arange(-reach, reach + 1)
        inside.append((partners >= 0) & (partners < len(own)))
    (rows, columns), below = points, kept[0]
    largest = np.zeros_like(near[0, :, 0, below:])
    for row, seen in zip(rows, inside[0][:, below:], strict=True):
        old, new = (near[each[0][row]][:, each[1][columns], below:] for each in (exact, sources))
        # An entry for a point outside the image only meets zeros.
        change = np.abs(new - old) * (seen[:, None, None] & inside[1][:, None, None])
        largest = np.maximum(largest, change.max(axis=1))
    largest[:, 1:] *= 2  # As stored. Q is the mean of that and its transpose.
    return float((largest.sum(axis=(1, 2, 3)) + largest.sum(axis=(0, 1, 3))).max()) / 2


def _or_all_border(side: _Side | None, size: int) -> _Side:
    has_middle = side is not None and side.head + side.period + side.tail < size
    return side if side and has_middle else _Side(size, size - 1, 0, 1)


def _side(graph: Graph, form: Form, axis: int) -> _Side | None:
    """How far the borders reach along an axis; None if its places are not alike.

    An input feels them only if some output reads both it and a place beyond the edge of a value.
    That output's field holds all of that place's field, and is no wider than the reach of Q.
    """
    size, reach = form.grid[2 * axis - 2], form.reach[axis - 1]
    if size == 1 or not all(_slides(node.primitive) for node in graph.nodes):
        return None
    shapes, fields = graph.shapes(form.shape), [Field()]
    head, tail, period = reach, reach, 1
    for (primitive, inputs), after in zip(graph.nodes, shapes[1:], strict=True):
        field: Field | None = fields[inputs[0]]
        if isinstance(primitive, runtime.Join):
            for value in inputs:
                field = field and field.beside(fields[value])
        else:
            own = primitive.field(shapes[inputs[0]], axis)
            field = field and own and field.then(own)
        if field is None or after[axis] == 1:  # A single place may be broadcast to all.
            return None
        fields.append(field)
        head = max(head, math.ceil(field.low - field.step) + reach + 1)
        tail = max(tail, size - math.floor(after[axis] * field.step + field.high) + reach)
        period = math.lcm(period, field.step.numerator)
    return _Side(size, head, tail, period)


def _slides(primitive: Primitive) -> bool:
    """Whether it takes images of any size, and treats all their places alike."""
    return isinstance(primitive, _SLIDING) or (
        isinstance(primitive, runtime.Concat) and primitive.axis == 0
    )
