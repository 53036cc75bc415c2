"""A user's own layer trains and folds with `forward`, and may have its own `lower`."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.runtime import ScaleShift
from tests.support.checks import assert_close


class Gate(nl.Module):
    """One learnt factor for each channel of (N, C, L)."""

    linear = True

    def __init__(self, channels):
        self.factors = nl.Parameter(np.linspace(0.5, 2, channels, dtype=np.float32))

    def forward(self, x):
        return x * self.factors[:, None]


class LoweringGate(Gate):
    def lower(self, input_shape):
        return [ScaleShift(self.factors.numpy())]


def around(layer):
    nl.manual_seed(0)
    return nl.Sequential(nl.Conv1d(2, 3, 3), nl.ReSPro(), layer, nl.Conv1d(3, 2, 3), nl.ReSPro())


def assert_folds(model, shape):
    x = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    assert_close(nl.fold(model, shape)(x), model.eval()(x).numpy(), 1e-5)


def test_it_trains_inside_a_block(rng):
    model = around(Gate(3)).to(dtype=np.float64)
    x = rng.standard_normal((2, 2, 7))
    assert nl.gradcheck(model, x)
    model(x).sum().backward()
    assert dict(model.named_parameters())["2.factors"].grad.all()


@pytest.mark.parametrize("gate", [Gate, LoweringGate])
@pytest.mark.parametrize("strategy", ["layers", "collapse"])
def test_it_folds_and_saves(gate, strategy, rng, tmp_path):
    model, x = around(gate(3)), rng.standard_normal((2, 2, 7), np.float32)
    expected = model(x).numpy()
    program = nl.fold(model, (2, 7), strategy=strategy)
    model[2].factors.data[...] = 0  # The fold is a snapshot, although `lower` made no copy.
    program.save(tmp_path / "model.h5")
    assert len(program.stages) == 1
    assert_close(nl.load(tmp_path / "model.h5")(x), expected, 1e-4)


def test_a_subclass_that_changes_forward_does_not_fold_as_its_parent():
    class Doubled(nl.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert not Doubled(2, 2).linear
    assert_folds(nl.Sequential(Doubled(2, 2)), (2,))


def test_nor_does_it_inherit_a_users_lower_and_linear():
    class Bent(LoweringGate):
        def forward(self, x):
            return super().forward(x).tanh()

    assert LoweringGate(3).linear and not Bent(3).linear
    assert [stage.kind for stage in Bent(3).lower((3, 4))] == ["scale_shift", "elementwise"]
    assert_folds(around(Bent(3)), (2, 7))


@pytest.mark.parametrize("parent", [lambda: (nl.Linear, 2, 2), lambda: (nl.Residual, nl.ReLU())])
def test_the_lower_of_a_base_describes_the_forward_of_that_base(parent):
    base, *arguments = parent()

    class Doubled(base):
        def forward(self, x):
            return 2 * super().forward(x)

        def lower(self, input_shape):
            return [*super().lower(input_shape), ScaleShift(np.array([2.0]))]

    assert_folds(nl.Sequential(Doubled(*arguments)), (2,))


def test_a_forward_from_a_mixin_does_not_fold_as_the_parent_either():
    class Squaring:
        def forward(self, x):
            return super().forward(x) ** 2

    class Squared(Squaring, nl.Linear):
        pass

    class Renamed(nl.Linear):
        pass

    assert not Squared(2, 2).linear
    assert_folds(Squared(2, 2), (2,))
    assert Renamed(2, 2).linear
    assert nl.fold(Renamed(2, 3), (2,)).output_shape == (3,)


@pytest.mark.parametrize("parent", [nl.ReSPro, nl.Rescale])
def test_a_block_does_not_bypass_the_forward_of_a_subclass(parent, rng):
    class Shifted(parent):
        def forward(self, x):
            return super().forward(x) + 1

    x = rng.standard_normal((3, 4))
    model = nl.Sequential(nl.ReSPro(), Shifted())
    assert_close(model(x).numpy(), parent()(nl.ReSPro()(x)).numpy() + 1, 1e-12)
    assert_folds(model, (4,))
    with pytest.raises(ValueError, match="cannot hold Shifted"):
        nl.ConformalLayers(nl.ReSPro(), Shifted())


@pytest.mark.parametrize(
    ("alike", "function"),
    [(nl.Identity, np.copy), (nl.Dropout, np.copy), (nl.ReLU, lambda x: np.maximum(x, 0))],
)
def test_a_layer_on_arrays_can_lower_as_another_does(alike, function):
    class OnArrays(nl.Module):
        def forward(self, x):
            return nl.Tensor(function(x.data))

        def lower(self, input_shape):
            return alike().lower(input_shape)

    assert_folds(nl.Sequential(nl.Linear(3, 3), OnArrays()), (3,))
