"""When a step is replayed, when it is recorded again, and when it stays on the tape."""

import traceback
import types
import zlib
from typing import Any

import numpy as np

from nplayers.autograd import Parameter, Tensor
from nplayers.autograd.backend import Array
from nplayers.autograd.optim import KernelOptimizer
from nplayers.autograd.views import refresh_views
from nplayers.kernels import engine, release_buffers
from nplayers.kernels.buffers import aligned
from nplayers.kernels.replay.placeholder import NotRecordable
from nplayers.kernels.softmax import check_labels
from nplayers.layers import Buffer, CrossEntropyLoss, Module
from nplayers.layers.module import is_stock
from nplayers.tracing.recording import is_library, is_users
from nplayers.tracing.tracer import Snapshot

from .recorded import Exchange, RecordedStep, state_of
from .step import Feed, Step, stored_samples

# A user's code is checked against the tape on so many first steps, and at each power of two.
_CHECKED_STEPS = 3
# A run has a few forms of batch. An `augment` whose shapes keep changing would record for ever.
_MOST_RECORDINGS = 32


class ReplayError(ValueError):
    """`replay=True` was asked for, and the step cannot be replayed."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"the training step cannot be replayed, since {cause}: leave replay=True out, and it "
            "runs on the tape"
        )


class _MaySettle(NotRecordable):
    """A refusal that one step on the tape may remove, as when a layer fills a cache."""


class Replayer:
    """Takes the steps of a run. Between `begin` and `pause`, it writes into the model's arrays.

    With `wanted=None` it replays where all the code in the step is the library's. `callbacks` are
    the user's functions that run between steps, and those that run between epochs.
    """

    def __init__(self, wanted: bool | None, augment: object, on_epoch: object) -> None:
        self._wanted, self._augment, self._has_on_epoch = wanted, augment, on_epoch is not None
        self._recordings: dict[Any, RecordedStep | None] = {}
        self._runs: dict[Any, int] = {}
        self._signature: list[Any] | None = None
        self._last: RecordedStep | None = None
        self._arena: Array = None
        self._owned: dict[Any, Array] = {}
        self._is_on = self._is_checked = self._has_settled = False
        self._exchange: Exchange | None = None
        self.replayed = 0

    def begin(self, step: Step, has_changed: bool) -> None:
        """Start on some steps. With `has_changed`, anything about them may be new."""
        self._step = step
        if self._wanted is False:
            return
        self._state, self._exchange = state_of(step), self._exchange or Exchange(step.group)
        if not (has_changed or self._is_checked):
            return
        self._is_on = False
        if cause := _obstacle(step):
            self._give_up(cause)
            return
        signature, is_ours = _signature(step)
        is_ours &= self._augment is None and _is_ours(step.update.schedule)
        self._is_on, self._is_checked = is_ours or bool(self._wanted), not is_ours
        # What a user's code reads may lie anywhere, and a callback may have changed it.
        if signature != self._signature or (self._is_checked and self._has_on_epoch):
            self._forget(signature)
            self._has_settled = False

    def __call__(self, feed: Feed) -> Any:
        """Take a step, and return its loss."""
        if not self._is_on:
            return self._step(feed)
        inputs, labels = feed.inputs, feed.labels
        key = inputs.shape, inputs.dtype, labels.shape, labels.dtype, feed.form
        recorded = self._recordings.get(key)
        if (
            recorded is None
            or recorded is not self._last
            or self._is_checked
            or not recorded.holds()
        ):
            return self._unusual_step(key, feed)
        return self._replay(recorded, feed)

    def pause(self, with_gradients: bool = False) -> None:
        """Leave the model's arrays to whoever takes them, and free the replay's memory."""
        if self._arena is None:
            return
        last, self._last = self._last, None
        for name, view in last.gradients.items() if last and with_gradients else ():
            self._state[name].grad = last.player.array(view).copy()
        for name in self._owned:
            refresh_views(self._state[name])
        for each in self._recordings.values():
            if each is not None:
                each.unlink()
        self._arena, self._owned = None, {}

    def close(self) -> None:
        """End what `begin` began. A callback sees the last gradients, as it does on the tape."""
        self.pause(self._has_on_epoch)

    def reaches(self, parameter: Parameter) -> bool:
        """Whether the last step gave a parameter a gradient."""
        return parameter.grad is not None or bool(self._last and parameter in self._last.trained)

    def _replay(self, recorded: RecordedStep, feed: Feed) -> float:
        recorded.load(feed)
        loss = recorded.run()
        recorded.count()
        self._step.update.advance()
        self.replayed += 1
        return loss

    def _unusual_step(self, key: Any, feed: Feed) -> Any:
        if any(self._state[name].data is not array for name, array in self._owned.items()):
            self.pause()
            self.begin(self._step, True)
        if (recorded := self._recordings.get(key)) is not None:
            self._link(recorded)
            if not recorded.holds():
                self._forget(self._signature)
        if key not in self._recordings:
            try:
                self._recordings[key] = self._record(feed)
            except NotRecordable as refusal:
                if isinstance(refusal, _MaySettle) and not self._has_settled:
                    loss, self._has_settled = self._on_tape(feed), True
                    self._forget(_signature(self._step)[0])
                    return loss
                self._recordings[key] = None
                self._give_up(f"it {refusal}{_place(refusal)}")
            except Exception as error:  # If that is a fault of the step, the tape raises it too.
                loss, self._recordings[key] = self._on_tape(feed), None
                self._give_up(f"it needs real arrays{_place(error)}: {error}")
                return loss
        if (recorded := self._recordings[key]) is None:
            return self._on_tape(feed)
        run = self._runs[key] = self._runs.get(key, 0) + 1
        if self._is_checked and (run <= _CHECKED_STEPS or run.bit_count() == 1):
            return self._checked_step(recorded, feed)
        self._link(recorded)
        self._last = recorded
        return self._replay(recorded, feed)

    def _on_tape(self, feed: Feed, group: Exchange | None = None) -> Any:
        self.pause()
        loss = self._step(feed, group)
        self._state = state_of(self._step)
        return loss

    def _record(self, feed: Feed) -> RecordedStep:
        step, loss = self._step, self._step.objective.loss
        if len(self._recordings) >= _MOST_RECORDINGS:
            raise NotRecordable(f"gets batches of more than {_MOST_RECORDINGS} shapes")
        if any(
            each.requires_grad and not each.data.flags.c_contiguous for each in self._state.values()
        ):
            raise _MaySettle("has a parameter that is not in C order")
        assert self._exchange is not None
        before = _signature(step)[0]
        owners = [*step.model.modules(), *[loss] * hasattr(loss, "__dict__")]
        snapshot = Snapshot(owners) if self._is_checked else None
        try:
            recorded = RecordedStep(
                lambda: (self._step, self._state), feed, self._exchange, engine.library()
            )
            if snapshot is not None and snapshot.drew_random_numbers():
                raise NotRecordable("draws random numbers of its own, which Dropout does not")
            if name := _first_difference(before, _signature(step)[0]):
                raise _MaySettle(f"changes the attribute {name}, which is no Buffer")
        finally:
            if snapshot is not None:
                snapshot.restore()
        if isinstance(loss, CrossEntropyLoss):
            try:
                check_labels(step.train.labels, recorded.outputs[1], loss.ignore_index)
            except ValueError as error:
                raise NotRecordable(f"would fail: {error}") from None
        return recorded

    def _link(self, recorded: RecordedStep) -> None:
        if recorded.player.is_linked:
            return
        if self._arena is None or recorded.player.arena_bytes > len(self._arena):
            self.pause()
            self._step.update.optimizer.zero_grad()
            self._arena = self._new_arena()
        for name in recorded.changed.keys() - self._owned.keys():
            tensor = self._state[name]  # Whoever holds its array keeps its values, as on the tape.
            tensor.data = self._owned[name] = tensor.data.copy()
        recorded.link(self._arena)

    def _new_arena(self) -> Array:
        """One for all recordings, in place of what the tape and validation have pooled."""
        release_buffers()
        return aligned(max(each.player.arena_bytes for each in self._recordings.values() if each))

    def _checked_step(self, recorded: RecordedStep, feed: Feed) -> Any:
        """Take the step on the tape, and replay it on a copy of the state from before."""
        self.pause()
        exchange, sums = self._exchange, list[Array]()
        assert exchange is not None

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
                pairs = [("the loss", recorded.run(), loss)]
            for name, view in recorded.changed.items():
                pairs.append((name, recorded.player.array(view), self._state[name].data))
        finally:
            recorded.unlink()
        for name, found, wanted in pairs:
            if not np.array_equal(found, wanted, equal_nan=True):
                raise ReplayError(
                    f"at step {feed.index + 1} the replay and the tape disagree on {name}, so it "
                    "depends on something besides the batch, the parameters and the buffers"
                )
        return loss

    def _forget(self, signature: list[Any] | None) -> None:
        self.pause()
        self._recordings, self._runs, self._signature = {}, {}, signature

    def _give_up(self, cause: str) -> None:
        if self._wanted:
            raise ReplayError(cause)


def _obstacle(step: Step) -> str | None:
    """Why nothing can be recorded."""
    model, optimizer = step.model, step.update.optimizer
    if model.device != "cpu" or model.dtype != np.float32:
        return f"only float32 on the CPU is recorded, not {model.dtype} on {model.device}"
    if engine.library() is None:
        return "it needs the C engine, and NumPy is running the kernels"
    overridden = any(map(callable, vars(optimizer).values()))
    if overridden or not (isinstance(optimizer, KernelOptimizer) and _is_ours(optimizer)):
        return f"the optimizer {type(optimizer).__name__} is not the library's own"
    return None


def _is_ours(value: Any) -> bool:
    """Whether a function, or an object's class, is the library's. None has no code."""
    owner = value if isinstance(value, types.FunctionType | types.MethodType) else type(value)
    return value is None or is_library(owner.__module__)


def _signature(step: Step) -> tuple[list[Any], bool]:
    """All that decides a step's calls, by name; and whether all its code is the library's."""
    found: list[Any] = []
    seen: dict[int, int] = {}
    theirs: list[Any] = []

    def visit(name: Any, value: Any) -> None:
        if value is None or isinstance(value, int | float | str | bytes | np.generic | np.dtype):
            found.append((name, type(value), value if value == value else "NaN"))
        elif isinstance(value, list | tuple | dict):
            found.append((name, len(value)))
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                visit(key if isinstance(key, str) else name, each)
        elif id(value) in seen:
            found.append((name, seen[id(value)]))
        else:
            seen[id(value)] = len(seen)
            found.append((name, type(value), *_essence(value)))
            if callable(value) and not (
                is_stock(value) if isinstance(value, Module) else _is_ours(value)
            ):
                theirs.append(value)
            if isinstance(value, Tensor):
                visit(name, None if _is_state(value) else value.data)
            elif not isinstance(value, type | types.ModuleType):
                visit(name, getattr(value, "__dict__", None))

    optimizer, labels = step.update.optimizer, step.train.labels
    visit("model", step.model)
    visit("loss", step.objective)
    for group in optimizer.param_groups:
        visit(
            "optimizer", [id(group), optimizer.form(group), [id(each) for each in group["params"]]]
        )
    stored = stored_samples(step.train) if step.deferred else ()
    layouts = [each is not None and (each.shape, each.strides, each.dtype) for each in stored]
    visit("data", [layouts, labels.min(initial=0), labels.max(initial=0), id(engine.library())])
    return found, not theirs


def _essence(value: Any) -> tuple[Any, ...]:
    """What tells an object from another, apart from its attributes."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, zlib.crc32(value.tobytes())
    if isinstance(value, Tensor):
        own = id(value) if isinstance(value, Parameter) else None
        return own, value.shape, value.dtype, value.data.strides, value.requires_grad
    if isinstance(value, set | frozenset):
        return (frozenset(value),)
    return (type(value).forward if isinstance(value, Module) else None, id(value))


def _is_state(tensor: Tensor) -> bool:
    return isinstance(tensor, Parameter | Buffer)


def _first_difference(before: list[Any], after: list[Any]) -> Any:
    pairs = zip(before, after, strict=False)
    return next((new[0] for old, new in pairs if old != new), None)


def _place(error: BaseException) -> str:
    """The innermost line of a user's code at which an error arose, or else of a layer's."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    for is_wanted in is_users, lambda name: name.startswith("nplayers.layers"):
        for frame, line in frames:
            if is_wanted(frame.f_globals.get("__name__", "")):
                return f" ({frame.f_code.co_filename}, line {line})"
    return ""
