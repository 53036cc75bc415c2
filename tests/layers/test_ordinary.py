"""The ordinary layers have PyTorch's arguments, state, values and gradients."""

import inspect
import json
import math
import subprocess
import sys

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.training.fingerprints import layers_of
from tests.support.checks import assert_close, assert_matches_pytorch, shaken

IMAGE, SIGNAL, VOLUME = (3, 4, 5, 7), (3, 4, 10), (2, 2, 4, 5, 3)

LAYERS = [
    *((name, (), IMAGE) for name in ("Sigmoid", "Tanh", "SiLU", "GELU", "Hardswish", "ReLU6")),
    ("Hardsigmoid", (True,), IMAGE),
    ("GELU", ("tanh",), SIGNAL),
    ("ReLU", (True,), IMAGE),
    ("LeakyReLU", (), IMAGE),
    ("LeakyReLU", (1.5, True), (3, 4)),
    ("Softmax", (1,), IMAGE),
    ("LogSoftmax", (-1,), SIGNAL),
    ("AdaptiveAvgPool1d", (4,), SIGNAL),
    ("AdaptiveAvgPool2d", (1,), IMAGE),
    ("AdaptiveAvgPool2d", ((None, 9),), IMAGE),
    ("AdaptiveAvgPool3d", ((2, 3, 2),), VOLUME),
    ("AdaptiveMaxPool1d", (7,), SIGNAL),
    ("AdaptiveMaxPool2d", (3,), IMAGE),
    ("AdaptiveMaxPool3d", ((3, 1, None),), VOLUME),
    ("LayerNorm", (10,), SIGNAL),
    ("LayerNorm", ([4, 5, 7], 0.1, True, False), IMAGE),
    ("LayerNorm", (4, 1e-5, False), (3, 4)),
    ("GroupNorm", (2, 4), IMAGE),
    ("GroupNorm", (1, 4, 0.1, False), (3, 4)),
    ("ZeroPad1d", (2,), SIGNAL),
    ("ZeroPad2d", ((1, -2, 0, 3),), IMAGE),
    ("ZeroPad3d", ((1, 0, 0, 2, 1, 1),), VOLUME),
    ("Unflatten", (2, (5, -1)), SIGNAL),
    ("Conv1d", (4, 2, 4, 1, "same", 3), SIGNAL),
    ("Conv2d", (4, 6, (2, 3), 1, "same", 1, 2), IMAGE),
    ("Conv2d", (4, 2, 3, 2, (2, 1), 1, 1, True, "reflect"), IMAGE),
    ("Conv3d", (2, 2, 2, 1, "same", 1, 1, False, "circular"), VOLUME),
]
each_layer = pytest.mark.parametrize(("name", "arguments", "shape"), LAYERS, ids=str)


@each_layer
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_it_is_pytorchs(name, arguments, shape, dtype, rng, device):
    torch = pytest.importorskip("torch")
    layer = shaken(getattr(nl, name)(*arguments), rng)
    twin = getattr(torch.nn, name)(*arguments).double()
    twin.load_state_dict({key: torch.tensor(v) for key, v in layer.state_dict().items()})
    if hasattr(twin, "inplace"):
        twin.inplace = layer.inplace = False  # The input is a leaf.
    # PyTorch's slope of Hardsigmoid is 1/6 in float32, whatever the type.
    tolerance = 1e-6 if name == "Hardsigmoid" else None
    assert_matches_pytorch(layer, shape, rng, device, dtype, tolerance, twin)


@pytest.mark.parametrize("name", sorted({name for name, _, _ in LAYERS}))
def test_the_arguments_are_pytorchs(name):
    torch = pytest.importorskip("torch")
    ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (nl, torch.nn))
    given = [(a.name, a.default) for a in ours.values() if a.kind is not a.KEYWORD_ONLY]
    assert given == [(a.name, a.default) for a in theirs.values()][: len(given)]


@each_layer
def test_it_is_rebuilt_and_folded(name, arguments, shape, rng):
    layer, x = shaken(getattr(nl, name)(*arguments), rng), rng.standard_normal(shape, np.float32)
    rebuilt = nl.from_config(json.loads(json.dumps(layer.config())))
    rebuilt.load_state_dict(layer.state_dict())
    assert repr(rebuilt) == repr(layer)
    assert_close(nl.fold(rebuilt, shape[1:])(x), layer(x).data, 1e-5)
    assert layer(x[:0]).shape == (0, *layer.output_shape(shape[1:]))
    if layer.linear:
        change = (layer(x) - layer(0 * x)).data.reshape(len(x), -1)
        assert_close((layer.matrix(shape[1:]) @ x.reshape(len(x), -1).T).T, change, 1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_slope_of_each_row_of_the_table(name, rng):
    x = 3 * rng.standard_normal((3, 40))
    assert nl.gradcheck(nl.Activation(name, 1.5), abs(x) if name in ("log", "power") else x)


@pytest.mark.parametrize("name", ["sigmoid", "silu", "gelu", "softplus", "mish", "elu"])
@pytest.mark.filterwarnings("error")
def test_the_tails_keep_their_digits(name):
    torch = pytest.importorskip("torch")
    x = np.array([-1e30, -500, -60, -5, 0, 5, 60, 500, 1e30], np.float32)
    expected = getattr(torch.nn.functional, name)(torch.tensor(x).double()).numpy()
    np.testing.assert_allclose(getattr(nl.functional, name)(x).data, expected, 1e-5, 1e-37)


def test_erf_is_exact():
    x = np.linspace(-7, 7, 1001)
    assert_close(nl.Tensor(x).erf().data, np.array([math.erf(each) for each in x]), 1e-13)


def test_gelu_runs_without_scipy(tmp_path):
    nl.fold(nl.GELU(), (1,)).save(tmp_path / "model.h5")
    script = "import sys; sys.modules['scipy'] = None; import nplayers as nl; "
    script += "print(nl.load(sys.argv[1])([[1.0]]).item())"
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.h5"])
    assert float(output) == pytest.approx(0.8413447)


def branches():
    return [nl.Sequential(nl.Conv2d(4, 6, k, 2, k // 2), nl.BatchNorm2d(6)) for k in (3, 1)]


def test_parallel_and_a_shortcut_are_sums(rng):
    (a, b), x = branches(), rng.standard_normal(IMAGE, np.float32)
    for model in (nl.Parallel(a, b), nl.Residual(*a, shortcut=b)):
        assert model.linear
        assert_close(model(x).data, a(x).data + b(x).data, 1e-6)
        assert float(model.gain()) == pytest.approx(float(a.gain() + b.gain()))
        assert nl.from_config(model.config()).config() == model.config()
        assert_close(nl.fold(model, IMAGE[1:])(x), model.eval()(x).data, 1e-5)
    assert {"0.weight", "shortcut.0.weight"} <= set(model.state_dict())
    assert not nl.Parallel(a, nl.ReLU()).linear and not nl.Residual(shortcut=nl.ReLU()).linear


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda: nl.Parallel(nl.Identity(), nl.AvgPool2d(5)), r"Parallel.* branches to agree"),
        (lambda: nl.Residual(shortcut=nl.Conv2d(4, 1, 1)), r"Residual.* branches to agree"),
        (lambda: nl.LayerNorm(5), r"LayerNorm.* expects \(N, ..., 5\)"),
        (lambda: nl.LayerNorm(IMAGE), "LayerNorm.* expects"),
        (lambda: nl.GroupNorm(1, 2), r"GroupNorm\(1, 2\) got"),
        (lambda: nl.GroupNorm(3, 4), "must divide"),
        (lambda: nl.AdaptiveAvgPool1d(2), r"AdaptiveAvgPool1d\(2\) got .* \(N, C, L\)"),
        (lambda: nl.AdaptiveMaxPool2d(0), "output_size"),
        (lambda: nl.ZeroPad2d(-3), "larger than its padding"),
        (lambda: nl.Conv2d(4, 4, 2, 2, "same"), "stride 1"),
        (lambda: nl.Conv2d(4, 4, 3, 1, 5, padding_mode="reflect"), "long enough to reflect"),
        (lambda: nl.Unflatten(1, (3, -1)), "splits into"),
        (lambda: nl.GELU("fast"), "approximate"),
        (lambda: nl.Parallel(), "at least one"),
    ],
)
def test_a_mistake_is_named(layer, cause):
    with pytest.raises(ValueError, match=cause):
        layer()(np.zeros(IMAGE))


def test_a_convolution_with_a_child_keeps_its_stored_fingerprint():
    layer = nl.Conv2d(1, 1, 1)
    layer.after = nl.ReLU()
    stored = "Conv2d(in_channels=1, out_channels=1, groups=1, bias=True, algorithm='auto')"
    assert layers_of(layer)[""] == stored


def test_descriptions_leave_out_defaults_and_configs_leave_out_inplace():
    assert repr(nl.Conv2d(1, 1, 1)) == "Conv2d(1, 1, 1)"
    assert nl.Residual(nl.ReLU(inplace=True)).config() == {
        "type": "Residual",
        "layers": [{"type": "ReLU"}],
    }


@pytest.mark.parametrize("name", ["ReLU", "ReLU6", "Hardtanh", "LeakyReLU", "PReLU"])
def test_batch_norm_and_its_activation_in_one_pass(name, rng, device):
    model = shaken(nl.Sequential(nl.BatchNorm2d(4), getattr(nl, name)()), rng)
    assert model[0].fuse(model[1]) is not None
    assert_matches_pytorch(model, IMAGE, rng, device)


def test_functional_batch_norm_updates_its_running_statistics(rng):
    layer, x = nl.BatchNorm(4), rng.standard_normal(IMAGE, np.float32)
    mean, variance = np.zeros(4), nl.Buffer(np.ones(4, np.float32))
    y = nl.functional.batch_norm(x, mean, variance, training=True)
    assert_close(y.data, layer(x).data, 1e-6)
    assert_close(mean, layer.running_mean.data, 1e-6)
    assert_close(variance.data, layer.running_var.data, 1e-6)
