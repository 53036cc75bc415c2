"""BatchNorm and Normalize against PyTorch."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from tests.support.checks import assert_close, assert_matches_pytorch, shaken

each_dtype = pytest.mark.parametrize("dtype", [np.float64, np.float32])
SHAPES = [(5, 4), (3, 2, 7), (1, 3, 4, 5), (2, 3, 2, 3, 4), (2, 1, 3, 3, 2, 2, 2, 2)]

MODELS = {
    "plain": lambda channels: [nl.BatchNorm(channels)],
    "options": lambda channels: [nl.BatchNorm(channels, eps=0.1, momentum=0.3)],
    "cumulative": lambda channels: [nl.BatchNorm(channels, momentum=None)],
    "not affine": lambda channels: [nl.BatchNorm(channels, affine=False), nl.PReLU()],
    "with PReLU": lambda channels: [nl.BatchNorm(channels), nl.PReLU()],
    "with a slope a channel": lambda channels: [nl.BatchNorm(channels), nl.PReLU(channels, -0.5)],
    "with a slope of zero": lambda channels: [nl.BatchNorm(channels), nl.PReLU(init=0)],
}


@each_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_batch_norm_in_training_and_evaluation(name, shape, dtype, rng, device):
    from tests.support import reference

    model = nl.Sequential(*MODELS[name](shape[1])).to(device, dtype)
    shaken(model[0], rng)
    twin = reference.twin(model)
    for training in (True, True, False):
        model.train(training), twin.train(training)
        assert_matches_pytorch(model, shape, rng, device, dtype, twin=twin)
    state, expected = model.state_dict(), twin.state_dict()
    assert list(state) == list(expected)
    for key, values in expected.items():
        assert_close(state[key], values.numpy(), 1e-5)


def test_batch_norm_far_from_zero_in_float32(rng, device):
    """The mean of squares less the squared mean would lose every digit here."""
    batch = (3000 + rng.standard_normal((64, 2, 16, 16))).astype(np.float32)
    centred = batch - batch.mean((0, 2, 3), np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var((0, 2, 3), keepdims=True) + 1e-5)
    assert_close(nl.BatchNorm(2).to(device)(to_device(batch, device)).data, expected, 1e-3)


def test_batch_norm_refuses_one_value_a_channel_and_keeps_its_statistics():
    layer = nl.BatchNorm(4)
    with pytest.raises(ValueError, match="BatchNorm"):
        layer(np.ones((1, 4), np.float32))
    np.testing.assert_equal(layer.state_dict(), nl.BatchNorm(4).state_dict())
    assert layer.eval()(np.ones((1, 4), np.float32)).shape == (1, 4)


def test_an_empty_batch_keeps_the_statistics(device):
    model = nl.Sequential(nl.BatchNorm(2), nl.Rescale()).to(device)
    before = model.state_dict()
    assert model(to_device(np.ones((0, 2, 3), np.float32), device)).shape == (0, 2, 3)
    after = model.state_dict()
    for key in before.keys() - {"0.num_batches_tracked"}:
        np.testing.assert_array_equal(after[key], before[key])


@each_dtype
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_normalize(shape, dtype, rng, device):
    layer = nl.Normalize(*rng.uniform(0.2, 0.8, (2, shape[1])).tolist())
    assert_matches_pytorch(layer, shape, rng, device, dtype)


def test_normalize_refuses_a_deviation_of_zero():
    with pytest.raises(ValueError, match="std"):
        nl.Normalize([0.5, 0.5], [1, 0])
