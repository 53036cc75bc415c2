"""A binarised or masked layer is the plain layer with the weight that it applies."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device, to_host
from tests.support.checks import assert_close

SHAPE = (2, 4, 3)


@pytest.mark.parametrize("kind", ["Binary", "Masked"])
@pytest.mark.parametrize(("name", "arguments"), [("Conv2d", (2, 3, 2)), ("Linear", (3, 5))])
def test_in_a_block_and_folded(kind, name, arguments, rng, device):
    layer, plain = getattr(nl, kind + name)(*arguments), getattr(nl, name)(*arguments)
    state, mask = layer.state_dict(), 1
    if kind == "Masked":
        assert state["mask"].all()
        mask = rng.integers(2, size=layer.weight.shape)
        layer.load_state_dict(state | {"mask": mask})
        applied = state["weight"] * mask
    else:
        applied = np.sign(state["weight"]) * np.abs(state["weight"]).mean()
    plain.load_state_dict({"weight": applied, "bias": state["bias"]})

    x = to_device(rng.standard_normal((3, *SHAPE), np.float32), device)
    upstream = rng.standard_normal((3, *plain.output_shape(SHAPE)), np.float32)
    model, twin = (nl.Sequential(each, nl.ReSPro()).to(device) for each in (layer, plain))
    for each in (model, twin):
        each(x).backward(upstream)
    assert_close(model(x).data, twin(x).data, 1e-5)
    assert_close(layer.weight.grad, to_host(plain.weight.grad) * mask, 1e-5)
    assert_close(nl.fold(model, SHAPE)(x), twin(x).data, 1e-4)


def test_sign_passes_its_gradient_straight_through(device):
    x = nl.Tensor(to_device(np.float32([[-3, -0.0, 0, 0.5]]), device), requires_grad=True)
    y = nl.Sign()(x)
    y.backward(np.float32([[1, 2, 3, 4]]))
    assert y.numpy().tolist() == nl.fold(nl.Sign(), (4,))(x.data).tolist() == [[-1, 1, 1, 1]]
    assert x.grad.tolist() == [[1, 2, 3, 4]]
