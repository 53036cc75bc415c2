"""Running a `forward` on symbols, without regard to the batch size or change to the model."""

import copy
import itertools
import pickle
import random
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nplayers.autograd import Tensor, no_grad
from nplayers.autograd.backend import Shape, to_host
from nplayers.autograd.parameter import generator
from nplayers.runtime import Graph, Primitive
from nplayers.runtime.embedding import as_indices
from nplayers.runtime.graph import needed
from nplayers.runtime.primitive import host_float64, is_array
from nplayers.runtime.sharing import Pool

from . import batch_size
from .recording import Origin, Recording, TraceError, is_users, noting_refusals, refusal
from .symbol import Symbol

# How many times as far as it has come a counter is moved on: past any warm-up.
_LEAP = 1_000_000

# Neither is 1, which would broadcast. The second is unlikely to be the size of any other axis.
_BATCHES = (2, 67)
# The fraction of the largest output by which two graphs of one function may differ.
_ROUNDING = 1e-6


class Snapshot:
    """The attributes of some objects, all that they hold, and the random generators' states."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self._undo: list[Callable[[], object]] = []
        self._numbers: list[tuple[dict[Any, Any], Any, float]] = []
        self._generators: list[Any] = [random, np.random, generator()]
        # Holding each object keeps its id its own.
        seen: dict[int, Any] = {id(owner): owner for owner in owners}
        # The user's own objects and namespaces are entered. A logger, say, is not the model's.
        self._packages = {"__main__", "types", *filter(is_users, map(_package, seen.values()))}
        waiting: list[Any] = [vars(owner) for owner in seen.values()]
        for kind in {type(owner) for owner in seen.values()}:
            waiting += [each for each in vars(kind).values() if isinstance(each, list | dict)]
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen[id(value)] = value
                waiting += self._keep(value)
        self._states = [_random_state(each) for each in self._generators]

    def drew_random_numbers(self) -> bool:
        """Whether a global generator, or one that the objects hold, has moved on since."""
        return any(self._moved())

    def advance_counters(self, run: Callable[[], object]) -> bool:
        """Move far on each number that has changed and that `run` changes again, if any."""
        if not (changed := list(_changed(self._numbers))):
            return False
        run()
        counters = list(_changed([(holder, key, new) for holder, key, _, new in changed]))
        for holder, key, old, new in counters:
            later = holder[key] + (new - old) * _LEAP
            if isinstance(later, Tensor):
                holder[key].data = later.data
            else:
                holder[key] = later
        return bool(counters)

    def restore(self) -> None:
        """Put everything back as it was."""
        for undo in self._undo:
            undo()
        for moved, state in self._moved():
            if isinstance(moved, np.random.Generator):
                moved.bit_generator.state = state
            else:
                (moved.set_state if hasattr(moved, "set_state") else moved.setstate)(state)

    def _keep(self, value: Any) -> Iterable[Any]:
        """Note how to restore one object, and give the objects inside it."""
        if isinstance(value, Tensor):
            if not value.symbolic:
                self._undo.append(partial(_rebind, value, value.data))
                return [value.data]
        elif is_array(value) and hasattr(value, "flags"):
            if getattr(value.flags, "writeable", True) and not isinstance(value, np.memmap):
                self._undo.append(partial(value.__setitem__, ..., value.copy()))
        elif isinstance(value, dict | list | set | deque):
            self._undo.append(partial(_refill, value, copy.copy(value)))
            if not isinstance(value, dict):
                return value
            for key, each in value.items():
                if (number := _number(each)) is not None:
                    self._numbers.append((value, key, number))
            return value.values()
        elif isinstance(value, tuple):
            return value
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self._generators.append(value)
        elif _package(value) in self._packages and hasattr(value, "__dict__"):
            return [vars(value)]
        return []

    def _moved(self) -> Iterator[tuple[Any, Any]]:
        for each, state in zip(self._generators, self._states, strict=True):
            if pickle.dumps(_random_state(each)) != pickle.dumps(state):  # Some hold arrays.
                yield each, state


def _number(value: Any) -> Any:
    """The value of a number, or of a tensor with one element; None for anything else."""
    if isinstance(value, Tensor) and not value.symbolic and value.size == 1:
        value = value.item()
    return value if type(value) in (int, float) else None


def _changed(numbers: Iterable[tuple[Any, Any, Any]]) -> Iterator[tuple[Any, Any, Any, Any]]:
    for holder, key, old in numbers:
        if (new := _number(holder.get(key))) is not None and abs(new - old) > 0:
            yield holder, key, old, new


def _package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _rebind(tensor: Tensor, data: Any) -> None:
    if tensor.data is not data:
        tensor.data = data


def _refill(container: Any, items: Any) -> None:
    if isinstance(container, dict):  # Never empty, since another thread may be reading a layer.
        for key in container.keys() - items.keys():
            del container[key]
        for key, item in items.items():
            container[key] = item
    elif isinstance(container, list):
        container[:] = items
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _random_state(source: Any) -> Any:
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state
    return source.get_state() if hasattr(source, "get_state") else source.getstate()


class Trace(NamedTuple):
    """A `forward` as a graph, and the line that made each node.

    `calls` has the outermost modules that it called, each with the shape of its input.
    """

    graph: Graph
    origins: list[Origin]
    calls: list[tuple[Any, Shape]]


def trace(
    forward: Callable[[Tensor], Any], name: str, shape: Shape, dtype: Any, device: str
) -> Trace:
    """What `forward`, of the module called `name`, does to each sample of one shape."""
    lowered: dict[Any, Any] = {}
    whole, pool = Origin.of(forward, name), Pool()

    def run(batch: int) -> Trace:
        recording = Recording(batch, device, lowered, pool)
        with noting_refusals() as caught:
            y = forward(Symbol(recording, 0, shape, dtype))
        if caught:
            raise caught[0]
        if not isinstance(y, Symbol) or y.recording is not recording:
            kind = type(y).__name__
            reason = "not one tensor computed from its input: a model has one input and one output"
            raise refusal(f"returns a {kind}, {reason}", whole)
        if y.batch_axis:
            raise refusal(f"returns the batch as axis {y.batch_axis}, not as the first", whole)
        recording.check_casts(y.value)
        origins = [recording.origins[place] for place in needed(recording.nodes, y.value)]
        return Trace(Graph.pruned(recording.nodes, y.value), origins, recording.calls)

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
    return first


def _first_difference(first: Trace, second: Trace, whole: Origin) -> Origin | None:
    """The line at which two runs part, if they do."""
    pairs = itertools.zip_longest(first.graph.nodes, second.graph.nodes)
    for place, (one, other) in enumerate(pairs):
        if one is None or other is None or not equal(one, other):
            origins = [*first.origins[place : place + 1], *second.origins[place : place + 1]]
            return next((origin for origin in origins if origin.file), whole)
    return None


def _agree(first: Trace, second: Trace, shape: Shape) -> bool:
    """Whether two runs give the same numbers for random samples, in whatever shape."""
    x: Any = np.random.default_rng(0).standard_normal((2, *shape))
    x[1] = np.abs(x[1])  # For a model that is only meant for positive inputs.
    if (x := as_indices(x, first.graph)) is None:
        return True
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
