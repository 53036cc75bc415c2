"""A folded model gives the model's own outputs."""

import math

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from tests.support import random_layers
from tests.support.checks import LAYOUTS, assert_close, laid_out
from tests.support.random_layers import sample_shape, seeded
from tests.support.statistics import used

STRATEGIES = ("layers", "collapse", "auto")


@pytest.mark.parametrize("seed", range(60))
def test_random_stack(seed, device, tmp_path):
    rng = seeded(seed)
    shape = sample_shape(rng, seed % 4)
    model = used(random_layers.stack(rng, shape, 7), shape, rng, device)
    batch = rng.standard_normal((5, *shape))
    batch[0] = 0
    expected = model(to_device(batch, device)).data
    x = laid_out(batch, rng.choice(LAYOUTS), device)
    for strategy in STRATEGIES:
        program = nl.fold(model, shape, strategy=strategy, tolerance=0).to(device)
        assert_close(program(x), expected, 1e-8)
        assert program(x[:0]).shape == (0, *expected.shape[1:])
        program.save(tmp_path / "model.h5")
        assert_close(nl.load(tmp_path / "model.h5", device)(x), program(x), 1e-13)


@pytest.mark.parametrize(
    "shape", [(3, 150), (2, 23, 19), (2, 13, 9, 3), (1, 15, 13, 2, 2)], ids=str
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_random_banded_block_with_a_head(shape, dtype, tolerance, device):
    """Larger inputs than the stacks', so that impulses share probes and Q has several tiles."""
    for seed in range(6):
        rng = seeded(seed)
        block = random_layers.local_block(rng, shape, 5)
        features = math.prod(block.output_shape(shape))
        model = nl.Sequential(block, nl.Flatten(), nl.Linear(features, 3, bias=False))
        model = used(model, shape, rng, device, dtype)
        x = to_device(rng.standard_normal((5, *shape)).astype(dtype), device)
        planned = int(rng.choice([1, 64]))
        y = nl.fold(model, shape, strategy="collapse", tolerance=0, batch_size=planned)(x)
        assert y.dtype == dtype
        assert_close(y, model(x).data, tolerance)


def deep(depth, alpha=None):
    layers = []
    for channels in [3] + [8] * (depth - 1):
        layers += [nl.Conv2d(channels, 8, 3, padding=1, bias=False), nl.ReSPro(alpha)]
    return nl.Sequential(*layers, nl.Rescale(), nl.Flatten(), nl.Linear(8 * 36, 10, bias=False))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_depth_80_trains_and_folds_in_float32(strategy, device, tmp_path):
    rng = seeded(0)
    model, labels = deep(80).to(device), np.arange(8)
    x = to_device(rng.random((8, 3, 6, 6), np.float32), device)
    optimizer, losses = nl.Adam(model.parameters(), lr=1e-4), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = nl.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    expected = model.eval()(x).numpy()
    assert expected.std(axis=0).min() > 1e-2 * np.abs(expected).max() > 1e-3
    nl.fold(model, (3, 6, 6), strategy=strategy).save(tmp_path / "deep.h5")
    assert_close(nl.load(tmp_path / "deep.h5", device)(x), expected, 1e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("scale", [1e-25, 1e-6, 1e6, 1e15])
def test_tiny_and_huge_inputs_in_float32(scale, strategy):
    rng = seeded(0)
    model = used(deep(3, alpha=2.0), (3, 6, 6), rng, dtype=np.float32)
    x = (scale * rng.standard_normal((2, 3, 6, 6))).astype(np.float32)
    y = nl.fold(model, (3, 6, 6), strategy=strategy, tolerance=0)(x)
    assert_close(y, model.to(dtype=np.float64)(x.astype(np.float64)).data, 1e-4)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_fold_is_a_snapshot_in_evaluation_mode(strategy, rng):
    model = nl.Sequential(
        nl.Conv1d(2, 3, 3), nl.BatchNorm(3), nl.Dropout(), nl.ReSPro(), nl.PReLU()
    )
    x = rng.standard_normal((4, 2, 6), np.float32)
    model(x)
    state = model.state_dict()
    program = nl.fold(model, (2, 6), strategy=strategy)
    assert all(each.training for each in model.modules())
    np.testing.assert_equal(model.state_dict(), state)
    expected = model.eval()(x).numpy()
    for parameter in model.parameters():
        parameter.data[...] = 0
    assert_close(program(x), expected, 1e-5)


def test_a_lone_layer_does_not_grow_into_a_large_matrix():
    kinds = [nl.fold(nl.Conv2d(n, n, 3, padding=1), (n, 2, 2)).stages[0].kind for n in (32, 272)]
    assert kinds == ["reshape", "convolution"]


def test_batch_norm_and_constants_merge_into_the_weights(rng):
    shape = (3, 6, 6)
    layers = [nl.Conv2d(3, 4, 3), nl.BatchNorm(4), nl.Dropout(), nl.Identity(), nl.Rescale()]
    program = nl.fold(used(nl.Sequential(*layers), shape, rng), shape, strategy="layers")
    assert len(program.stages) == 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"strategy": "fastest"}, "fastest"),
        ({"tolerance": -1}, "tolerance"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"batch_size": 0}, "batch_size"),
        ({"classes": ["cat", "dog"]}, "class"),
        ({"input_shape": (6, 6, 3)}, "Conv2d"),
    ],
)
def test_says_what_is_wrong(options, named):
    with pytest.raises(ValueError, match=named):
        nl.fold(deep(1), **{"input_shape": (3, 6, 6)} | options)
