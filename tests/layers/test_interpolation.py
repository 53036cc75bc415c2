"""`interpolate`, against PyTorch."""

import numpy as np
import pytest

import nplayers as nl
from nplayers import functional as F
from tests.support.checks import assert_close


@pytest.mark.parametrize(("rank", "mode"), [(1, "linear"), (2, "bilinear"), (3, "trilinear")])
@pytest.mark.parametrize("align_corners", [None, True])
@pytest.mark.parametrize(
    "target", [{"size": 1}, {"size": 4}, {"scale_factor": 2}, {"scale_factor": 1.7}]
)
def test_linear_modes(rank, mode, align_corners, target, rng):
    torch = pytest.importorskip("torch")
    x = rng.standard_normal((2, 3, *(5, 4, 3)[:rank]))
    options = {"mode": mode, "align_corners": align_corners, **target}
    ours, theirs = nl.Tensor(x, requires_grad=True), torch.tensor(x, requires_grad=True)
    y, expected = F.interpolate(ours, **options), torch.nn.functional.interpolate(theirs, **options)
    y.backward(g := rng.standard_normal(y.shape))
    expected.backward(torch.tensor(g))
    assert_close(y.data, expected.detach().numpy(), 1e-12)
    assert_close(ours.grad, theirs.grad.numpy(), 1e-12)


@pytest.mark.parametrize(
    "options", [{"mode": "bicubic"}, {"mode": "linear"}, {"align_corners": True}]
)
def test_refusals(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        F.interpolate(np.ones((1, 1, 2, 2)), 4, **options)
