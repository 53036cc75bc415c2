"""ReSPro: where a block is, its automatic α, and Rescale."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device, to_host
from tests.support import random_layers
from tests.support.checks import assert_close, assert_matches_pytorch, joined, shaken
from tests.support.random_layers import sample_shape, seeded


def conv(bias=True):
    return nl.Conv2d(3, 3, 3, padding=1, bias=bias)


S, R = nl.Sequential, nl.ReSPro
ARRANGEMENTS = {
    "alone": lambda: R(),
    "first": lambda: S(R(2.0), conv()),
    "twice in a row": lambda: S(conv(), R(), R()),
    "no ReSPro is no block": lambda: S(conv(), conv()),
    "ends at its last ReSPro": lambda: S(conv(), R(), conv(), R(), conv()),
    "ends at a Rescale": lambda: S(conv(), R(), conv(), nl.Rescale(), conv()),
    "a Rescale without a ReSPro": lambda: S(conv(), nl.Rescale(), conv(), R()),
    "one after a Rescale": lambda: S(conv(), R(), nl.Rescale(), conv(), R(), nl.Rescale()),
    "broken by ReLU": lambda: S(conv(), R(), conv(), nl.ReLU(), conv(), conv(), R()),
    "Normalize is outside": lambda: S(conv(), nl.Normalize([1, 2, 3], [2, 3, 4]), conv(), R()),
    "nested are spliced": lambda: S(S(conv(), R()), S(conv(), S(R(), conv())), R()),
    "ConformalLayers is not": lambda: S(conv(), nl.ConformalLayers(conv(), R()), conv(), R()),
    "ConformalLayers always divides": lambda: nl.ConformalLayers(conv(), conv()),
    "ConformalLayers runs to its end": lambda: nl.ConformalLayers(S(conv(), R()), conv()),
    "ConformalLayers with Rescale": lambda: nl.ConformalLayers(conv(), R(), conv(), nl.Rescale()),
    "a linear Residual": lambda: S(conv(), R(), nl.Residual(conv(), nl.Residual(conv())), R()),
    "any other Residual": lambda: S(conv(), R(), nl.Residual(conv(), R(), conv()), conv(), R()),
    "BatchNorm": lambda: S(conv(), nl.BatchNorm(3), R(), nl.BatchNorm(3), nl.PReLU()),
    "Linear": lambda: S(nl.Flatten(), nl.Linear(60, 7), R(), nl.Linear(7, 4), R()),
    "transposed": lambda: S(nl.ConvTranspose2d(3, 6, 2, stride=2, groups=3), R()),
    "tensor neurons": lambda: S(nl.ToNeurons(), nl.TensorConv2d(1, 2, 3, (3, 1), (2, 2)), R()),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_arrangement_in_training_and_evaluation(name, dtype, device):
    from tests.support import reference

    rng = seeded(0)
    model = shaken(ARRANGEMENTS[name](), rng).to(device, dtype)
    twin = reference.twin(model)
    for training in (False, True, True, False):
        model.train(training), twin.train(training)
        assert_matches_pytorch(model, (4, 3, 4, 5), rng, device, dtype, twin=twin)


@pytest.mark.parametrize("seed", range(40))
def test_random_stack(seed, device):
    rng = seeded(seed)
    shape = sample_shape(rng, seed % 4)
    model = shaken(random_layers.stack(rng, shape, 7), rng)
    assert_matches_pytorch(model, (5, *shape), rng, device, tolerance=1e-8)


def test_equation_5_by_hand():
    # ‖x‖ = 5, so o = (2/2)·5 + 25/(2·2).
    assert_close(nl.ReSPro(2.0)(np.array([[3.0, 4.0]])).data, np.array([[3, 4]]) / 11.25)


def test_an_alpha_of_zero_counts_as_one(rng, device):
    model = S(conv(), R())
    model[0].weight.data = 0 * model[0].weight.data
    assert_matches_pytorch(model, (2, 3, 4, 4), rng, device)


@pytest.mark.parametrize("alpha", [-1.0, float("nan"), float("inf")])
def test_refuses_a_meaningless_alpha(alpha):
    with pytest.raises(ValueError, match="alpha"):
        nl.ReSPro(alpha)


@pytest.mark.parametrize(
    ("layers", "named"),
    [
        (lambda: [conv(), nl.ReLU()], "ReLU"),
        (lambda: [S(nl.MaxPool2d(2))], "MaxPool2d"),
        (lambda: [nl.Normalize([0], [1])], "Normalize"),
        (lambda: [nl.Rescale(), conv()], "Rescale"),
        (lambda: [nl.Residual(conv(), R())], "Residual"),
    ],
)
def test_conformal_layers_refuses_what_is_not_associative(layers, named):
    with pytest.raises((TypeError, ValueError), match=named):
        nl.ConformalLayers(*layers())


@pytest.mark.parametrize("ending", [[], [nl.Rescale]])
@pytest.mark.parametrize("black", [slice(1), slice(None)])
def test_black_images_give_zeros_and_finite_gradients(black, ending, rng, device):
    model = S(conv(False), R(), conv(False), R(), *(make() for make in ending)).to(device)
    batch = rng.standard_normal((3, 3, 4, 4), np.float32)
    batch[black] = 0
    x = nl.Tensor(to_device(batch, device), requires_grad=True)
    y = model(x)
    y.backward(to_device(rng.standard_normal(y.shape, np.float32), device))
    assert not y.numpy()[black].any() and not to_host(x.grad)[black].any()
    assert np.isfinite(joined(leaf.grad for leaf in (x, *model.parameters()))).all()


def test_a_black_image_through_a_block_with_biases(rng, device):
    """The gradient of ‖x‖ at 0 is 0, and the biases keep the denominator above 0."""
    from tests.support.reference import torch, twin

    model = S(conv(), R()).to(device, np.float64)
    x = nl.Tensor(to_device(np.zeros((1, 3, 4, 4)), device), requires_grad=True)
    twin_input = torch.zeros(x.shape, dtype=torch.float64, requires_grad=True)
    upstream = rng.standard_normal(x.shape)
    model(x).backward(to_device(upstream, device))
    twin(model)(twin_input).backward(torch.tensor(upstream))
    assert_close(x.grad, twin_input.grad.numpy())


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_rescale_over_the_whole_range_of_float32(scale, rng, device):
    unit, upstream = rng.standard_normal((2, 4, 50))
    rms = np.sqrt(np.mean(unit**2))
    x = nl.Tensor(to_device(np.float32(scale * unit), device), requires_grad=True)
    layer = nl.Rescale().to(device)
    y = layer(x)
    y.backward(to_device(np.float32(upstream), device))
    assert_close(y.data, unit / rms, 1e-6)
    assert_close(x.grad, (upstream - unit * np.mean(upstream * unit) / rms**2) / rms / scale, 1e-5)
    assert_close(layer.eval()(x).data, unit / rms, 1e-6)


def test_an_all_zero_batch_leaves_rescale_alone(device):
    layer, ones = nl.Rescale().to(device), to_device(np.ones((2, 3), np.float32), device)
    for level, running in [(0, 1), (4, 4), (0, 4), (14, 5)]:
        assert (layer.train()(level * ones).numpy() == bool(level)).all()
        assert_close(layer.eval()(ones).data, ones / running, 1e-6)


def deep(depth, *ending):
    pairs = [(nl.Conv2d(8, 8, 3, padding=1, bias=False), R()) for _ in range(depth)]
    return S(*(layer for pair in pairs for layer in pair), *ending)


def test_depth_80_with_rescale_in_float32(device):
    rng = seeded(0)
    assert_matches_pytorch(deep(80, nl.Rescale()), (3, 8, 6, 6), rng, device, np.float32, 1e-3)


def test_warns_of_a_block_that_underflows_and_names_the_cure(rng):
    with pytest.warns(Warning, match="Rescale"):
        deep(80)(rng.standard_normal((2, 8, 4, 4), np.float32))
