"""Rewriting a float graph with integer primitives, given the scale of each value.

A dense layer or a convolution starts a run of integers. Any other node continues one if all that
it reads is in integers already, and otherwise stays in float.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from nplayers import runtime as rt
from nplayers.autograd.backend import Array, Shape
from nplayers.folding.rules.integers import MOST_AXES, as_int32, border, clip_limits, reduced_window
from nplayers.runtime import Graph, Node, Primitive
from nplayers.runtime.primitive import INT32
from nplayers.runtime.quantized import moves_bytes, rounded_rows


class Grid(NamedTuple):
    """The 256 numbers `scale · (q - zero)` that a uint8 value can stand for."""

    scale: float
    zero: int

    @property
    def levels(self) -> Array:
        """Those numbers, in order."""
        return (np.arange(256) - self.zero) * self.scale

    def nearest(self, x: Array) -> Array:
        """The integer for each number."""
        return rt.Quantize(*self).run(np.asarray(x, np.float32))


def row_scales(weight: Array) -> Array:
    """For each index of the first axis, the scale that takes its largest weight to 127."""
    largest = np.abs(weight).reshape(len(weight), -1).max(axis=1)
    return np.maximum(largest / 127, np.finfo(np.float32).tiny).astype(np.float32)


def starts_integers(primitive: Primitive) -> bool:
    """Whether a layer has an integer form that is worth converting its input for."""
    is_convolution = isinstance(primitive, rt.Convolution) and primitive.window.rank <= MOST_AXES
    return is_convolution or isinstance(primitive, rt.Dense)


def is_pointwise(primitive: Primitive) -> bool:
    """Whether a primitive does the same to each number, wherever that lies."""
    kinds = rt.Rectifier, rt.Clip, rt.Binarize, rt.Elementwise, rt.ScaleShift, rt.Affine
    is_uniform = all((array == array.flat[0]).all() for array in primitive.arrays())
    return isinstance(primitive, (*kinds, rt.Add, rt.Multiply, rt.Where)) and is_uniform


def sole_readers(graph: Graph) -> dict[int, int]:
    """For each value that is read only once, the value that is made from it."""
    reads = ((value, made) for made, node in enumerate(graph.nodes, 1) for value in node.inputs)
    return {value: made for value, made in reads if graph.reader_counts[value] == 1}


def fusions(graph: Graph, shape: Shape) -> dict[int, int]:
    """For each value that need never be stored, the next one, which its node can make as well.

    A convolution can add a residual, and whatever sums can rectify or clip.
    """
    shapes, found = graph.shapes(shape), dict[int, int]()
    for value, made in sorted(sole_readers(graph).items()):
        if value == 0:
            continue
        first, (then, inputs) = graph.nodes[value - 1].primitive, graph.nodes[made - 1]
        if isinstance(then, rt.Add) and isinstance(first, rt.Convolution):
            if {shapes[each] for each in inputs} == {shapes[made]} and len(inputs) == 2:
                found = {v: m for v, m in found.items() if m != made} | {value: made}
        elif clip_limits(then) and (isinstance(first, _SUMMING) or value in found.values()):
            found[value] = made
    return found


def to_integers(
    graph: Graph,
    shape: Shape,
    grids: Mapping[int, Grid],
    weight_scales: Mapping[int, Array] | None = None,
    in_float: Collection[int] = (),
) -> Graph:
    """A flat float graph with integer nodes wherever there is a form for them.

    Args:
        graph, shape: The graph, and the shape of a sample.
        grids: By the number of a value, what it is rounded to. A value without one is fused into
            the next if `fusions` allows that, and otherwise its node stays in float. Nodes that
            only move numbers need none.
        weight_scales: By the value that a layer makes, its weights' scales, if not `row_scales`.
        in_float: The values whose nodes must stay in float.
    """
    builder = _Builder(graph, shape, grids, weight_scales or {})
    for made in range(1, len(graph.nodes) + 1):
        if made not in in_float:
            builder.convert(made)
    output = builder.as_floats(len(graph.nodes))
    return Graph.pruned(builder.nodes, output)


_SUMMING = (rt.Convolution, rt.Dense, rt.Add, rt.Multiply, rt.AveragePool, rt.ScaleShift)


class _Bytes(NamedTuple):
    """A uint8 value of the new graph."""

    value: int
    grid: Grid


class _Output:
    """How a sum of real numbers becomes a value on a grid, or on a coarser one.

    A multiplier is below one half. So the grid is at least twice as coarse as `unit`, which is what
    one unit of `acc` is worth, but it ends where the grid that was asked for does.
    """

    def __init__(self, grid: Grid, limits: tuple[float, float], unit: float) -> None:
        self.grid = Grid(max(grid.scale, 2 * unit), grid.zero)
        low, high = self.grid.nearest(grid.levels[[0, -1]].clip(*limits))
        self.limits: dict[str, Any] = {"low": int(low), "high": int(high)}

    def multiplier(self, unit: Any, bits: int = 32) -> Any:
        exact = np.asarray(unit, np.float64) / self.grid.scale * 2.0**bits
        return as_int32(np.minimum(exact, INT32) if bits == 32 else exact)

    def offset(self, bias: Any, taken: Any = 0) -> Any:
        """For a real bias, less what the inputs' zero points add, in 256ths of a step."""
        return as_int32(256 * (bias / self.grid.scale + self.grid.zero + 0.5) - taken)


class _Builder:
    """The new graph, with each old value in floats, in bytes or as a table of other bytes.

    Floats and tables are made only when a node asks for them.
    """

    def __init__(
        self, graph: Graph, shape: Shape, grids: Mapping[int, Grid], scales: Mapping[int, Array]
    ) -> None:
        self.old, self.shapes = graph.nodes, graph.shapes(shape)
        self.grids, self.scales = grids, scales
        self.fused = {v: made for v, made in fusions(graph, shape).items() if v not in grids}
        self.nodes: list[Node] = []
        self.floats = {0: 0}
        self.bytes: dict[int, _Bytes] = {}
        self.converted: dict[tuple[int, Grid], _Bytes] = {}
        self.tables: dict[int, tuple[int, Array]] = {}
        self.waiting: dict[int, int] = {}
        self.done: set[int] = set()

    def convert(self, made: int) -> None:
        """Give the value `made` an integer form, if it has one."""
        then = self.fused.get(made)
        if then is not None and isinstance(self.old[then - 1].primitive, rt.Add):
            self.waiting[then] = made  # Until the addend is there.
        elif made not in self.done:
            try:
                self._convert(self.waiting.get(made, made), made)
            except OverflowError:  # The sums need more than 32 bits, so the node stays in float.
                return

    def as_floats(self, wanted: int) -> int:
        missing, needed = [wanted], set()
        while missing:
            if (value := missing.pop()) not in self.floats and value not in needed:
                needed.add(value)
                missing += () if value in self.bytes else self.old[value - 1].inputs
        for value in sorted(needed):
            primitive, inputs = self.old[value - 1]
            if stored := self.bytes.get(value):
                self.floats[value] = self._push(rt.Dequantize(*stored.grid), stored.value)
            else:
                self.floats[value] = self._push(primitive, *(self.floats[v] for v in inputs))
        return self.floats[wanted]

    def as_bytes(self, value: int, grid: Grid | None = None) -> _Bytes | None:
        """A value as it is stored, or else on `grid` or on its own; None if it has none."""
        if value in self.bytes:
            return self.bytes[value]
        before = self.old[value - 1] if value else None
        reorders = before is not None and isinstance(before.primitive, rt.Reshape | rt.Transpose)
        grid = grid or self.grids.get(value)
        if grid is None or (value, grid) not in self.converted:
            if before and reorders and (source := self.as_bytes(before.inputs[0], grid)):
                found = _Bytes(self._push(before.primitive, source.value), source.grid)
            elif grid is None:
                return None
            elif value in self.tables:
                origin, levels = self.tables[value]
                found = self._looked_up(self.bytes[origin], levels, grid)
            else:
                found = _Bytes(self._push(rt.Quantize(*grid), self.as_floats(value)), grid)
            return self.converted.setdefault((value, grid or found.grid), found)
        return self.converted[value, grid]

    def _convert(self, first: int, made: int) -> None:
        """Convert the node of `first`, the sum `made` if that differs, and the clips after it."""
        primitive, inputs = self.old[first - 1]
        if self._tabulate(first):
            return
        is_ready = all(v in self.bytes or (v in self.tables and v in self.grids) for v in inputs)
        if is_ready and (moved := self._as_move(primitive, self.shapes[inputs[0]])):
            self._move(moved, inputs, made)
            return
        ends, limits = [made], (-math.inf, math.inf)
        while ends[-1] in self.fused:
            ends.append(self.fused[ends[-1]])
            low, high = np.clip(limits, *clip_limits(self.old[ends[-1] - 1].primitive) or limits)
            limits = low, high
        grid = self.grids.get(ends[-1])
        if grid is None or not (is_ready or starts_integers(primitive)):
            return
        if starts_integers(primitive):
            addend = [v for v in self.old[made - 1].inputs if v != first] if made != first else []
            found = self._weighted(primitive, first, addend, grid, limits)
        else:
            found = self._unweighted(primitive, inputs, grid, limits)
        if found:
            self.bytes[ends[-1]] = found
            self.done.update(ends)

    def _tabulate(self, made: int) -> bool:
        """Note a value that is a function of one other byte, as in x · sigmoid(x)."""
        primitive, inputs = self.old[made - 1]
        if not (
            all(v in self.bytes or v in self.tables for v in inputs) and is_pointwise(primitive)
        ):
            return False
        tables = [self.tables.get(v) or (v, self.bytes[v].grid.levels) for v in inputs]
        origin = tables[0][0]
        if any(each != origin for each, _ in tables) or self.shapes[made] != self.shapes[origin]:
            return False
        scalar = primitive.map_arrays(lambda array: array.reshape(-1)[:1])
        with np.errstate(all="ignore"):
            levels = scalar.run(*(each.astype(np.float32)[:, None] for _, each in tables))
        self.tables[made] = origin, levels.reshape(-1)
        return True

    def _as_move(self, primitive: Primitive, shape: Shape) -> Primitive | None:
        if isinstance(primitive, rt.Reduce) and primitive.operation == "max":
            kernel = reduced_window(primitive, shape)
            return rt.MaxPool(kernel) if kernel else None
        is_deep = isinstance(primitive, rt.MaxPool) and primitive.window.rank > MOST_AXES
        return primitive if moves_bytes(primitive) and not is_deep else None

    def _move(self, primitive: Primitive, inputs: Shape, made: int) -> None:
        sources = self._sources(inputs)
        grid = sources[0].grid
        if any(source.grid != grid for source in sources):
            if made not in self.grids:
                return
            grid = self.grids[made]
            sources = [self._looked_up(each, each.grid.levels, grid) for each in sources]
        if isinstance(primitive, rt.Pad):
            if not grid.levels[0] <= primitive.value <= grid.levels[-1]:
                return
            primitive = dataclasses.replace(primitive, value=int(grid.nearest(primitive.value)))
        self.bytes[made] = _Bytes(self._push(primitive, *(each.value for each in sources)), grid)

    def _weighted(
        self, layer: Any, made: int, addends: list[int], grid: Grid, limits: tuple[float, float]
    ) -> _Bytes | None:
        (value,) = self.old[made - 1].inputs
        fields: dict[str, Any] = {}
        if isinstance(layer, rt.Convolution):
            source, fields = self._bordered(value, layer.padding)
            fields |= {"stride": layer.stride, "dilation": layer.dilation, "groups": layer.groups}
        else:
            source = self.as_bytes(value)
        others = self._sources(addends)
        if source is None or len(others) != len(addends):
            return None
        scales = self.scales.get(made, row_scales(layer.weight))
        return self._summed(layer, scales, fields, [source, *others], grid, limits)

    def _summed(
        self,
        layer: Any,
        scales: Array,
        fields: dict[str, Any],
        sources: list[_Bytes],
        grid: Grid,
        limits: tuple[float, float],
    ) -> _Bytes:
        """A dense layer or a convolution of the first source, plus any second."""
        weight = rounded_rows(layer.weight, scales)
        rows, source = weight.reshape(len(weight), -1), sources[0].grid
        units = np.float64(source.scale) * scales * rows.any(axis=1)
        out = _Output(grid, limits, float(units.max()))
        multiplier = out.multiplier(units)
        taken = source.zero * rows.sum(axis=1, dtype=np.int64) * (multiplier / 2**24)
        kind: Any = rt.IntegerDense if weight.ndim == 2 else rt.IntegerConvolution
        fields = fields | out.limits | ({} if weight.ndim == 2 else {"zero": source.zero})
        for _, addend in sources[1:]:
            kind, factor = rt.ResidualConvolution, out.multiplier(addend.scale, 24)
            fields["addend_multiplier"] = factor
            taken += addend.zero * (factor / 2**16)
        offset = out.offset(0.0 if layer.bias is None else layer.bias.astype(np.float64), taken)
        made = kind(weight, multiplier, offset, **fields)
        return _Bytes(self._push(made, *(each.value for each in sources)), out.grid)

    def _unweighted(
        self, primitive: Primitive, inputs: Shape, grid: Grid, limits: tuple[float, float]
    ) -> _Bytes | None:
        shape, sources = self.shapes[inputs[0]], self._sources(inputs)
        scales, zeros = (np.array(each) for each in zip(*(s.grid for s in sources), strict=True))
        made: Primitive
        match primitive:
            case rt.Add() if len(inputs) == 2:
                out = _Output(grid, limits, 0.0)
                multipliers = out.multiplier(scales, 24)
                offset = out.offset(0.0, (zeros * (multipliers / 2**16)).sum())
                made = rt.IntegerAdd(tuple(multipliers), offset, **out.limits)
            case rt.Multiply() if len(inputs) == 2:
                out = _Output(grid, limits, scales.prod())
                factor = out.multiplier(scales.prod())
                made = rt.IntegerMultiply(tuple(zeros), factor, out.offset(0.0), **out.limits)
            case rt.Reduce(operation="mean" | "sum") if kernel := reduced_window(primitive, shape):
                count = math.prod(kernel) if primitive.operation == "mean" else 1
                return self._pooled(rt.AveragePool(kernel), count, inputs[0], grid, limits)
            case rt.AveragePool() if _has_one_divisor(primitive, shape):
                count = math.prod(primitive.kernel_size)
                return self._pooled(primitive, count, inputs[0], grid, limits)
            case rt.ScaleShift() if shape:
                return self._scaled(primitive, shape, sources[0], grid, limits)
            case _:
                return None
        return _Bytes(self._push(made, *(each.value for each in sources)), out.grid)

    def _pooled(
        self, pool: rt.AveragePool, count: int, value: int, grid: Grid, limits: tuple[float, float]
    ) -> _Bytes | None:
        source, fields = self._bordered(value, pool.padding)
        if source is None:
            return None
        (scale, zero), kernel = source.grid, pool.kernel_size
        out = _Output(grid, limits, scale / count)
        factor = out.multiplier(scale / count)
        offset = out.offset(0.0, zero * math.prod(kernel) * (factor / 2**24))
        fields |= {"stride": pool.stride, "zero": zero} | out.limits
        made = rt.IntegerAveragePool(kernel, factor, offset, **fields)
        return _Bytes(self._push(made, source.value), out.grid)

    def _scaled(
        self,
        step: rt.ScaleShift,
        shape: Shape,
        source: _Bytes,
        grid: Grid,
        limits: tuple[float, float],
    ) -> _Bytes:
        """A scale and a shift for each channel, as a depthwise convolution of one tap."""
        image = shape if 1 < len(shape) <= MOST_AXES + 1 else (shape[0], math.prod(shape[1:]))
        weight = step.scale.reshape(-1, *(1,) * len(image))
        layer = rt.Convolution(weight, step.bias, groups=len(weight))
        if image != shape:
            source = source._replace(value=self._push(rt.Reshape(image), source.value))
        fields = {"groups": layer.groups}
        out = self._summed(layer, row_scales(weight), fields, [source], grid, limits)
        return out if image == shape else _Bytes(self._push(rt.Reshape(shape), out.value), out.grid)

    def _bordered(self, value: int, padding: Shape) -> tuple[_Bytes | None, dict[str, Any]]:
        """A window's input without any border of zeros, and the whole border as fields."""
        step, inputs = self.old[value - 1] if value else (None, ())
        has_pad, fields = border(step, padding, 0)
        if not has_pad:
            return self.as_bytes(value), fields
        return self.as_bytes(inputs[0]) or self.as_bytes(inputs[0], self.grids.get(value)), fields

    def _sources(self, values: Collection[int]) -> list[_Bytes]:
        return [source for value in values if (source := self.as_bytes(value))]

    def _looked_up(self, source: _Bytes, levels: Array, grid: Grid) -> _Bytes:
        table = grid.nearest(levels)
        is_same = (table == np.arange(256)).all()
        return _Bytes(source.value if is_same else self._push(rt.Lookup(table), source.value), grid)

    def _push(self, primitive: Primitive, *inputs: int) -> int:
        self.nodes.append(Node(primitive, inputs))
        return len(self.nodes)


def _has_one_divisor(pool: rt.AveragePool, shape: Shape) -> bool:
    """Whether every window is divided by the size of the kernel."""
    overhangs = any(axis.extent > axis.size - 2 * axis.start for axis in pool.axes(shape))
    is_whole = pool.count_include_pad or not any(pool.padding)
    return pool.window.rank <= MOST_AXES and is_whole and not overhangs
