"""A sample's values as views of buffers, so that transposes and slices move nothing."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from nplayers.autograd.backend import Array, Shape


@dataclasses.dataclass(eq=False)
class Buffer:
    """`size` floats: of the workspace, or else `name`d, as the input and the weights are.

    A `shared` buffer has several readers, so none may have its writer do more to it.
    """

    size: int
    name: str | None = None
    content: Array | None = None
    shared: bool = False


@dataclasses.dataclass(frozen=True)
class Value:
    """The floats at `offset` + Σ index·step of a buffer, for each index in `sizes`.

    Read in C order, they form `shape`. That differs from `sizes` only after a reshape that no
    steps can express, which the next kernel may yet take as it is.
    """

    buffer: Buffer
    sizes: Shape
    steps: Shape
    offset: int = 0
    reshaped_to: Shape | None = None

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Value:
        """A whole buffer, with its axes in memory in `order`, outermost first."""
        order = range(len(shape)) if order is None else order
        steps, step = [0] * len(shape), 1
        for axis in reversed(order):
            steps[axis], step = step, step * shape[axis]
        return cls(buffer, shape, tuple(steps))

    @property
    def shape(self) -> Shape:
        """The shape that primitives see."""
        return self.sizes if self.reshaped_to is None else self.reshaped_to

    @property
    def size(self) -> int:
        """The number of floats."""
        return math.prod(self.sizes)

    @property
    def order(self) -> Shape:
        """The axes from the outermost in memory to the innermost."""
        return tuple(sorted(range(len(self.sizes)), key=lambda axis: -self.steps[axis]))

    def lies_in(self, order: Sequence[int]) -> bool:
        """Whether the floats are contiguous, with the axes of `sizes` in this order."""
        wanted = Value.of(self.buffer, self.sizes, order).steps
        return all(n == 1 or a == b for n, a, b in zip(self.sizes, self.steps, wanted, strict=True))

    def transposed(self, axes: Sequence[int]) -> Value:
        """As NumPy's `transpose`."""
        sizes, steps = (tuple(each[axis] for axis in axes) for each in (self.sizes, self.steps))
        return Value(self.buffer, sizes, steps, self.offset)

    def sliced(self, region: Sequence[slice]) -> Value:
        """The view with one slice of each axis."""
        kept = [range(size)[part] for size, part in zip(self.sizes, region, strict=True)]
        offset = sum(each.start * step for each, step in zip(kept, self.steps, strict=True))
        steps = tuple(each.step * step for each, step in zip(kept, self.steps, strict=True))
        return Value(self.buffer, tuple(map(len, kept)), steps, self.offset + offset)

    def reshaped(self, shape: Shape) -> Value:
        """The same floats in C order in another shape."""
        runs: list[tuple[int, int]] = []
        for size, step in zip(self.sizes, self.steps, strict=True):
            if runs and runs[-1][1] == size * step:
                runs[-1] = (runs[-1][0] * size, step)
            elif size > 1:
                runs.append((size, step))
        steps, (left, step) = [], (1, 1)
        for size in reversed(shape):
            if left == 1 and runs:
                left, step = runs.pop()
            if left % size:
                return dataclasses.replace(self, reshaped_to=shape)
            steps.append(step)
            left, step = left // size, step * size
        return Value(self.buffer, shape, tuple(reversed(steps)), self.offset)
