"""The general kernels in C, for arrays of any strides: formulas, reductions and copies."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd import backend
from nplayers.autograd.backend import Array, Deferred, Shape, as_array
from nplayers.native import formulas, geometry
from nplayers.native.geometry import Size

from .. import engine, layout
from ..buffers import empty
from .calling import (
    DOUBLE,
    FLOAT,
    NoKernel,
    allow_in_place,
    is_array,
    numbers,
    require,
    run,
    strided_pointer,
)

_REDUCTIONS = ("sum", "max", "min")


def replaces_any(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """As `replaces`, for a kernel that looks at its arguments' types itself."""

    def offer(kernel: Any) -> Any:
        def attempt(*arguments: Any) -> Any:
            if engine.library():
                try:
                    return kernel(*arguments)
                except NoKernel:
                    pass
            return NotImplemented

        backend.REPLACEMENTS[function] = attempt
        return kernel

    return offer


class _Plan(NamedTuple):
    """A formula over given arrays. Its results have `shape` in memory, and `undo` orders that."""

    formula: formulas.Formula
    loops: Any
    shape: Shape
    undo: Shape


@replaces_any(backend.compute)
def _compute(function: Callable[..., Any], *arguments: Any) -> Any:
    arrays, values, kinds = [], [], []
    for each in arguments:
        kind: Any = type(each)
        if kind is float or kind is int or kind is bool:
            values.append(each)
        elif kind is np.ndarray or isinstance(each, np.generic | Deferred):
            arrays.append(each := as_array(each))
            kind = each.dtype, each.shape, each.strides
        else:
            raise NoKernel
        kinds.append(kind)
    if not (plan := _plan(function, *kinds)):
        raise NoKernel
    formula = plan.formula
    require(all(arrays[place].flags.writeable for place in formula.written))
    results = [empty(plan.shape, arrays[0], dtype) for dtype in formula.results]
    given = [strided_pointer(each, each.shape, each.dtype) for each in arrays + results]
    addresses = (ctypes.c_void_p * len(given))(*given)
    run("formula", formula.program, plan.loops, addresses, numbers(values, DOUBLE))
    results = [each.transpose(plan.undo) for each in results]
    if len(results) == 1 and not formula.written:  # A second result might still need the input.
        allow_in_place(results[0], arrays)
    if formula.returns:
        return formula.returns(results)
    return results[0] if results else None


@functools.lru_cache(maxsize=4096)
def _plan(function: Callable[..., Any], *kinds: Any) -> _Plan | None:
    """Results take the memory order of the first of the arguments with the most elements."""
    arrays = [kind for kind in kinds if isinstance(kind, tuple)]
    types = tuple(kind[0] if isinstance(kind, tuple) else kind for kind in kinds)
    try:
        shape = np.broadcast_shapes(*(sizes for _, sizes, _ in arrays))
    except ValueError:
        return None  # NumPy says what is wrong.
    if 0 in shape or not (formula := formulas.trace(function, types)):
        return None
    if any(arrays[place][1] != shape for place in formula.written):
        return None
    each_steps = [_broadcast_steps(shape, *array) for array in arrays]
    leader = max(each_steps, key=lambda own: math.prod(itertools.compress(shape, own)))
    order = _memory_order(leader)
    undo, sizes = tuple(map(order.index, range(len(shape)))), [shape[axis] for axis in order]
    made = tuple(math.prod(sizes[place + 1 :]) for place in undo)
    along = each_steps[formula.written[0]] if formula.written else made
    loops = formulas.loops(shape, each_steps + [made] * len(formula.results), along)
    return loops and _Plan(formula, loops, tuple(sizes), undo)


def _broadcast_steps(shape: Shape, dtype: Any, sizes: Shape, strides: Shape) -> Shape:
    own = [0 if n == 1 else step // dtype.itemsize for n, step in zip(sizes, strides, strict=True)]
    return (*[0] * (len(shape) - len(own)), *own)


def _memory_order(strides: Shape) -> list[int]:
    """The axes from the longest stride to the shortest. Those of stride 0 keep their places."""
    moving = iter(sorted((a for a, s in enumerate(strides) if s), key=lambda a: -abs(strides[a])))
    return [next(moving) if stride else axis for axis, stride in enumerate(strides)]


@replaces_any(backend.write)
def _write(target: Array, source: Any) -> None:
    require(is_array(target) and target.flags.writeable)
    if is_array(source) and (source.shape, source.dtype) == (target.shape, target.dtype):
        given = [strided_pointer(each, each.shape, each.dtype) for each in (source, target)]
        if plan := _copy_plan(source.shape, source.dtype, source.strides, target.strides):
            run("copy", plan, *given)
            return
    _compute(_assign, target, source)


def _assign(target: Array, source: Any) -> None:
    target[...] = source


@functools.lru_cache(maxsize=1024)
def _copy_plan(shape: Shape, dtype: Any, *strides: Shape) -> Any:
    """The `copy_plan`, in which a number may be several floats wide; or None if there is none."""
    if dtype.kind not in "fiu" or dtype.itemsize % FLOAT.itemsize:
        return None
    source, target = ([*(step // FLOAT.itemsize for step in each), 1] for each in strides)
    axes = geometry.copy_axes((*shape, dtype.itemsize // FLOAT.itemsize), source, target)
    return ctypes.byref(geometry.copy_plan(axes)) if len(axes) <= geometry.MOST_AXES else None


@replaces_any(backend.copied)
@replaces_any(layout.copy)
def _copy(a: Array) -> Array:
    require(is_array(a))
    _write(out := empty(a.shape, a), a)
    return out


@replaces_any(backend.filled)
def _filled(like: Array, shape: Shape, value: float) -> Array:
    require(is_array(like))
    _write(out := empty(shape, like), value)
    return out


@replaces_any(backend.extreme)
@replaces_any(backend.total)
def _reduce(a: Array, axes: Shape, which: str = "sum") -> Array:
    require(is_array(a) and a.dtype in (FLOAT, DOUBLE) and a.size)
    order, undo, passes = _reductions(a.shape, a.strides, tuple(axes))
    x = a.transpose(order)
    x = x if x.flags.c_contiguous else _copy(x)
    for sizes, shape in passes:
        out = empty(shape, x)
        described = (Size * 5)(*sizes, x.dtype == DOUBLE, _REDUCTIONS.index(which))
        run("reduce", described, *(strided_pointer(y, y.shape, y.dtype) for y in (x, out)))
        x = out
    return x.transpose(undo)


@functools.lru_cache(maxsize=1024)
def _reductions(shape: Shape, strides: Shape, axes: Shape) -> tuple[Shape, Shape, list[Any]]:
    """A memory order, its inverse, and a pass for each run of `axes` that are neighbors in it.

    A pass is its (outer, count, inner), and the shape that it leaves.
    """
    order = _memory_order(_broadcast_steps(shape, np.dtype(bool), shape, strides))
    sizes, passes = [shape[axis] for axis in order], []
    places = [place for place, size in enumerate(sizes) if size > 1]
    for is_reduced, run_of in itertools.groupby(places, lambda place: order[place] in axes):
        if is_reduced:
            first, *_, last = 2 * list(run_of)
            parts = sizes[:first], sizes[first : last + 1], sizes[last + 1 :]
            sizes[first : last + 1] = [1] * (last + 1 - first)
            passes.append((tuple(map(math.prod, parts)), tuple(sizes)))
    passes = passes or [((1, 1, math.prod(sizes)), tuple(sizes))]
    return tuple(order), tuple(map(order.index, range(len(order)))), passes
