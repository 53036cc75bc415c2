"""A linear primitive's transpose, matrix and norm all describe the map that it runs."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from nplayers.layers import lower
from nplayers.runtime.graph import Graph, chain
from tests.support import primitives, random_layers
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


@pytest.mark.parametrize("kind", primitives.EXAMPLES)
def test_an_example_gives_its_formula_also_from_a_file(kind, rng, tmp_path):
    stage, formula = primitives.EXAMPLES[kind]
    assert kind in [stage.kind, *(node.primitive.kind for node in Graph.of([stage]).nodes)]
    x = rng.standard_normal((3, *primitives.SHAPE))
    nl.Program([stage], primitives.SHAPE, np.float64).save(tmp_path / "model.h5")
    for run in (stage.run, nl.load(tmp_path / "model.h5")):
        np.testing.assert_allclose(run(x), formula(x), 1e-12, 1e-12, strict=True)
