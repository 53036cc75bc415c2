"""A product of two values is one primitive, in every form that a program takes."""

import tracemalloc

import numpy as np
import pytest

import nplayers as nl
import nplayers.functional as F
from nplayers import runtime as rt
from tests.support.checks import assert_close
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.primitives import side_by_side

SHAPE, STACK = (2, 5, 6), np.random.default_rng(0).standard_normal((2, 6, 3)).astype(np.float32)
PRODUCTS = {
    "attention": lambda x: F.softmax(x @ x.swapaxes(2, 3), -1) @ x,
    "gram": lambda x: F.relu(x.swapaxes(2, 3) @ x),
    "broadcast": lambda x: x[:, :, None] @ x[:, None, ::-1].swapaxes(3, 4),
    "strided": lambda x: x[..., ::2, 1::2] @ x[..., :3, :1],
    "batch second": lambda x: (x.swapaxes(0, 1) @ x.permute(1, 0, 3, 2)).swapaxes(0, 1),
    "constant right": lambda x: x @ STACK,
    "constant left": lambda x: nl.Tensor(STACK) @ x[:, :, :3],
    "einsum": lambda x: nl.einsum("bhqd,bhkd->bqhk", x, x.tanh()),
    "einsum of two axes": lambda x: nl.einsum("bhqd,bhkd->bqk", x, x.tanh()),
    "einsum by head": lambda x: nl.einsum("bhqd,hde->bhqe", x, STACK),
}


class Function(nl.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_one_primitive_and_comes_back_from_onnx(name, rng, tmp_path):
    model, x = Function(PRODUCTS[name]), rng.standard_normal((3, *SHAPE), np.float32)
    program, expected = nl.fold(model, SHAPE), model(x).data
    assert_close(program(x), expected, 1e-5)
    assert_close(in_onnx_runtime(program, x, tmp_path), expected, 1e-5)
    again = nl.fold(nl.from_onnx(tmp_path / "model.onnx"), SHAPE)
    assert_close(again(x), expected, 1e-5)
    for each in program, again:
        kinds = {step.kind for step, _ in each.graph.nodes}
        assert "matmul" in kinds and "reduce" not in kinds


def test_c_gives_the_products(rng, compiler):
    program = side_by_side(SHAPE, [Function(each).lower(SHAPE) for each in PRODUCTS.values()])
    x = rng.standard_normal((3, *SHAPE), np.float32)
    assert_close(program.compile()(x), program(x), 1e-5)


def test_c_at_sizes_around_its_tiles(rng, compiler):
    def product(rows, depth, columns):
        nodes = [
            (rt.Slice((0, 0), (rows, depth)), [0]),
            (rt.Slice((1, 2), (1 + depth, 2 + columns)), [0]),
        ]
        return [rt.Graph([*nodes, (rt.MatMul(), [1, 2])])]

    sizes = [(1, 1, 1), *rng.integers(1, 68, (40, 3)).tolist()]
    program = side_by_side((70, 70), [product(*each) for each in sizes])
    x = rng.standard_normal((2, 70, 70), np.float32)
    assert_close(program.compile()(x), program(x), 1e-5)


def test_folded_attention_takes_the_models_memory(rng):
    model = Function(lambda x: F.softmax(x @ x.swapaxes(1, 2), -1) @ x)
    program, x = nl.fold(model, (1000, 64)), rng.standard_normal((1, 1000, 64), np.float32) / 8
    assert program.multiply_adds == 2 * 1000 * 1000 * 64
    tracemalloc.start()
    found, peak = program(x), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 4 * 1000 * 1000
    assert_close(found, model(x).data, 1e-5)


def test_quantizing_leaves_the_product_in_float_between_integer_layers(rng):
    attention = Function(lambda x: F.softmax(x @ x.swapaxes(1, 2) / 4, -1) @ x)
    model = nl.Sequential(nl.Linear(8, 16), attention, nl.Linear(16, 4))
    x = rng.standard_normal((60, 10, 8), np.float32)
    small = nl.quantize(nl.fold(model, (10, 8)), x)
    kinds = [step.kind for step, _ in small.graph.nodes]
    assert (kinds.count("integer_dense"), kinds.count("matmul")) == (2, 2)
    assert_close(small(x), model(x).data, 0.05)


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="matmul cannot combine"):
        nl.Program([rt.Graph([(rt.MatMul(), [0, 0])])], (3, 4))
