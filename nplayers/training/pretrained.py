"""What `--pretrained` chooses: the preset, and how the images are prepared for its weights."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nplayers import datasets
from nplayers.datasets.archives import unpack
from nplayers.datasets.images.folder import in_proportion
from nplayers.datasets.images.preprocessing import UnreadableImage, upright_size
from nplayers.datasets.paths import image_files
from nplayers.models import Weights
from nplayers.models.presets import preset_of_file

PRETRAINED_MODEL = "mobilenetv3-small"
FRAMING = ("image_size", "resize", "interpolation", "crop_fraction")
"""The options that `image_options` chooses. A resumed run keeps those that it began with."""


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
