"""Smaller images in early epochs, where fine detail is not yet worth its cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, array_module, device_cache
from nplayers.kernels.threads import serial_blas
from nplayers.layers import Module


@dataclass(frozen=True)
class Shrinking:
    """A run of `epochs` in equal parts, each with its factor for the sides of the images."""

    scales: Sequence[float]
    epochs: int

    def check(self, model: Module, shape: Shape) -> None:
        """Refuse scales that the model cannot train with, on samples of `shape`."""
        scales = list(self.scales)
        if scales[-1:] != [1] or not all(0 < scale <= 1 for scale in scales):
            raise ValueError(f"scales must be above 0, at most 1, and end with 1; got {scales}")
        if len(shape) < 2:
            raise ValueError(f"scales needs an axis after the channels, and samples are {shape}")
        for scale in set(scales) - {1}:
            small = (shape[0], *(_side(side, scale) for side in shape[1:]))
            try:
                model.output_shape(small)
            except ValueError as error:
                raise ValueError(
                    f"scales needs a model that also takes samples of shape {small}, such as one "
                    f"that ends in a global pool: {error}"
                ) from error

    def __call__(self, inputs: Array, epoch: int) -> Array:
        """A batch, at the size for an epoch, which counts from 0."""
        scale = self.scales[math.ceil((epoch + 1) * len(self.scales) / self.epochs) - 1]
        if scale == 1:
            return inputs
        xp, small = array_module(inputs), inputs.astype(np.result_type(inputs.dtype, np.float32))
        with serial_blas:
            for side in inputs.shape[2:]:  # Each product takes axis 2, and puts its result last.
                means = _area_means(side, _side(side, scale), small.dtype, xp)
                small = xp.tensordot(small, means, axes=(2, 1))
        return xp.rint(small).astype(np.uint8) if inputs.dtype == np.uint8 else small


def _side(side: int, scale: float) -> int:
    return max(1, round(side * scale))


@device_cache(16)
def _area_means(before: int, after: int, dtype: Any, xp: Any) -> Array:
    """Row i has the share of each old pixel in the area that the new pixel i covers."""
    edges = np.linspace(0, before, after + 1)[:, None]
    shares = np.diff((edges - np.arange(before)).clip(0, 1), axis=0) * after / before
    return xp.asarray(shares.astype(dtype))
