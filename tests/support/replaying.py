"""Training the same model on the tape and by replay, and comparing every bit."""

from unittest import mock

import numpy as np

import nplayers as nl
from nplayers.datasets import Dataset
from nplayers.kernels.replay.player import Player


def mlp():
    return nl.Sequential(nl.Linear(5, 16), nl.ReLU(), nl.Dropout(0.3), nl.Linear(16, 3))


def cnn(width=8):
    return nl.Sequential(
        *(nl.Conv2d(3, width, 3, padding=1), nl.BatchNorm2d(width), nl.ReLU(), nl.Dropout(0.2)),
        *(nl.Conv2d(width, width, 3, padding=1), nl.BatchNorm2d(width, momentum=None), nl.PReLU()),
        *(nl.AdaptiveAvgPool2d(1), nl.Flatten(), nl.Linear(width, 3)),
    )


def images(count=22, shape=(3, 8, 8)):
    pixels = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    return Dataset(pixels, np.arange(count) % 3)


def random_data(model, shape, count=22, seed=0):
    """Samples of `shape`, with classes if the model gives a row, and else with numbers."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, *shape)).astype(np.float32)
    outputs = model.eval()(x[:2]).shape[1:]
    if len(outputs) == 1 and outputs[0] > 1:
        return Dataset(x, np.arange(count) % outputs[0])
    return Dataset(x, rng.normal(size=(count, *outputs)).astype(np.float32), task="regression")


def trained(make, data, replay, **options):
    """A fresh model after `fit`, and its history. An option that is `fresh` is made for it."""
    nl.manual_seed(0)
    model = make()
    options = {"epochs": 2, "batch_size": 8, "seed": 0, "progress": False} | options
    options = {
        key: each.make(model) if isinstance(each, fresh) else each for key, each in options.items()
    }
    with mock.patch("nplayers.training.fitting.check_uses_input"):
        return model, nl.fit(model, data, replay=replay, **options)


class fresh:
    """An option of `fit` that is a function of the model."""

    def __init__(self, make):
        self.make = make


def assert_same_run(one, other):
    """Two results of `trained` have the same losses, parameters and buffers."""
    assert one[1].step_losses == other[1].step_losses
    assert [each.validation_loss for each in one[1].epochs] == [
        each.validation_loss for each in other[1].epochs
    ]
    wanted = other[0].state_dict()
    for name, array in one[0].state_dict().items():
        assert array.tobytes() == wanted[name].tobytes(), name


def replayed(make, data, **options):
    """Check that a replay equals the tape, and give the names of the replay's callbacks.

    `make` gives a model, and `data` is a data set or the shape of a sample. Needs a compiler.
    """
    if isinstance(data, tuple) and isinstance(data[0], int):
        data = random_data(make(), data)
    callbacks, link = set(), Player.link

    def noting(player, *arguments):
        callbacks.update(player.callbacks)
        link(player, *arguments)

    with mock.patch.object(Player, "link", noting):
        found = trained(make, data, True, **options)
    assert found[1].replayed_steps
    assert_same_run(found, trained(make, data, False, **options))
    return sorted(callbacks)
