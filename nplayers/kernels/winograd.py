"""3×3 convolutions with half the multiplications, and no im2col copy.

Down the image this is Winograd's minimal filtering F(m, 3) (Lavin and Gray, 2016): m output rows
take m + 2 row products instead of 3m. Across the image the convolution stays direct, because a
second pair of transforms costs NumPy more than it saves. Every third window along a row starts
where the last one ended, so the windows form three matrices that BLAS reads in place.
In float32, the error is about 1e-6 of the largest output.

Arrays here are channels-last: images (N, H, W, C), and kernels (3, 3, C, O).
"""

import functools
from collections.abc import Iterator

import numpy as np

from nplayers.autograd.backend import Array, array_module

from .buffers import scratch
from .layout import strided
from .threads import map_tiles, sum_tiles, tiles
from .window import Axes

# Points at which the polynomials are evaluated, besides infinity. More would save more work,
# and lose more of float32's digits: these keep the error near 1e-6.
_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, 0.5)
# With fewer channels on either side, the transforms cost more than they save.
_LEAST_CHANNELS = 16
# A tile's transforms take three times this again, so it is smaller than the usual.
_INPUT_TILE_BYTES = 1 << 19
# With AVX-512, OpenBLAS runs a product of up to this many multiply-adds a fifth faster, because
# it skips packing. That is worth a smaller tile, down to half of the size above.
_UNPACKED_WORK = 10**6


def suits(axes: Axes, kernel: Array, groups: int) -> bool:
    """Whether Winograd's is the way to run this convolution. float64 keeps to exact sums."""
    return (
        array_module(kernel) is np
        and kernel.dtype == np.float32
        and groups == 1
        and len(axes) == 2
        and min(kernel.shape[-2:]) >= _LEAST_CHANNELS
        and all(a.taps == 3 and a.stride == a.dilation == 1 and a.count >= 3 for a in axes)
        and all(-2 <= a.start <= 0 and a.count == a.size - 2 * a.start - 2 for a in axes)
    )


class Winograd:
    """Y = Aᵀ[(G·kernel) ⋆ (Bᵀ·X)] for each band of m rows, with ⋆ a convolution along the row."""

    def __init__(self, axes: Axes) -> None:
        self.rows, self.columns = axes
        height = self.rows.count
        self.m = min((3, 4, 5), key=lambda m: -(-height // m) * (m + 2))
        self.bands = -(-height // self.m)
        self.A, self.G, self.B = _transforms(self.m)
        self.lead = -self.columns.start
        # Rows lie end to end, and one run of zeros pads the two rows beside it.
        self.pitch = self.columns.size + self.lead

    def prepare(self, kernel: Array) -> Array:
        """G·kernel, as (m + 2, 1, 3C, O)."""
        return (self.G @ kernel.reshape(3, -1)).reshape(self.m + 2, 1, -1, kernel.shape[-1])

    def run(self, x: Array, matrices: Array, bias: Array | None, out: Array) -> None:
        """Write the convolution of `x` into the contiguous `out`."""

        def work(images: slice) -> None:
            result = out[images]
            self._convolve(self._windows(x[images]), matrices, result)
            if bias is not None:
                result += bias

        map_tiles(work, self._tiles(x, matrices), x)

    def run_with_gradient(self, x: Array, matrices: Array, out: Array, g: Array) -> Array:
        """As `run`, and return the kernel's gradient for an output gradient `g`.

        The two share the transform of `x`.
        """

        def work(images: slice) -> Array:
            windows = self._windows(x[images])
            self._convolve(windows, matrices, out[images])
            return (windows.transpose(0, 1, 3, 2) @ self._spread(g[images])).sum(axis=1)

        gradient = sum_tiles(work, self._tiles(x, matrices), x).reshape(self.m + 2, -1)
        return (self.G.T @ gradient).reshape(3, 3, x.shape[-1], -1)

    def _windows(self, x: Array) -> Array:
        """Bᵀ·X, as the windows of each transformed row in three phases."""
        channels = x.shape[-1]
        flat, grid = self._buffer("transformed", x, self.lead, self.columns.size)
        lines = x.reshape(len(x), self.rows.size, -1)
        for band in range(self.bands):
            top = band * self.m + self.rows.start
            low, high = max(top, 0), min(top + self.m + 2, self.rows.size)
            np.matmul(self.B[:, low - top : high - top], lines[:, low:high], out=grid[band])
        return self._phases(flat, channels, 3 * channels)

    def _convolve(self, windows: Array, matrices: Array, out: Array) -> None:
        flat, grid = self._buffer("products", out, 0, self.columns.count, clear=False)
        np.matmul(windows, matrices, out=self._phases(flat, out.shape[-1], out.shape[-1]))
        for band, lines in self._bands(out):
            np.matmul(self.A[: lines.shape[1]], grid[band], out=lines)

    def _spread(self, g: Array) -> Array:
        """A·g, laid out as the products are."""
        flat, grid = self._buffer("products", g, 0, self.columns.count)
        for band, lines in self._bands(g):
            np.matmul(self.A[: lines.shape[1]].T, lines, out=grid[band])
        return self._phases(flat, g.shape[-1], g.shape[-1])

    def _bands(self, y: Array) -> Iterator[tuple[int, Array]]:
        lines = y.reshape(len(y), self.rows.count, -1)
        for band in range(self.bands):
            yield band, lines[:, band * self.m : (band + 1) * self.m]

    def _buffer(
        self, name: str, images: Array, lead: int, width: int, clear: bool = True
    ) -> tuple[Array, Array]:
        """Room for transformed rows of `width` pixels after `lead` zeros, with zeros around them.

        Returns it whole, as (m + 2, numbers), and its rows, as (bands, N, m + 2, numbers).
        """
        count, channels = len(images), images.shape[-1]
        pixels = self.bands * count * self.pitch
        flat = scratch(name, (self.m + 2, (-(-pixels // 3) * 3 + 2) * channels), images)
        grid = flat[:, : pixels * channels].reshape(self.m + 2, self.bands, count, -1)
        start, stop = lead * channels, (lead + width) * channels
        if clear:
            grid[..., :start] = grid[..., stop:] = flat[:, pixels * channels :] = 0
        return flat, grid[..., start:stop].transpose(1, 2, 0, 3)

    def _phases(self, flat: Array, channels: int, width: int) -> Array:
        shape = (self.m + 2, 3, flat.shape[1] // channels // 3, width)
        return strided(flat, shape, (flat.shape[1], channels, 3 * channels, 1))

    def _tiles(self, x: Array, matrices: Array) -> list[slice]:
        work_an_image = -(-self.bands * self.pitch // 3) * matrices[0].size
        unpacked = _UNPACKED_WORK // work_an_image * x[0].nbytes
        near = _INPUT_TILE_BYTES // 2 <= unpacked < _INPUT_TILE_BYTES
        return tiles(len(x), x[0].nbytes, x, unpacked if near else _INPUT_TILE_BYTES)


@functools.lru_cache(maxsize=256)
def method_for(axes: Axes) -> Winograd:
    """The bands and transforms for one geometry, worked out once."""
    return Winograd(axes)


def _transforms(m: int) -> tuple[Array, Array, Array]:
    """Aᵀ, G and Bᵀ of F(m, 3): the transpose of Toom-Cook polynomial multiplication."""

    def evaluation(terms: int) -> Array:
        finite = np.vander(_POINTS[: m + 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    matrices = evaluation(m).T, evaluation(3), np.linalg.inv(evaluation(m + 2)).T
    first, second, third = (np.ascontiguousarray(each, np.float32) for each in matrices)
    return first, second, third
