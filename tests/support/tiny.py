"""Models and data small enough to train in a moment."""

import numpy as np

from nplayers import layers
from nplayers.autograd import manual_seed


def images(count=60, shape=(2, 8, 8), seed=0):
    """uint8 noise of three classes, each with its own bright row."""
    labels = np.arange(count) % 3
    pixels = np.random.default_rng(seed).integers(0, 128, (count, *shape), dtype=np.uint8)
    pixels[np.arange(count), :, 2 * labels + 1] += 120
    return pixels, labels


def write_npz(path, shape=(3, 16, 16), count=60):
    (x_train, y_train), (x_test, y_test) = images(count, shape), images(30, shape, seed=1)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return path


def network(seed=0):
    """It has each kind of state that a resumed run must get right."""
    manual_seed(seed)
    return layers.Sequential(
        layers.Conv2d(2, 3, 3, bias=False),
        layers.ReSPro(),
        layers.Rescale(),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Linear(108, 8, bias=False),
        layers.BatchNorm(8),
        layers.ReLU(),
        layers.Linear(8, 3),
    )


def masked_network(seed=0):
    manual_seed(seed)
    return layers.Sequential(
        layers.MaskedConv2d(2, 5, 3), layers.ReLU(), layers.Flatten(), layers.MaskedLinear(180, 3)
    )


def assert_same_state(first, second):
    first, second = (m if isinstance(m, dict) else m.state_dict() for m in (first, second))
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key, strict=True)
