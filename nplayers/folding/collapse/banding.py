"""Q for a large picture, from Q for a small one.

Sliding windows treat every place alike. So away from the border each row of Q is the same stencil,
or one of a few that take turns under strides, and a picture needs only its two borders and one turn
between them to hold every row that there is.
"""

import math
from typing import NamedTuple

import numpy as np

from nplayers import runtime
from nplayers.autograd.backend import Array, Shape
from nplayers.kernels.banded import Layout
from nplayers.runtime import Graph, Primitive
from nplayers.runtime.primitive import Field

from .banding_folding import Band, to_blocks
from .form import Form

# Up to this many numbers, each tile keeps its own block: version 1 of the format can hold that.
_SMALL_FORM = 1 << 22

_SLIDING = (
    *(runtime.Convolution, runtime.TransposedConvolution, runtime.TensorConvolution),
    *(runtime.AveragePool, runtime.ScaleShift, runtime.Pad, runtime.Add),
)


class _Side(NamedTuple):
    """The rows or the columns of a picture of `size`.

    Those clear of the `head` and the `tail` have the rows of Q of an endless picture, which come
    again every `period`.
    """

    size: int
    head: int
    tail: int
    period: int

    def distinct(self, size: int) -> Array:
        """The head, one period and the tail, in a picture of another size."""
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

    def spare(self, tile: int) -> range:
        """The tiles that have the same block as the tile before them."""
        return range(-(-self.head // tile) + 1, (self.size - self.tail) // tile)


class Miniature:
    """A small picture that has every row of `whole`. It may be the whole picture itself.

    Attributes:
        form: Q on that picture, at one point for each distinct row.
        periods: The rows and columns of which a tile must have a multiple, to be repeated.
    """

    def __init__(self, whole: Form) -> None:
        self.whole, graph = whole, Graph.of(whole.kept.inner())
        self.sides = [_side(graph, whole, axis) for axis in (1, 2)]
        self.periods = tuple(side.period for side in self.sides)
        sizes = list(map(_Side.cheapest_size, self.sides, whole.window[::2]))
        shape = (*whole.shape[:1], *sizes, *whole.shape[3:])[: len(whole.shape)]
        exact = whole.target._replace(tolerance=0.0)
        self.form = Form(whole.kept, shape, exact, list(map(_Side.distinct, self.sides, sizes)))

    def stored(self, band: Band) -> Layout:
        """The layout of the blocks that are stored for `band`."""
        (rows, columns), layout = map(len, self._sources(band)), band.layout
        return layout._replace(grid=(rows, layout.grid[1], columns))

    def blocks(self, stencils: Array, band: Band) -> tuple[Array, Shape | None]:
        """The blocks from `form`'s stencils, and the place of the repeated one, if there is one."""
        layout = self.stored(band)
        if not stencils.shape[:3] == layout.grid == self.whole.grid:
            (below, beside), (row, column) = band.kept, self.form.reach
            near = stencils[
                ..., row - below : row + below + 1, :, column - beside : column + beside + 1
            ]
            rows, columns = self._sources(band)
            stencils = near[np.ix_(rows, np.arange(layout.grid[1]), columns)]
        blocks = to_blocks(stencils, band._replace(layout=layout))
        down, across = (spare.start - 1 if spare else 0 for spare in self._spare(band))
        return blocks, None if layout == band.layout else (across, down)

    def _spare(self, band: Band) -> list[range]:
        if math.prod(band.layout.blocks) <= _SMALL_FORM:
            return [range(0)] * 2
        return list(map(_Side.spare, self.sides, band.layout.tile))

    def _sources(self, band: Band) -> list[Array]:
        """The row, and the column, of `form`'s stencils for each of those of the stored tiles."""
        axes = zip(self.sides, band.layout.tile, self._spare(band), strict=True)
        return [
            np.delete(side.sources(), slice(spare.start * tile, spare.stop * tile))
            for side, tile, spare in axes
        ]


def _side(graph: Graph, form: Form, axis: int) -> _Side:
    """How far the borders reach along an axis.

    An input feels them only if some output reads both it and a place beyond the edge of a value.
    That output's field holds all of that place's field, and is no wider than the reach of Q.
    """
    size, reach = form.grid[2 * axis - 2], form.reach[axis - 1]
    all_border = _Side(size, size - 1, 0, 1)
    if size == 1 or not all(_slides(node.primitive) for node in graph.nodes):
        return all_border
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
            return all_border
        fields.append(field)
        head = max(head, math.ceil(field.low - field.step) + reach + 1)
        tail = max(tail, size - math.floor(after[axis] * field.step + field.high) + reach)
        period = math.lcm(period, field.step.numerator)
    return _Side(size, head, tail, period) if head + period + tail < size else all_border


def _slides(primitive: Primitive) -> bool:
    """Whether it takes pictures of any size, and treats all their places alike."""
    return isinstance(primitive, _SLIDING) or (
        isinstance(primitive, runtime.Concat) and primitive.axis == 0
    )
