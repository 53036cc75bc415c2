"""The ResNets and the MobileNet."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from nplayers.layers import from_config
from nplayers.models import build
from tests.support import torch_resnet
from tests.support.checks import assert_close

COUNTS = {
    "resnet8": 78_042,
    "resnet20": 272_474,
    "resnet18": 11_689_512,  # torchvision's figures
    "resnet50": 25_557_032,
}


@pytest.mark.parametrize("name", COUNTS)
def test_parameter_counts(name):
    assert sum(parameter.size for parameter in build(name).parameters()) == COUNTS[name]


@pytest.mark.parametrize("name", ["resnet8", "resnet20", "mobilenet-tiny", "resnet18"])
def test_trains_rebuilds_and_folds(name, device, rng):
    shape = (2, 20, 17)
    model = build(name, 7, shape, ([0.4, 0.5], [0.2, 0.3])).to(device)
    x = to_device(rng.random((3, *shape), np.float32), device)
    nl.cross_entropy(model(x), np.arange(3)).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    twin = from_config(model.config()).to(device)
    twin.load_state_dict(model.state_dict())
    with nl.no_grad():
        assert_close(nl.fold(twin, shape)(x), model.eval()(x).data, 1e-4)


def test_resnet18_against_pytorch(rng):
    torch = pytest.importorskip("torch")
    model, x = build("resnet18", 4), rng.normal(size=(2, 3, 40, 33)).astype(np.float32)
    model(x)  # So that BatchNorm has statistics.
    state = {key: torch.tensor(array) for key, array in model.state_dict().items()}
    expected = torch_resnet.logits(state, torch.tensor(x)).numpy()
    assert_close(model.eval()(x).numpy(), expected, 1e-4)
