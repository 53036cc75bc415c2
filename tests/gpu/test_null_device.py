"""The library on real CuPy, over the null device: its arguments, its kernels' code, and its calls.

The null device takes a process of its own, so each test sends its work to that one.
"""

import dataclasses
import functools
import importlib.util
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from nplayers.datasets import Dataset
from nplayers.kernels.cuda import checking, launching
from nplayers.layers import training_step
from nplayers.models import PRESETS
from nplayers.training.report import Progress
from nplayers.training.settings import FIT_OPTIONS
from tests.support import null_device, sequences
from tests.support.null_device import device
from tests.support.quantized import random_inputs, random_program
from tests.support.replaying import trained

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["cupy", "nvidia"])), reason="needs the extra cuda12"
)

# Between them, these have most kinds of layer.
USUAL = "lenet-cl", "tcnn0", "cnn-fast", "mobilenet-tiny", "cnn-audio", "mlp"
SWEPT = [
    name if name in USUAL else pytest.param(name, marks=pytest.mark.toolchains) for name in PRESETS
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Call a function of this module on the null device."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    # Each kernel compiles once, and with precompiled headers in half the time.
    quickly = {"CUPY_CACHE_DIR": str(shared / "cupy"), "CUPY_NVRTC_USE_PCH": "1"}
    with (
        mock.patch.dict(os.environ, quickly),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), null_device.install) as pool,
    ):
        pool.submit(os.chdir, tmp_path_factory.mktemp("nvrtc")).result()  # Those are written here.
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def small_shape(name):
    shape = PRESETS[name].input_shape
    return (3, 32, 32) if shape[-1] == 224 else shape


def samples(shape, count):
    x = np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8)
    return Dataset(x if len(shape) == 3 else x / np.float32(256), np.arange(count) % 3)


def last_step(make, data, replay, **options):
    """The calls of a run's last step, its stalls, and how many arrays it took from the pool."""
    cupy, found, taken = sys.modules["cupy"], [], []

    def advance(progress):
        found[:] = device.calls[:], device.stalls[:], len(taken)
        device.reset(), taken.clear()

    pool = cupy.get_default_memory_pool()
    with (
        mock.patch.object(Progress, "advance", advance),
        cupy.cuda.using_allocator(lambda size: taken.append(size) or pool.malloc(size)),
    ):
        _, history = trained(lambda: make().to("cuda"), data, replay, **options)
    assert bool(history.replayed_steps) == replay
    return found


def with_recipe(name, replay):
    recipe, shape = PRESETS[name].recipe, small_shape(name)
    options = {k: v for k, v in dataclasses.asdict(recipe).items() if k in FIT_OPTIONS}
    options |= {"epochs": len(recipe.scales or [1]), "batch_size": 2, "min_steps": 0}
    normalize = (0.5, 0.3) if recipe.normalize else None
    make = functools.partial(nl.models.build, name, 3, shape, normalize)
    with mock.patch.object(device, "answer", name == "mlp"):  # Whether its first layer is fitted.
        return last_step(make, samples(shape, 6), replay, **options)


@pytest.mark.parametrize("name", SWEPT)
def test_a_step_never_waits(name, run):
    for replay in False, True:
        calls, stalls, _ = run(with_recipe, name, replay)
        # On the tape, a table's first layer asks whether it has been fitted.
        assert calls and stalls.count("download") == (name == "mlp" and not replay)
        assert name == "mlp" or not stalls


def own_loop(name):
    model = nl.models.build(name).to("cuda").train()
    optimizer, x = nl.Adam(model.parameters()), to_device(np.zeros((64, 3, 32, 32), "f"), "cuda")
    for _ in range(3):
        device.reset()
        optimizer.zero_grad()
        with training_step(0, 0):
            nl.cross_entropy(model(x), np.arange(64) % 10).backward()
        optimizer.step()
    return device.calls, device.stalls


@pytest.mark.parametrize(("name", "most"), [("tcnn0", 280), ("lenet-cl", 100)])
def test_calls_of_a_step_on_the_tape(name, most, run):
    calls, stalls = run(own_loop, name)
    assert len(calls) <= most and not stalls


@pytest.mark.parametrize(("name", "copies"), [("tcnn0", 10), ("lenet-cl", 6), ("cnn-fast", 15)])
def test_a_replay_makes_the_tapes_calls_and_allocates_only_its_loss(name, copies, run):
    def named(calls):
        """A replay copies fewer gradients, and also its buffers and its loss."""
        copying = "copy", "copy_each", "copy_small", "cupy_copy__float32_float32"
        return [each.removesuffix("_into") for each in calls if each not in copying]

    (taped, _, _), (replayed, _, allocated) = (run(with_recipe, name, way) for way in (False, True))
    assert named(replayed) == named(taped) and allocated == 1
    assert len(replayed) <= min(len(taped) + 2, len(named(taped)) + copies)


def folded(name, strategy):
    shape = small_shape(name)
    model = nl.models.build(name, 3, shape).eval()
    program = nl.fold(model, shape, strategy=strategy, check=False).to("cuda")
    x = to_device(np.zeros((2, *shape), np.float32), "cuda")
    program(x)
    device.reset()
    return program(x).shape, device.calls, device.stalls


@pytest.mark.parametrize("name", SWEPT)
def test_folded_inference(name, run):
    shape, calls, stalls = run(folded, name, "layers")
    assert shape == (2, 3) and calls and not stalls


def test_a_collapsed_block(run):
    _, calls, stalls = run(folded, "lenet-cl", "collapse")
    assert any("gemm" in each for each in calls) and not stalls


def sparse_paths():
    import cupy
    from cupyx.scipy.sparse import csr_matrix

    sparse = {"algorithm": "toeplitz"}

    def untrimmed(matrix, given, *, real=csr_matrix.__init__, **options):
        """CuPy reads the count of entries back, and keeps only so many: here, none."""
        real(matrix, given, **options)
        if isinstance(given, tuple):
            matrix.data, matrix.indices = given[:2]

    def make():
        layers = [nl.Conv2d(3, 2, 3, **sparse), nl.AvgPool2d(2, **sparse)]
        return nl.Sequential(*layers, nl.ConvTranspose2d(2, 2, 2, **sparse), nl.Flatten())

    with mock.patch.object(csr_matrix, "__init__", untrimmed):
        steps = [last_step(make, samples((3, 8, 8), 6), way, batch_size=2) for way in (False, True)]
    block = nl.ConformalLayers(nl.Conv1d(1, 2, 3, bias=False), nl.ReSPro(2.0))
    # The weights stay on the host, which builds these matrices: the null device would lose them.
    with mock.patch.object(nl.ConformalLayers, "device", "cuda"):
        matrices = block.matrices((1, 5))
    device.reset()
    with mock.patch.object(device, "answer", 1):  # Whether a matrix's indices are sorted.
        shapes = [(each @ cupy.ones((6, 2))).shape for each in matrices]
    return steps, shapes, device.calls


def test_toeplitz_layers_and_l_m(run):
    steps, shapes, calls = run(sparse_paths)
    assert all("spMM" in calls and not stalls for calls, stalls, _ in steps)
    assert shapes == [(7, 2), (6, 2)] and calls.count("spMM") == 2


LAYERS = {
    "GRU": (lambda: [sequences.Outputs(nl.GRU(3, 4, batch_first=True))], (5, 3)),
    "LSTM": (lambda: [sequences.Outputs(nl.LSTM(3, 4, 2, bidirectional=True))], (5, 3)),
    "LogMel": (lambda: [nl.Conv1d(1, 1, 1), nl.LogMel(8000, n_fft=64, n_mels=8)], (1, 256)),
    "long pools": (lambda: [nl.Conv1d(1, 2, 1), nl.MaxPool1d(80), nl.AvgPool1d(70)], (1, 5600)),
    "LayerNorm": (lambda: [nl.Linear(4, 4), nl.LayerNorm(4), nl.GELU(), nl.Dropout()], (2, 4)),
}


def layer_paths(name):
    layers, shape = LAYERS[name]

    def make():
        body = nl.Sequential(*layers(), nl.Flatten())
        return nl.Sequential(body, nl.Linear(body.output_shape(shape)[0], 3))

    options = {"batch_size": 2, "clip_grad_norm": 1.0, "optimizer": "adamw"}
    stalls = [last_step(make, samples(shape, 6), way, **options)[1] for way in (False, True)]
    program = nl.fold(make().eval(), shape).to("cuda")
    return stalls, program(np.zeros((2, *shape), np.float32)).shape


@pytest.mark.parametrize("name", LAYERS)
def test_other_layers_train_and_run_folded(name, run):
    assert run(layer_paths, name) == ([[], []], (2, 3))


def quantized(seeds):
    for program in map(random_program, seeds):
        x = random_inputs(program.input_shape)
        assert program.to("cuda")(x).shape == program(x).shape


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(40), marks=pytest.mark.toolchains)])
def test_quantized_programs(seeds, run):
    run(quantized, seeds)


def faults_with_a_typo(dtype):
    sources = launching.sources(launching.REALS[dtype])
    launching._kernel.cache_clear()
    with mock.patch.dict(sources, dropout_factors=f"{sources['dropout_factors']} typo"):
        found = checking.faults(dtype)
    launching._kernel.cache_clear()
    return found


@pytest.mark.parametrize("dtype", ["f", pytest.param("d", marks=pytest.mark.toolchains)])
def test_the_first_use_check_runs_and_finds_a_kernel_that_does_not_compile(dtype, run):
    found = run(faults_with_a_typo, np.dtype(dtype))
    # All other results are zeros on both sides. The plain batch comes from the host.
    assert found.keys() == {"random.dropout_factors", "batches.take"}
    assert "CompileException" in found["random.dropout_factors"]
