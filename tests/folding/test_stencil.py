"""Q built on a small picture, and stored once for the tiles away from the border."""

import math

import numpy as np
import pytest

import nplayers as nl
from nplayers.artifact import Program
from nplayers.folding.collapse import banding, form
from nplayers.folding.cost import Target
from nplayers.kernels import banded
from nplayers.runtime import Stencil
from tests.support import random_layers
from tests.support.checks import assert_close, shaken
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.random_layers import coin, integers, seeded


@pytest.fixture
def always(monkeypatch):
    """Small pictures get the stencil too."""
    monkeypatch.setattr(banding, "_SMALL_FORM", 0)


def branches(rng, shape):
    layer = getattr(nl, f"Conv{len(shape) - 1}d")
    wide = layer(shape[0], 2, 2, padding="same", dilation=3)
    return nl.Parallel(layer(shape[0], 2, 3, padding=1), wide)


def drawn(seed, shape=None):
    """A block of windows of any geometry with a head, and its input's shape."""
    rng = seeded(seed)
    sizes = [integers(rng, 5, 600, 1), (integers(rng, 3, 90), integers(rng, 3, 50))][seed % 3 == 0]
    after = shape = shape or (integers(rng, 1, 2), *sizes)
    makers = [random_layers.convolution] * 3 + [random_layers.average_pool] * 2
    makers += [random_layers.transposed_convolution, branches]
    layers = []
    for _ in range(integers(rng, 1, 4 if len(shape) == 2 else 2)):
        layers.append(rng.choice(makers)(rng, after))
        after = layers[-1].output_shape(after)
        layers += [random_layers.respro(rng, after)] * coin(rng)
    head = [nl.Rescale(), nl.Flatten(), nl.Linear(math.prod(after), 2, bias=False)]
    model = shaken(nl.Sequential(*layers, nl.ReSPro(0.5), *head), rng).to(dtype=np.float64)
    x = rng.standard_normal((3, *shape))
    model(x)
    return model.eval(), x


@pytest.mark.parametrize("seed", range(48))
def test_random_windows(seed, always):
    model, x = drawn(seed)
    batch_size = [1, 64][seed % 2]
    program = nl.fold(model, x.shape[1:], strategy="collapse", tolerance=0, batch_size=batch_size)
    assert_close(program(x), model(x).data, 1e-9)


# Signals and pictures with strides, pools and biases; the last two are smaller than the stencil.
EXPORTED = [(seed, None) for seed in (6, 10, 11, 39)] + [(1, (2, 5)), (6, (1, 4, 3))]


@pytest.mark.parametrize(("seed", "shape"), EXPORTED)
def test_random_windows_in_c_and_in_onnx(seed, shape, always, compiler, tmp_path):
    model, x = drawn(seed, shape)
    expected = model(x).data
    program = nl.fold(model.to(dtype=np.float32), x.shape[1:], strategy="collapse", tolerance=0)
    assert_close(program.compile()(np.tile(x.T, 2).T)[3:], expected, 1e-4)
    assert_close(in_onnx_runtime(program, x, tmp_path), expected, 1e-4)


def deep(shape, depth=3):
    nl.manual_seed(0)
    layer, layers = getattr(nl, f"Conv{len(shape) - 1}d"), []
    for _ in range(depth):
        layers += [layer(2, 2, 3, padding=1), nl.ReSPro(1.0)]
    return nl.Sequential(*layers, nl.Flatten(), nl.Linear(math.prod(shape), 2, bias=False))


@pytest.mark.parametrize("shape", [(2, 901), (2, 75, 62), (2, 3, 90)], ids=str)
def test_in_a_file_on_any_device_and_in_onnx(shape, always, device, rng, tmp_path):
    model, x = deep(shape), rng.standard_normal((3, *shape), np.float32)
    program = nl.fold(model, shape, strategy="collapse")
    assert [stage.kind for stage in program.stages] == ["stencil"]
    program.save(tmp_path / "model.h5")
    assert_close(nl.load(tmp_path / "model.h5", device)(x), model(x).data, 1e-4)
    assert_close(in_onnx_runtime(program, x, tmp_path), model(x).data, 1e-4)


def test_neither_the_work_nor_q_grows_with_the_signal(monkeypatch):
    built, stencils = [], form.Form.stencils
    monkeypatch.setattr(
        form.Form, "stencils", lambda self, scale: built.append(self.grid) or stencils(self, scale)
    )
    forms = [nl.fold(deep((2, n)), (2, n)).stages[0].form for n in (2**17, 2**18)]
    assert built[0] == built[1] < (30,)
    assert forms[0].shape == forms[1].shape


def test_the_two_borders_share_their_probes():
    whole = nl.fold(deep((2, 60, 60)), (2, 60, 60), strategy="layers").stages[0]
    target = Target(np.dtype("f"), "cpu", 1, 0.0, 2**30)
    small = banding.Miniature(form.Form(whole, (2, 60, 60), target)).form
    assert small.window == (13, 2, 13) and list(map(len, small.probes)) == [7, 2, 7]


@pytest.mark.parametrize(("inputs", "width", "kind"), [(8, 1, "block"), (1, 32, "stencil")])
def test_auto_takes_the_stencil_where_the_layers_are_more_work(inputs, width, kind, always):
    layers = [nl.Conv1d(inputs, width, 9), nl.ReSPro(), nl.Conv1d(width, width, 9), nl.ReSPro()]
    head = [nl.Flatten(), nl.Linear(width * 3984, 2)]
    assert nl.fold(nl.Sequential(*layers, *head), (inputs, 4000)).stages[0].kind == kind


def test_a_small_form_stays_in_version_1():
    (stage,) = nl.fold(deep((2, 40, 40)), (2, 40, 40), strategy="collapse").stages
    assert (stage.kind, stage.version) == ("collapsed", 1)


@pytest.mark.parametrize(
    ("stored", "repeated", "reason"),
    [((1, 3), (0, 3), "not a place"), ((1, 3), (0,), "not a place"), ((1, 6), (0, 1), "shape")],
)
def test_blocks_that_do_not_fit_are_refused(stored, repeated, reason):
    blocks = np.ones((*stored, *banded.Layout((10, 1, 1), (2, 1), (1, 0)).blocks[2:]))
    with pytest.raises(ValueError, match=reason):
        Program(
            [Stencil((1,), np.ones((1, 10)), 1, blocks, 1, (2, 1), (1, 0), repeated=repeated)],
            (1, 10),
        )
