"""The defaults of a run that depend on its data: the reader, the preset and the images' size."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nplayers import datasets
from nplayers.autograd.backend import Shape
from nplayers.datasets.images.folder import in_proportion
from nplayers.models import PRESETS

DEFAULT_MODEL = "lenet-cl"
PRETRAINED_MODEL = "resnet18"
PHOTOGRAPHS = ("cifar10", "cifar100", "tiny-imagenet")
"""The sets in which a mirror image is known to keep its class."""

_OWN = ("folder", "npz", "table")
# Convolutions, pools and random crops need a side of this many pixels or steps.
_MIN_SIDE = 4


def choose_dataset(model: str | None, data: str | None, pretrained: bool) -> str:
    """The reader for the path `data`, or without one, the model's usual set."""
    preset = PRESETS.get(model or (PRETRAINED_MODEL if pretrained else DEFAULT_MODEL))
    if data is None:
        if preset is None:
            raise ValueError(f"say which dataset to train {model} on, with --data or --dataset")
        return preset.dataset
    if model is None and not Path(data).expanduser().exists():
        raise FileNotFoundError(
            f"{data} does not exist. To download a published set, name it with --dataset"
        )
    return datasets.detect(data, None if preset is None else preset.dataset)


def was_downloaded(dataset: str, data: str | None) -> bool:
    """Whether a saved run took a published set from the cache, since `data` does not hold it."""
    if data is None or dataset in _OWN:
        return False
    try:
        return datasets.detect(data, dataset) != dataset
    except ValueError:
        return True


def choose_model(dataset: str, data: str | None, options: Mapping[str, Any]) -> str:
    """The preset for the samples: rows, signals or images."""
    if dataset not in _OWN:
        return DEFAULT_MODEL
    channels, *sides = _sample_shape(dataset, data, options)
    if dataset == "npz" and sides and channels > max(sides[-1], _MIN_SIDE):
        raise ValueError(
            f"the samples of {data} have {channels} channels on their first axis, and a last axis "
            f"of {sides[-1]}. If that holds the channels, save np.moveaxis(x, -1, 1); if not, "
            "name a --model"
        )
    if min(sides, default=0) < _MIN_SIDE:
        return "mlp"
    return {1: "cnn-1d", 2: "cnn-fast"}.get(len(sides), "mlp")


def pretrained_size(
    side: int, dataset: str, data: str | None, options: Mapping[str, Any]
) -> int | list[int]:
    """The size of images for weights that expect `side`, in the proportions that all share."""
    if dataset not in ("folder", "npz") or data is None:
        return side
    size = _sample_shape(dataset, data, options)[1:]
    if len(size) != 2 or size[0] == size[1]:
        return side
    return list(in_proportion(size, side, 2 * side))


def _sample_shape(dataset: str, data: str | None, options: Mapping[str, Any]) -> Shape:
    with warnings.catch_warnings(action="ignore"):  # The run reads the data again, and warns then.
        return datasets.load(dataset, data, "train", **options).sample_shape
