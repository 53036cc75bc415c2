"""A `Step`, recorded for feeds of one form: where its state lies, and what changes each time."""

import functools
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import RECORDER, Array, array_module, to_host
from nplayers.autograd.optim import KernelOptimizer
from nplayers.autograd.updates import NUMBERS, together
from nplayers.kernels import engine
from nplayers.kernels.buffers import empty
from nplayers.kernels.replay.gpu_player import GpuPlayer
from nplayers.kernels.replay.gpu_recorder import GpuRecorder
from nplayers.kernels.replay.placeholder import Placeholder, View
from nplayers.kernels.replay.player import Player
from nplayers.kernels.replay.recorder import Recorder

from ..parallel import Group
from ..step import Feed, Step

# How far a replay on a GPU may be from the tape, as a fraction of an array's largest value. Some of
# CuPy's sums use atomics, whose order varies.
_GPU_TOLERANCE = 1e-5


class Exchange(Group):
    """A group whose sums can be recorded, and logged to be played back.

    So a rank records a step, or checks it against the tape, with no need of the others.
    """

    def __init__(self, group: Group) -> None:
        vars(self).update(vars(group))
        self._sum: Callable[[Array], Array] = group.sum

    def sum(self, array: Array) -> Array:
        if recorder := RECORDER.get():
            return recorder.call_back(self.sum, [array], {})
        return self._sum(array)

    @contextmanager
    def summing_by(self, function: Callable[[Array], Array]) -> Iterator[None]:
        """Let `function` give the sums while the block runs."""
        usual, self._sum = self._sum, function
        try:
            yield
        finally:
            self._sum = usual


def state_of(step: Step) -> dict[Any, Tensor]:
    """Each tensor that a step may change, once, under a key that outlasts a new `Buffer`."""
    named: list[tuple[Any, Tensor]] = list(step.model._state())
    named += [(id(each), each) for each in step.update.parameters if each.requires_grad]
    return dict({id(tensor): (name, tensor) for name, tensor in reversed(named)}.values())


class RecordedStep:
    """The calls of a step. Recording computes nothing, and leaves the tensors as they were.

    `current` gives the step and its `state_of`, as they are when the player is linked.

    Attributes:
        changed: For each tensor that the step gives a new value, where the player keeps that.
        gradients: Where it leaves each parameter's gradient.
        trained: The parameters that the optimizer moves.
        outputs: The shape of the model's outputs.
    """

    def __init__(
        self,
        current: Callable[[], tuple[Step, Mapping[Any, Tensor]]],
        feed: Feed,
        exchange: Exchange,
    ) -> None:
        step, state = current()
        self._current, self._on_gpu = current, step.on_gpu
        self._recorder = GpuRecorder() if step.on_gpu else Recorder()
        self._inputs, self._labels = np.array(feed.inputs), np.array(feed.labels)
        self._input_bytes = self._inputs.reshape(-1).view(np.uint8).data
        self._index, self._share = np.zeros((), np.int64), np.zeros((), np.float32)
        real = [(tensor, tensor.data, tensor.grad) for tensor in state.values()]
        given = {name: self._given(name, tensor) for name, tensor in state.items()}
        try:
            for name, tensor in state.items():
                tensor.data, tensor.grad = given[name], None
            with self._recorder.recording(), exchange.summing_by(_copy):
                self._record(step, feed, exchange, given)
        finally:
            for tensor, data, grad in real:
                tensor.data, tensor.grad = data, grad
        results = [self.loss, *self.gradients.values(), *self.changed.values()]
        self.player = (
            GpuPlayer(self._recorder, results)
            if isinstance(self._recorder, GpuRecorder)
            else Player(self._recorder, results, engine.library())
        )
        del self._recorder

    def link(self, arena: Array, on_copies: bool = False) -> None:
        """See `Player.link`."""
        self.player.link(arena, on_copies)
        self._loss = self.player.array(self.loss)
        self._update.link()

    def unlink(self) -> None:
        """See `Player.unlink`."""
        self.player.unlink()
        self._loss = None

    def holds(self) -> bool:
        """Whether what may change between any two steps is as it was recorded."""
        return self._update.holds() and self.player.settings_hold()

    def load(self, feed: Feed) -> None:
        """Make ready for the next step, with no effect on the model or the optimizer."""
        self._input_bytes[:] = feed.inputs.tobytes()  # NumPy is slow to assign records.
        self._labels[...], self._index[...] = feed.labels, feed.number
        if feed.share is not None:
            self._share[...] = feed.share
        self._update.load()

    def run(self) -> Any:
        """Take the step that was loaded, and return its loss, as a float unless on a GPU."""
        self.player.run()
        return self._loss.copy() if self._on_gpu else self._loss.item()

    def disagreement(self, loss: Any) -> str | None:
        """Run on copies from before a step that the tape has taken; name a result that differs."""
        player, state = self.player, self._current()[1]
        pairs = [("the loss", self.run(), loss)]
        if isinstance(player, GpuPlayer):
            for name, view in self.gradients.items():
                pairs.append((f"the gradient of {name}", player.array(view), state[name].grad))
        pairs += [
            (name, player.array(view), state[name].data) for name, view in self.changed.items()
        ]
        if isinstance(player, GpuPlayer):
            named = {id(each.data) for name, each in state.items() if name in self.changed}
            rest = [pair for pair in player.copies() if id(pair[1]) not in named]
            pairs += [("the optimizer's state", *pair) for pair in rest]
        return next((name for name, *sides in pairs if not self._agree(*sides)), None)

    def count(self) -> None:
        """Tell the optimizer of a step that has run."""
        self._update.count()

    def _agree(self, found: Array, wanted: Array | None) -> bool:
        if wanted is None:  # The tape gave this parameter no gradient.
            return False
        if not self._on_gpu:
            return np.array_equal(found, wanted, equal_nan=True)
        found, wanted = to_host(found), to_host(wanted)
        largest = np.max(np.abs(wanted), initial=0, where=np.isfinite(wanted))
        return np.allclose(found, wanted, 0, _GPU_TOLERANCE * largest, equal_nan=True)

    def _given(self, name: Any, tensor: Tensor) -> Placeholder:
        current = self._current
        return self._recorder.given(
            lambda: current()[1][name].data, tensor.data, not tensor.requires_grad
        )

    def _stored(self) -> tuple[Array, Array | None]:
        """The step's `storage`."""
        current, unchanged = self._current, self._recorder.unchanged
        samples = unchanged(lambda: current()[0].storage()[0])
        is_subset = current()[0].storage()[1] is not None
        return samples, unchanged(lambda: current()[0].storage()[1]) if is_subset else None

    def _record(
        self, step: Step, feed: Feed, exchange: Exchange, given: Mapping[Any, Placeholder]
    ) -> None:
        recorder = self._recorder
        inputs, labels, index, share = (
            recorder.unchanged(functools.partial(np.asarray, each))
            for each in (self._inputs, self._labels, self._index, self._share)
        )
        stored = self._stored() if step.deferred else None
        feed = Feed(inputs, labels, index, None if feed.share is None else share, feed.form)
        outputs, loss = step.differentiate(feed, stored, exchange)
        step.update.clip()
        with together():
            self._update = _RecordedUpdate(step.update.optimizer, recorder)
        state = state_of(step)
        if state.keys() != given.keys() or not isinstance(loss, Placeholder):
            recorder.refuse("adds or removes a buffer, or has a loss that ignores the model")
        self.outputs, self.loss = outputs.shape, loss.as_view()
        self.gradients = {
            name: each.grad.as_view()
            for name, each in state.items()
            if isinstance(each.grad, Placeholder)
        }
        self.trained = self._update.parameters
        self.changed: dict[Any, View] = {}
        for name, tensor in state.items():
            if tensor.data is not given[name] or tensor in self.trained:
                self._keep(name, given[name], tensor.data)

    def _keep(self, name: Any, old: Placeholder, new: Array) -> None:
        """On the tape a tensor takes a new array. Here its own array takes the new values."""
        recorder = self._recorder
        self.changed[name] = old.as_view()
        if any(view.memory is old.memory for view, _ in recorder.settings):
            recorder.refuse(f"reads the value of {name}, and changes it")
        if not (old.flags.c_contiguous and new.flags.c_contiguous):
            recorder.refuse(f"changes {name}, which is not in C order")
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            recorder.refuse(f"changes the shape or the type of {name}")
        if isinstance(new, Placeholder) and new.memory.source is not None:
            if new.as_view() != old.as_view():
                recorder.refuse(f"makes {name} share another array's memory")
        else:
            recorder.copy(new, old)


class _RecordedUpdate:
    """The optimizer's part. Python works out its numbers before each step, as on the tape."""

    def __init__(self, optimizer: Any, recorder: Recorder) -> None:
        assert isinstance(optimizer, KernelOptimizer)
        self._optimizer = optimizer
        self._groups = [
            (each, optimizer.form(each), _reached(each)) for each in optimizer.param_groups
        ]
        self.parameters = {each for *_, members in self._groups for each in members}
        self._numbers = numbers = np.zeros((len(self.parameters), NUMBERS))
        self._pack = struct.Struct(f"{numbers.size}d").pack_into
        rows = iter(recorder.unchanged(lambda: numbers))
        for group, (names, *_), members in self._groups:
            fixed = {key: group[key] for key in optimizer.fixed}
            for each in members:
                state = {name: _buffer(recorder, optimizer, each, names, name) for name in names}
                each.data = optimizer.apply(each.data, each.grad, next(rows), state, fixed)

    def link(self) -> None:
        """Find the optimizer's state, which `load_state_dict` replaces."""
        self._linked = self._optimizer._state
        self._states = [
            (group, [self._optimizer.ready_state(each, form[0]) for each in members])
            for group, form, members in self._groups
        ]

    def holds(self) -> bool:
        """A schedule may have turned the momentum off, say, or loaded a state."""
        for group, form, _ in self._groups:
            if self._optimizer.form(group) != form:
                return False
        return self._optimizer._state is self._linked

    def load(self) -> None:
        """Write the numbers of the next step."""
        numbers: list[float] = []
        for group, states in self._states:
            last = None
            for state in states:
                if state["step"] != last:
                    row = self._optimizer.numbers(group, (last := state["step"]) + 1)
                numbers += row
        self._pack(self._numbers.data, 0, *numbers)

    def count(self) -> None:
        """What is left of `Optimizer.step`."""
        for _, states in self._states:
            for state in states:
                state["step"] += 1


def _copy(array: Array) -> Array:
    return array_module(array).array(array)


def _reached(group: Mapping[str, Any]) -> list[Tensor]:
    return [each for each in group["params"] if each.grad is not None]


def _buffer(
    recorder: Recorder, optimizer: KernelOptimizer, parameter: Tensor, names: Any, name: str
) -> Placeholder:
    """One of a parameter's buffers. Like the tape's first step, the first link makes it."""
    like = empty(parameter.shape, parameter.data).dummy
    return recorder.given(lambda: optimizer.ready_state(parameter, names)[name], like)
