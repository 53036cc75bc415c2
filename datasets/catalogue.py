"""Data sets by name."""

from collections.abc import Callable
from typing import Any

from .cifar import read_cifar10, read_cifar100
from .dataset import Dataset
from .mnist import read_fashion_mnist, read_mnist
from .shapes import read_shapes
from .sources import Root

_READERS: dict[str, Callable[..., Dataset]] = {
    "cifar10": read_cifar10,
    "cifar100": read_cifar100,
    "mnist": read_mnist,
    "fashion-mnist": read_fashion_mnist,
    "shapes": lambda root, split, **options: read_shapes(split, **options),
}
NAMES = tuple(_READERS)


def load(name: str, root: Root = None, split: str = "train", **options: Any) -> Dataset:
    """Read a split of a data set."""
    if name not in _READERS:
        raise ValueError(f"unknown data set {name!r}: choose from {', '.join(NAMES)}")
    return _READERS[name](root, split, **{k: v for k, v in options.items() if v is not None})
