"""A frozen body's features are computed once, and never outlive a change to it."""

import numpy as np
import pytest

import nplayers as nl
from nplayers.models.mobilenet import MobileNetV3
from nplayers.training import batches
from tests.support.checks import assert_close

X = np.random.default_rng(0).random((20, 3, 16, 16), np.float32)
DATA = X, np.arange(20) % 2
OPTIONS = {
    "epochs": 3,
    "batch_size": 5,
    "seed": 0,
    "progress": False,
    "optimizer": "sgd",
    "lr": 0.1,
}


def frozen():
    nl.manual_seed(0)
    model = nl.models.for_fine_tuning("mobilenetv3-small", 2, X.shape[1:], weights=False)
    # One batch's statistics keep a random body's features from fading away.
    for layer in model.modules():
        if isinstance(layer, nl.BatchNorm):
            layer.momentum = 1.0
    model.freeze_statistics(False)(X)
    return model.freeze_statistics()


def weights(model):
    return np.concatenate([each.numpy().ravel() for each in model.parameters()])


@pytest.fixture
def images(monkeypatch):
    """The sizes of the batches of which `fit` keeps the features."""
    sizes, compute = [], batches.FeatureCache._compute

    def counting(self, model, data):
        sizes.append(len(data))
        return compute(self, model, data)

    monkeypatch.setattr(batches.FeatureCache, "_compute", counting)
    return sizes


def thaw(model):
    model.conv_head.requires_grad_(True)


def rescale(model):
    model.conv_head.weight.data = model.conv_head.weight.data * 1.5


@pytest.mark.parametrize(
    ("change", "computed"), [(None, [20, 8]), (thaw, [20, 8]), (rescale, [20, 8] * 3)]
)
def test_it_trains_as_the_whole_model_does(change, computed, images, monkeypatch):
    def train():
        model = frozen()
        validation = X[:8] / 2, DATA[1][:8]
        on_epoch = change and (lambda epoch: change(model))
        history = nl.fit(model, DATA, validation, on_epoch=on_epoch, **OPTIONS)
        return model, [epoch.validation_loss for epoch in history.epochs]

    cached, losses = train()
    assert images == computed
    monkeypatch.setattr(batches, "_MAX_SAMPLES", 0)
    plain, expected = train()
    assert images == computed and cached.head.weight.numpy().any()
    assert_close(cached.head.weight.numpy(), plain.head.weight.numpy(), 1e-3)
    assert_close(weights(cached), weights(plain), 1e-3)
    assert losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "augmentation", [{"flip": True}, {"crop": 1}, {"augment": lambda x, rng: x * rng.random()}]
)
def test_augmented_images_pass_through_the_body(augmentation, images):
    nl.fit(frozen(), DATA, **OPTIONS | {"epochs": 1} | augmentation)
    assert not images


def test_a_body_that_varies_is_run_in_each_step():
    class Own(MobileNetV3):
        pass

    def is_cached(model):
        whole = batches.TrainedPart(model, nl.datasets.Dataset(*DATA), None)
        return batches.FeatureCache(whole, nl.training.Group()).trained().model is not model

    assert is_cached(frozen())
    assert not is_cached(frozen().freeze_statistics(False))
    assert not is_cached(Own().requires_grad_(False).freeze_statistics())
    dropping = frozen()
    dropping.prepare = nl.Dropout().freeze_statistics()
    assert not is_cached(dropping)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    whole, broken, path = frozen(), frozen(), tmp_path / "checkpoint.h5"
    nl.fit(whole, DATA, **OPTIONS)
    nl.fit(frozen(), DATA, checkpoint=path, max_steps=6, **OPTIONS)
    nl.fit(broken, DATA, checkpoint=path, resume=True, **OPTIONS)
    assert np.array_equal(weights(whole), weights(broken))
