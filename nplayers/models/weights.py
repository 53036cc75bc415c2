"""Pretrained weights: where they come from, what they expect, and how they get into a model."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from nplayers.autograd.backend import Array
from nplayers.extras import require
from nplayers.files import cache_folder

from .recipe import Recipe
from .resnet import ResNet

Pretrained: TypeAlias = bool | str | os.PathLike[str]
"""True for a preset's published weights, a .safetensors file, or False for none."""

_FILE = "model.safetensors"
_HEAD = ("fc.weight", "fc.bias")


@dataclass(frozen=True)
class Weights:
    """A preset's published weights, and how to fine-tune them on a small set.

    Attributes:
        repository: Their name on the Hugging Face hub.
        recipe: For training a new head alone.
        unfrozen_recipe: For training the whole network.
        normalize: The mean and the standard deviation that they expect, of pixels from 0 to 1.
        data_options: The images that they expect, as options of `datasets.load`.
    """

    repository: str
    recipe: Recipe
    unfrozen_recipe: Recipe
    normalize: tuple[Any, Any] = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    data_options: dict[str, Any] = field(default_factory=lambda: {"image_size": 224, "channels": 3})

    def fetch(self) -> Path:
        """The file: one placed in our cache by hand, or the hub's, which is downloaded once."""
        by_hand = cache_folder() / "pretrained" / self.repository.split("/")[-1] / _FILE
        if by_hand.is_file():
            return by_hand
        hub = require("huggingface_hub", "pretrained")
        offline = os.environ.get("NPLAYERS_OFFLINE", "") not in ("", "0")
        try:
            return Path(hub.hf_hub_download(self.repository, _FILE, local_files_only=offline))
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            reason = "NPLAYERS_OFFLINE is set" if offline else str(error).split("\n")[0]
            raise OSError(
                f"cannot download the weights {self.repository} ({reason}). Get "
                f"{hub.hf_hub_url(self.repository, _FILE)} elsewhere, and save it as {by_hand}, "
                "or give its path: --pretrained FILE, or pretrained=FILE in Python"
            ) from error

    def read(self, pretrained: Pretrained) -> dict[str, Array]:
        """The arrays of the published file, or of the given one."""
        safetensors = require("safetensors", "pretrained")
        path = self.fetch() if isinstance(pretrained, bool) else Path(pretrained).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"there is no file of weights {path}")
        try:
            return dict(require("safetensors.numpy", "pretrained").load_file(path))
        except (safetensors.SafetensorError, TypeError) as error:
            raise ValueError(f"cannot read {path} as a .safetensors file: {error}") from error


def load_weights(model: ResNet, state: dict[str, Array], head: bool) -> None:
    """Give `model` the weights in `state`, with or without those of the head."""
    if model.in_channels != 3:
        raise ValueError(
            f"the pretrained weights take 3 channels, not {model.in_channels}: give --channels 3"
        )
    own = model.state_dict()
    counters = [key for key in own if key.endswith("num_batches_tracked")]
    state = {key: own[key] for key in counters} | state
    state |= {} if head else {key: own[key] for key in _HEAD}
    wanted, given = ({key: array.shape for key, array in each.items()} for each in (own, state))
    if odd := [key for key in wanted | given if wanted.get(key) != given.get(key)]:
        raise ValueError(
            f"the weights are not those of a resnet{model.depth} with torchvision's keys: "
            f"{len(odd)} are missing, unexpected or of another shape, such as {odd[0]}"
        )
    model.load_state_dict(state)
