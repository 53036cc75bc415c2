"""One sample takes a planned way through a program, to the same answer."""

import sys

import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from tests.support import random_layers
from tests.support.checks import LAYOUTS, assert_close, laid_out, shaken
from tests.support.random_layers import sample_shape, seeded


def assert_same_alone(program, rng):
    batch = rng.standard_normal((2, *program.input_shape))
    expected = program(batch)
    for layout in LAYOUTS:
        assert_close(program(laid_out(batch[:1], layout, "cpu")), expected[:1])


@pytest.mark.parametrize("seed", range(60))
def test_convolutions_and_pools_of_any_geometry(seed):
    rng, rank = seeded(seed), 1 + seed % 3

    def sizes(low, high):
        return tuple(rng.integers(low, high, rank).tolist())

    shape, kernel = (int(rng.integers(1, 5)), *sizes(9, 14)), sizes(1, 4)
    weight, bias = rng.standard_normal((3, shape[0], *kernel)), rng.standard_normal(3)
    stages = [
        rt.Convolution(weight, bias if seed % 2 else None, sizes(1, 3), sizes(0, 3), sizes(1, 3)),
        (rt.MaxPool, rt.AveragePool)[seed % 4 // 2](sizes(1, 4), sizes(1, 3), ceil_mode=seed > 40),
    ]
    assert_same_alone(nl.Program(stages, shape, np.float64), rng)


@pytest.mark.parametrize("seed", range(20))
def test_random_models(seed):
    rng = seeded(seed)
    shape = sample_shape(rng, seed % 4)
    model = shaken(random_layers.stack(rng, shape, 8), rng).to(dtype=np.float64)
    assert_same_alone(nl.Program(model.lower(shape), shape, np.float64), rng)


def test_the_answer_for_one_sample_is_the_callers_own():
    x = np.ones((1, 4), np.float32)
    assert not np.shares_memory(nl.Program([rt.Reshape((2, 2))], (4,))(x), x)


def test_one_sample_makes_few_python_calls():
    program, calls = nl.fold(nl.models.build("lenet"), (3, 32, 32)), []
    program(x := np.zeros((1, 3, 32, 32), np.float32))
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        program(x)
    finally:
        sys.setprofile(None)
    assert calls.count("call") < 5 * len(program.stages)
