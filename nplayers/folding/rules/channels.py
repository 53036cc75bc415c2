"""Dead channels: those that weight decay or pruning has cut off from the input or the output.

A weight's size says nothing, since its input may be huge or a later layer may scale it up. So a
channel is judged by the fraction that it carries from each input of the layer that makes it to
each output of the layer that reads it, which no rescaling changes.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nplayers import runtime as rt
from nplayers.artifact.precision import outputs, relative_errors
from nplayers.autograd.backend import Array, Shape
from nplayers.runtime.embedding import as_indices
from nplayers.runtime.sharing import has_any, shared_weights

# The part of the tolerance that one channel may use. More would drop channels that are less dead.
_ONE_CHANNEL = 1e-2
# The sizes of the inputs on which a graph without its nearly dead channels is tried.
_PROBE_SIZES = 1e3 ** np.arange(-1, 7)
# Functions with a slope of about 1 at most. A root or a sign can make much of a tiny change.
_GENTLE = frozenset(
    "abs elu gelu gelu_tanh hardsigmoid hardswish mish sigmoid silu softplus tanh".split()  # noqa: SIM905
)


def drop_dead_channels(
    graph: rt.Graph, shape: Shape, tolerance: float, fired: Counter[str]
) -> rt.Graph:
    """A flat float64 graph without the channels that carry nothing, within `tolerance`.

    The channels that carry the rest may be saturated or switched off. So unless only exactly dead
    ones go, the result must also give the graph's outputs on noise of every size.
    """
    exact = _without_dead(graph, shape, 0.0)
    best = _without_dead(exact, shape, _ONE_CHANNEL * tolerance) if tolerance else exact
    if best is not exact and not _agree(best, exact, shape, tolerance):
        best = exact
    widths = zip(graph.nodes, graph.shapes(shape)[1:], best.shapes(shape)[1:], strict=True)
    if count := sum(old[0] - new[0] for (step, _), old, new in widths if _mixes(step)):
        fired["dead channels dropped"] += count
    return best


def _without_dead(graph: rt.Graph, shape: Shape, limit: float) -> rt.Graph:
    """The graph itself if no channel carries `limit` or less. Each that goes may kill others."""
    while True:
        nodes, shapes, changed = list(graph.nodes), graph.shapes(shape), False
        for places in _paths(graph, shapes):
            path = [nodes[place].primitive for place in places]
            with np.errstate(all="ignore"):
                narrower = _narrowed(path, [shapes[place + 1] for place in places], limit)
            for place, primitive in zip(places, narrower, strict=False):
                nodes[place], changed = rt.Node(primitive, nodes[place].inputs), True
        if not changed:
            return graph
        graph = rt.Graph(nodes)


def _paths(graph: rt.Graph, shapes: Sequence[Shape]) -> Iterator[list[int]]:
    """The places of each chain from one layer to the next in which the channels stay apart."""
    readers = graph.reader_counts
    begun: dict[int, list[int]] = {}  # By their last value.
    shared = shared_weights(graph)
    for place, (step, (source, *_)) in enumerate(graph.nodes):
        if has_any(step, shared):  # Each use would keep other channels.
            continue
        path = begun.pop(source, None) if readers[source] == 1 else None
        if _mixes(step) and (isinstance(step, rt.Convolution) or len(shapes[source]) == 1):
            if path:
                yield [*path, place]
            begun[place + 1] = [place]
        elif path and _keeps_apart(step, shapes[source], shapes[path[0] + 1][0]):
            begun[place + 1] = [*path, place]


def _mixes(step: rt.Primitive) -> bool:
    return isinstance(step, rt.Dense) or (isinstance(step, rt.Convolution) and step.groups == 1)


def _keeps_apart(step: rt.Primitive, shape: Shape, channels: int) -> bool:
    """Whether each of `channels` equal parts of the first axis comes from its own part alone."""
    match step:
        case rt.Convolution():
            return step.groups == shape[0]
        case rt.Pad():
            return step.is_spatial
        case rt.Reduce():
            return 0 not in step.axes
        case rt.Reshape():
            return bool(step.shape) and step.shape[0] % channels == 0
    pointwise = rt.Rectifier | rt.Clip | rt.Elementwise | rt.Binarize | rt.ScaleShift
    return isinstance(step, pointwise | rt.AveragePool | rt.MaxPool)


def _narrowed(path: Sequence[Any], shapes: Sequence[Shape], limit: float) -> list[rt.Primitive]:
    """A path, whose steps give `shapes`, without its dead channels; empty if it has none."""
    first, *steps, last = path
    channels = len(first.weight)
    made = first.weight.reshape(channels, first.weight.shape[1], -1)
    read = last.weight.reshape(len(last.weight), channels, -1)
    gains = np.ones(channels)
    for step in steps:
        gains = gains * _gain(step, channels)
        limit *= not isinstance(step, rt.Binarize)
        limit *= not isinstance(step, rt.Elementwise) or step.function in _GENTLE
    # Most layers end here, at the cost of one pass over their weights.
    sizes = np.einsum("cjt,cjt->c", made, made) * np.einsum("oct,oct->c", read, read) * gains**2
    if channels == 1 or not (dead := sizes <= limit**2 * sizes.max()).any():
        return []

    into, out_of = np.abs(made).sum(axis=2), np.abs(read).sum(axis=2)
    carried = into * gains[:, None]
    totals = out_of @ carried
    fractions = (out_of.T @ np.where(totals > 0, 1 / totals, 0)) * carried
    dead &= fractions.max(axis=1) <= limit

    # What is left of such a channel is what the steps make of its bias.
    x = np.zeros((1, *shapes[0]))
    if first.bias is not None:
        x += first.bias.reshape(-1, *(1,) * (x.ndim - 2))
    rest = rt.Graph.of(steps).run(x).reshape(shapes[-2][0], -1)
    level, bias = rest[:, 0], np.zeros(len(read)) if last.bias is None else last.bias
    # A bias can stand for it if it is the same everywhere, the zeros of any padding included.
    uneven = np.abs(rest - (0 if any(getattr(last, "padding", ())) else level[:, None]))
    errors = out_of * uneven.reshape(channels, -1).max(axis=1)
    whole = np.abs(bias) + out_of @ np.abs(rest).reshape(channels, -1).max(axis=1)
    dead &= np.isfinite(whole).all() & (errors <= limit * whole[:, None]).all(axis=0)
    dead[0] &= not dead.all()
    if not dead.any():
        return []

    def kept(size: int) -> Array:
        return (~dead).repeat(size // channels)

    columns = kept(len(level))
    sums = last.weight[:, ~columns].reshape(len(read), (~columns).sum(), -1).sum(axis=2)
    bias = bias + sums @ level[~columns]
    weight = np.ascontiguousarray(last.weight[:, columns])
    last = dataclasses.replace(last, weight=weight, bias=bias if bias.any() else None)
    pairs = zip(path[:-1], shapes, strict=False)
    return [*(_only(step, kept(after[0])) for step, after in pairs), last]


def _gain(step: rt.Primitive, channels: int) -> Array:
    """The most by which a step enlarges a change in each channel, up to a common factor."""
    match step:
        case rt.Convolution():
            each = np.abs(step.weight).reshape(len(step.weight), -1).sum(axis=1)
        case rt.ScaleShift():
            each = np.abs(step.scale)
        case rt.Rectifier() if step.slope is not None:
            each = np.maximum(np.abs(step.slope), 1)
        case _:
            each = np.ones(1)
    return each.reshape(channels, -1).max(axis=1) if len(each) > 1 else each


def _only(step: Any, kept: Array) -> Any:
    """A step with only those of its output channels that are `kept`."""
    changes: dict[str, Any] = {
        name: value[kept]
        for name, value in step.values().items()
        if isinstance(value, np.ndarray) and len(value) == len(kept)
    }
    if isinstance(step, rt.Reshape):
        changes["shape"] = (int(kept.sum()), *step.shape[1:])
    elif isinstance(step, rt.Convolution) and step.groups > 1:
        changes["groups"] = step.groups * int(kept.sum()) // len(kept)
    return dataclasses.replace(step, **changes)


def _agree(graph: rt.Graph, original: rt.Graph, shape: Shape, tolerance: float) -> bool:
    """Whether two graphs give the same outputs on noise of each size and each sign."""
    rng = np.random.default_rng(0)
    for size in _PROBE_SIZES:
        noise = size * rng.standard_normal(shape)
        if (x := as_indices(np.stack([noise, np.abs(noise), -np.abs(noise)]), original)) is None:
            return False
        found, expected = outputs(graph, x), outputs(original, x)
        if any(relative_errors(found[[n]], expected[[n]])[0] > tolerance for n in range(len(x))):
            return False
    return True
