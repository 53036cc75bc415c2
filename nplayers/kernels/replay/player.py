"""Replaying a recording on the CPU: its temporary arrays in one arena, and its calls in a table."""

import ctypes
import functools
import itertools
import statistics
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.native.geometry import Size
from nplayers.native.pointers import address_of

from ..compiled.calling import provide_memory, resources
from ..threads import free_threads, serial_blas
from .placeholder import Memory, View, leaves, replaced
from .recorder import (
    MOST_ARGUMENTS,
    WORD,
    Call,
    Callback,
    Recorder,
    Struct,
    laid_out_like,
    real_array,
)

_ALIGNMENT = 64
_CALL_WORDS = 1 + MOST_ARGUMENTS

# A step of less than this may be quicker on one thread, since cores are slow to pass data.
_SHORT_SECONDS = 0.002
# So it runs this often each way, once in so many steps. More trials choose better, and cost more.
_TRIALS, _TRIED_EVERY = 12, 2048


class Player:
    """A recording, planned. `link` gives it memory, after which each `run` is one step.

    `results` stay readable after a run, through `array`.

    Attributes:
        arena_bytes: The memory that its temporary arrays share.
        callbacks: The names of the Python functions that a run calls.
    """

    def __init__(self, recorder: Recorder, results: Iterable[View], library: Any) -> None:
        calls = recorder.calls
        self._places, self.arena_bytes, self._given = plan_memory(recorder, results, Memory)
        self._constants, self._settings = recorder.constants, recorder.settings
        self.callbacks = [call.name for call in calls if isinstance(call, Callback)]
        self._replay, self._threads = library.replay, _ThreadChoice()
        self._replay.restype = Size
        self._lay_out([call for call in calls if isinstance(call, Call)], library)
        # Each callback, and each stretch of the table between two.
        self._parts: list[Callback | range] = []
        done = 0
        for is_c, some in itertools.groupby(calls, lambda call: isinstance(call, Call)):
            part: list[Any] = list(some)
            self._parts += [range(done, done := done + len(part))] if is_c else part
        self.unlink()

    def link(self, arena: Array, on_copies: bool = False) -> None:
        """Use `arena` and what the sources now give, or copies of all that a run may change."""
        arrays = [_origin(memory, on_copies) for memory in self._given]
        self._origins = dict(zip(self._given, arrays, strict=True))
        self._arena = arena
        starts = np.array([*map(address_of, [self._words, arena, *arrays])], np.uintp)
        self._words[self._slots] = starts.view(np.intp)[self._owners] + self._offsets
        self._threads.most = free_threads()
        self._steps = [self._step(part) for part in self._parts]
        self._watched = [(self.array(view), value) for view, value in self._settings]

    def unlink(self) -> None:
        """Let go of all memory but the table."""
        self._origins, self._arena, self._steps, self._watched = {}, None, [], []

    @property
    def is_linked(self) -> bool:
        """Whether it can run."""
        return self._arena is not None

    def settings_hold(self) -> bool:
        """Whether the values that the step read while it was recorded are still the same."""
        return not self._watched or all(array.item() == value for array, value in self._watched)

    def array(self, view: View) -> Array:
        """The real array for a view, until `unlink`."""
        if view.memory.source is None:
            return real_array(view, self._arena, self._places[view.memory])
        return real_array(view, self._origins[view.memory])

    def run(self) -> None:
        """Take the step."""
        before = _checksum(self._constants) if self._constants else None
        start = time.perf_counter()
        if self.callbacks:
            with serial_blas:
                for step in self._steps:
                    step()
        else:
            self._steps[0]()
        self._threads.note(time.perf_counter() - start)
        if before is not None:
            constants, self._constants = self._constants, []
            if _checksum(constants) != before:
                raise RuntimeError("a C kernel wrote into an array that did not come from `empty`")

    def _lay_out(self, calls: Sequence[Call], library: Any) -> None:
        """The table of replay.c and after it the structs, and where `link` must put addresses."""
        words, structs = [0] * (len(calls) * _CALL_WORDS), bytearray()
        owners = {memory: number for number, memory in enumerate(self._given, 2)}
        places, shared = self._places, dict[bytes, int]()
        addresses: list[int] = []  # For each, its slot, whose memory it is in, and where.
        kernel = functools.cache(lambda name: ctypes.cast(library[name], ctypes.c_void_p).value)

        def point(slot: int, view: View) -> None:
            memory = view.memory
            addresses.extend((slot, owners.get(memory, 1), places.get(memory, 0) + view.offset))

        def store(struct: Struct) -> int:
            if not struct.pointers and struct.content in shared:
                return shared[struct.content]
            start = len(words) * WORD + len(structs)
            structs.extend(struct.content + bytes(-len(struct.content) % WORD))
            for offset, view in struct.pointers:
                point((start + offset) // WORD, view)
            return start if struct.pointers else shared.setdefault(struct.content, start)

        for number, call in enumerate(calls):
            words[number * _CALL_WORDS] = kernel(call.name) or 0
            for slot, each in enumerate(call.arguments, number * _CALL_WORDS + 1):
                if isinstance(each, View):
                    point(slot, each)
                elif isinstance(each, Struct):
                    addresses.extend((slot, 0, store(each)))
                else:
                    words[slot] = each
        self._words = np.concatenate([np.array(words, np.intp), np.frombuffer(structs, np.intp)])
        self._slots, self._owners, self._offsets = np.array(addresses, np.intp).reshape(-1, 3).T

    def _step(self, part: Callback | range) -> Callable[[], Any]:
        return self._kernels(part) if isinstance(part, range) else bound_callback(part, self.array)

    def _kernels(self, part: range) -> Callable[[], None]:
        replay, call, threads = self._replay, resources(), self._threads
        given = ctypes.byref(call), ctypes.c_void_p(address_of(self._words))
        first, end = Size(part.start), Size(part.stop)

        def step() -> None:
            call.threads = 1 if threads.alone else threads.most
            done = replay(*given, first, end)
            while done < part.stop:
                provide_memory(call)
                done = replay(*given, Size(done), end)

        return step


def bound_callback(call: Callback, array: Callable[[View], Array]) -> Callable[[], Any]:
    """A callback with the real `array` for each of its views."""

    def argument(value: Any) -> Any:
        if not isinstance(value, View):
            return value
        return _Scalar(array(value)) if value.is_scalar else array(value)

    arrays = replaced([call.arguments, call.options], argument)
    targets = [view and array(view) for view in call.results]
    has_scalars = any(isinstance(each, _Scalar) for each in leaves(arrays))
    if not (has_scalars or any(call.results)):
        return functools.partial(call.function, *arrays[0], **arrays[1])

    def step() -> None:
        arguments, options = replaced(arrays, _value) if has_scalars else arrays
        results = leaves(call.function(*arguments, **options))
        for target, result in zip(targets, results, strict=bool(targets)):
            if target is not None:
                if result.shape != target.shape:
                    raise RuntimeError(f"the shape of {call.name}'s result depends on values")
                target[...] = result

    return step


def _origin(memory: Memory, copied: bool) -> Array:
    array = memory.real()
    if not (copied and memory.size):
        return array
    copy, _ = laid_out_like(array)
    copy[...] = array
    return copy


class _Scalar:
    """The place of a number that a callback takes as a NumPy scalar."""

    def __init__(self, array: Array) -> None:
        self.array = array


def _value(argument: Any) -> Any:
    return argument.array[()] if isinstance(argument, _Scalar) else argument


class _ThreadChoice:
    """Whether a short step runs `alone`, or on the `most` threads. Its results are the same."""

    def __init__(self) -> None:
        self.most, self.alone = 1, False
        self._runs, self._times = 0, list[float]()

    def note(self, seconds: float) -> None:
        """Count a step that took so long."""
        self._runs = place = (self._runs + 1) % _TRIED_EVERY
        if not 0 < place <= 2 * _TRIALS:
            return
        self._times[place - 1 :] = [seconds]
        if place == _TRIALS:
            if self.alone or statistics.median(self._times) < _SHORT_SECONDS:
                self.alone = not self.alone
            else:
                self._runs += _TRIALS
        elif place == 2 * _TRIALS:
            before, since = self._times[:_TRIALS], self._times[_TRIALS:]
            self.alone ^= statistics.median(before) < statistics.median(since)


def plan_memory(
    recorder: Recorder, results: Iterable[View], kind: type[Memory]
) -> tuple[dict[Memory, int], int, list[Memory]]:
    """`place_temporaries` for a recording's memory of one `kind`, and all that it leaves out."""
    used = [[view.memory for view in call.views()] for call in recorder.calls]
    used.append([view.memory for view in results])
    places, size = place_temporaries([[m for m in some if type(m) is kind] for some in used])
    everything = dict.fromkeys(itertools.chain(*used, (v.memory for v, _ in recorder.settings)))
    return places, size, [memory for memory in everything if memory not in places]


def place_temporaries(used: Sequence[Sequence[Memory]]) -> tuple[dict[Memory, int], int]:
    """Each temporary's offset in an arena, and the arena's size, from the memory of each call.

    A temporary lives from its first call to its last. Where it may, it takes the place of one that
    dies at its birth, which the caches still hold. Of the others the largest goes first, and each
    into the lowest gap among those that live with it.
    """
    lives: dict[Memory, list[int]] = {}
    for moment, memories in enumerate(used):
        for memory in memories:
            if memory.source is None:
                lives.setdefault(memory, [moment, moment])[1] = moment
    heirs: dict[Memory, Memory] = {}  # For each, the first that had its place.
    for memory, (birth, _) in lives.items():
        if dying := [each for each in memory.may_replace if lives[each][1] == birth]:
            heirs[memory] = heirs.get(dying[0], dying[0])
    for memory, first in heirs.items():
        lives[first][1] = lives.pop(memory)[1]
    order = sorted(lives, key=lambda memory: -memory.size)
    born, dead = np.array([lives[memory] for memory in order], np.intp).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(order)), np.int64)
    for number, memory in enumerate(order):
        size = memory.size + -memory.size % _ALIGNMENT
        (others,) = ((born[:number] <= dead[number]) & (dead[:number] >= born[number])).nonzero()
        if len(others):
            others = others[starts[others].argsort()]
            free_from = np.concatenate([[0], np.maximum.accumulate(ends[others])])
            (gaps,) = (free_from[:-1] + size <= starts[others]).nonzero()
            starts[number] = free_from[gaps[0] if len(gaps) else -1]
        ends[number] = starts[number] + size
    places = dict(zip(order, starts.tolist(), strict=True))
    places |= {memory: places[first] for memory, first in heirs.items()}
    return places, int(ends.max(initial=0))


def _checksum(arrays: Iterable[Array]) -> list[int]:
    return [zlib.crc32(array.tobytes()) for array in arrays]
