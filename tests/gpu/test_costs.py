"""What work costs on a GPU, counted on the mock: launches, waits, uploads and memory."""

import importlib
import tracemalloc
from functools import partial

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import free_bytes, to_device
from nplayers.autograd.optim import SGD, Adam, AdamW, RMSprop, clip_grad_norm_
from nplayers.kernels import threads
from nplayers.kernels.cuda import convolution
from nplayers.layers import training_step
from tests.support.checks import assert_close
from tests.support.mock_cupy import raw

pytestmark = pytest.mark.skipif(not raw.COMPILER, reason="the mock's kernels need C++")


def images(count, shape=(3, 32, 32)):
    return to_device(np.random.default_rng(0).random((count, *shape), np.float32), "cuda")


def stepper(model, x):
    optimizer = Adam(model.to("cuda").train().parameters())

    def step():
        optimizer.zero_grad()
        with training_step(0, 0):
            nl.cross_entropy(model(x), np.arange(len(x))).backward()
        optimizer.step()

    return step


def counted(traffic, work):
    """The launches and waits of `work`, once its caches are warm."""
    work()
    traffic.reset()
    work()
    return traffic.launches, traffic.waits


@pytest.mark.parametrize(("name", "most"), [("tcnn0", 280), ("lenet-cl", 100)])
def test_launches_of_a_step(name, most, mock_gpu):
    launches, waits = counted(mock_gpu, stepper(nl.models.build(name), images(2)))
    assert launches <= most and waits == 0


@pytest.mark.parametrize(
    ("layer", "launches"),
    [
        (partial(nl.Conv2d, 4, 4, 3, padding=1), 5),  # Three products, the windows and their fold.
        (partial(nl.Conv2d, 4, 4, 1), 3),
        (partial(nl.Conv2d, 4, 4, 3, padding=1, groups=4), 4),
        (partial(nl.TensorConv2d, 1, 1, 3, (4, 1), (4, 1), padding=1), 5),
    ],
)
def test_no_launch_only_reorders_a_weight(layer, launches, mock_gpu):
    def of_depth(depth):
        first = [nl.ToNeurons()] * (layer.func is nl.TensorConv2d)
        model = nl.Sequential(*first, *(layer(bias=False) for _ in range(depth)), nl.Flatten())
        return counted(mock_gpu, stepper(model, images(2, (4, 5, 5))))[0]

    assert of_depth(5) - of_depth(3) == 2 * launches


def test_windows_are_built_again_only_where_memory_is_short(mock_gpu, monkeypatch):
    step = stepper(nl.models.build("lenet"), images(2))
    roomy, _ = counted(mock_gpu, step)
    assert not convolution._kept
    monkeypatch.setattr("cupy.cuda.runtime.memGetInfo", lambda: (0, 0))
    free_bytes()
    assert counted(mock_gpu, step) == (roomy + 4, 0)  # And each weight is reordered apart.


def test_dropout_is_two_launches(mock_gpu):
    x = images(2)
    assert counted(mock_gpu, lambda: nl.Dropout()(x)) == (2, 0)


@pytest.mark.parametrize(
    "make", [Adam, AdamW, RMSprop, SGD, partial(SGD, momentum=0.9, weight_decay=0.1)]
)
def test_an_update_of_all_parameters_is_one_launch(make, mock_gpu):
    parameters = nl.models.build("lenet").to("cuda").parameters()
    for each in parameters:
        each.grad = each.data * 2
    assert counted(mock_gpu, make(parameters).step) == (1, 0)
    assert counted(mock_gpu, lambda: clip_grad_norm_(parameters, 1)) == (5, 0)


@pytest.mark.parametrize("count", [2, 30])
def test_muon_launches_no_more_for_more_matrices_of_a_shape(count, mock_gpu):
    parameters = [nl.Parameter(images(1, (4, 6))[0]) for _ in range(count)]
    for each in parameters:
        each.grad = each.data * 2
    # Each iteration is a transpose, three products and a polynomial.
    assert counted(mock_gpu, nl.Muon(parameters, ns_steps=3).step) == (6 + 3 * 5, 0)


def test_toeplitz_layers_neither_wait_nor_upload_their_matrices(mock_gpu):
    sparse = {"algorithm": "toeplitz"}
    layers = [nl.Conv2d(3, 2, 3, **sparse), nl.AvgPool2d(2, **sparse)]
    model = nl.Sequential(*layers, nl.ConvTranspose2d(2, 2, 2, **sparse), nl.Flatten())
    _, waits = counted(mock_gpu, stepper(model, images(2, (3, 8, 8))))
    assert (waits, mock_gpu.to_device) == (0, 1)  # The labels.


@pytest.mark.parametrize("name", ["resnet8", "mobilenet-tiny"])
def test_an_ordinary_network_uploads_only_its_labels(name, mock_gpu):
    model = nl.Sequential(nl.AdaptiveAvgPool2d(8), nl.models.build(name, input_shape=(3, 8, 8)))
    _, waits = counted(mock_gpu, stepper(model, images(2, (3, 11, 11))))
    assert (waits, mock_gpu.to_device) == (0, 1)


def test_padding_and_resizing_upload_their_indices_once(mock_gpu):
    modes = "reflect", "replicate", "circular"
    model = nl.Sequential(
        *(nl.Conv2d(3, 3, 3, padding=1, padding_mode=mode) for mode in modes),
        *(nl.Upsample(scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear")),
        nl.Flatten(),
    )
    _, waits = counted(mock_gpu, stepper(model, images(2, (3, 4, 4))))
    assert (waits, mock_gpu.to_device) == (0, 1)  # The labels.


def test_a_set_that_fits_is_uploaded_once(mock_gpu, monkeypatch):
    data = nl.datasets.load("shapes", size=96)

    def uploaded():
        model = nl.Sequential(nl.AvgPool2d(8), nl.Flatten(), nl.Linear(48, len(data.classes)))
        mock_gpu.reset()
        options = {"epochs": 3, "crop": 2, "flip": True, "seed": 0, "progress": False}
        nl.fit(model.to("cuda"), data, **options)
        return mock_gpu.bytes_to_device / data.images.nbytes

    assert 1 < uploaded() < 1.2
    monkeypatch.setattr("cupy.cuda.runtime.memGetInfo", lambda: (data.images.nbytes, 0))
    assert uploaded() > 3


@pytest.mark.parametrize("strategy", ["layers", "collapse"])
def test_a_large_batch_takes_two_tiles_at_most(strategy, mock_gpu, monkeypatch):
    program = nl.fold(nl.models.build("lenet-cl").eval(), (3, 32, 32), strategy=strategy)
    x = np.random.default_rng(0).random((200, 3, 32, 32), np.float32)
    expected, program = program(x), program.to("cuda")
    monkeypatch.setattr(threads, "GPU_TILE_BYTES", tile := 4 << 20)
    program(x[:1])
    tracemalloc.start()
    try:
        found = program(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak <= 2 * tile
    assert_close(found, expected, 1e-4)


def test_each_gpu_has_its_own_caches(mock_gpu):
    """The mock refuses an array of another GPU."""
    for gpu in (0, 1):
        with importlib.import_module("cupy").cuda.Device(gpu):
            model = nl.Sequential(
                *(nl.Normalize(0.5, 2), nl.Conv2d(3, 2, 3, algorithm="toeplitz"), nl.ReSPro()),
                *(nl.AvgPool2d(3, 2, 1, count_include_pad=False), nl.BatchNorm(2), nl.PReLU()),
                *(nl.AdaptiveAvgPool2d(2), nl.Flatten(), nl.Linear(8, 2)),
            )
            stepper(model, images(2, (3, 12, 12)))()
            assert {each.grad.device.id for each in model.parameters()} == {gpu}
