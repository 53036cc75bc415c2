"""A linear primitive's transpose, matrix and norm all describe the map that it runs."""

import numpy as np
import pytest

from nplayers.autograd.backend import to_device
from nplayers.layers import lower
from nplayers.runtime.graph import chain
from tests.support import random_layers
from tests.support.checks import assert_close, shaken
from tests.support.random_layers import sample_shape, seeded


def linear_primitives(axes):
    for seed in range(30):
        rng = seeded(seed)
        shape = sample_shape(rng, axes) if axes < 4 else (2, 3, 4, 2, 3)
        layer = shaken(random_layers.linear_layer(rng, shape), rng).to(dtype=np.float64)
        for stage, before in chain(lower(layer, shape)).placed_inner(shape):
            impulses = np.eye(np.prod(before)).reshape(-1, *before)
            responses = stage.run(impulses) - stage.run(0 * impulses)
            yield stage, before, responses.reshape(len(impulses), -1).T


@pytest.mark.parametrize("axes", range(5))
def test_transpose(axes, rng, device):
    for stage, shape, matrix in linear_primitives(axes):
        g = rng.standard_normal((2, *stage.output_shape(shape)))
        placed = stage.map_arrays(lambda array: to_device(array, device))
        expected = (g.reshape(2, -1) @ matrix).reshape(2, *shape)
        assert_close(placed.transpose(to_device(g, device), shape), expected)


@pytest.mark.parametrize("axes", range(5))
def test_matrix_and_norm(axes):
    for stage, shape, matrix in linear_primitives(axes):
        assert_close(stage.matrix(shape).toarray(), matrix)
        assert np.linalg.norm(matrix, 2) <= stage.norm(shape) * (1 + 1e-12)
