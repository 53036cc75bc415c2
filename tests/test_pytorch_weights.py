"""The recipe of docs/importing.md, on trained models of each kind of layer that PyTorch shares."""

from collections import OrderedDict

import numpy as np
import pytest

import nplayers as nl

torch = pytest.importorskip("torch")

# Each builds its layers from `nn`, which is torch.nn or nplayers.
MODELS = {
    (2, 20): lambda nn: [
        nn.Conv1d(2, 4, 3, stride=2, dilation=2), nn.BatchNorm1d(4), nn.PReLU(4), nn.AvgPool1d(2),
        nn.Flatten(), nn.Linear(16, 5, bias=False), nn.BatchNorm1d(5, affine=False),
    ],
    (4, 8, 6): lambda nn: [
        nn.Sequential(nn.Conv2d(4, 6, 3, padding="same", groups=2), nn.BatchNorm2d(6), nn.ReLU()),
        nn.MaxPool2d(2), nn.ConvTranspose2d(6, 2, 2, stride=2), nn.Identity(), nn.Flatten(),
        nn.Dropout(), nn.Linear(96, 5),
    ],
    (1, 4, 5, 6): lambda nn: [
        nn.Conv3d(1, 3, (1, 2, 3)), nn.BatchNorm3d(3), nn.Hardtanh(), nn.MaxPool3d(2),
        nn.Flatten(), nn.Linear(24, 5),
    ],
}  # fmt: skip


def trained(source, shape):
    """A few steps, so that running statistics and slopes are no longer the defaults."""
    optimizer = torch.optim.Adam(source.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        logits = source(torch.rand(8, *shape))
        torch.nn.functional.cross_entropy(logits, torch.arange(8) % 5).backward()
        optimizer.step()
    return source.eval()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    nl.manual_seed(0)


@pytest.mark.parametrize("shape", MODELS)
def test_weights_move_in_and_back(shape):
    source = trained(torch.nn.Sequential(*MODELS[shape](torch.nn)), shape)
    model = nl.Sequential(*MODELS[shape](nl)).eval()
    model.load_state_dict({key: value.cpu().numpy() for key, value in source.state_dict().items()})
    x = torch.rand(4, *shape)
    np.testing.assert_allclose(model(x.numpy()).numpy(), source(x).detach().numpy(), atol=1e-5)

    back = torch.nn.Sequential(*MODELS[shape](torch.nn)).eval()
    back.load_state_dict({key: torch.from_numpy(v) for key, v in model.state_dict().items()})
    assert torch.equal(back(x), source(x))


@pytest.mark.parametrize("shape", MODELS)
def test_named_layers_and_a_transform_into_an_artifact(shape, rng, tmp_path):
    named = OrderedDict((f"layer{i}", layer) for i, layer in enumerate(MODELS[shape](torch.nn)))
    source, model = trained(torch.nn.Sequential(named), shape), nl.Sequential(*MODELS[shape](nl))
    arrays = [value.numpy() for value in source.state_dict().values()]
    model.load_state_dict(dict(zip(model.state_dict(), arrays, strict=True)))
    nl.fold(nl.Sequential(nl.Normalize(0.4, 0.3), model), shape).save(tmp_path / "model.h5")
    pixels = rng.integers(0, 256, (4, *shape), np.uint8)
    expected = source((torch.from_numpy(pixels) / 255 - 0.4) / 0.3).detach().numpy()
    np.testing.assert_allclose(nl.load(tmp_path / "model.h5")(pixels), expected, atol=1e-4)
