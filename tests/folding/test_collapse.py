"""What collapsing drops, what it costs, and when it is chosen."""

import re
import tracemalloc

import numpy as np
import pytest

import nplayers as nl
from tests.support.checks import assert_close


def block(shape, depth, alpha):
    nl.manual_seed(0)
    convolution = getattr(nl, f"Conv{len(shape) - 1}d")
    layers = []
    for channels in [shape[0]] + [4] * (depth - 1):
        layers += [convolution(channels, 4, 3, padding=1, bias=False), nl.ReSPro(alpha)]
    return nl.ConformalLayers(*layers).to(dtype=np.float64)


def quadratic_form(program, l_m):
    """The Q that a program runs, from its answers alone: y = M x / (c · (‖x‖ + xᵀ Q x))."""
    m, c = l_m.toarray()[:-1, :-1], l_m.toarray()[-1, -1]
    units = np.eye(m.shape[1])
    rows, columns = np.triu_indices_from(units)
    x = units[rows] + units[columns]
    y = program(x.reshape(-1, *program.input_shape)).reshape(len(x), -1)
    pairs = np.zeros_like(units)
    pairs[rows, columns] = pairs[columns, rows] = np.linalg.norm(x @ m.T, axis=1) / np.linalg.norm(
        y, axis=1
    ) / c - np.linalg.norm(x, axis=1)
    diagonal = pairs.diagonal() / 4
    return (pairs - diagonal[:, None] - diagonal) / 2


def largest_row_sum(matrix):
    return np.abs(matrix).sum(axis=1).max()


@pytest.mark.parametrize("alpha", [None, 2.0, 0.7])
@pytest.mark.parametrize("shape", [(2, 60), (2, 14, 5)], ids=str)
def test_tolerance_bounds_the_row_sums_that_are_dropped(shape, alpha):
    model = block(shape, 7, alpha)
    l_m, l_t = model.matrices(shape)
    q = l_t.toarray()[:-1, :-1] / l_m.toarray()[-1, -1]
    dropped = {}
    for tolerance in (0, 1e-6, 1e-4, 1e-2, 0.3):
        kept = quadratic_form(nl.fold(model, shape, strategy="collapse", tolerance=tolerance), l_m)
        dropped[tolerance] = largest_row_sum(q - kept) / largest_row_sum(q)
        assert dropped[tolerance] <= tolerance + 1e-10
    assert alpha is not None or dropped[0.3] > 1e-6


def test_a_collapse_that_cannot_fit_is_refused_before_it_allocates():
    model, shape = block((3, 2000, 2000), 40, 2.0), (3, 2000, 2000)
    tracemalloc.start()
    try:
        with pytest.raises((MemoryError, ValueError)) as error:
            nl.fold(model, shape, strategy="collapse")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert re.search(r"\d [GTP]i?B", str(error.value))


def test_auto_keeps_to_max_memory(rng):
    model, shape = nl.models.build("dk-cl", depth=3), (3, 32, 32)
    with pytest.raises((MemoryError, ValueError), match=r"\d Mi?B"):
        nl.fold(model, shape, strategy="collapse", max_memory=1_000_000)
    x = rng.random((2, *shape), np.float32)
    assert_close(nl.fold(model, shape, max_memory=1_000_000)(x), model.eval()(x).data, 1e-4)


def kinds(name, strategy, **options):
    nl.manual_seed(0)
    program = nl.fold(nl.models.build(name, **options), (3, 32, 32), strategy=strategy)
    return [type(stage) for stage in program.stages]


def test_auto_collapses_a_deep_block_with_its_head_and_leaves_a_cheap_one():
    assert kinds("dk-cl", "auto", depth=3) == kinds("dk-cl", "collapse", depth=3)
    assert len(kinds("dk-cl", "auto", depth=3)) == 1
    assert kinds("lenet-cl", "auto") == kinds("lenet-cl", "layers")
