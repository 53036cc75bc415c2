"""Frozen parameters and statistics stay as they are, and cost no gradient."""

import copy

import numpy as np
import pytest

import nplayers as nl
from nplayers.kernels import batch_norm, channels, convolution, dense
from tests.support.checks import assert_close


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
    monkeypatch.setattr(dense, "matmul", lambda *a: products.append(a) or matmul(*a))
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


def frozen_front(rng):
    front = nl.Sequential(
        nl.Linear(3, 3), nl.BatchNorm(3, affine=False), nl.Rescale(), nl.Dropout()
    )
    model = nl.Sequential(front.requires_grad_(False), nl.BatchNorm(3), nl.Linear(3, 2))
    return model, (rng.standard_normal((16, 3), np.float32), np.arange(16) % 2)


@pytest.mark.parametrize("whole", [False, True])
def test_a_frozen_part_stays_in_evaluation_mode(whole, rng):
    model, data = frozen_front(rng)
    (model if whole else model[0]).eval()
    before = model[0].state_dict()
    nl.fit(model, data, data, epochs=3, on_epoch=lambda epoch: model.train(epoch.epoch == 1))
    np.testing.assert_equal(model[0].state_dict(), before)
    assert model[1].num_batches_tracked.item() == 3


@pytest.mark.parametrize("held", [False, True])
def test_a_resumed_run_holds_what_it_held(held, rng, tmp_path):
    model, data = frozen_front(rng)
    model[0].train(not held)
    twin, options = copy.deepcopy(model), {"epochs": 2, "seed": 0}
    nl.fit(twin, data, **options)
    nl.fit(model, data, max_steps=1, checkpoint=tmp_path / "run.h5", **options)
    nl.fit(model.train(held), data, checkpoint=tmp_path / "run.h5", resume=True, **options)
    np.testing.assert_equal(model.state_dict(), twin.state_dict())


class Branches(nl.Module):
    def __init__(self, join):
        self.first, self.second, self.join = nl.Linear(3, 2), nl.Linear(3, 2), join

    def forward(self, x):
        return self.join(self, self.first(x), self.second(x))


def test_parameters_that_matter_and_get_no_gradient_are_refused(rng):
    model, data = Branches(lambda _, a, b: a + nl.Tensor(b.data)), frozen_front(rng)[1]
    with pytest.raises(ValueError, match=r"depend on second\.weight, second\.bias, which no grad"):
        nl.fit(model, data, epochs=1)
    model.second.requires_grad_(False)
    nl.fit(model, data, epochs=1)


def test_unused_parameters_are_named_and_skipped_ones_are_not(rng):
    data = frozen_front(rng)[1]
    with pytest.warns(UserWarning, match=r"does not use second\.weight, second\.bias"):
        nl.fit(Branches(lambda _, a, b: a), data, epochs=1)
    nl.fit(Branches(lambda self, a, b: a if self.training else a + b), data, epochs=1)
