"""The size, channels and scale that pictures are brought to: a data set's `preprocessing`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..trained import Trained

MAX_PIXELS = 80_000_000
# Pictures whose greatest value lies between this and 255 are on the scale of bytes.
_MIN_BYTE_WHITE = 127


@dataclass(frozen=True)
class Framing:
    """What a user asks of pictures. None leaves the choice to the data."""

    image_size: int | Sequence[int] | None = None
    channels: int | None = None
    resize: str | None = None
    white: float | None = None

    def following(self, shape: Sequence[int], preprocessing: Mapping[str, Any] | None) -> "Framing":
        """With the choices that are left open made as for a model whose input has `shape`."""
        if not is_picture(shape):
            return self
        stored = preprocessing or {}
        return Framing(
            self.image_size or tuple(shape[1:]),
            self.channels or shape[0],
            self.resize or stored.get("resize"),
            self.white or stored.get("white"),
        )

    def preprocessing(self, shape: Sequence[int]) -> dict[str, Any]:
        """The recipe for pictures whose own shape is `shape`."""
        size = np.asarray(shape[1:] if self.image_size is None else self.image_size)
        if size.dtype.kind not in "iu" or size.shape not in ((), (2,)):
            raise ValueError(f"image_size must be a side or (height, width): {self.image_size!r}")
        channels = shape[0] if self.channels is None else self.channels
        height, width = np.broadcast_to(size, 2).tolist()
        recipe = describe_preprocessing((channels, height, width), self.resize or "crop")
        if self.white is None:
            return recipe
        if not 0 < self.white < np.inf:
            raise ValueError(f"white is the value of a white pixel, above 0, not {self.white}")
        return recipe | {"white": float(self.white)}


def is_picture(shape: Sequence[int]) -> bool:
    """Whether an image file can become a sample of `shape`."""
    return len(shape) == 3 and shape[0] in (1, 3)


def describe_preprocessing(shape: Sequence[int], resize: str = "crop") -> dict[str, Any]:
    """The JSON-ready recipe by which `read_image` makes samples of `shape`, which is (C, H, W).

    `resize` says what becomes of a picture of other proportions: "crop" keeps its middle, "pad"
    puts white beside it, and "stretch" distorts it.
    """
    if not is_picture(shape):
        raise ValueError(f"images have the shape (1, H, W) or (3, H, W), not {tuple(shape)}")
    if min(shape) < 1 or shape[1] * shape[2] > MAX_PIXELS:
        raise ValueError(f"an image cannot have the size {shape[1]}×{shape[2]}")
    if resize not in ("crop", "pad", "stretch"):
        raise ValueError(f"resize must be crop, pad or stretch, not {resize!r}")
    return {"shape": [int(side) for side in shape], "resize": resize}


def preprocessing_for(model: Trained, white: float | None = None) -> dict[str, Any]:
    """The recipe that makes pictures into samples for `model`, which need not have stored one."""
    shape = model.input_shape
    return Framing(white=white).following(shape, model.preprocessing).preprocessing(shape)


def on_scale_of(preprocessing: Mapping[str, Any] | None, pixels: NDArray[np.uint8]) -> NDArray[Any]:
    """uint8 images as floats from 0 to 255, for a model that was trained on such, or as is."""
    low, high = (preprocessing or {}).get("range", (0, 1))
    if low >= 0 and _MIN_BYTE_WHITE < high <= 255:
        return pixels.astype(np.float32)
    return pixels
