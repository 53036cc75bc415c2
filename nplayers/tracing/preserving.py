"""Undoing what a user's `forward` does besides computing its output."""

import copy
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.random import generator
from nplayers.runtime.checks import is_array

# How many times as far as it has come a counter is moved on: past any warm-up.
_LEAP = 1_000_000


class Snapshot:
    """The attributes of some objects, all that they hold, and the random generators' states."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self._undo: list[Callable[[], object]] = []
        self._numbers: list[tuple[dict[Any, Any], Any, float]] = []
        self._generators: list[Any] = [random, np.random, generator()]
        # Holding each object keeps its id its own.
        seen: dict[int, Any] = {id(owner): owner for owner in owners}
        # The user's own objects and namespaces are entered. A logger, say, is not the model's.
        self._packages = {"__main__", "types", *map(_package, seen.values())} - {"nplayers"}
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
