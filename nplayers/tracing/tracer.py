"""Running a `forward` on symbols, and making sure that the batch size played no part."""

import itertools
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Shape, to_host
from nplayers.runtime import Graph, Primitive
from nplayers.runtime.checks import is_array
from nplayers.runtime.cutting import cut
from nplayers.runtime.graph import needed
from nplayers.runtime.primitive import host_float64

from . import batch_size
from .errors import Origin, TraceError, refusal
from .recording import Recording
from .symbol import Symbol

# Neither is 1, which would broadcast. The second is unlikely to be the size of any other axis.
_BATCHES = (2, 67)
# The share of the largest output by which two graphs of one function may differ.
_ROUNDING = 1e-6


class Trace(NamedTuple):
    """A `forward` as stages, and the outermost modules that it calls, with their inputs' shapes."""

    stages: list[Primitive]
    calls: list[tuple[Any, Shape]]


class _Run(NamedTuple):
    graph: Graph
    origins: list[Origin]
    calls: list[tuple[Any, Shape]]


def trace(
    forward: Callable[[Tensor], Any], name: str, shape: Shape, dtype: Any, device: str
) -> Trace:
    """What `forward`, of the module called `name`, does to each sample of one shape."""
    lowered: dict[Any, Any] = {}
    whole = Origin.of(forward, name)

    def run(batch: int) -> _Run:
        recording = Recording(batch, device, lowered)
        y = forward(Symbol(recording, 0, shape, dtype))
        if not isinstance(y, Symbol) or y.recording is not recording:
            kind = type(y).__name__
            raise refusal(f"returns a {kind}, not one tensor computed from its input", whole)
        if y.batch_axis:
            raise refusal(f"returns the batch as axis {y.batch_axis}, not as the first", whole)
        origins = [recording.origins[place] for place in needed(recording.nodes, y.value)]
        return _Run(Graph.pruned(recording.nodes, y.value), origins, recording.calls)

    with no_grad(), batch_size.watching() as turning:
        first = run(_BATCHES[0])
        try:
            second = run(_BATCHES[1])
        except TraceError:
            raise
        except Exception as error:
            origin = Origin.among(list(traceback.walk_tb(error.__traceback__))[::-1])
            raise refusal(f"works for only some batch sizes: {error}", origin) from error
        try:
            lone = run(1)
        except Exception:  # A symbol cannot always tell a batch of 1 from another axis of 1.
            lone = first
        if parting := _first_difference(first, second, whole):
            raise refusal(
                "depends on the size of the batch, or changes from one call to the next", parting
            )
        for size, origin in list(turning.items()):
            try:
                other = run(size)
            except AssertionError:  # The model itself does not take that size.
                continue
            except Exception as error:
                reason = f"branches on the size of the batch, and for {size} cannot be traced"
                raise refusal(f"{reason}: {error}", origin) from error
            if size > 1 and _first_difference(first, other, whole):  # 1 is compared by value.
                raise refusal(f"depends on the size of the batch: it differs for {size}", origin)
    # Axes of 1 broadcast and squeeze, so there the same function may well have other nodes.
    if (parting := _first_difference(first, lone, whole)) and not _agree(first, lone, shape):
        raise refusal("treats a batch of one sample otherwise than a larger one", parting)
    return Trace(cut(first.graph, shape), first.calls)


def _first_difference(first: _Run, second: _Run, whole: Origin) -> Origin | None:
    """The line at which two runs part, if they do."""
    pairs = itertools.zip_longest(first.graph.nodes, second.graph.nodes)
    for place, (one, other) in enumerate(pairs):
        if one is None or other is None or not equal(one, other):
            origins = [*first.origins[place : place + 1], *second.origins[place : place + 1]]
            return next((origin for origin in origins if origin.file), whole)
    return None


def _agree(first: _Run, second: _Run, shape: Shape) -> bool:
    """Whether two runs give the same numbers for random samples, in whatever shape."""
    x = np.random.default_rng(0).standard_normal((2, *shape))
    x[1] = np.abs(x[1])  # For a model that is only meant for positive inputs.
    with np.errstate(all="ignore"):
        a, b = (run.graph.map_arrays(host_float64).run(x).ravel() for run in (first, second))
    slack = _ROUNDING * np.abs(a[np.isfinite(a)]).max(initial=0)
    return a.size == b.size and np.allclose(a, b, rtol=0, atol=slack, equal_nan=True)


def equal(a: Any, b: Any) -> bool:
    """Whether two primitives, or lists of them, are the same to the last bit."""
    if a is b:
        return True
    if isinstance(a, Primitive):
        return type(a) is type(b) and equal([*a.values().values()], [*b.values().values()])
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(equal, a, b))
    if is_array(a) or isinstance(a, float):
        return b is not None and np.array_equal(to_host(a), to_host(b), equal_nan=True)
    return b is not None and not is_array(b) and bool(a == b)
