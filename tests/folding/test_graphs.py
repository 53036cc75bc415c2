"""Networks with branches: as PyTorch has them, and the same once folded, saved and exported."""

import math

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from nplayers.export import to_onnx
from nplayers.folding.pipeline import STRATEGIES
from tests.support import random_graphs
from tests.support.checks import assert_close, assert_matches_pytorch, shaken
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.random_layers import sample_shape, seeded
from tests.support.statistics import used

SEEDS = range(32)


def drawn(seed):
    rng = seeded(seed)
    shape = sample_shape(rng, [0, 1, 2, 2, 3][seed % 5])
    return random_graphs.network(rng, shape, 10), shape, rng


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_has_pytorchs_outputs_and_gradients(seed, device):
    model, shape, rng = drawn(seed)
    twin = random_graphs.twin(shaken(model, rng).to(dtype=np.float64))
    # PyTorch's own gradient of Hardsigmoid has a float32 constant.
    assert_matches_pytorch(model, (4, *shape), rng, device, tolerance=1e-6, twin=twin)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_keeps_its_outputs(seed, device, tmp_path):
    model, shape, rng = drawn(seed)
    x = rng.standard_normal((3, *shape))
    expected = used(model, shape, rng, device)(to_device(x, device)).data
    for strategy in STRATEGIES:
        program = nl.fold(model, shape, strategy=strategy, tolerance=0)
        assert_close(program(x), expected, 1e-8)
        program.save(tmp_path / "model.h5")
        assert_close(nl.load(tmp_path / "model.h5", device)(x), expected, 1e-8)
        if device == "cpu":
            assert_close(in_onnx_runtime(program, x, tmp_path), expected, 1e-3)


@pytest.mark.parametrize(
    "seed", [n if n < 4 else pytest.param(n, marks=pytest.mark.toolchains) for n in SEEDS]
)
def test_a_random_graph_compiles(seed, compiler):
    model, shape, rng = drawn(seed)
    x = rng.standard_normal((3, *shape), np.float32)
    expected = used(model, shape, rng, dtype=np.float32)(x).data
    program = nl.fold(model, shape, strategy=STRATEGIES[seed % 3], tolerance=0)
    assert_close(program.compile()(x), expected, 1e-3)


def branches(channels):
    return nl.Parallel(
        nl.Sequential(nl.Conv2d(channels, channels, 3, padding=1), nl.BatchNorm2d(channels)),
        nl.Sequential(nl.Conv2d(channels, channels, 1), nl.BatchNorm2d(channels)),
        nl.BatchNorm2d(channels),
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_three_branches_export_as_one_conv(strategy, rng, tmp_path):
    onnx = pytest.importorskip("onnx")
    shape = (8, 12, 12)
    model = used(nl.Sequential(branches(8), nl.ReLU()), shape, rng)
    program = nl.fold(model, shape, strategy=strategy, check=rng.standard_normal((2, *shape)))
    assert program.report["rules"]["branches into one convolution"]
    to_onnx(program, tmp_path / "model.onnx")
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert [node.op_type for node in nodes] == ["Conv", "Relu", "Identity"]


def test_branches_collapse_with_their_block(rng):
    """The dilated branch is too wide to merge, so Q is built through a graph."""
    shape, wide = (2, 24, 20), nl.Conv2d(2, 2, 3, padding=3, dilation=3)
    uneven = nl.Parallel(nl.Conv2d(2, 2, 2, padding="same"), wide)
    block = nl.Sequential(branches(2), nl.ReSPro(), uneven, nl.ReSPro(1.0), nl.Rescale())
    model = nl.Sequential(block, nl.Flatten(), nl.Linear(math.prod(shape), 3))
    x = rng.standard_normal((3, *shape))
    program = nl.fold(used(model, shape, rng), shape, strategy="collapse", tolerance=0)
    assert [stage.kind for stage in program.stages] == ["collapsed"]
    assert_close(program(x), model(x).data, 1e-9)


class Deep(nl.Module):
    """Each step is four nodes. With `far`, no cut splits the graph, since the input stays live."""

    def __init__(self, steps, far):
        self.layers, self.far = [nl.Linear(4, 4) for _ in range(steps)], far

    def forward(self, x):
        y = x
        for layer in self.layers:
            y = (x if self.far else y) + 0.1 * layer(y).tanh()
        return y


@pytest.mark.parametrize("far", [False, True])
def test_two_thousand_nodes(far, rng, tmp_path):
    model, x = Deep(500, far).to(dtype=np.float64), rng.standard_normal((2, 4))
    program = nl.fold(model, (4,))
    assert len(program.graph.nodes) >= 2000
    program.save(tmp_path / "model.h5")
    assert_close(nl.load(tmp_path / "model.h5")(x), model(x).data, 1e-9)
    to_onnx(program, tmp_path / "model.onnx")
