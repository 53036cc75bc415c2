"""The sparse matrices of linear layers and of whole blocks."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import nplayers as nl
from nplayers.autograd.backend import to_device
from tests.support import random_layers
from tests.support.checks import assert_close, shaken
from tests.support.random_layers import sample_shape, seeded


def by_impulses(function, shape, device="cpu"):
    """The matrix whose columns are the responses to unit vectors, less the response to zero."""
    size = np.prod(shape)
    impulses = np.eye(size + 1, size).reshape(-1, *shape)
    responses = function(to_device(impulses, device)).numpy().reshape(size + 1, -1)
    return (responses[:-1] - responses[-1]).T


@pytest.mark.parametrize("axes", [0, 1, 2, 3, 4])
def test_matrix_of_any_linear_layer(axes, device):
    for seed in range(25):
        rng = seeded(seed)
        shape = sample_shape(rng, axes) if axes < 4 else (2, 3, 4, 2, 3)
        layer = shaken(random_layers.linear_layer(rng, shape), rng).to(device, np.float64)
        layer(to_device(rng.normal(1, 2, (3, *shape)), device))  # Gives BatchNorm statistics.
        assert_close(layer.matrix(shape).toarray(), by_impulses(layer.eval(), shape, device))


def test_a_convolutions_matrix_stores_only_its_taps():
    matrix = nl.Conv2d(3, 6, 5).matrix((3, 32, 32))
    assert scipy.sparse.issparse(matrix) and matrix.dtype == np.float32
    assert (matrix.shape, matrix.nnz) == ((6 * 28 * 28, 3 * 32 * 32), 6 * 28 * 28 * 75)


@pytest.mark.parametrize("make", [nl.ReLU, nl.ReSPro, lambda: nl.MaxPool1d(2)])
def test_other_layers_have_no_matrix(make):
    with pytest.raises(TypeError, match=type(make()).__name__):
        make().matrix((2, 4))


def test_a_blocks_matrices_are_m_c_and_q():
    rng, shape = seeded(0), (2, 5, 4)
    first, second = nl.Conv2d(2, 3, 2, bias=False), nl.Conv2d(3, 2, 3, padding=1, bias=False)
    block = nl.ConformalLayers(first, nl.ReSPro(3.0), second, nl.ReSPro(0.5), nl.AvgPool2d(2))
    l_m, l_t = shaken(block, rng).to(dtype=np.float64).matrices(shape)
    p1 = by_impulses(first, shape)
    p2 = by_impulses(lambda x: second(first(x)), shape)
    m = by_impulses(lambda x: nl.AvgPool2d(2)(second(first(x))), shape)
    c = (3 / 2) * (0.5 / 2)
    q = p1.T @ p1 / (2 * 3 * (3 / 2)) + p2.T @ p2 / (2 * 0.5 * c)
    assert scipy.sparse.issparse(l_m) and scipy.sparse.issparse(l_t)
    assert_close(l_m.toarray(), scipy.linalg.block_diag(m, c))
    assert_close(l_t.toarray(), scipy.linalg.block_diag(c * q, 0.0))


def test_a_block_with_offsets_has_no_such_matrices():
    with pytest.raises(ValueError, match=r"bias|offset"):
        nl.ConformalLayers(nl.Conv1d(1, 1, 2), nl.ReSPro()).matrices((1, 4))


@pytest.mark.filterwarnings("error")
def test_a_dense_layers_matrix_keeps_its_type_in_every_scipy():
    assert isinstance(nl.Linear(4, 2).matrix((3, 4)), scipy.sparse.csr_matrix)
