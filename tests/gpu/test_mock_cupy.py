"""The mock is strict where CuPy is. With --gpu, the same tests check CuPy itself."""

import importlib

import numpy as np
import pytest
import scipy.sparse

from nplayers.autograd.backend import fused, sparse_module, to_device, to_host, ufuncs

on_cuda = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def cupy(device):
    return importlib.import_module("cupy")


REFUSED = {
    "conversion": lambda xp, a: np.asarray(a),
    "host operand": lambda xp, a: a + np.ones(3),
    "host on the left": lambda xp, a: np.ones(3) * a,
    "list operand": lambda xp, a: xp.add(a, [1, 2, 3]),
    "host matmul": lambda xp, a: a @ np.ones((3, 3)),
    "host assignment": lambda xp, a: a.__setitem__(..., np.ones((2, 3))),
    "host concatenation": lambda xp, a: xp.concatenate([a, np.ones((2, 3))]),
    "where=": lambda xp, a: xp.add(a, a, out=a, where=a > 0),
    "initial=": lambda xp, a: a.max(initial=0),
    "take(mode=)": lambda xp, a: xp.take(a, xp.arange(2), mode="clip"),
    "einsum(out=)": lambda xp, a: xp.einsum("ij->ij", a, out=a),
    "errstate": lambda xp, a: xp.errstate,
    "writeable": lambda xp, a: a.flags.writeable,
    "range of an array": lambda xp, a: range(a.argmax()),
    "fused abs()": lambda xp, a: xp.fuse(kernel_name="k")(lambda x: abs(x))(a),
}


@on_cuda
@pytest.mark.parametrize("name", REFUSED)
def test_refuses(cupy, name):
    with pytest.raises((TypeError, ValueError, AttributeError)):
        REFUSED[name](cupy, cupy.ones((2, 3)))


@on_cuda
def test_results_are_device_arrays_in_c_order(cupy):
    a = cupy.arange(6, dtype=np.float32).reshape(2, 3)
    for scalar in (a.sum(), a[0, 1], cupy.max(a)):
        assert isinstance(scalar, cupy.ndarray) and scalar.shape == ()
    assert (a.T * 2).flags.c_contiguous
    assert (np.float32(2) * a).dtype == (2.0 * a).dtype == np.float32
    cupy.add.at(a, (cupy.asarray([0, 0]), slice(1, 2)), 1)
    assert a.tolist() == [[0, 3, 2], [3, 4, 5]]


@on_cuda
def test_sparse_product_is_in_fortran_order(device):
    dense = to_device(np.ones((3, 2)), device)
    product = sparse_module(dense).csr_matrix(scipy.sparse.eye(3, format="csr")) @ dense
    assert product.flags.f_contiguous
    np.testing.assert_array_equal(to_host(product), np.ones((3, 2)))


def test_fused_function_keeps_float32_beside_python_numbers(device):
    @fused
    def leak(x, slope):
        return ufuncs(x).where(x > 0.0, x, slope * x), 2.0 * x

    leaked, doubled = leak(to_device(np.float32([-2, 4]), device), 0.5)
    assert leaked.dtype == doubled.dtype == np.float32
    assert leaked.tolist() == [-1, 4]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, beta: x * (1 - beta), "float16"),
        (lambda x, beta: (x > 0.0) * beta, "float16"),
        (lambda x, beta: x > 0, "x > 0.0"),
        (lambda x, beta: x if x > beta else -x, "Python scalar"),
    ],
)
def test_refuses_to_fuse_what_older_cupy_mistraces(mock_gpu, function, reason):
    kernel = importlib.import_module("cupy").fuse(kernel_name="k")(function)
    with pytest.raises(TypeError, match=reason):
        kernel(to_device(np.ones(2), "cuda"), 0.999)


def test_counts_transfers_and_waits(mock_gpu):
    a = to_device(np.ones(4), "cuda")
    total = (a * a).sum()
    assert (mock_gpu.to_device, mock_gpu.bytes_to_device, mock_gpu.waits) == (1, 32, 0)
    assert float(total) == total.item() == 4 and bool(total)
    assert (mock_gpu.to_host, mock_gpu.waits) == (3, 3)
    assert len(a[a > 0]) == 4
    assert (mock_gpu.to_host, mock_gpu.waits) == (3, 4)


LAUNCHES = {
    "views": (0, lambda xp, a: a.T[1:].reshape(2, 1, 2).astype(a.dtype, copy=False)),
    "an allocation": (0, lambda xp, a: xp.empty_like(a)),
    "a fill": (1, lambda xp, a: xp.zeros(3)),
    "a chain": (3, lambda xp, a: (a * 2 + a).sum()),
    "a fused chain": (1, lambda xp, a: xp.fuse(kernel_name="k")(lambda x: x * 2.0 + x)(a)),
    "in place": (1, lambda xp, a: a.__iadd__(1)),
    "an assignment": (1, lambda xp, a: a.__setitem__(0, 1)),
    "a reshape that copies": (1, lambda xp, a: a.T.reshape(6)),
    "a product": (1, lambda xp, a: a @ a.T),
    "a product that copies": (2, lambda xp, a: a[:, :2] @ a),
    "a concatenation": (3, lambda xp, a: xp.concatenate([a, a, a])),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_counts_launches(name, mock_gpu):
    expected, work = LAUNCHES[name]
    work(importlib.import_module("cupy"), to_device(np.ones((2, 3)), "cuda"))
    assert mock_gpu.launches == expected


def test_counts_the_waits_of_a_sparse_matrix(mock_gpu):
    values, columns, starts = (to_device(np.array(each), "cuda") for each in ([2.0], [0], [0, 1]))
    matrix = sparse_module(values).csr_matrix((values, columns, starts), shape=(1, 1))
    assert mock_gpu.waits == 1
    _ = matrix @ (matrix @ values)
    assert mock_gpu.waits == 2


def test_refuses_an_array_of_another_gpu(mock_gpu):
    a = to_device(np.ones(2), "cuda")
    with importlib.import_module("cupy").cuda.Device(1), pytest.raises(ValueError, match="GPU 0"):
        _ = a + 1
