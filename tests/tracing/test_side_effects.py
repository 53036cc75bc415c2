"""Tracing leaves a model as it was, and refuses one that is no fixed function."""

import copy
import random
import types

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.parameter import generator
from tests.support.checks import assert_close


class Observer(nl.Module):
    def __init__(self):
        self.head, self.calls, self.outputs = nl.Linear(3, 2), 0, {"head": []}
        self.notes, self.counts = types.SimpleNamespace(last=None), np.zeros(2)
        self.register_buffer("steps", np.zeros(1, np.float32))
        self.register_buffer("last", np.zeros(3, np.float32))

    def forward(self, x):
        self.features = self.notes.last = self.last = x.tanh()
        self.calls += 1
        self.counts += 1
        self.steps += 1
        self.outputs["head"].append(y := self.head(self.features))
        return y


@pytest.mark.parametrize(
    "use", [nl.fold, nl.Module.summary, nl.Module.output_shape, lambda m, shape: m.lower(shape)]
)
def test_what_forward_keeps_is_undone(use, rng, device):
    observer = Observer().to(device)
    before = observer.state_dict()
    use(model := nl.Sequential(observer), (3,))
    assert not hasattr(observer, "features") and observer.notes.last is None
    assert (observer.calls, observer.outputs, observer.counts.any()) == (0, {"head": []}, False)
    np.testing.assert_equal(observer.state_dict(), before)
    x = rng.standard_normal((2, 3), np.float32)
    assert_close(copy.deepcopy(model)(x).numpy(), observer.head(np.tanh(x)).numpy(), 1e-5)


class Stateful(nl.Module):
    def __init__(self, step):
        self.step, self.calls, self.previous = step, 0, None
        self.own, self.steps = np.random.default_rng(0), nl.Buffer(np.zeros((), np.int64))

    def forward(self, x):
        self.calls += 1
        self.steps += 1
        y, self.previous = self.step(self, x), x
        return y


@pytest.mark.parametrize(
    ("cause", "step"),
    [
        ("random", lambda self, x: -x if random.random() < 1e-9 else x),
        ("random", lambda self, x: -x if np.random.rand() < 1e-9 else x),
        ("random", lambda self, x: -x if generator().random() < 1e-9 else x),
        ("random", lambda self, x: -x if self.own.random() < 1e-9 else x),
        ("one call to the next", lambda self, x: x * self.calls),
        ("how often", lambda self, x: -x if self.calls > 1000 else x),
        ("how often", lambda self, x: -x if self.steps > 1000 else x),
        ("an earlier call", lambda self, x: x if self.previous is None else x + self.previous),
    ],
)
def test_a_forward_that_changes_between_calls_is_refused(cause, step):
    model = Stateful(step)
    with pytest.raises(nl.TraceError, match=f"^Stateful cannot be folded.*{cause}"):
        nl.fold(model, (3,))
    assert (model.calls, model.previous, model.training) == (0, None, True)
    assert model.steps.item() == 0 and model.own.random() == np.random.default_rng(0).random()


def test_a_number_that_is_set_once_is_no_counter():
    class Lazy(nl.Module):
        def __init__(self):
            self.width = 0

        def forward(self, x):
            self.width = self.width or x.shape[1]
            return x / self.width

    assert_close(nl.fold(Lazy(), (4,))(np.ones((1, 4), np.float32)), np.full((1, 4), 0.25), 1e-6)


class Peeking(nl.Module):
    def forward(self, x):
        return x / 255 if x.max() > 20 else x


class LoweredPeeking(Peeking):
    def lower(self, input_shape):
        return super().lower(input_shape)


@pytest.mark.parametrize("inner", [Peeking, LoweredPeeking])
def test_a_refusal_that_forward_catches_still_counts(inner):
    class Forgiving(nl.Module):
        def __init__(self):
            self.inner = inner()

        def forward(self, x):
            try:
                return self.inner(x)
            except Exception:
                return x

    with pytest.raises(nl.TraceError, match="mixes the samples"):
        nl.fold(Forgiving(), (3,))


def test_a_lower_may_catch_a_refusal(rng):
    class OnArrays(nl.Module):
        def forward(self, x):
            return nl.Tensor(np.maximum(x.data, 0))

        def lower(self, input_shape):
            try:
                return Peeking().lower(input_shape)
            except nl.TraceError:
                return nl.ReLU().lower(input_shape)

    x = rng.standard_normal((4, 3), np.float32)
    assert_close(nl.fold(nl.Sequential(OnArrays()), (3,))(x), np.maximum(x, 0), 1e-6)
