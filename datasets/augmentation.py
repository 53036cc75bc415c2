"""Augmentation: random crops, flips, rotations, zooms and elastic distortions."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

# An elastic field is a sum of Gaussian bumps on a grid with this many each way. Their standard
# deviation is a seventh of the side, as in Simard, Steinkraus and Platt (2003).
_BUMPS, _BUMP_WIDTH = 8, 1 / 7
# The pixels that are resampled at a time. Many more would push their coordinates from the cache.
_PIXELS = 1 << 16


def cropped(
    samples: NDArray[Any], corners: NDArray[Any], padding: int, reflect: bool = False, fill: int = 0
) -> NDArray[Any]:
    """Pad (N, C, *size), and cut sample i back to `size` from `corners[i]` onwards.

    The padding is `fill`, or with `reflect` the sample mirrored about its edge.
    """
    size = samples.shape[2:]
    widths = [(0, 0)] * 2 + [(padding, padding)] * len(size)
    padded = (
        np.pad(samples, widths, "reflect")
        if reflect
        else np.pad(samples, widths, constant_values=fill)
    )
    windows = sliding_window_view(padded, (samples.shape[1], *size), tuple(range(1, samples.ndim)))
    return np.asarray(windows[np.arange(len(samples)), 0, *corners.T])


def mirror(samples: NDArray[Any], chosen: NDArray[np.bool_]) -> None:
    """Reverse the last axis of the chosen samples, in place."""
    samples[chosen] = samples[chosen][..., ::-1]


@dataclass(frozen=True)
class Warp:
    """How far images are warped, as `batches` takes it. It is false if they stay as they are."""

    rotate: float = 0
    zoom: float = 0
    elastic: float = 0

    def __post_init__(self) -> None:
        if not 0 <= self.rotate <= 180:
            raise ValueError(f"rotate must be from 0 to 180 degrees, not {self.rotate}")
        if not 0 <= self.zoom < 1:
            raise ValueError(f"zoom must be a fraction from 0 to below 1, not {self.zoom}")
        if not 0 <= self.elastic < math.inf:
            raise ValueError(f"elastic must be 0 or more pixels, not {self.elastic}")

    def __bool__(self) -> bool:
        return bool(self.rotate or self.zoom or self.elastic)

    def draw(self, random: np.random.Generator, count: int) -> NDArray[Any]:
        """A row of numbers from -1 to 1 for each image, which decides its warp."""
        return 2 * random.random((count, 2 + 2 * _BUMPS**2 * bool(self.elastic)), np.float32) - 1

    def sources(self, draws: NDArray[Any], height: int, width: int) -> NDArray[Any]:
        """The row and the column at which each pixel is read, as (2, N, H, W)."""
        angle = draws[:, 0] * math.radians(self.rotate)
        cos, sin = np.stack([np.cos(angle), np.sin(angle)]) / (1 + draws[:, 1] * self.zoom)
        center = (np.array([height, width], np.float32) - 1) / 2
        y, x = (np.arange(2 * middle + 1, dtype=np.float32) - middle for middle in center)
        down = np.stack([cos, -sin])[..., None] * y + center[:, None, None]
        places: NDArray[Any] = down[..., None] + np.stack([sin, cos])[..., None, None] * x
        if self.elastic:
            # The draws' standard deviation is 1 / √3.
            heights = draws[:, 2:].reshape(-1, 2, _BUMPS, _BUMPS) * (self.elastic * math.sqrt(3))
            places += _bumps(height) @ heights.swapaxes(0, 1) @ _bumps(width).T
        return places

    def apply(
        self, images: NDArray[Any], draws: NDArray[Any], reflect: bool, mask_fill: int | None = None
    ) -> NDArray[Any]:
        """Warp (N, C, H, W) bilinearly, with zeros or with `reflect` its mirror image around it.

        Given `mask_fill`, they are masks, which take the nearest pixel and have that around them.
        """
        out, (height, width) = np.empty_like(images), images.shape[2:]
        step = max(1, _PIXELS // (height * width))
        for part in (slice(first, first + step) for first in range(0, len(images), step)):
            places = self.sources(draws[part], height, width)
            for along, side in zip(places, (height, width), strict=True):
                if reflect:
                    along[...] = abs((along + side - 1) % max(2 * side - 2, 1) - side + 1)
                along.clip(reflect - 1, side - reflect, out=along)
            if mask_fill is not None:
                np.rint(places, out=places)
            _resample(images[part], places, mask_fill, out[part])
        return out


def _bumps(side: int) -> NDArray[Any]:
    """Each bump's height at each pixel of an axis, scaled so that a sum keeps their variance."""
    distances = (np.arange(side)[:, None] + 0.5) / side - np.linspace(-0.05, 1.05, _BUMPS)
    heights = np.exp(-0.5 * (distances / _BUMP_WIDTH) ** 2)
    return np.asarray(heights / np.linalg.norm(heights, axis=1, keepdims=True), np.float32)


def _resample(
    images: NDArray[Any], places: NDArray[Any], mask_fill: int | None, out: NDArray[Any]
) -> None:
    """Write the images at `places`, which lie at most one pixel outside and are used up."""
    count, channels, height, width = images.shape
    dtype = np.result_type(images, np.float32) if mask_fill is None else images.dtype
    pitch = width + 3
    padded = np.full((channels, count, height + 3, pitch), mask_fill or 0, dtype)
    padded[..., 1:-2, 1:-2] = images.swapaxes(0, 1)
    whole = np.floor(places)
    down, across = np.subtract(places, whole, out=places)
    rows, columns = whole.astype(np.int32)
    origins = np.arange(count)[:, None, None] * (height + 3) * pitch + pitch + 1
    corners = origins + (rows * pitch + columns)
    for flat, target in zip(padded.reshape(channels, -1), out.swapaxes(0, 1), strict=True):
        values = flat.take(corners)
        if mask_fill is None:
            right, below, diagonal = (flat[n:].take(corners) for n in (1, pitch, pitch + 1))
            _blend(_blend(values, right, across), _blend(below, diagonal, across), down)
            if out.dtype.kind != "f":
                np.rint(values, out=values)
        target[...] = values


def _blend(start: NDArray[Any], end: NDArray[Any], fraction: NDArray[Any]) -> NDArray[Any]:
    """Move `start` that fraction of the way to `end`, in place and using that up."""
    end -= start
    end *= fraction
    start += end
    return start
