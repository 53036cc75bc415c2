"""The second paper's larger networks train on what the readers give."""

import numpy as np
import pytest

from nplayers import datasets, models
from nplayers.autograd import manual_seed
from nplayers.training import evaluate, fit
from tests.support.layouts import write_cifar100


@pytest.fixture
def cache():
    """These tests train, so they keep the cache that has the C engine."""


def assert_takes_steps(name, data):
    manual_seed(0)
    model = models.build(name, len(data.classes), data.sample_shape)
    before = next(iter(model.parameters())).numpy().copy()
    losses = fit(model, data, None, epochs=3, batch_size=len(data), progress=False).step_losses
    assert losses[-1] < losses[0]
    assert not np.array_equal(next(iter(model.parameters())).numpy(), before)
    assert np.isfinite(evaluate(model, data).loss)


def test_tcnn1_on_cifar100(tmp_path):
    write_cifar100(tmp_path, "binary", count=2)
    with pytest.warns(UserWarning, match="no training sample has the class 'fine_1'"):
        assert_takes_steps("tcnn1", datasets.load("cifar100", tmp_path))


def test_tcnn2_on_the_tiny_imagenet_sample(test_data):
    assert_takes_steps("tcnn2", datasets.load("tiny-imagenet", test_data).subset([0, 199]))
