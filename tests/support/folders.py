"""Folders of images that tell which file each sample came from."""

from types import SimpleNamespace

import numpy as np

from tests.support.layouts import (
    save_picture,
)


def fill(folder, *names):
    """Pictures that can be told apart by their grey level, which is their place in `names`."""
    for level, name in enumerate(names):
        save_picture(folder / name, np.full((3, 8, 8), level, np.uint8), format="PNG")


def levels(data):
    return data.images[:, 0, 0, 0].tolist()


def model(classes):
    return SimpleNamespace(input_shape=(1, 4, 6), classes=classes, preprocessing={"resize": "pad"})
