"""The defaults that the data decides: its reader, the preset, and a pretrained one's images."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nplayers import datasets
from nplayers.autograd.backend import Shape
from nplayers.datasets.archives import unpack
from nplayers.datasets.catalogue import OWN_DATA
from nplayers.datasets.images.folder import in_proportion
from nplayers.datasets.images.preprocessing import UnreadableImage, upright_size
from nplayers.datasets.paths import existing, image_files
from nplayers.datasets.recordings.sensors import are_recordings
from nplayers.datasets.tables.reading import signal_steps
from nplayers.models import PRESETS, Weights
from nplayers.models.presets import preset_of_file

PRETRAINED_MODEL = "mobilenetv3-small"
FRAMING = ("image_size", "resize", "interpolation", "crop_fraction")
"""The options that `image_options` chooses. A resumed run keeps those that it began with."""

DEFAULT_MODEL = "lenet-cl"
# To name one of these is to name its paper's data set, which is downloaded if `data` is missing.
_OF_THE_PAPERS = ("lenet-cl", "dk-cl", "tcnn0", "tcnn1", "tcnn2", "tcnn-mini", "tcnn-mnist")

# Convolutions, pools and random crops need a side of this many pixels or steps.
_MIN_SIDE = 4


def choose_dataset(model: str | None, data: str | None, pretrained: bool) -> str:
    """The reader for the path `data`, or without one, the model's usual set."""
    preset = PRESETS.get(model or (PRETRAINED_MODEL if pretrained else DEFAULT_MODEL))
    if data is None:
        if preset is None:
            raise ValueError(f"say which dataset to train {model} on, with --data or --dataset")
        return preset.dataset
    if model not in _OF_THE_PAPERS:
        existing(data, "a file or a folder")
    return datasets.detect(data, None if preset is None else preset.dataset)


def choose_model(dataset: str, data: str | None, options: Mapping[str, Any]) -> str:
    """The preset for the samples: rows, signals, sound or images."""
    if dataset not in OWN_DATA:
        return DEFAULT_MODEL
    if dataset == "audio":
        return "cnn-audio"
    if dataset == "table" and are_recordings(data, options):
        return "cnn-1d"
    if dataset == "table":
        return "mlp" if signal_steps(data, options) < _MIN_SIDE else "cnn-1d"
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


def _sample_shape(dataset: str, data: str | None, options: Mapping[str, Any]) -> Shape:
    with warnings.catch_warnings(action="ignore"):  # The run reads the data again, and warns then.
        return datasets.load(dataset, data, "train", **options).sample_shape


def pretrained_model(pretrained: bool | str) -> str:
    """The preset for the published weights, or the one that a file of weights is for."""
    return PRETRAINED_MODEL if isinstance(pretrained, bool) else preset_of_file(pretrained)


def image_options(
    weights: Weights, dataset: str, data: str | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The weights' own preprocessing, unless its crop would cut away most of every image.

    Such images are scaled whole, to their median proportions.
    """
    options = weights.data_options
    # Arrays are samples that someone has framed already.
    if dataset != "folder" or given.get("resize", "crop") != "crop":
        del options["crop_fraction"]
    sizes, area = [], (given.get("crop_fraction") or options.get("crop_fraction", 1)) ** 2
    for size in _sizes(dataset, data, given):
        if area * min(size) / max(size) >= 0.5:
            return options
        sizes.append(size)
    if not sizes or "crop_fraction" in given:
        return options
    options.pop("crop_fraction", None)
    median, side = sorted(sizes, key=lambda s: s[0] / s[1])[len(sizes) // 2], options["image_size"]
    return options | {
        "image_size": list(in_proportion(median, side, 2 * side)),
        "resize": "stretch",
    }


def _sizes(dataset: str, data: str | None, given: Mapping[str, Any]) -> Iterator[tuple[int, ...]]:
    """The height and width of each of the user's own images."""
    if data is None or not (path := Path(data).expanduser()).exists():
        return
    if dataset == "folder":
        for file in image_files(unpack(path, given.get("encoding")) if path.is_file() else path):
            with suppress(UnreadableImage):  # The run reports it.
                yield upright_size(file)
    elif dataset == "npz":
        own = {key: value for key, value in given.items() if key not in FRAMING}
        with warnings.catch_warnings(action="ignore"):  # The run reads it again, and warns then.
            size = datasets.load(dataset, data, "train", **own).sample_shape[1:]
        if len(size) == 2:
            yield size
