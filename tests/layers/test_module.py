"""What every module does: state, configuration, modes, and odd or wrong batches."""

import copy
import gc
import inspect
import json
import tracemalloc

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from nplayers.layers import from_config
from tests.support import random_layers
from tests.support.checks import assert_close, joined, shaken
from tests.support.random_layers import sample_shape, seeded

LIKE_PYTORCH = {
    "Conv1d": (64, 32, 5),
    "Conv2d": (16, 32, 3, 1, 0, 1, 2),
    "Conv3d": (8, 32, 3),
    "ConvTranspose1d": (64, 32, 5),
    "ConvTranspose2d": (16, 64, 3, 1, 0, 0, 2),
    "ConvTranspose3d": (8, 32, 3),
    "AvgPool2d": (2,),
    "MaxPool2d": (2,),
    "Linear": (100, 50),
    "BatchNorm2d": (3,),
    "PReLU": (),
    "Hardtanh": (),
    "Dropout": (),
    "Flatten": (),
}


@pytest.mark.parametrize("name", LIKE_PYTORCH)
def test_arguments_state_and_initialisation_are_pytorchs(name):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0), nl.manual_seed(0)
    ours, theirs = getattr(nl, name), getattr(torch.nn, name)
    expected = list(inspect.signature(theirs).parameters.values())
    for place, argument in enumerate(inspect.signature(ours).parameters.values()):
        if argument.kind is not argument.KEYWORD_ONLY:
            assert (argument.name, argument.default) == (
                expected[place].name,
                expected[place].default,
            )
    state, expected = (make(*LIKE_PYTORCH[name]).state_dict() for make in (ours, theirs))
    assert list(state) == list(expected)
    for key, values in state.items():
        wanted = expected[key].numpy()
        assert (values.shape, values.dtype) == (wanted.shape, wanted.dtype)
        assert np.abs(values).max() == pytest.approx(np.abs(wanted).max(), rel=0.15)


@pytest.mark.parametrize("seed", range(20))
def test_config_and_state_rebuild_a_model(seed, device):
    rng = seeded(seed)
    shape = sample_shape(rng, seed % 4)
    model = shaken(random_layers.stack(rng, shape, 8), rng).to(device)
    x = to_device(rng.standard_normal((4, *shape), np.float32), device)
    model(x)
    config = json.loads(json.dumps(model.config()))
    rebuilt = from_config(config).to(device)
    rebuilt.load_state_dict(model.state_dict())
    assert rebuilt.config() == model.config() == config
    assert repr(rebuilt) == repr(model)
    assert_close(rebuilt.eval()(x).data, model.eval()(x).data, 1e-6)
    assert_close(rebuilt.train()(x).data, model.train()(x).data, 1e-6)
    for key, values in rebuilt.state_dict().items():
        assert_close(values, model.state_dict()[key], 1e-6)


@pytest.mark.parametrize("name", ["Attention", "fit", "Tensor"])
def test_from_config_names_what_is_no_layer(name):
    with pytest.raises(ValueError, match=name):
        from_config({"type": "Sequential", "layers": [{"type": name}]})


def small():
    return nl.Sequential(
        nl.Conv2d(3, 4, 3, padding=1),
        nl.Sequential(nl.BatchNorm(4), nl.ReSPro(), nl.Rescale(), nl.PReLU()),
        *(nl.AvgPool2d(2), nl.Flatten(), nl.Linear(64, 5)),
    )


def test_parameters_come_in_definition_order_and_once():
    shared = nl.Linear(2, 2)
    model = nl.Sequential(shared, nl.Sequential(nl.ReLU(), nl.PReLU()), shared)
    assert [name for name, _ in model.named_parameters()] == ["0.weight", "0.bias", "1.1.weight"]
    assert next(iter(model.parameters())) is shared.weight


def test_modes_and_moves_reach_every_layer(device):
    model = small()
    assert model.eval() is model and not any(each.training for each in model.modules())
    assert model.train() is model and all(each.training for each in model.modules())
    parameters = list(model.parameters())
    assert model.to(device, np.float64) is model
    assert (model.device, model.dtype) == (device, np.float64)
    assert all((each.device, each.dtype) == (device, np.float64) for each in parameters)
    assert all(type(values) is np.ndarray for values in model.state_dict().values())


def test_state_is_copied_both_ways():
    model = small()
    before, state = model.state_dict(), model.state_dict()
    model.load_state_dict(state)
    for values in (*state.values(), *model.state_dict().values()):
        values += 1
    np.testing.assert_equal(model.state_dict(), before)


def test_loading_reports_every_fault_and_changes_nothing():
    model, state = small(), small().state_dict()
    before = model.state_dict()
    del state["0.bias"]
    state |= {"4.weight": np.zeros((5, 63)), "extra": np.zeros(1)}
    with pytest.raises((ValueError, KeyError)) as error:
        model.load_state_dict(state)
    assert all(part in str(error.value) for part in ("0.bias", "4.weight", "(5, 63)", "extra"))
    np.testing.assert_equal(model.state_dict(), before)


def test_a_deep_copy_is_independent(rng):
    model, x = small().eval(), rng.standard_normal((2, 3, 8, 8), np.float32)
    expected, clone = model(x).numpy(), copy.deepcopy(model)
    shaken(model, rng)
    np.testing.assert_array_equal(clone(x).numpy(), expected)


@pytest.mark.parametrize("change", ["step", "load"])
def test_backward_uses_the_weights_that_forward_saw(change, rng, device):
    model = small().to(device)
    batch = to_device(rng.standard_normal((4, 3, 8, 8), np.float32), device)
    labels = np.arange(4)
    nl.cross_entropy(model(batch), labels).backward()
    expected = joined(parameter.grad for parameter in model.parameters())
    loss = nl.cross_entropy(model(batch), labels)
    if change == "step":
        nl.SGD(model.parameters(), lr=1.0).step()
    else:
        model.load_state_dict(shaken(small(), rng).state_dict())
    model.zero_grad()
    loss.backward()
    assert_close(joined(parameter.grad for parameter in model.parameters()), expected, 1e-6)


def test_a_frozen_parameter_gets_no_gradient(rng):
    model = small()
    model[0].weight.requires_grad = False
    nl.cross_entropy(model(rng.standard_normal((2, 3, 8, 8), np.float32)), [0, 1]).backward()
    assert [each.grad is None for each in model.parameters()] == [True] + [False] * 6


def test_memory_stays_flat_without_the_cycle_collector(rng):
    model, batch = small(), rng.standard_normal((2, 3, 8, 8), np.float32)
    optimizer = nl.Adam(model.parameters())

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            nl.cross_entropy(model(batch), np.arange(2)).backward()
            optimizer.step()

    train(5)
    gc.collect()
    gc.disable()
    try:
        train(900)
        tracemalloc.start()  # Only the last steps are traced, since that is slow.
        train(50)
        before, _ = tracemalloc.get_traced_memory()
        train(50)
        assert tracemalloc.get_traced_memory()[0] - before < 50 * batch.nbytes / 2
        assert gc.collect() == 0
    finally:
        tracemalloc.stop()
        gc.enable()


def test_summary_gives_shapes_parameters_and_multiply_adds():
    summary = small().summary((3, 8, 8)).replace(",", "")
    parameters, multiply_adds = 4 * 27 + 4, 4 * 8 * 8 * 27
    assert all(str(part) in summary for part in ("Conv2d", "Linear", parameters, multiply_adds))


def test_layers_in_nested_lists_and_dicts_are_found():
    class Nested(nl.Module):
        def __init__(self):
            self.stages = [(nl.Linear(2, 2, bias=False), nl.Dropout())]
            self.heads = {"colour": [nl.Linear(2, 3, bias=False)]}

    model = Nested().eval()
    assert list(model.state_dict()) == ["stages.0.0.weight", "heads.colour.0.weight"]
    assert len(model.parameters()) == 2
    assert not model.stages[0][1].training


def test_a_buffer_that_is_not_persistent_moves_but_is_not_saved():
    layer = nl.Linear(2, 2)
    layer.register_buffer("grid", np.ones(2, np.float32), persistent=False)
    layer.load_state_dict(nl.Linear(2, 2).state_dict())
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert layer.to(dtype=np.float64).grid.dtype == np.float64


def test_children_come_once_and_without_their_own():
    relu, inner = nl.ReLU(), nl.Sequential(nl.Tanh())
    assert nl.Sequential(relu, inner, relu).children() == [relu, inner]


def test_super_reaches_no_lower_that_a_forward_between_has_outdated(rng):
    class Lowering(nl.Module):
        def forward(self, x):
            return 2 * x

        def lower(self, input_shape):
            return [nl.runtime.ScaleShift(np.array([2.0]))]

    class Bent(Lowering):
        def forward(self, x):
            return super().forward(x).tanh()

    class Tripled(Bent):
        def forward(self, x):
            return 3 * super().forward(x)

        def lower(self, input_shape):
            return [*super().lower(input_shape), nl.runtime.ScaleShift(np.array([3.0]))]

    x = rng.standard_normal((2, 4), np.float32)
    assert_close(nl.fold(Tripled(), (4,))(x), 3 * np.tanh(2 * x), 1e-6)
