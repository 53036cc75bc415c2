"""Pretrained networks: `Backbone`, where its weights come from, and how they get into it."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array
from nplayers.extras import require
from nplayers.files import cache_folder
from nplayers.layers import Identity, Module, Normalize

from .recipe import Recipe

Pretrained: TypeAlias = bool | str | os.PathLike[str]
"""True for a preset's published weights, a .safetensors file, or False for none."""

_FILE = "model.safetensors"
_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}


class Backbone(Module):
    """An image classifier, whose `head` is its only layer after `features`."""

    head_name: ClassVar[str]
    """The head's attribute, and so the start of its keys in a file of weights."""

    in_channels: int
    num_classes: int

    def features(self, x: Tensor) -> Tensor:
        """One vector for each image: what the head takes."""
        raise NotImplementedError

    @property
    def head(self) -> Any:
        """The last layer."""
        return getattr(self, self.head_name)

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.features(x))
        return outputs

    def normalizing(self, normalize: Sequence[Any] | None) -> Self:
        """Start by standardizing each channel with `(mean, std)`, or not at all."""
        self.prepare = Identity() if normalize is None else Normalize(*normalize)
        self.normalize = normalize
        return self

    def config(self) -> dict[str, Any]:
        # The head may have been replaced by one for other classes, as is usual in PyTorch.
        classes = getattr(self.head, "out_features", self.num_classes)
        return super().config() | {"num_classes": classes}


@dataclass(frozen=True)
class Weights:
    """A preset's published weights, and how to fine-tune them on a small set.

    Attributes:
        repository: Their name on the Hugging Face hub.
        revision: The commit of that repository.
        sha256: The checksum of their file.
        crop_fraction: How much of an image's shorter side they see, by their configuration.
        recipe: For training a new head alone.
        unfrozen_recipe: For training the whole network.
        normalize: The mean and the standard deviation that they expect, of pixels from 0 to 1.
    """

    repository: str
    revision: str
    sha256: str
    crop_fraction: float
    recipe: Recipe
    unfrozen_recipe: Recipe
    normalize: tuple[Any, Any] = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

    @property
    def data_options(self) -> dict[str, Any]:
        """The images that they expect, as options of `datasets.load`."""
        framing = {"interpolation": "bicubic", "crop_fraction": self.crop_fraction}
        return {"image_size": 224, "channels": 3, **framing}

    def fetch(self) -> Path:
        """The file: one placed in our cache by hand, or the hub's, which is downloaded once."""
        by_hand = cache_folder() / "pretrained" / self.repository.split("/")[-1] / _FILE
        if by_hand.is_file():
            return by_hand
        hub = require("huggingface_hub", "pretrained")
        offline = os.environ.get("NPLAYERS_OFFLINE", "") not in ("", "0")
        # A mirror may have only the main branch. The checksum tells whether that will do.
        for revision in (self.revision, "main"):
            try:
                path = Path(
                    hub.hf_hub_download(
                        self.repository, _FILE, revision=revision, local_files_only=offline
                    )
                )
            except Exception as error:  # The hub's client lets its HTTP library's errors through.
                reason = "NPLAYERS_OFFLINE is set" if offline else str(error).split("\n")[0]
                continue
            if hashlib.sha256(path.read_bytes()).hexdigest() == self.sha256:
                return path
            reason = f"{path} is damaged, or holds other weights"
            break
        raise OSError(
            f"cannot download the weights {self.repository} ({reason}). Get "
            f"{hub.hf_hub_url(self.repository, _FILE, revision=self.revision)} elsewhere, and save "
            f"it as {by_hand}, or give its path: --pretrained FILE, or pretrained=FILE in Python"
        )

    def read(self, pretrained: Pretrained) -> dict[str, Array]:
        """The arrays of the published file, or of the given one."""
        return read_weights(self.fetch() if isinstance(pretrained, bool) else pretrained)


def read_weights(file: str | os.PathLike[str]) -> dict[str, Array]:
    """The arrays of a .safetensors file. bfloat16, which NumPy lacks, becomes float32."""
    safetensors, path = require("safetensors", "pretrained"), Path(file).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no file of weights {path}")
    try:
        tensors = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot read {path} as a .safetensors file: {error}") from error
    state = {}
    for key, tensor in tensors:
        if tensor["dtype"] not in _TYPES:
            raise ValueError(f"{key} in {path} is of type {tensor['dtype']}: save it as float32")
        array = np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        is_half = tensor["dtype"] == "BF16"  # It is the upper half of a float32.
        state[key] = (array.astype(np.uint32) << 16).view(np.float32) if is_half else array
    return state


def with_own_parts(model: Backbone, state: dict[str, Array], head: bool) -> dict[str, Array]:
    """`state` with the counters that a file may lack, and without `head`, with the model's head."""
    own = model.state_dict()
    counters = {key: own[key] for key in own if key.endswith("num_batches_tracked")}
    kept = {} if head else {key: own[key] for key in own if key.startswith(f"{model.head_name}.")}
    return counters | state | kept


def misfits(model: Backbone, state: dict[str, Array]) -> list[str]:
    """The keys that are missing from `state`, unexpected, or of another shape than in `model`."""
    own = model.state_dict()
    wanted, given = ({key: array.shape for key, array in each.items()} for each in (own, state))
    return [key for key in wanted | given if wanted.get(key) != given.get(key)]


def load_weights(model: Backbone, name: str, state: dict[str, Array], head: bool) -> None:
    """Give the preset `name` the weights in `state`, with or without those of the head."""
    if model.in_channels != 3:
        raise ValueError(
            f"the pretrained weights take 3 channels, not {model.in_channels}: give --channels 3"
        )
    state = with_own_parts(model, state, head)
    if odd := misfits(model, state):
        raise ValueError(
            f"the weights are not those of a {name} with timm's keys: {len(odd)} are missing, "
            f"unexpected or of another shape, such as {odd[0]}"
        )
    model.load_state_dict(state)
