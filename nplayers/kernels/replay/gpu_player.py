"""Replaying a recording on a GPU: a list of calls whose arguments are bound once, to an arena."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, device_of

from ..buffers import aligned
from ..cuda.launching import packed
from .gpu_placeholder import GpuMemory
from .gpu_recorder import GpuRecorder, Launch
from .placeholder import Memory, View, replaced
from .player import bound_callback, plan_memory
from .recorder import Callback, real_array


class GpuPlayer:
    """As `Player`. A run only queues the GPU's work, and returns.

    Attributes:
        arena_bytes: The GPU memory that its temporary arrays share.
        callbacks: The names of the calls that take their results' memory from CuPy's pool.
    """

    def __init__(self, recorder: GpuRecorder, results: Iterable[View]) -> None:
        self._calls = [call for call in recorder.calls if isinstance(call, Callback)]
        self._settings = recorder.settings
        self._places, self.arena_bytes, self._outside = plan_memory(recorder, results, GpuMemory)
        self.callbacks = [
            call.name
            for call in self._calls
            if any(view and type(view.memory) is GpuMemory for view in call.results)
        ]
        self.unlink()

    def link(self, arena: Array, on_copies: bool = False) -> None:
        """Use `arena` and what the sources now give, or copies of all that a run may change."""
        self._origins = {memory: _origin(memory, on_copies) for memory in self._outside}
        self._arena = arena
        array = functools.cache(self.array)
        self._steps = [_bound(call, array) for call in self._calls]
        # Reading a value waits for the GPU. Only `on_epoch` changes one, and a link follows that.
        self._holds = all(array(view).item() == value for view, value in self._settings)

    def unlink(self) -> None:
        """Let go of all memory."""
        self._origins, self._arena, self._steps, self._holds = {}, None, [], True

    @property
    def is_linked(self) -> bool:
        """Whether it can run."""
        return self._arena is not None

    def settings_hold(self) -> bool:
        """Whether the values that the step read while it was recorded are still the same."""
        return self._holds

    def array(self, view: View) -> Array:
        """The real array for a view, until `unlink`."""
        memory, cupy = view.memory, sys.modules["cupy"]
        if not isinstance(memory, GpuMemory):
            return real_array(view, self._origins[memory])
        if 0 in view.shape:
            return cupy.empty(view.shape, view.dtype)
        if memory.source is None:
            start = self._arena.data + self._places[memory]
        else:
            start = self._origins[memory].data - memory.lead
        return cupy.ndarray(view.shape, view.dtype, start + view.offset, view.strides)

    def copies(self) -> Iterator[tuple[Array, Array]]:
        """After `link` on copies: each one on the GPU, and what its source gives now."""
        for memory, copy in self._origins.items():
            if isinstance(memory, GpuMemory) and memory.size and memory.source:
                yield copy, memory.source()

    def run(self) -> None:
        """Queue the step."""
        for step in self._steps:
            step()


def _bound(call: Callback, array: Callable[[View], Array]) -> Callable[[], Any]:
    if not isinstance(call, Launch):
        return bound_callback(call, array)
    grid, block, given = replaced(call.arguments, lambda x: array(x) if type(x) is View else x)
    # What CuPy would make of each number and structure at each launch: a pointer to its bytes.
    pointer = sys.modules["cupy"].cuda.function.CNumpyArray
    ready = [pointer(np.asarray(x)) if device_of(x) == "cpu" else x for x in packed(given)]
    return functools.partial(call.function, grid, block, tuple(ready))


def _origin(memory: Memory, copied: bool) -> Array:
    if memory.source is None:  # The host's temporary arrays are small, and share no memory.
        return aligned(memory.size)
    array = memory.real()
    return array.copy(order="K") if copied and memory.size else array
