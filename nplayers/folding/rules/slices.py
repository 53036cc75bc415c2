"""Slices moved towards the input, so that what they drop is never computed or stored.

That is what `output[:, -1]` and `h_n[-1]` of a recurrent layer need.
"""

import dataclasses
import itertools
from collections.abc import Sequence

from nplayers.runtime import Concat, Recurrent, Reshape, Slice

from ..rewriting import Value, apply


def join_slices(value: Value) -> Value | None:
    """A slice of a slice."""
    if not (isinstance(value.primitive, Slice) and isinstance(value.source.primitive, Slice)):
        return None
    pairs = zip(_ranges(value.source), value.primitive.region, strict=True)
    return _sliced(value.source.source, [whole[part] for whole, part in pairs])


def slice_before_concat(value: Value) -> Value | None:
    """A slice of joined values, as slices of those that it reaches.

    Where others read the whole too, that pays only if it reaches one.
    """
    if not (isinstance(value.primitive, Slice) and isinstance(value.source.primitive, Concat)):
        return None
    axis, parts, ranges = value.source.primitive.axis, value.source.inputs, _ranges(value)
    kept, reached = ranges[axis], []
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    for part, start in zip(parts, starts, strict=False):
        shifted = range(kept.start - start, min(kept.stop - start, part.shape[axis]), kept.step)
        if own := shifted[len(range(shifted.start, 0, kept.step)) :]:
            reached.append((part, [*ranges[:axis], own, *ranges[axis + 1 :]]))
    if len(reached) == 1:
        return _sliced(*reached[0])
    if value.source.absorbable is None:
        return None
    return apply(Concat(axis), *(_sliced(*each) for each in reached))


def final_state_only(value: Value) -> Value | None:
    """One row of a recurrent layer's output, from a layer that stops there and stores no others."""
    if not isinstance(value.primitive, Slice) or value.source.readers > 1:
        return None
    if not isinstance(layer := value.source.primitive, Recurrent) or not layer.sequence:
        return None
    x, (rows, units) = value.source.source, _ranges(value)
    steps, row = layer.steps(x.shape), rows[0]
    is_final = row == steps or row == (0 if layer.reverse else steps - 1)
    if len(rows) > 1 or (layer.reads_state and not is_final):
        return None
    if not is_final:
        x = _sliced(x, [range(row, steps) if layer.reverse else range(row + 1), range(x.shape[1])])
    place = int(row == steps)  # An LSTM's c follows its h.
    final = apply(dataclasses.replace(layer, sequence=False), x)
    return _sliced(final, [range(place, place + 1), units])


def slice_before_reshape(value: Value) -> Value | None:
    """A slice of a value that only gained or lost axes of size 1, as a slice before that."""
    if not (isinstance(value.primitive, Slice) and isinstance(value.source.primitive, Reshape)):
        return None
    x = value.source.source
    if [n for n in x.shape if n > 1] != [n for n in value.source.shape if n > 1]:
        return None
    long = (kept for kept, n in zip(_ranges(value), value.source.shape, strict=True) if n > 1)
    ranges = [next(long) if n > 1 else range(1) for n in x.shape]
    return apply(Reshape(value.shape), _sliced(x, ranges))


def _ranges(value: Value) -> list[range]:
    """The places along each axis that the slice which makes `value` keeps."""
    step = value.primitive
    assert isinstance(step, Slice)
    return list(map(range, step.start, step.stop, step.step))


def _sliced(value: Value, ranges: Sequence[range]) -> Value:
    start, stop, step = zip(*((r.start, r[-1] + 1, r.step) for r in ranges), strict=True)
    return apply(Slice(start, stop, step), value)
