"""When a step is replayed, when it is recorded again, and when it stays on the tape."""

import gc
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import Array, Shape, checks_gpu, free_bytes, notify
from nplayers.autograd.optim import KernelOptimizer
from nplayers.autograd.views import refresh_views
from nplayers.kernels import engine, release_buffers
from nplayers.kernels.buffers import aligned
from nplayers.kernels.replay.placeholder import NotRecordable
from nplayers.kernels.softmax import check_labels
from nplayers.layers import CrossEntropyLoss
from nplayers.tracing.recording import is_users
from nplayers.tracing.tracer import Snapshot

from ..parallel import Group
from ..step import Feed, Step
from .recorded import Exchange, RecordedStep, state_of
from .signature import Signature, is_ours

# A user's code is checked against the tape on so many first steps, and at each power of two. So is
# any step on a GPU, on the first steps alone.
_CHECKED_STEPS = 3
# A check needs room for both the replay and the tape. A step that large keeps a GPU busy anyway.
_GPU_MEMORY_FRACTION = 1 / 3
# A run has a few forms of batch. An `augment` whose shapes keep changing would record for ever.
_MOST_RECORDINGS = 32


class _MaySettle(NotRecordable):
    """A refusal that one step on the tape may remove, as when a layer fills a cache."""


class Replayer:
    """Takes the steps of a run. Between `begin` and `close`, it writes into the model's arrays.

    With `wanted=None` it replays where all the code in the step is the library's.

    Attributes:
        replayed: How many steps it has replayed.
    """

    def __init__(self, wanted: bool | None, group: Group, augments: bool, calls_back: bool) -> None:
        """The last two say whether a user's function runs between steps, and between epochs."""
        self._wanted, self._augments, self._calls_back = wanted, augments, calls_back
        self._exchange = Exchange(group)
        self._signature: Signature | None = None
        # By the feeds that they serve. None stands for a step that cannot be recorded.
        self._recordings: dict[Any, RecordedStep | None] = {}
        self._runs: dict[Any, int] = {}
        self._last: RecordedStep | None = None
        self._arena: Array = None
        self._owned: set[Any] = set()
        self._linked: list[tuple[Tensor, Array]] = []
        self._is_on = self._is_checked = self._has_settled = False
        self._calls_between_steps = self._has_just_changed = False
        self.replayed = 0

    def begin(self, step: Step, has_changed: bool) -> None:
        """Start on some steps. With `has_changed`, anything about them may be new."""
        self._step = step
        if self._wanted is False:
            return
        self._state = state_of(step)
        if not (has_changed or (self._is_on and self._is_checked)):
            return
        self._is_on = False
        if cause := _obstacle(step):
            self._give_up(cause)
            return
        schedule = step.update.schedule
        self._calls_between_steps = self._augments or not (schedule is None or is_ours(schedule))
        parts = [step.objective.loss, *step.model.modules()]
        self._is_checked = self._calls_between_steps or not all(map(is_ours, parts))
        if self._is_checked and not self._wanted:
            return
        signature = Signature(step)
        self._is_checked |= not signature.is_ours
        self._is_on = self._wanted or not self._is_checked
        # What a user's code reads may lie anywhere, and a callback may have changed it.
        is_stale = self._signature is None or (self._is_checked and self._calls_back)
        if is_stale or (self._signature and self._signature.difference(signature)):
            self.forget()
            self._signature, self._has_settled = signature, False

    def __call__(self, feed: Feed) -> Any:
        """Take a step, and return its loss."""
        if not self._is_on:
            return self._step(feed)
        inputs, labels = feed.inputs, feed.labels
        key = inputs.shape, inputs.dtype, labels.shape, labels.dtype, feed.form
        recorded = self._recordings.get(key)
        is_usual = recorded is self._last and not self._is_checked
        if not (recorded and is_usual and recorded.holds()):
            return self._unusual_step(key, feed)
        return self._replay(recorded, feed)

    def close(self) -> None:
        """End what `begin` began. A callback sees the last gradients, as it does on the tape."""
        if self._last and self._calls_back:
            for name, view in self._last.gradients.items():
                self._state[name].grad = self._last.player.array(view).copy()
        self._pause()

    def forget(self) -> None:
        """Drop the recordings."""
        self._pause()
        self._recordings, self._runs = {}, {}

    def reaches(self, parameter: Parameter) -> bool:
        """Whether the last step gave a parameter a gradient."""
        return parameter.grad is not None or bool(self._last and parameter in self._last.trained)

    def _replay(self, recorded: RecordedStep, feed: Feed) -> Any:
        recorded.load(feed)
        loss = recorded.run()
        recorded.count()
        self._step.update.advance()
        self.replayed += 1
        return loss

    def _unusual_step(self, key: Any, feed: Feed) -> Any:
        """Any step that needs a recording, a link or a check, or that runs on the tape."""
        if any(tensor.data is not array for tensor, array in self._linked):
            self._pause()
            self.begin(self._step, True)
            return self(feed)
        if self._is_checked and (self._calls_between_steps or _is_due(self._runs.get(key, 0) + 1)):
            self._follow_changes()
        if recorded := self._recordings.get(key):
            self._link(recorded)
            if not recorded.holds():
                self.forget()
        if key not in self._recordings and (refusal := self._try_recording(key, feed)):
            if isinstance(refusal, _MaySettle) and not self._has_settled:
                loss = self._on_tape(feed)
                self.forget()
                self._signature, self._has_settled = Signature(self._step), True
                return loss
            if not isinstance(refusal, NotRecordable):
                loss = self._on_tape(feed)  # If the step itself is at fault, this says so.
                self._give_up(f"it needs real arrays{_place(refusal)}: {refusal}")
                return loss
            self._give_up(f"it {refusal}{_place(refusal)}")
        if not (recorded := self._recordings[key]):
            return self._on_tape(feed)
        run = self._runs[key] = self._runs.get(key, 0) + 1
        is_first_on_gpu = run <= _CHECKED_STEPS and self._step.on_gpu and checks_gpu()
        if is_first_on_gpu or (self._is_checked and _is_due(run)):
            return self._checked_step(recorded, feed)
        self._link(recorded)
        self._last = recorded
        return self._replay(recorded, feed)

    def _follow_changes(self) -> None:
        """Record again if `augment` or a schedule has changed what the step can reach.

        What changes at every step, such as the schedule's own count, cannot be followed.
        """
        name = self._signature and self._signature.difference(Signature(self._step, False))
        if name and self._has_just_changed:
            self._give_up(f"it can reach {name}, which changes from step to step")
        self._has_just_changed = bool(name)
        if name:
            self._pause()
            self.begin(self._step, True)

    def _pause(self) -> None:
        """Leave the model's arrays to whoever takes them, and free the replay's memory."""
        if self._arena is None:
            return
        for name in self._owned:
            refresh_views(self._state[name])
        for each in filter(None, self._recordings.values()):
            each.unlink()
        self._arena, self._last, self._owned, self._linked = None, None, set(), []

    def _on_tape(self, feed: Feed, group: Exchange | None = None) -> Any:
        self._pause()
        loss = self._step(feed, group)
        self._state = state_of(self._step)
        return loss

    def _try_recording(self, key: Any, feed: Feed) -> Exception | None:
        self._recordings[key] = None
        try:
            with _uncollected():
                self._recordings[key] = recorded = self._record(feed)
        except Exception as error:
            # On a GPU, its frames hold a whole step's memory.
            traceback.clear_frames(error.__traceback__)
            return error
        _check_labels(self._step, recorded.outputs)
        return None

    def _record(self, feed: Feed) -> RecordedStep:
        step, loss = self._step, self._step.objective.loss
        if len(self._recordings) > _MOST_RECORDINGS:
            raise NotRecordable(f"gets batches of more than {_MOST_RECORDINGS} shapes")
        if not all(
            each.data.flags.c_contiguous for each in step.update.parameters if each.requires_grad
        ):
            raise _MaySettle("has a parameter that is not in C order")
        owners = [*step.model.modules(), *[loss] * hasattr(loss, "__dict__")]
        before = Signature(step) if self._is_checked or not self._signature else self._signature
        snapshot = Snapshot(owners) if self._is_checked else None
        try:
            recorded = RecordedStep(lambda: (self._step, self._state), feed, self._exchange)
            if snapshot is not None and snapshot.drew_random_numbers():
                raise NotRecordable("draws random numbers of its own")
            if name := before.difference(Signature(step)):
                raise _MaySettle(f"changes {name}, which is no Buffer")
        finally:
            if snapshot is not None:
                snapshot.restore()
        if step.on_gpu:
            if (size := recorded.player.arena_bytes) > _GPU_MEMORY_FRACTION * free_bytes():
                raise NotRecordable("needs more than a third of the GPU's free memory")
            # Whatever another release of CuPy may refuse, it does here, where the tape takes over.
            recorded.player.link(self._memory(size), False)
            recorded.player.unlink()
        return recorded

    def _link(self, recorded: RecordedStep) -> None:
        if recorded.player.is_linked:
            return
        if self._arena is None or recorded.player.arena_bytes > len(self._arena):
            self._pause()
            self._step.update.optimizer.zero_grad()
            self._arena = self._new_arena()
        for name in recorded.changed.keys() - self._owned:
            # Whoever holds a tensor's array keeps its values, as on the tape.
            self._state[name].data = self._state[name].data.copy()
            self._owned.add(name)
        self._linked = [(tensor, tensor.data) for tensor in self._state.values()]
        recorded.link(self._arena)

    def _new_arena(self) -> Array:
        """One for all recordings, in place of what the tape and validation have pooled."""
        release_buffers()
        return self._memory(max(one.player.arena_bytes for one in self._recordings.values() if one))

    def _memory(self, size: int) -> Array:
        return sys.modules["cupy"].empty(size, np.uint8) if self._step.on_gpu else aligned(size)

    def _checked_step(self, recorded: RecordedStep, feed: Feed) -> Any:
        """Take the step on the tape, and replay it on a copy of the state from before."""
        self._pause()
        exchange, sums = self._exchange, list[Array]()

        def logged(array: Array) -> Array:
            sums.append(self._step.group.sum(array))
            return sums[-1].copy()

        recorded.link(self._new_arena(), on_copies=True)
        recorded.load(feed)
        try:
            with exchange.summing_by(logged):
                loss = self._on_tape(feed, exchange)
            release_buffers()
            with exchange.summing_by(lambda array: sums.pop(0)):
                fault = self._fault(recorded, loss)
        finally:
            recorded.unlink()
        if fault:
            self._give_up(cause := f"at step {feed.number + 1} {fault}")
            notify(f"training on the tape, which is slower, since on this GPU {cause}")
            self._wanted = self._is_on = False
            self.forget()
        return loss

    def _fault(self, recorded: RecordedStep, loss: Any) -> str | None:
        """What is wrong with the replay of the step that the tape has just taken."""
        try:
            name = recorded.disagreement(loss)
        except Exception as error:  # CuPy's errors share no base class.
            if not self._step.on_gpu:
                raise
            return f"the replay failed with {error!r}"
        why = ", so it depends on something besides the batch, the parameters and the buffers"
        return name and f"the replay and the tape disagree on {name}{why * self._is_checked}"

    def _give_up(self, cause: str) -> None:
        if self._wanted:
            raise ValueError(
                f"the training step cannot be replayed, since {cause}. Without replay=True "
                "(--replay), it runs on the tape"
            )


@contextmanager
def _uncollected() -> Iterator[None]:
    """A recording makes many objects that last, and searching them for cycles only takes time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_due(run: int) -> bool:
    """Whether a user's code is checked at this run of its recording."""
    return run <= _CHECKED_STEPS or run.bit_count() == 1


def _obstacle(step: Step) -> str | None:
    """Why nothing can be recorded."""
    model, optimizer = step.model, step.update.optimizer
    if model.dtype != np.float32:
        return f"only float32 is recorded, not {model.dtype}"
    if not step.on_gpu and engine.library() is None:
        return "it needs the C engine, and NumPy is running the kernels"
    if not (isinstance(optimizer, KernelOptimizer) and is_ours(optimizer)):
        return f"the optimizer {type(optimizer).__name__} is not the library's own"
    return None


def _check_labels(step: Step, outputs: Shape) -> None:
    """The tape checks the labels of each batch. For a replay, all are checked once."""
    if isinstance(loss := step.objective.loss, CrossEntropyLoss):
        probe = Tensor(np.full((1, *outputs[1:]), 0.5, np.float32), requires_grad=True)
        check_labels(step.train.labels, step.objective.logits(probe).shape[1], loss.ignore_index)


def _place(error: BaseException) -> str:
    """The innermost line of a user's code at which an error arose, or else of a layer's."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    for is_wanted in is_users, lambda name: name.startswith("nplayers.layers"):
        for frame, line in frames:
            if is_wanted(frame.f_globals.get("__name__", "")):
                return f" ({frame.f_code.co_filename}, line {line})"
    return ""
