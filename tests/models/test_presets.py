"""The papers' networks."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from nplayers.models import PRESETS, build
from tests.support.checks import assert_close, assert_matches_pytorch, joined
from tests.support.random_layers import seeded

NAMES = """
    lenet lenet-cl lenet-binary lenet-masked base-relu base-respro dk dk-cl
    tcnn0 tcnn1 tcnn2 tcnn-mini tcnn-mnist cnn-mnist
""".split()  # noqa: SIM905


def count(model):
    return sum(parameter.size for parameter in model.parameters())


def types(model):
    return [type(each).__name__ for each in model.modules() if type(each) is not nl.Sequential]


def test_names():
    ordinary = [
        "resnet8",
        "resnet20",
        "mobilenet-tiny",
        "resnet18",
        "resnet50",
        "mobilenetv3-small",
    ]
    own_data = ["cnn-1d", "cnn-audio", "mlp", "cnn-fast", "tcnn-fast"]
    assert sorted(PRESETS) == sorted([*NAMES, *ordinary, *own_data])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("lenet", {}, 62_006),
        ("lenet-cl", {}, 62_006 - 6 - 16),
        ("lenet-masked", {}, 62_006),
        ("base-relu", {}, 28 * 32 + 72_010),
        ("base-respro", {}, 27 * 32 + 72_010),
        ("dk", {"depth": 3}, 28 * 32 + 2 * 289 * 32 + 327_690),
        ("dk-cl", {"depth": 3}, 27 * 32 + 2 * 288 * 32 + 327_690),
        ("tcnn0", {}, 349_989),
        ("tcnn1", {}, pytest.approx(1.40e6, abs=5e3)),
        ("tcnn2", {}, pytest.approx(1.48e6, abs=5e3)),
    ],
)
def test_parameter_counts(name, options, expected):
    assert count(build(name, **options)) == expected


def test_the_small_tensor_networks_keep_to_their_budgets():
    assert count(build("tcnn-mnist")) <= 22_200
    assert count(build("tcnn-mini")) <= 349_989


@pytest.mark.parametrize("name", ["tcnn-mnist", "cnn-mnist"])
def test_width(name):
    narrow, usual, wide = (count(build(name, width=width)) for width in (0.5, 1, 2))
    assert narrow < usual < wide


def test_lenet_cl_layer_by_layer():
    features = ["Conv2d", "ReSPro", "AvgPool2d"] * 2
    head = ["Flatten", "Linear", "ReLU", "Linear", "ReLU", "Linear"]
    assert types(build("lenet-cl")) == [*features, "Rescale", *head]
    assert types(build("lenet-cl", rescale=False)) == [*features, *head]
    assert types(build("lenet-cl", normalize=([0.5] * 3, [0.2] * 3)))[0] == "Normalize"


@pytest.mark.parametrize(
    ("name", "shape", "classes"),
    [("tcnn1", (3, 32, 32), 100), ("tcnn2", (3, 64, 64), 200), ("tcnn-mnist", (1, 28, 28), 10)],
)
def test_defaults_are_the_papers(name, shape, classes):
    assert PRESETS[name].input_shape == shape
    assert build(name).output_shape(shape) == (classes,)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 64, 64), (2, 40, 33)], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_other_shapes_and_classes(name, shape):
    try:
        model = build(name, num_classes=7, input_shape=shape)
    except ValueError as error:
        assert name.startswith("tcnn") and "--image-size" in str(error)
    else:
        assert model.output_shape(shape) == (7,)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"name": "resnet"}, "lenet-cl"),
        ({"name": "lenet", "depth": 2}, "depth"),
        ({"name": "dk", "depth": 0}, "depth"),
        ({"name": "lenet", "input_shape": (3, 8, 8)}, "--image-size"),
        ({"name": "lenet", "num_classes": 0}, "classes"),
    ],
)
def test_says_what_is_wrong(arguments, named):
    with pytest.raises(ValueError, match=named):
        build(**arguments)


@pytest.mark.parametrize("name", ["lenet", "lenet-cl", "base-respro", "dk-cl", "tcnn-mnist"])
def test_against_pytorch(name, device):
    rng = seeded(0)
    assert_matches_pytorch(build(name), (3, *PRESETS[name].input_shape), rng, device)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("tcnn1", "tcnn2")])
def test_trains_and_folds_in_float32(name, device):
    rng, shape = seeded(0), PRESETS[name].input_shape
    model = build(name).to(device)
    x = to_device(rng.random((3, *shape), np.float32), device)
    nl.cross_entropy(model(x), np.arange(3)).backward()
    gradients = joined(parameter.grad for parameter in model.parameters())
    assert np.isfinite(gradients).all() and gradients.any()
    folded = nl.fold(model, shape, strategy="layers")
    with nl.no_grad():
        assert_close(folded(x), model.eval()(x).data, 1e-4)


@pytest.mark.parametrize("name", ["lenet-cl", "lenet-binary", "lenet-masked", "tcnn-mnist"])
def test_a_training_step_never_waits_for_the_gpu(name, mock_gpu, rng):
    model = build(name).to("cuda")
    x = to_device(rng.random((4, *PRESETS[name].input_shape), np.float32), "cuda")
    for _ in range(2):  # The first step may upload constants.
        mock_gpu.reset()
        nl.cross_entropy(model(x), np.arange(4)).backward()
    assert (mock_gpu.waits, mock_gpu.to_device) == (0, 1)  # The labels.
