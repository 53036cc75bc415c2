"""Changes of memory order in C."""

import ctypes
import functools
from typing import Any

from nplayers.autograd.backend import Array, Shape
from nplayers.native import copying

from .. import layout
from ..buffers import empty
from .calling import pointer, replaces, require, run, steps, strided_pointer


@replaces(layout.copy)
def _copy(x: Array) -> Array:
    source, out = strided_pointer(x, x.shape), empty(x.shape, x)
    require(described := _described(x.shape, steps(x), steps(out)))
    run("copy", described, source, pointer(out, x.shape))
    return out


@functools.lru_cache(maxsize=512)
def _described(shape: Shape, source: Shape, target: Shape) -> Any:
    """The `copy_plan`, or None if it would have too many axes."""
    axes = copying.copy_axes(shape, source, target)
    return ctypes.byref(copying.copy_plan(axes)) if len(axes) <= copying.MOST_AXES else None
