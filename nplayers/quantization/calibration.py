"""What samples tell about a float graph: the grid of each value, and better weights to round."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nplayers import runtime as rt
from nplayers.autograd.backend import Array, Shape
from nplayers.progress import tracked
from nplayers.runtime import Graph, Node, Primitive
from nplayers.runtime.quantized import rounded_rows, scaled_rows, weight_names
from nplayers.runtime.shaping import Selection
from nplayers.runtime.sharing import has_any, shared_weights

from .lowering import Grid, fusions, is_pointwise, row_scales, sole_readers, starts_integers

# The numbers in a batch's largest value: enough to amortize a call, and few enough for the cache.
_BATCH_NUMBERS = 1 << 19
# A histogram bins floats by their leading bits, four bins to an octave. More would place the ends
# of a range more finely, and tell more of a sample.
_BIN_SHIFT = 21
# By how many bins a range may stop short of its extreme.
_CLIPS_TRIED = 12
# The room left above the extremes of outputs, and of values with at most so many numbers. Each of
# those counts, and the samples show too few of them to have met the largest.
_HEADROOM, _FEW_NUMBERS = 1.5, 1024
# On its input's own grid a small window's mean is often a tie, and ties all round one way.
_OFF_TIES = 1.06
# A channel is amplified at most so many times, as it may be quiet only in these samples.
_MOST_GAIN = 16
# Inputs are standardized if one grid would leave a channel fewer than 256 / this many levels.
_UNEVEN = 8


class Statistics(NamedTuple):
    """Of one value: each channel's extremes, the mean sample, and a histogram of all but 0."""

    low: Array
    high: Array
    mean: Array
    counts: Array


def observe(graph: Graph, samples: Array) -> list[Statistics]:
    """The statistics of each value of a flat graph."""
    found: dict[int, Statistics] = {}

    def note(value: int, x: Array) -> None:
        rows = x.reshape(len(x), *x.shape[1:2] or (1,), -1)
        low, high = rows.min(axis=0).min(axis=1), rows.max(axis=0).max(axis=1)
        old = found.get(value, Statistics(low, high, 0.0, 0))
        mean = old.mean + x.sum(axis=0) / len(samples)
        bins = x.astype(np.float32, copy=False).ravel("K").view(np.uint32) >> _BIN_SHIFT
        counts = old.counts + np.bincount(bins, minlength=1 << 32 - _BIN_SHIFT)
        counts[:: len(counts) // 2] = 0
        low, high = np.minimum(low, old.low), np.maximum(high, old.high)
        found[value] = Statistics(low, high, mean, counts)

    def noting(value: int, primitive: Primitive) -> Any:
        def run(*inputs: Array) -> Array:
            note(value, y := primitive.run(*inputs))
            return y

        return run

    run = graph.with_functions(noting(v, node.primitive) for v, node in enumerate(graph.nodes, 1))
    with np.errstate(all="ignore"):
        for batch in tracked(list(batches(graph, samples)), "calibrating", "batches"):
            note(0, batch)
            run(batch)
    return [found[value] for value in range(len(found))]


def batches(graph: Graph, samples: Array) -> Iterator[Array]:
    """The samples, a few at a time."""
    size = max(_BATCH_NUMBERS // graph.workspace(samples.shape[1:]), 1)
    return (samples[start : start + size] for start in range(0, len(samples), size))


def choose_grids(graph: Graph, shape: Shape, seen: list[Statistics]) -> dict[int, Grid]:
    """A grid for each value that is stored and finite.

    Activations after the last weights get none, so that a final sigmoid stays in float. Nor do the
    steps from a layer to a divisor or a logarithm, such as a variance, which must not round to 0.
    """
    fused, leads_to_weights = fusions(graph, shape), set[int]()
    delicate = _before_poles(graph, fused)
    for made, (primitive, inputs) in reversed(list(enumerate(graph.nodes, 1))):
        if made in leads_to_weights or starts_integers(primitive):
            leads_to_weights.update(inputs)
    grids = {}
    for value, (low, high, mean, counts) in enumerate(seen):
        is_late = value not in leads_to_weights
        if value in fused or value in delicate or not np.isfinite([low, high]).all():
            continue
        if is_late and value and value not in fused.values():
            primitive, inputs = graph.nodes[value - 1]
            if is_pointwise(primitive) and len(inputs) == 1:
                continue
        room = _HEADROOM if is_late or mean.size <= _FEW_NUMBERS else 1
        below, above = _ends(counts, may_clip=room == 1)
        if grid := _grid(room * below, room * above):
            grids[value] = grid
    for made, (pool, (source, *_)) in enumerate(graph.nodes, 1):
        if isinstance(pool, rt.AveragePool) and made in grids and source in grids:
            scale = max(grids[made].scale, 2 * grids[source].scale / math.prod(pool.kernel_size))
            grids[made] = grids[made]._replace(scale=float(np.float32(_OFF_TIES * scale)))
    for value, made in sorted(sole_readers(graph).items(), reverse=True):
        is_joined = isinstance(graph.nodes[made - 1].primitive, rt.Concat)
        if is_joined and value in grids and made in grids:
            grids[value] = grids[made]  # So that joining them is only a copy.
    return grids


def _before_poles(graph: Graph, fused: dict[int, int]) -> set[int]:
    """The values between the layers and a divisor or a logarithm. A mean counts as no layer."""
    layers, found = set[int](), set[int]()
    for made, (step, inputs) in reversed(list(enumerate(graph.nodes, 1))):
        if starts_integers(step) and np.ptp(step.arrays()[0]):
            layers.add(made)
        elif made in found or _has_pole(step):
            found.update(inputs)
    found -= {graph.nodes[made - 1].inputs[0] for made in layers}
    for value in sorted(fused):
        if value in layers:
            layers.add(fused[value])
    return found - layers


def _has_pole(step: Primitive) -> bool:
    if not isinstance(step, rt.Elementwise):
        return False
    return step.function == "log" or (step.function == "power" and step.parameter < 1)


def pixel_grids(graph: Graph, shape: Shape) -> dict[int, Grid]:
    """The grids of an image and of what only moves or normalizes it, which black and white span."""
    extremes = {0: np.stack([np.zeros(shape, np.float32), np.ones(shape, np.float32)])}
    for made, (step, inputs) in enumerate(graph.nodes, 1):
        if inputs[0] in extremes and isinstance(step, Selection | rt.Pad | rt.ScaleShift):
            extremes[made] = step.run(extremes[inputs[0]])
    ranges = {v: (min(float(x.min()), 0), max(float(x.max()), 0)) for v, x in extremes.items()}
    return {
        value: Grid(float(np.float32((high - low) / 255)), round(255 * low / (low - high)))
        for value, (low, high) in ranges.items()
        if 1e-30 < high - low < 1e30
    }


def _grid(below: float, above: float) -> Grid | None:
    """The grid from `-below` to `above`."""
    if not 1e-30 < below + above < 1e30:
        return None
    zero = min(max(round(255 * below / (below + above)), below > 0), 255 - (above > 0))
    scale = max(below / max(zero, 1), above / max(255 - zero, 1))
    return Grid(float(np.float32(scale)), int(zero))


def _ends(counts: Array, may_clip: bool) -> tuple[float, float]:
    """How far a grid reaches below 0 and above, for the least squared error or for no clipping.

    Both are edges of the histogram's bins. The true extremes would give away a sample's number.
    """
    sides, edges = counts.reshape(2, -1)[::-1], _edges()
    ends = [edges[np.flatnonzero(side)[-1] + 1] if side.any() else 0.0 for side in sides]
    for place, side in enumerate(sides if may_clip else ()):
        if (bins := np.flatnonzero(side)).size:
            tried = edges[max(bins[-1] + 1 - _CLIPS_TRIED, 1) : bins[-1] + 2]
            beyond = np.maximum((edges[bins] + edges[bins + 1]) / 2 - tried[:, None], 0)
            rounding = counts.sum() * ((tried + ends[1 - place]) / 255) ** 2 / 12
            ends[place] = tried[np.argmin(rounding + beyond**2 @ side[bins])]
    return float(ends[0]), float(ends[1])


def _edges() -> Array:
    """The least magnitude in each bin, up to infinity."""
    bits = np.arange((0x7F800000 >> _BIN_SHIFT) + 1, dtype=np.uint32) << _BIN_SHIFT
    return bits.view(np.float32).astype(np.float64)


def standardized(graph: Graph, seen: list[Statistics]) -> Graph:
    """The same function, where inputs of very different ranges are brought to one before a layer.

    Folding merges a normalization into the first layer, whose columns then suit no single grid.
    """
    nodes: list[Node] = []
    numbers, is_raw, shared = [0], [True], shared_weights(graph)
    for layer, inputs in graph.nodes:
        reads = tuple(numbers[value] for value in inputs)
        is_raw.append(all(is_raw[value] for value in inputs) and not starts_integers(layer))
        low, high, mean, _ = seen[inputs[0]]
        if (
            is_raw[inputs[0]]
            and _can_rescale(layer, mean.shape, shared)
            and np.isfinite(mean).all()
        ):
            if any(getattr(layer, "padding", ())):  # A border of zeros allows no shift.
                low, high = np.minimum(low, 0), np.maximum(high, 0)
            spans, whole = high - low, max(high.max(), 0) - min(low.min(), 0)
            if spans.any() and _UNEVEN * spans[spans > 0].min() < whole:
                # In powers of two and their whole multiples, which tell nothing of one sample.
                spans = np.where(spans > 0, spans, np.maximum(np.abs(high), spans[spans > 0].min()))
                gain = 2 ** -np.ceil(np.log2(spans))
                shift = -np.trunc((low + high) / 2 * gain)
                nodes.append(Node(rt.ScaleShift(gain, shift), reads))
                layer, reads = _undoing(layer, gain, shift), (len(nodes),)
        nodes.append(Node(layer, reads))
        numbers.append(len(nodes))
    return Graph(nodes) if len(nodes) > len(graph.nodes) else graph


def equalized(graph: Graph, shape: Shape, seen: list[Statistics]) -> Graph:
    """The same function, where quiet channels between two layers fill more of their grid.

    The first layer amplifies a channel and the second undoes that, which coarsens its other
    weights. Going half way, on a logarithmic scale, shares the loss between them.
    """
    nodes, shapes, readers = list(graph.nodes), graph.shapes(shape), sole_readers(graph)
    shared = shared_weights(graph)
    for first in range(1, len(nodes) + 1):
        if not _can_rescale(nodes[first - 1].primitive, shapes[first], shared):
            continue
        value = measured = first
        while value in readers and _keeps_gain(step := nodes[readers[value] - 1].primitive):
            value = readers[value]
            measured = value if isinstance(step, rt.Rectifier) else measured
        if value not in readers:
            continue
        second = readers[value]
        sizes = np.maximum(-seen[measured].low, seen[measured].high)
        if (
            _can_rescale(nodes[second - 1].primitive, shapes[value], shared)
            and 0 < sizes.max() < np.inf
        ):
            ratios = sizes.max() / np.where(sizes > 0, sizes, sizes.max()).astype(np.float64)
            gain = np.float32(np.minimum(2 ** (np.floor(np.log2(ratios)) / 2), _MOST_GAIN))
            before = nodes[first - 1].primitive.scaled(gain, 0 * gain, shapes[first])
            after = _undoing(nodes[second - 1].primitive, gain, 0 * gain)
            nodes[first - 1] = Node(before or nodes[first - 1].primitive, nodes[first - 1].inputs)
            nodes[second - 1] = Node(after, nodes[second - 1].inputs)
    return Graph(nodes)


def _can_rescale(layer: Primitive, shape: Shape, shared: set[int]) -> bool:
    """Whether a layer's weight is its own, and has the channels of such samples on axis 1."""
    mixes = starts_integers(layer) and (isinstance(layer, rt.Convolution) or len(shape) == 1)
    return mixes and not has_any(layer, shared)


def _keeps_gain(step: Primitive) -> bool:
    """Whether a positive factor on each channel passes through."""
    if isinstance(step, rt.Pad):
        return step.is_spatial and not step.value
    return isinstance(step, rt.Rectifier | rt.MaxPool | rt.AveragePool)


def _undoing(layer: Any, gain: Array, shift: Array) -> Any:
    """A layer that gives for `gain · x + shift` what this one gives for x."""
    weight, groups = layer.weight.astype(np.float64), getattr(layer, "groups", 1)
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    grouped = grouped / gain.reshape(groups, 1, -1, 1)
    moved = (grouped * shift.reshape(groups, 1, -1, 1)).sum(axis=(2, 3)).reshape(-1)
    bias = (0 if layer.bias is None else layer.bias) - moved
    weight = grouped.reshape(weight.shape)
    return dataclasses.replace(layer, weight=np.float32(weight), bias=np.float32(bias))


def rounded(layer: Any, mean: Array) -> Any:
    """A dense layer or a convolution with int8 weights, and a bias that keeps its mean output."""
    scale = row_scales(layer.weight)
    weight = scaled_rows(rounded_rows(layer.weight, scale), scale)
    if not np.isfinite(mean).all():
        return dataclasses.replace(layer, weight=weight)
    lost = dataclasses.replace(layer, weight=layer.weight - weight, bias=None).run(mean[None])
    lost = np.moveaxis(lost, -1 if isinstance(layer, rt.Dense) else 1, 0).reshape(len(weight), -1)
    bias = lost.mean(axis=1) + (0 if layer.bias is None else layer.bias)
    return dataclasses.replace(layer, weight=weight, bias=np.float32(bias))


def with_int8_weights(primitive: Primitive) -> Primitive:
    """A float primitive with its weights, and those of any inside it, stored as int8."""
    if names := weight_names(type(primitive)):
        return rt.Int8Weights(primitive, [row_scales(getattr(primitive, name)) for name in names])
    if isinstance(primitive, rt.SplitBlock):  # Its rest must stay a `Collapsed` itself.
        return rt.SplitBlock(with_int8_weights(primitive.front), primitive.rest)  # type: ignore[arg-type]
    return primitive.map_inner(lambda stages: list(map(with_int8_weights, stages)))
