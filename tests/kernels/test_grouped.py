"""Grouped and depthwise convolutions against PyTorch."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.kernels import im2col
from tests.support.checks import assert_matches_pytorch
from tests.support.random_layers import coin, integers, seeded

# The inputs and the outputs of one group.
GROUPS = {
    "depthwise": (1, 1),
    "multiplier": (1, 3),
    "reducing": (2, 1),
    "narrow": (4, 3),
    "wide": (16, 2),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", GROUPS)
def test_random_options(kind, rank, transposed, device):
    make = getattr(nl, f"Conv{'Transpose' * transposed}{rank}d")
    for seed in range(10):
        rng = seeded(seed)
        groups = integers(rng, 2, 6)
        inputs, outputs = (groups * each for each in GROUPS[kind])
        taps, stride, dilation = (integers(rng, 1, most, rank) for most in (8 - rank, 4, 3))
        padding = integers(rng, 0, 4, rank)
        spans = [d * (k - 1) + 1 - 2 * p for k, d, p in zip(taps, dilation, padding, strict=True)]
        sizes = [max(1, 2 - span if transposed else span) + integers(rng, 0, 7) for span in spans]
        layer = make(
            inputs, outputs, taps, stride, padding, dilation=dilation, groups=groups, bias=coin(rng)
        )
        shape, dtype = (integers(rng, 1, 4), inputs, *sizes), (np.float32, np.float64)[seed % 2]
        assert_matches_pytorch(layer, shape, rng, device, dtype)


@pytest.mark.parametrize(("outputs", "groups", "stride"), [(24, 24, 1), (24, 24, 2), (16, 8, 1)])
def test_a_batch_of_several_tiles(outputs, groups, stride, rng, device):
    layer = nl.Conv2d(24, outputs, 3, stride, 1, groups=groups)
    assert_matches_pytorch(layer, (35, 24, 19, 20), rng, device, np.float32)


def test_a_depthwise_convolution_copies_no_windows(monkeypatch, rng):
    monkeypatch.setattr(im2col, "gather", lambda *_: pytest.fail("the windows were copied"))
    assert_matches_pytorch(nl.Conv2d(8, 8, 3, padding=1, groups=8), (2, 8, 9, 9), rng, "cpu")
