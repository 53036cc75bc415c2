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

from .banding import Band, to_blocks
from .form import Form

# Up to this many numbers, each tile keeps its own block: version 1 of the format can hold that.
_SMALL_FORM = 1 << 22

_SLIDING = (
    *(runtime.Convolution, runtime.TransposedConvolution, runtime.TensorConvolution),
    *(runtime.AveragePool, runtime.ScaleShift, runtime.Pad, runtime.Add),
)


class _Side(NamedTuple):
    """The rows or the columns of a picture of `size`.

    An entry of Q between two points that are both clear of the `head` and the `tail` is that of an
    endless picture, and so comes again every `period`.
    """

    size: int
    head: int
    tail: int
    period: int

    def margins(self, reach: int) -> tuple[int, int]:
        """Where the points whose couplings within `reach` are all clear start, and stop."""
        return self.head + reach, self.size - self.tail - reach

    def small(self, reach: int) -> int:
        """The least size with all of this one's rows of Q."""
        start, stop = self.margins(reach)
        return self.size - max(0, (stop - start) // self.period - 1) * self.period

    def sources(self, reach: int) -> Array:
        """For each point, the one with the same row of Q in the `small` picture."""
        (start, stop), points = self.margins(reach), np.arange(self.size)
        middle = np.minimum(points, start + (points - start) % self.period)
        return np.where(points < stop, middle, points - self.size + self.small(reach))

    def spare(self, reach: int, tile: int) -> range:
        """The tiles that have the same block as the tile before them."""
        start, stop = self.margins(reach)
        return range(-(-start // tile) + 1, stop // tile)


class Miniature:
    """The smallest picture that has every row of `whole`. It may be the whole picture itself.

    Attributes:
        form: Q on that picture.
        periods: The rows and columns of which a tile must have a multiple, to be repeated.
    """

    def __init__(self, whole: Form) -> None:
        self.whole, graph = whole, Graph.of(whole.kept.inner())
        self.sides = [_side(graph, whole, axis) for axis in (1, 2)]
        self.periods = tuple(side.period for side in self.sides)
        sizes = map(_Side.small, self.sides, whole.reach)
        shape = (*whole.shape[:1], *sizes, *whole.shape[3:])[: len(whole.shape)]
        self.form = Form(whole.kept, shape, whole.target._replace(tolerance=0.0))

    def stored(self, band: Band) -> Layout:
        """The layout of the blocks that are stored for `band`."""
        (rows, columns), layout = map(len, self._points(band)), band.layout
        return layout._replace(grid=(rows, layout.grid[1], columns))

    def blocks(self, stencils: Array, band: Band) -> tuple[Array, Shape | None]:
        """The blocks from `form`'s stencils, and the place of the repeated one, if there is one."""
        layout = self.stored(band)
        if layout.grid != self.form.grid or layout.grid != self.whole.grid:
            (below, beside), (row, column) = band.kept, self.form.reach
            near = stencils[
                ..., row - below : row + below + 1, :, column - beside : column + beside + 1
            ]
            rows, columns = self._points(band)
            stencils = near[np.ix_(rows, np.arange(layout.grid[1]), columns)]
        blocks = to_blocks(stencils, band._replace(layout=layout))
        down, across = (spare.start - 1 if spare else 0 for spare in self._spare(band))
        return blocks, None if layout == band.layout else (across, down)

    def _spare(self, band: Band) -> list[range]:
        if math.prod(band.layout.blocks) <= _SMALL_FORM:
            return [range(0)] * 2
        return list(map(_Side.spare, self.sides, band.kept, band.layout.tile))

    def _points(self, band: Band) -> list[Array]:
        """The small picture's row, and column, for each of those of the stored tiles."""
        axes = zip(self.sides, self.whole.reach, band.layout.tile, self._spare(band), strict=True)
        return [
            np.delete(side.sources(reach), slice(spare.start * tile, spare.stop * tile))
            for side, reach, tile, spare in axes
        ]


def _side(graph: Graph, form: Form, axis: int) -> _Side:
    """How far the borders reach along an axis: to each input that a missing place would read."""
    size = form.grid[2 * axis - 2]
    all_border = _Side(size, size, size, 1)
    if size == 1 or not all(_slides(node.primitive) for node in graph.nodes):
        return all_border
    shapes, fields = graph.shapes(form.shape), [Field()]
    head, tail, period = 0, 0, 1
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
        # A mean that overhangs the border may have another divisor, for all that it reads.
        overhang = field.high - field.low + 1 if isinstance(primitive, runtime.AveragePool) else 0
        head = max(head, math.floor(field.high - field.step + overhang) + 1)
        tail = max(tail, math.ceil(size - after[axis] * field.step - field.low + overhang))
        period = math.lcm(period, field.step.numerator)
    side = _Side(size, head, tail, period)
    return side if side.small(form.reach[axis - 1]) < size else all_border


def _slides(primitive: Primitive) -> bool:
    """Whether it takes pictures of any size, and treats all their places alike."""
    return isinstance(primitive, _SLIDING) or (
        isinstance(primitive, runtime.Concat) and primitive.axis == 0
    )
