"""A generated data set, for trying things out without a download."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dataset import Dataset
from ..images.preprocessing import describe_preprocessing
from ..paths import Root
from ..splits import check_split
from .download import is_vacant

_SIDE = 32
_SIZES = {"train": 5000, "test": 1000}
_CHUNK = 250

# Each figure covers the points where its function is below 1; x runs right and y down.
_FIGURES: dict[str, Callable[[Any, Any], Any]] = {
    "disc": lambda x, y: np.hypot(x, y),
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.85) + 0.8,
    "square": lambda x, y: np.maximum(abs(x), abs(y)),
    "triangle": lambda x, y: np.maximum(y, 2 * abs(x) - y),
    "plus": lambda x, y: np.minimum(_bar(x, y), _bar(y, x)),
    "cross": lambda x, y: np.minimum(_diagonal(x, y), _diagonal(x, -y)),
    "horizontal bar": lambda x, y: _bar(x, y),
    "vertical bar": lambda x, y: _bar(y, x),
    "two dots": lambda x, y: np.hypot(abs(x) - 0.7, y) + 0.6,
    "hourglass": lambda x, y: np.maximum(abs(y), 0.9 + abs(x) - abs(y)),
}


def read_shapes(root: Root, split: str, *, size: int | None = None, seed: int = 0) -> Dataset:
    """Ten kinds of bright figure on dark, noisy ground, of random place, size, tilt and color.

    There are 5,000 for training and 1,000 for testing, or `size`.
    """
    if root is not None and not is_vacant(Path(root).expanduser()):
        raise ValueError(f"shapes is generated, and would ignore {root}: drop --dataset or --data")
    check_split("shapes", split, *_SIZES)
    size = _SIZES[split] if size is None else size
    if not (isinstance(size, int) and size > 0):
        raise ValueError(f"size must be a whole number, 1 or more, not {size!r}")
    rng = np.random.default_rng([seed, list(_SIZES).index(split)])
    labels = rng.permutation(size) % len(_FIGURES)
    images = np.empty((size, 3, _SIDE, _SIDE), np.uint8)
    for start in range(0, size, _CHUNK):
        images[start : start + _CHUNK] = _draw(labels[start : start + _CHUNK], rng)
    preprocessing = describe_preprocessing(images.shape[1:])
    return Dataset(images, labels, list(_FIGURES), "shapes", preprocessing, generated=True)


def _draw(labels: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    def uniform(low: float, high: float, *shape: int) -> NDArray[np.float32]:
        return rng.uniform(low, high, (len(labels), *shape, 1, 1)).astype(np.float32)

    axis = np.arange(_SIDE, dtype=np.float32) - (_SIDE - 1) / 2
    right, down = axis - uniform(-3, 3), axis[:, None] - uniform(-3, 3)
    radius, tilt = uniform(8, 12), uniform(-0.2, 0.2)
    x = (right * np.cos(tilt) + down * np.sin(tilt)) / radius
    y = (down * np.cos(tilt) - right * np.sin(tilt)) / radius
    level = np.empty_like(x)
    for label, figure in enumerate(_FIGURES.values()):
        level[labels == label] = figure(x[labels == label], y[labels == label])
    cover = np.clip((1 - level) * radius + 0.5, 0, 1)[:, None]  # edges one pixel soft
    ground, ink = uniform(0, 70, 3), uniform(110, 224, 3)
    noise = rng.integers(0, 32, (len(labels), 3, _SIDE, _SIDE), np.uint8)
    return np.asarray(ground + cover * (ink - ground) + noise, np.uint8)


def _bar(along: Any, across: Any) -> Any:
    return np.maximum(abs(along), abs(across) + 0.72)


def _diagonal(x: Any, y: Any) -> Any:
    return _bar((x + y) * 0.6, (x - y) * 0.7)
