"""Reductions of small arrays, for which CuPy's take longer to launch than to run."""

import functools

from nplayers.autograd import backend
from nplayers.autograd.backend import Array, Shape

from ..buffers import empty
from .checking import replaces
from .launching import launch, structure

# One thread reads all the terms of a result. For more, CuPy's threads cooperate.
_MOST_TERMS, _MOST_ELEMENTS = 512, 1 << 15


def _reduce(a: Array, axes: Shape, which: str = "sum") -> Array:
    is_small = a.size <= _MOST_ELEMENTS and a.flags.c_contiguous
    if not (is_small and (plan := _plan(a.shape, tuple(axes)))):
        return NotImplemented
    layout, out = plan[0], empty(plan[1], a)
    launch("reduce_small", out.size, a, layout, {"sum": 0, "max": 1, "min": -1}[which], a, out)
    return out


replaces(backend.total)(_reduce)
replaces(backend.extreme)(_reduce)


@functools.lru_cache(maxsize=1024)
def _plan(shape: Shape, axes: Shape) -> tuple[Array, Shape] | None:
    """The `Reduction` of reductions.cu, if it can describe this one, and the result's shape."""
    if len(set(axes) & set(range(len(shape)))) != len(axes):
        return None
    runs = [1]  # Of kept and of reduced axes, in turn.
    for axis, size in enumerate(shape):
        if size > 1 and (axis in axes) == len(runs) % 2:
            runs.append(1)
        runs[-1] *= size
    runs += [1] * (4 - len(runs))
    if len(runs) > 4 or runs[1] * runs[3] > _MOST_TERMS:
        return None
    return structure("4i", *runs), tuple(1 if axis in axes else n for axis, n in enumerate(shape))
