"""What an ONNX file does not say about its pictures, as a layer to put before it."""

from collections.abc import Sequence

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Shape
from nplayers.datasets.images.framing import is_picture
from nplayers.layers import Buffer, Module


class PictureInput(Module):
    """From pixels of 0 to 1, channels first, to what a file with samples of `file_shape` takes.

    Black and white become `pixels`. From that `mean` is taken, and the rest is divided by `std`:
    each has one number, or one for each channel in the file's order, which `bgr` makes blue first.
    """

    def __init__(
        self,
        file_shape: Shape,
        pixels: Sequence[float] = (0, 1),
        mean: Sequence[float] = (0,),
        std: Sequence[float] = (1,),
        channels_last: bool = False,
        bgr: bool = False,
    ) -> None:
        if channels_last and (len(file_shape) != 3 or file_shape[2] > 4):
            raise ValueError(f"--channels-last needs samples (H, W, C), and these are {file_shape}")
        self.channels_last, self.bgr = channels_last, bgr
        self.input_shape = (file_shape[2], *file_shape[:2]) if channels_last else file_shape
        for flag, numbers in ("--mean", mean), ("--std", std):
            if len(numbers) not in (1, self.input_shape[0]):
                raise ValueError(
                    f"{flag} has {len(numbers)} numbers, and samples of shape {self.input_shape} "
                    f"have {self.input_shape[0]} channels{self.hint}"
                )
        black, white = pixels
        if not np.isfinite([*pixels, *mean, *std]).all() or black == white or min(std) <= 0:
            raise ValueError(
                "--pixels needs two numbers that differ, --std positive ones, all finite"
            )
        by_channel = (-1, *(1,) * (len(file_shape) - 1))
        means, deviations = (np.reshape(each, by_channel) for each in (mean, std))
        self.scale = Buffer(((white - black) / deviations).astype(np.float32))
        self.shift = Buffer(((black - means) / deviations).astype(np.float32))
        self._rescales = bool((self.scale.data != 1).any() or self.shift.data.any())

    @property
    def hint(self) -> str:
        """What to add to a message, if the channels seem to be last and nobody has said so."""
        shape = self.input_shape
        seems_last = is_picture(shape[::-1]) and not is_picture(shape)
        return ": add --channels-last" if seems_last else ""

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, [2, 1, 0]] if self.bgr else x
        x = x * self.scale + self.shift if self._rescales else x
        return x.transpose(0, 2, 3, 1) if self.channels_last else x
