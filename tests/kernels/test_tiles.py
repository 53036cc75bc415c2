"""The kernels at sizes that take the fast paths and span several tiles and threads."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import nplayers as nl
from nplayers.kernels import get_num_threads, release_buffers, set_num_threads
from tests.support.checks import assert_matches_pytorch, joined, shaken
from tests.support.random_layers import coin, integers, seeded

S = nl.Sequential
LARGE = {
    "few channels": (lambda: nl.Conv2d(3, 6, 5), (67, 3, 32, 32)),
    "few channels, odd width": (lambda: nl.Conv2d(6, 16, 5, padding=1), (67, 6, 14, 13)),
    "one channel, strided": (lambda: nl.Conv2d(1, 8, 5, 2, 2), (131, 1, 28, 28)),
    "Winograd": (lambda: nl.Conv2d(16, 24, 3, padding=1), (67, 16, 15, 15)),
    "Winograd, no padding": (lambda: nl.Conv2d(32, 16, 3), (35, 32, 16, 19)),
    "strided": (lambda: nl.Conv2d(16, 16, 3, 2), (67, 16, 15, 15)),
    "pointwise": (lambda: nl.Conv2d(24, 16, 1), (67, 24, 16, 16)),
    "grouped and dilated": (lambda: nl.Conv2d(32, 32, 3, 1, 2, 2, groups=2), (35, 32, 12, 12)),
    "one large image": (lambda: nl.Conv2d(16, 16, 3, padding=1), (1, 16, 130, 101)),
    "a long signal": (lambda: nl.Conv1d(2, 4, 9, padding=4), (9, 2, 5003)),
    "a volume": (lambda: nl.Conv3d(4, 8, 3, padding=1), (9, 4, 12, 13, 14)),
    "transposed": (lambda: nl.ConvTranspose2d(16, 16, 3, padding=1), (35, 16, 12, 12)),
    "upsampling": (lambda: nl.ConvTranspose2d(16, 3, 4, 2, 1), (35, 16, 12, 12)),
    "tensor": (lambda: nl.TensorConv2d(1, 1, 3, (6, 6), (6, 6), 1, 1), (7, 1, 7, 7, 6, 6, 6, 6)),
    "average": (lambda: S(nl.AvgPool2d(2), nl.AvgPool2d(3, 2, 1)), (67, 16, 31, 30)),
    "maximum": (lambda: S(nl.MaxPool2d(2), nl.MaxPool2d(3, 2, 1)), (67, 16, 31, 30)),
    "activations": (lambda: S(nl.PReLU(16), nl.Hardtanh(), nl.ReLU()), (67, 16, 31, 30)),
    "BatchNorm": (lambda: S(nl.BatchNorm(16), nl.PReLU(), nl.BatchNorm(16)), (67, 16, 31, 30)),
    "one-channel BatchNorm": (lambda: S(nl.BatchNorm(1), nl.PReLU()), (11, 1, 7, 7, 6, 6, 6, 6)),
    "block": (lambda: S(nl.Conv2d(3, 16, 3), nl.ReSPro(), nl.Rescale()), (67, 3, 30, 30)),
}


@pytest.fixture
def threads():
    """`set_num_threads`, undone after the test."""
    before = get_num_threads()
    yield set_num_threads
    set_num_threads(before)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", LARGE)
def test_large_batch(name, dtype, threads, device):
    threads(3)
    make, shape = LARGE[name]
    rng = seeded(0)
    assert_matches_pytorch(shaken(make(), rng), shape, rng, device, dtype)


@pytest.mark.parametrize("channels", [(1, 8), (16, 40)], ids=["few channels", "Winograd"])
def test_every_size_of_image_and_padding(channels, device):
    for seed in range(40):
        rng = seeded(seed)
        inputs, outputs = integers(rng, *channels, 2)
        padding = integers(rng, 0, 3, 2)
        sizes = [integers(rng, max(1, 3 - 2 * margin), 21) for margin in padding]
        layer = nl.Conv2d(inputs, outputs, 3, padding=padding, bias=coin(rng))
        assert_matches_pytorch(
            layer, (integers(rng, 1, 9), inputs, *sizes), rng, device, np.float32
        )


def network():
    nl.manual_seed(0)
    return S(
        *(nl.Conv2d(3, 16, 3, padding=1), nl.BatchNorm(16), nl.PReLU()),
        *(nl.Conv2d(16, 16, 3, padding=1), nl.ReSPro(), nl.AvgPool2d(2), nl.Rescale()),
        *(nl.ReLU(), nl.Conv2d(16, 4, 3, 2)),
    )


def step(model, batch):
    model.zero_grad()
    y = model(batch)
    y.backward(y.data)
    return joined([y.data, *(parameter.grad for parameter in model.parameters())])


@pytest.fixture
def batch(rng):
    return rng.standard_normal((67, 3, 24, 24), np.float32)


@pytest.mark.parametrize("count", [1, 4])
def test_the_same_bits_every_time(count, threads, batch):
    threads(count)
    first = step(network(), batch)
    step(network(), batch[:5] * np.nan)  # Leaves the reused buffers dirty.
    np.testing.assert_array_equal(step(network(), batch), first)
    release_buffers()
    np.testing.assert_array_equal(step(network(), batch), first)


def test_results_outlive_later_calls(batch):
    """Buffers are reused, but never while a view of one is held."""
    model = network()
    x = nl.Tensor(batch, requires_grad=True)
    y = model[0](x)
    y.backward(y.data)
    held = [y.data[3:, 1], x.grad[3:, 1], model[0].weight.grad]
    copies = [array.copy() for array in held]
    del x, y
    step(model, batch + 1)
    np.testing.assert_equal(held, copies)


def test_models_in_several_threads(batch):
    expected = step(network(), batch)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(step, [network() for _ in range(6)], [batch] * 6):
            np.testing.assert_allclose(result, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("blas_threads", [1, 2])
def test_the_users_blas_threads_are_restored(blas_threads, threads, batch):
    threads(2)
    with threadpoolctl.threadpool_limits(blas_threads, "blas"):
        before = threadpoolctl.threadpool_info()
        step(network(), batch)
        assert threadpoolctl.threadpool_info() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_wait_for_its_parents_threads(threads, batch):
    import multiprocessing

    threads(2)
    step(network(), batch)
    child = multiprocessing.get_context("fork").Process(target=step, args=(network(), batch))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_refuses_no_threads(threads):
    with pytest.raises(ValueError, match="0"):
        threads(0)
