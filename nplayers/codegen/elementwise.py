"""Element-wise arithmetic and work along axes, as calls. Results keep their input's order."""

import math
from collections.abc import Sequence
from typing import Any

from nplayers.autograd.backend import Shape
from nplayers.native.sources import vectorisable

from .schedule import Schedule, Struct, Word, no_activation
from .values import Value

_MOST_AXES = 8

_FUNCTION = """\
KERNEL void {name}(isize count, float a, const float *restrict from, float *restrict out)
{{
    (void)a;
    for (isize i = 0; i < count; i++) {{
        const float x = from[i];
        out[i] = {expression};
    }}
}}
"""


def combine(schedule: Schedule, operation: str, *operands: Value) -> Value:
    """One of combining.h's operations, on values of one rank that broadcast."""
    inputs = [schedule.viewed(each) for each in operands]
    shape = tuple(map(max, zip(*(each.shape for each in inputs), strict=True)))
    order = max(inputs, key=lambda each: (each.size, each.buffer.content is None)).order
    inputs = [schedule.arranged(each, order) for each in inputs]
    inputs += inputs[:1] * (3 - len(inputs))
    axes: list[Any] = []
    for axis in reversed(order):
        steps = [each.steps[axis] * (each.sizes[axis] > 1) for each in inputs]
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1]]:
            axes[-1][0] *= shape[axis]
        elif shape[axis] > 1:
            axes.append([shape[axis], steps])
    if len(axes) > _MOST_AXES:
        raise ValueError(f"C cannot broadcast to shape {shape}: it has too many axes")
    out, then, axes = schedule.new(shape, order), no_activation(), axes or [[1, [0, 0, 0]]]
    how = Struct("combination", [Word(operation), then, len(axes), axes])
    schedule.call(
        "inference/combining.h", "combine", how, *inputs, out, result=out, activation=then
    )
    return out


def clip(schedule: Schedule, x: Value, low: float, high: float) -> Value:
    """x between two limits: by the kernel that makes it, if that can still be asked."""
    call = schedule.open_call(x)
    if not (call and call.activation):
        x = combine(schedule, "FIRST", x)
        call = schedule.calls[-1]
    assert call.activation
    rectifies = (low, high) == (0, math.inf)
    call.activation[:] = (Word("RECTIFY"), 0.0, 0.0) if rectifies else (Word("CLIP"), low, high)
    call.activation = None
    return x


def apply(schedule: Schedule, x: Value, name: str, expression: str, parameter: float) -> Value:
    """A C expression of `x` and `a`, which must come from this library and not from a file."""
    name = f"apply_{name}"
    schedule.functions[name] = _FUNCTION.format(name=name, expression=vectorisable(expression))
    x = schedule.arranged(x)
    out = schedule.new(x.shape, x.order)
    schedule.call("exponential.h", name, x.size, float(parameter), x, out)
    return out


def along(
    schedule: Schedule, x: Value, axes: Sequence[int], shape: Shape
) -> tuple[Value, Value, tuple[int, int, int]]:
    """`x` with `axes` together in memory, room for a result, and reducing.h's three sizes."""
    x = schedule.viewed(x)
    first = x.order.index(max(axes, key=x.sizes.__getitem__))
    outer = [axis for axis in x.order[:first] if axis not in axes]
    inner = [axis for axis in x.order[first:] if axis not in axes]
    order = [*outer, *(axis for axis in x.order if axis in axes), *inner]
    a, b, c = (math.prod(x.sizes[axis] for axis in part) for part in (outer, axes, inner))
    return schedule.arranged(x, order), schedule.new(shape, order), (a, b, c)
