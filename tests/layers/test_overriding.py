"""A user's own `train`, `__call__` or `forward` is honoured wherever a model runs."""

import numpy as np
import pytest

import nplayers as nl
from tests.support.checks import assert_close


class Switched(nl.Module):
    """Doubles in evaluation, which it learns of only through `train`."""

    def __init__(self):
        self.factor, self.seen = 1.0, []

    def train(self, mode=True):
        self.factor = 1.0 if mode else 2.0
        return super().train(mode)

    def forward(self, x):
        self.seen.append(self.factor)
        return x * self.factor


def test_a_childs_train_is_called_by_eval_fold_evaluate_and_fit(rng):
    child, x = Switched(), rng.standard_normal((8, 2), np.float32)
    model = nl.Sequential(nl.Sequential(child), nl.Linear(2, 2), nl.Dropout().eval())
    modes, data = [each.training for each in model.modules()], (x, np.arange(8) % 2)
    assert_close(nl.fold(model, (2,))(x), model[1](2 * x).data, 1e-5)
    nl.evaluate(model, data)
    assert set(child.seen) == {2} and child.factor == 1
    assert [each.training for each in model.modules()] == modes
    assert model.eval() is model and child.factor == 2
    during = []
    nl.fit(model, data, data, epochs=2, on_epoch=lambda _: during.append(child.factor))
    assert during == [1, 1] and child.factor == 2


def test_a_dropout_that_stays_on_is_not_folded_away():
    class Always(nl.Dropout):
        def train(self, mode=True):
            return super().train(True)

    with pytest.raises(nl.TraceError, match="at random"):
        nl.fold(nl.Sequential(Always()), (2,))


def with_own_call(layer):
    class Own(type(layer)):
        def __call__(self, x):
            return 3 * super().__call__(x)

    layer.__class__ = Own


def with_own_forward(layer):
    forward = layer.forward
    layer.forward = lambda x: 3 * forward(x)


@pytest.mark.parametrize("triple", [with_own_call, with_own_forward])
@pytest.mark.parametrize("place", range(5))
def test_a_changed_call_is_in_the_outputs_and_the_fold(triple, place, rng):
    layers = [nl.Linear(3, 3), nl.BatchNorm(3), nl.ReLU(), nl.Sequential(nl.Tanh())]
    model, x = nl.Sequential(*layers).eval(), rng.standard_normal((4, 3), np.float32)
    expected = nl.Tensor(x)
    for index, layer in enumerate(layers):
        expected = layer(expected) * (3 if index == place else 1)
    expected = expected.data * (3 if place == 4 else 1)
    triple([*layers, model][place])
    assert_close(model(x).data, expected, 1e-5)
    assert_close(nl.fold(model, (3,), check=False)(x), expected, 1e-5)
    with pytest.raises(ValueError, match="build the model yourself"):
        nl.from_config(model.config())


def test_a_forward_that_replaces_a_classs_is_not_fused_away(rng, monkeypatch):
    model, x = nl.Sequential(nl.BatchNorm(3), nl.ReLU()), rng.standard_normal((4, 3), np.float32)
    monkeypatch.setattr(nl.ReLU, "forward", lambda self, x: -x)
    assert_close(model.eval()(x).data, -x, 1e-4)


@pytest.mark.parametrize("triple", [with_own_call, with_own_forward])
def test_changed_calls_in_a_respro_block(triple, rng):
    model = nl.ConformalLayers(nl.Linear(3, 3, bias=False), nl.ReSPro(2.0), nl.Rescale()).eval()
    twin, x = nl.from_config(model.config()).eval(), rng.standard_normal((4, 3), np.float32)
    twin[0].weight.data = 3 * model[0].weight.data
    triple(model[0])
    assert_close(model(x).data, twin(x).data, 1e-5)
    assert_close(nl.fold(model, (3,), check=False)(x), twin(x).data, 1e-4)
    for layer in model[2], model[1]:
        triple(layer)
        with pytest.raises(ValueError, match="ConformalLayers cannot hold"):
            model(x)


def test_a_forward_that_is_not_linear_in_a_block_is_not_folded():
    model = nl.Sequential(nl.Linear(3, 3), nl.ReSPro())
    model[0].forward = lambda x: x.tanh()
    with pytest.raises(ValueError, match="not linear"):
        nl.fold(model, (3,), check=False)


def test_a_branch_that_works_in_place_leaves_the_others_their_input(rng):
    x = rng.standard_normal((4, 3), np.float32)
    for model in nl.Residual(nl.ReLU(True)), nl.Parallel(nl.ReLU(True), nl.Identity()):
        assert_close(model(x).data, x + np.maximum(x, 0), 1e-6)
        assert_close(nl.fold(model, (3,))(x), x + np.maximum(x, 0), 1e-6)
