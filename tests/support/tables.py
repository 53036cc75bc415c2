"""Small tables, and reading them."""

from types import SimpleNamespace

import numpy as np

from nplayers.datasets import load
from nplayers.datasets.unlabeled import read_samples


def lines(table, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in table)


def read(path, **options):
    return load("table", path, "all", **options)


def trained_on(data):
    return SimpleNamespace(
        input_shape=data.sample_shape, classes=data.classes, preprocessing=data.preprocessing
    )


def samples(path, data):
    found = list(read_samples([str(path)], trained_on(data), 2))
    origins = [row for batch in found for _, row in batch.origins]
    return np.concatenate([batch.inputs for batch in found]), origins


def decoded(data):
    """The rows with names for categories, and None for gaps."""
    lists = data.preprocessing["table"]["categories"]
    return [
        [
            None if value != value else value if names is None else names[int(value)]
            for value, names in zip(row, lists, strict=True)
        ]
        for row in data.images.tolist()
    ]
