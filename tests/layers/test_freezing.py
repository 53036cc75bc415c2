"""Frozen parameters and statistics stay as they are, and cost no gradient."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.kernels import batch_norm, channels, convolution, dense
from tests.checks import assert_close


def body():
    return nl.Sequential(
        *(nl.Conv1d(2, 3, 3), nl.BatchNorm(3), nl.Tanh(), nl.ConvTranspose1d(3, 2, 3)),
        *(nl.Flatten(), nl.Linear(12, 4)),
    )


def forbid(monkeypatch, module, *names):
    for name in names:
        monkeypatch.setattr(module, name, lambda *_, name=name: pytest.fail(f"{name} was called"))


def test_frozen_layers_at_the_front_record_nothing(rng):
    front, x = body(), rng.standard_normal((4, 2, 6), np.float32)
    assert front.requires_grad_(False) is front
    assert not front(x).requires_grad
    assert front.requires_grad_()(x).requires_grad


def test_frozen_layers_pass_a_gradient_on_and_compute_none_of_their_own(rng, monkeypatch):
    model, batch = body().eval(), rng.standard_normal((4, 2, 6), np.float32)
    x, upstream = nl.Tensor(batch, requires_grad=True), rng.standard_normal((4, 4))
    model(x).backward(upstream)
    expected, x.grad = x.grad, None
    y = model.requires_grad_(False)(x)
    forbid(monkeypatch, convolution, "gradients", "weight_gradient")
    forbid(monkeypatch, channels, "sums")
    forbid(monkeypatch, batch_norm, "gradients")
    products, matmul = [], dense.matmul
    monkeypatch.setattr(dense, "matmul", lambda a, b: products.append(a) or matmul(a, b))
    y.backward(upstream)
    assert_close(x.grad, expected, 1e-6)
    assert len(products) == 1
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("statistics", [False, True])
def test_statistics_are_frozen_through_fit_only_by_their_own_switch(statistics, rng):
    front, head = body().requires_grad_(False).freeze_statistics(statistics), nl.Linear(4, 2)
    before, weights = front.state_dict(), head.state_dict()["weight"]
    data = rng.standard_normal((16, 2, 6), np.float32), np.arange(16) % 2
    nl.fit(nl.Sequential(front, head), data, epochs=1, progress=False)
    moved = {key for key, value in front.state_dict().items() if (value != before[key]).any()}
    running = {"1.running_mean", "1.running_var", "1.num_batches_tracked"}
    assert moved == (set() if statistics else running)
    assert (head.state_dict()["weight"] != weights).any()
