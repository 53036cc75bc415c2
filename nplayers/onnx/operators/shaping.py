"""Operators that only move numbers."""

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nplayers import functional as F
from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array
from nplayers.layers.embedding import Embedding
from nplayers.layers.shaping import cat

from ..builder import MIXES_SAMPLES, PER_SAMPLE, Builder, Computed, Operand


def reshape(b: Builder, x: Computed, shape: Array, /, *, allowzero: int = 0) -> Computed:
    """A size of 0 is copied from the input, and one of -1 is whatever remains."""
    whole = b.file_shape(x)
    sizes = [whole[i] if size == 0 and not allowzero else int(size) for i, size in enumerate(shape)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = math.prod(whole) // -math.prod(sizes)
    return b.reshaped(x, sizes)


def flatten(b: Builder, x: Computed, /, *, axis: int = 1) -> Computed:
    """A matrix, whose rows are the axes before `axis`."""
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"its axis {axis} does not fit a rank of {x.ndim}")
    return reshape(b, x, np.array([math.prod(b.file_shape(x)[:axis]), -1]))


def squeeze(b: Builder, x: Computed, /, axes: Array = None) -> Computed:
    """Without some axes of size 1, or all of them."""
    whole = b.file_shape(x)
    ones = [axis for axis, size in enumerate(whole) if size == 1]
    dropped = ones if axes is None else b.axes(np.ravel(axes).tolist(), x.ndim)
    if not set(dropped) <= set(ones):
        raise ValueError(f"its axes {dropped} are not all of size 1")
    return b.reshaped(x, [size for axis, size in enumerate(whole) if axis not in dropped])


def unsqueeze(b: Builder, x: Computed, /, axes: Array) -> Computed:
    """With new axes of size 1."""
    sizes = list(b.file_shape(x))
    for axis in sorted(b.axes(np.ravel(axes).tolist(), x.ndim + np.size(axes))):
        sizes.insert(axis, 1)
    return b.reshaped(x, sizes)


def transpose(b: Builder, x: Computed, /, *, perm: Sequence[int] | None = None) -> Computed:
    """The axes in another order; reversed by default."""
    order = b.axes(range(x.ndim)[::-1] if perm is None else perm, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"its perm {order} does not fit a rank of {x.ndim}")
    batch_axis = order.index(x.batch_axis) if b.batch > 1 else 0
    if batch_axis and x.shape[x.batch_axis] > 1:
        raise ValueError(f"it moves the batch axis, with another merged into it ({PER_SAMPLE})")
    x, shape = replace(x, batch_axis=0), [x.shape[axis] for axis in order]
    if (long := [axis for axis in order if x.shape[axis] > 1]) != sorted(long):
        keeps_first = order[0] == 0 and x.shape[0] == 1
        x = b.hold(x, x.shape[keeps_first:])
        places = order if keeps_first else [0, *(axis + 1 for axis in order)]
        x = b.apply(operator.methodcaller("transpose", places), x)
    return replace(x.reshape(shape), batch_axis=batch_axis)


def depth_to_space(b: Builder, x: Computed, /, *, blocksize: int, mode: str = "DCR") -> Computed:
    """Channels spread over squares of pixels. `mode` says if a square's lie apart or together."""
    (n, channels, height, width), side = x.shape, blocksize
    depth = channels // side**2
    if _squares_lie_together(mode):
        x = transpose(b, x.reshape((n, depth, side, side, height, width)), perm=(0, 1, 4, 2, 5, 3))
    else:
        x = transpose(b, x.reshape((n, side, side, depth, height, width)), perm=(0, 3, 4, 1, 5, 2))
    return x.reshape((n, depth, height * side, width * side))


def space_to_depth(b: Builder, x: Computed, /, *, blocksize: int, mode: str = "DCR") -> Computed:
    """The inverse of `depth_to_space`."""
    (n, channels, height, width), side = x.shape, blocksize
    squares = x.reshape((n, channels, height // side, side, width // side, side))
    order = (0, 1, 3, 5, 2, 4) if _squares_lie_together(mode) else (0, 3, 5, 1, 2, 4)
    return transpose(b, squares, perm=order).reshape(
        (n, channels * side**2, height // side, width // side)
    )


def concat(b: Builder, /, *operands: Operand, axis: int) -> Computed:
    """Values and constants, joined along an axis."""
    first = next(each for each in operands if isinstance(each, Computed))
    parts = [each for each in operands if 0 not in each.shape]
    arranged = [b.along(_computed(b, each, first), [axis]) for each in parts]
    if len({x.batch_axis for x, _ in arranged}) > 1:
        raise ValueError(MIXES_SAMPLES)
    if len({(x.ndim, *places) for x, places in arranged}) > 1:
        raise ValueError(f"it cannot join the shapes {[each.shape for each in parts]}")
    return b.apply(functools.partial(_cat, axis=arranged[0][1][0]), *(x for x, _ in arranged))


def slice_axes(
    b: Builder, x: Computed, /, starts: Array, ends: Array, axes: Array = None, steps: Array = None
) -> Computed:
    """A slice along some axes. The bounds are attributes up to opset 9, and inputs since."""
    axes = b.axes(range(len(starts)) if axes is None else axes, x.ndim)
    steps = [1] * len(axes) if steps is None else steps
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = b.file_shape(x)[axis]
        # Going backwards from before the first place, Python takes nothing and ONNX takes that.
        places = range(size)[max(int(start), -size) : int(end) : int(step)]
        x = x if places == range(size) else take(b, x, axis, places)
    return x


def split(
    b: Builder,
    x: Computed,
    /,
    split: Array = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Computed]:
    """Pieces of the given sizes, or of equal ones, of which the last may be smaller."""
    size = b.file_shape(x)[axis]
    if split is None:
        each = -(-size // (num_outputs or b.outputs))
        split = [min(each, size - start) for start in range(0, size, each)]
    if sum(split) != size or len(split) != b.outputs:
        raise ValueError(f"it cannot split a size of {size} into {b.outputs} of {list(split)}")
    bounds = itertools.pairwise([0, *itertools.accumulate(map(int, split))])
    return [x] if len(split) == 1 else [take(b, x, axis, range(*each)) for each in bounds]


def gather(b: Builder, x: Operand, indices: Operand, /, *, axis: int = 0) -> Computed:
    """The places along an axis that a constant names; or an `Embedding`, of a constant's rows."""
    (axis,) = b.axes([axis], x.ndim)
    if isinstance(indices, Computed):
        if isinstance(x, Computed) or axis:
            raise ValueError("indices that depend on the input can pick only a constant's rows")
        table = x.reshape(len(x), -1)
        rows = b.apply(b.layer(Embedding(*table.shape), weight=table), b.along(indices)[0])
        return rows.reshape((*indices.shape, *x.shape[1:]))
    whole = b.file_shape(x)
    y = take(b, x, axis, [range(whole[axis])[index] for index in indices.ravel()])
    return b.reshaped(y, (*whole[:axis], *indices.shape, *whole[axis + 1 :]))


def gather_nd(b: Builder, x: Computed, indices: Array, /, *, batch_dims: int = 0) -> Computed:
    """The places that a constant names along the first few axes together."""
    if batch_dims:
        raise ValueError("its batch_dims is not supported")
    if b.batch > 1:
        raise ValueError(MIXES_SAMPLES)
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    from_front = np.where(indices < 0, indices + indexed, indices)
    places = np.ravel_multi_index(tuple(np.moveaxis(from_front, -1, 0)), indexed)
    return gather(b, x.reshape((math.prod(indexed), *rest)), np.asarray(places))


def expand(b: Builder, x: Computed, shape: Array, /) -> Computed:
    """x, broadcast against a shape."""
    whole = np.broadcast_shapes(b.file_shape(x), tuple(shape))
    x = b.reshaped(x, (1,) * (len(whole) - x.ndim) + b.file_shape(x))
    return tile(b, x, np.array(whole) // b.file_shape(x))


def tile(b: Builder, x: Computed, repeats: Array, /) -> Computed:
    """x, repeated along each axis."""
    b.budget.check_sample([size * int(n) for size, n in zip(x.shape, repeats, strict=True)])
    for axis, count in enumerate(repeats):
        x = x if count == 1 else take(b, x, axis, [*range(x.shape[axis])] * count)
    return x


def pad(
    b: Builder,
    x: Computed,
    /,
    pads: Array,
    constant_value: Array = None,
    axes: Array = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Computed:
    """Padding, or cropping where negative. Its sizes are attributes up to opset 10."""
    axes = b.axes(range(x.ndim) if axes is None else axes, x.ndim)
    if len(pads) != 2 * len(axes):
        raise ValueError(f"its pads {list(map(int, pads))} do not fit {len(axes)} axes")
    ends = {axis: (int(pads[i]), int(pads[i + len(axes)])) for i, axis in enumerate(axes)}
    given = constant_value is not None and constant_value.size
    return pad_axes(b, x, ends, mode, float(constant_value.item()) if given else value)


def pad_axes(
    b: Builder, x: Computed, ends: Mapping[int, tuple[int, int]], mode: str, value: float
) -> Computed:
    """x with a margin before and after some axes."""
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise ValueError(f"its mode {mode!r} is not supported")
    margins = {}
    for axis, (before, after) in ends.items():
        if min(before, after) < 0:
            x = take(b, x, axis, range(max(0, -before), x.shape[axis] + min(0, after)))
        if max(before, after) > 0:
            margins[axis] = (max(0, before), max(0, after))
    b.budget.check_sample([n + sum(margins.get(axis, ())) for axis, n in enumerate(x.shape)])
    if mode != "constant" or not margins:
        for axis, margin in margins.items():
            places = np.pad(np.arange(x.shape[axis]), margin, mode)  # type: ignore[call-overload]
            x = take(b, x, axis, places.tolist())
        return x
    x, places = b.along(x, list(margins))
    by_place = dict(zip(places, margins.values(), strict=True))
    last_first = range(len(x.held), min(places) - 1, -1)
    sizes = [size for place in last_first for size in by_place.get(place, (0, 0))]
    return b.apply(F.pad, x, sizes, "constant", value)


def take(b: Builder, x: Computed, axis: int, places: Sequence[int]) -> Computed:
    """The given places along one axis."""
    x, (axis,) = b.along(x, [axis])
    if len(places) == 0:
        raise ValueError("its result is empty")
    index: slice | list[int]
    if len(places) == 1:
        index = slice(places[0], places[0] + 1)
    elif isinstance(places, range) and places.step > 0:
        index = slice(places.start, places.stop, places.step)
    else:
        index = list(places)
    return b.apply(operator.getitem, x, (*[slice(None)] * axis, index))


def _computed(b: Builder, x: Operand, like: Computed) -> Computed:
    """A constant as a value, so that each sample of a batch has it."""
    if isinstance(x, Computed):
        return x
    x = b.of_one_sample(x, x.ndim, like.batch_axis)
    corner = b.apply(operator.getitem, like, (slice(None), *[slice(1)] * len(like.held)))
    zero = b.broadcast(operator.mul, replace(corner, shape=(1,) * x.ndim), np.array(0))
    return b.broadcast(operator.add, zero, x)


def _squares_lie_together(mode: str) -> bool:
    if mode not in ("DCR", "CRD"):
        raise ValueError(f"its mode {mode!r} is not supported")
    return mode == "CRD"


def _cat(*parts: Tensor, axis: int) -> Tensor:
    return cat(parts, axis)
