"""The tape and the general operations."""

import gc
import threading
import weakref

import numpy as np
import pytest

from nplayers import Module
from nplayers.autograd import Parameter, Tensor, einsum, grad, gradcheck, no_grad, record
from nplayers.autograd.backend import device_of, to_device, to_host
from tests.support.checks import assert_close


def leaf(values, device="cpu", dtype=np.float64):
    return Tensor(to_device(np.array(values, dtype), device), requires_grad=True)


# Each works on NumPy arrays too, which gives the expected value and its finite differences.
OPERATIONS = {
    "add": (lambda a, b: a + b, (3, 1, 4), (2, 1)),
    "subtract": (lambda a, b: a - b, (4,), (3, 4)),
    "multiply": (lambda a, b: a * b, (3, 4), ()),
    "divide": (lambda a, b: a / b, (3, 1), (1, 4)),
    "numbers": (lambda a: (2 - a) * 3 + 1 / a - 0.5 * (1 + a) / 4, (3,)),
    "negative": (lambda a: -a, (3,)),
    "power": (lambda a: a**3 + a**0.5 + a**-1, (3,)),
    "tensor as exponent": (lambda a, b, c: a**b + a**c + 2**b, (3,), (2, 1), ()),
    "matmul": (lambda a, b: a @ b, (3, 4), (4, 2)),
    "batched matmul": (lambda a, b: a @ b, (2, 1, 3, 4), (5, 4, 2)),
    "matrix by vector": (lambda a, b: a @ b, (2, 3, 4), (4,)),
    "vector by matrix": (lambda a, b: a @ b, (4,), (2, 4, 3)),
    "vector by vector": (lambda a, b: a @ b, (4,), (4,)),
    "sum": (lambda a: a.sum(), (3, 4)),
    "sum over axes": (lambda a: a.sum(axis=(0, -1)), (2, 3, 4)),
    "sum keeping axes": (lambda a: a.sum(axis=1, keepdims=True), (2, 3, 4)),
    "mean": (lambda a: a.mean(), (3, 4)),
    "mean over an axis": (lambda a: a.mean(axis=-2), (2, 3, 4)),
    "reshape": (lambda a: a.reshape(4, -1) * a.reshape((4, 6)), (2, 3, 4)),
    "transpose": (lambda a: a.transpose(1, -1, 0) * a.T.transpose((1, 0, 2)), (2, 3, 4)),
    "max": (lambda a: a.max(axis=1) * a.max() + a.max(axis=(0, 1), keepdims=True), (3, 4)),
    "slices": (lambda a: a[1:, None, ::-2], (3, 5)),
    "one element": (lambda a: a[1, -1], (3, 5)),
    "repeated indices": (lambda a: a[[0, 2, 0], [1, 1, 1]], (3, 5)),
    "index array": (lambda a: a[..., np.array([[0, 1], [1, 1]])], (3, 5)),
    "mask": (lambda a: a[np.array([True, False, True])], (3, 5)),
    "shared": (lambda a, b: (a * b + a) * (a * b) - b, (3,), (3,)),
}


def assert_matches_differences(function, plain, shapes, rng, device):
    arrays = [np.array(rng.uniform(0.5, 2, shape)) for shape in shapes]
    leaves = [leaf(array, device) for array in arrays]
    output = function(*leaves)
    assert_close(output.data, plain(*arrays))
    upstream = np.array(rng.standard_normal(output.shape))
    output.backward(to_device(upstream, device))
    for index, (array, tensor) in enumerate(zip(arrays, leaves, strict=True)):
        expected = np.zeros(array.shape)
        for place in np.ndindex(array.shape):
            # A complex step has no cancellation, so it is exact to rounding.
            moved = array.astype(complex)
            moved[place] += 1e-20j
            stepped = plain(*arrays[:index], moved, *arrays[index + 1 :])
            expected[place] = np.sum(stepped.imag * upstream) / 1e-20
        assert device_of(tensor.grad) == device
        assert_close(tensor.grad, expected)
        np.testing.assert_array_equal(tensor.numpy(), array)


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name, rng, device):
    function, *shapes = OPERATIONS[name]
    assert_matches_differences(function, function, shapes, rng, device)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt"])
def test_function(name, rng, device):
    assert_matches_differences(getattr(Tensor, name), getattr(np, name), [(2, 3)], rng, device)


def test_gradients_at_corners(device):
    x = leaf([-2, 0, 2], device)
    abs(x).max().backward()
    assert x.grad.tolist() == [-0.5, 0, 0.5]


def test_a_gradient_comes_back_from_another_device_and_type(device):
    x = leaf([1, 2])
    moved = x.to(device, np.float32)
    (moved * moved).sum().backward()
    assert (moved.device, moved.dtype) == (device, np.float32)
    assert_close(x.grad, np.array([2.0, 4.0]))
    assert (device_of(x.grad), x.grad.dtype) == ("cpu", np.float64)


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_keeps_float32(name, device):
    function, *shapes = OPERATIONS[name]
    leaves = [leaf(np.ones(shape), device, np.float32) for shape in shapes]
    output = function(*leaves)
    output.sum().backward()
    assert {output.dtype, *(tensor.grad.dtype for tensor in leaves)} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk->ik", [(2, 3), (3, 4)]),
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ij, jk, kl -> li", [(2, 3), (3, 4), (4, 2)]),
        ("bij,bjk->bik", [(2, 2, 3), (2, 3, 2)]),
        ("ij->", [(2, 3)]),
        ("ij,k->ik", [(2, 3), (4,)]),
        ("ii->i", [(3, 3)]),
        ("ii", [(3, 3)]),
        ("iji,j->j", [(3, 2, 3), (2,)]),
        ("...ij,...j->...i", [(2, 1, 3, 2), (4, 2)]),
        ("ij,ij->ij", [(1, 3), (2, 3)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes, rng, device):
    assert_matches_differences(
        lambda *tensors: einsum(equation, *tensors),
        lambda *arrays: np.einsum(equation, *arrays),
        shapes,
        rng,
        device,
    )


def test_a_repeated_index_adds_up(device):
    x = leaf([1, 2], device)
    x[[0, 0]].sum().backward()
    assert x.grad.tolist() == [2, 0]


def test_broadcast_gradients_have_their_inputs_shapes(device):
    a, b = leaf(np.ones((4, 1)), device), leaf(np.ones((1, 4)), device)
    (a * b).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([[4]] * 4, [[4] * 4])


def test_a_value_used_twice(device):
    a = leaf(1, device)
    b = a + a
    (b + b).backward()
    assert a.grad.item() == 4


@pytest.mark.parametrize("backward", [True, False])
def test_a_long_chain_needs_no_recursion_and_no_cycle_collector(backward):
    gc.disable()
    try:
        total = x = leaf([1])
        for _ in range(10_000):
            total = total + 1
        if backward:
            total.backward()
            assert x.grad.tolist() == [1]
        values = weakref.ref(x.data)
        del total, x
        assert values() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "scale", [lambda x: x * np.sqrt(2), lambda x: np.sqrt(2) * x, lambda x: x / np.prod(x.shape)]
)
def test_numpy_scalars_keep_float32(scale, device):
    x = leaf([1, 2], device, np.float32)
    y = scale(x)
    y.sum().backward()
    assert y.dtype == x.grad.dtype == np.float32


def test_an_array_on_the_left_gives_a_tensor(device):
    x, weights = leaf([1, 2], device), to_device(np.array([3.0, 4.0]), device)
    (weights * x + (weights - x) + weights @ x).sum().backward()
    assert x.grad.tolist() == [8, 11]


def test_gradients_accumulate_without_touching_the_callers_arrays(device):
    a, b, upstream = leaf([1, 2], device), leaf([3, 4], device), to_device(np.ones(2), device)
    (a + b).backward(upstream)
    (a * 2).backward(upstream)
    assert (a.grad.tolist(), b.grad.tolist(), upstream.tolist()) == ([3, 3], [1, 1], [1, 1])


def test_backward_refuses_what_it_cannot_mean():
    with pytest.raises(ValueError, match=r"\(2,\)"):
        (leaf([1, 2]) * 2).backward()
    with pytest.raises(ValueError, match=r"\(3,\)"):
        (leaf([1, 2]) * 2).backward(np.ones(3))
    with pytest.raises(RuntimeError, match="no graph"):
        Tensor(np.ones(1)).backward()


def test_a_second_backward_pass_needs_the_graph_retained():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    assert x.grad == 12


def test_no_grad_and_detach_record_nothing():
    x = leaf([1, 2])
    with no_grad():
        with no_grad():
            pass
        assert not (x * 2).requires_grad
    (x * x.detach()).sum().backward()
    assert x.grad.tolist() == [1, 2]


def test_no_grad_holds_for_its_own_thread_only():
    x, recorded = leaf(1), []
    with no_grad():
        thread = threading.Thread(target=lambda: recorded.append((x * 2).requires_grad))
        thread.start()
        thread.join()
    assert recorded == [True]


def test_grad_touches_no_gradient(device):
    x, weight = leaf([1, 2], device), Parameter(to_device(np.array([3.0, 4.0]), device))
    (gradient,) = grad((x * weight).sum(), [x])
    assert to_host(gradient).tolist() == [3, 4]
    assert x.grad is None and weight.grad is None


def cube(x, slope=3):
    values = x.data
    return record(values**3, [x], lambda upstream: [slope * values**2 * upstream])


def test_gradcheck_passes_a_right_operation_and_fails_a_wrong_one(rng):
    gradcheck(cube, rng.standard_normal((3, 4)))
    with pytest.raises(AssertionError):
        gradcheck(lambda x: cube(x, slope=3.01), rng.standard_normal((3, 4)))


def test_powers_have_finite_slopes_at_zero(device):
    base, exponent = leaf([0, 0, -3], device), leaf([0, 2], device)
    ((base[:2] ** exponent).sum() + (base**0 + base**2).sum()).backward()
    assert to_host(base.grad).tolist() == [0, 0, -6]
    assert to_host(exponent.grad).tolist() == [0, 0]


def test_comparisons_make_masks(device):
    x = leaf([-1, 0, 2], device, np.float32)
    y = x * (x > 0) + 2 * x * (x >= 0) + 4 * x * (x < 0) + 8 * x * (x <= x * 0)
    y.sum().backward()
    assert (y.dtype, to_host(x.grad).tolist()) == (np.float32, [12, 10, 3])


def test_transpose_swaps_two_axes_and_orders_all():
    x = np.arange(24.0).reshape(2, 3, 4)
    np.testing.assert_array_equal(Tensor(x).transpose(0, 1).numpy(), x.swapaxes(0, 1))
    np.testing.assert_array_equal(Tensor(x[0]).transpose(0, 1).numpy(), x[0].T)
    np.testing.assert_array_equal(Tensor(x[0]).transpose((0, 1)).numpy(), x[0])
    with pytest.raises(ValueError, match="order of all 3 axes"):
        Tensor(x).permute(0, 1)


def test_max_gives_the_values_alone_for_numpys_spellings(device):
    x = leaf([[1, 5], [7, 2]], device)
    for values in (x.max(axis=1), x.max((1,)), x.amax(1), -(-x).min(axis=1), x.max(1).values):
        assert values.numpy().tolist() == [5, 7]
    assert x.max(dim=1).indices.numpy().tolist() == [1, 0]
    with pytest.raises(TypeError, match="amax"):
        x.max(1) + x


class Joining(Module):
    def __init__(self, join):
        self.join = join

    def forward(self, x):
        return Tensor(self.join([x, x]))


@pytest.mark.parametrize(
    "join",
    [np.concatenate, np.stack, np.array, lambda pair: np.where(True, *pair), np.linalg.multi_dot],
)
def test_numpy_does_not_cut_a_gradient_off(join):
    x, model = leaf([[1, 2], [3, 4]]), Joining(join)
    with pytest.raises(TypeError, match=r"nl\.cat"):
        model(x)
    with no_grad():
        np.testing.assert_array_equal(model(x).numpy(), join([x.data, x.data]))
    np.testing.assert_array_equal(join([x.detach(), x.detach()]), join([x.data, x.data]))


def test_numpy_may_look_at_a_result():
    y = leaf([[1, 2], [4, 3]]) * 2
    with pytest.raises(TypeError, match=r"np\.concatenate would cut"):
        np.concatenate([np.ones((1, 2)), y])
    np.testing.assert_allclose(y, [[2, 4], [8, 6]])
    assert np.allclose(y, np.asarray(y)) and np.argmax(y, axis=1).tolist() == [1, 0]
    assert np.ones_like(y).shape == np.shape(y) and np.transpose(y, (1, 0)).requires_grad
