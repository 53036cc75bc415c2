"""Linear maps read off by running them on impulses."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array, Shape, to_device, to_host
from nplayers.kernels.threads import TILE_BYTES, map_tiles, tiles
from nplayers.runtime import Primitive, chains
from nplayers.runtime.primitive import Stages


def unbiased(stages: Stages, dtype: Any, device: str) -> list[Primitive]:
    """A linear chain without its biases, in a type and on a device."""
    return [
        stage.unbiased().map_arrays(lambda array: to_device(array.astype(dtype), device))
        for stage in stages
    ]


def for_probes(
    work: Callable[[slice], None], count: int, probe_bytes: int, device: str, title: str
) -> None:
    """Call `work` on slices of `count` probes, in parallel. A long wait gets a progress bar."""
    from tqdm import tqdm

    like = to_device(np.empty(0), device)
    with tqdm(total=count, desc=title, unit="probe", delay=2, leave=False, disable=None) as bar:

        def counted(part: slice) -> None:
            work(part)
            bar.update(part.stop - part.start)

        # A tile passes through many layers, so that a large one costs the cache little.
        map_tiles(counted, tiles(count, probe_bytes, like, 8 * TILE_BYTES), like)


def dense_matrix(stages: Stages, shape: Shape, device: str) -> Array:
    """A linear chain's matrix in float64, by rows or by columns, whichever are fewer."""
    chain, shapes = unbiased(stages, np.float64, device), chains.shapes(stages, shape)
    places = chains.placed(chain, shape)
    matrix = np.empty((math.prod(shapes[-1]), math.prod(shape)))
    by_rows = matrix.shape[0] <= matrix.shape[1]
    lines = matrix if by_rows else matrix.T

    def work(part: slice) -> None:
        units = to_device(np.eye(part.stop - part.start, len(lines), part.start), device)
        if by_rows:
            found = chains.transpose(places, units.reshape(-1, *shapes[-1]))
        else:
            found = chains.run(chain, units.reshape(-1, *shape))
        lines[part] = to_host(found).reshape(len(units), -1)

    for_probes(work, len(lines), 32 * max(map(math.prod, shapes)), device, "building M")
    return matrix


def offset(stages: Stages, shape: Shape) -> Array | None:
    """What a linear chain makes of 0, flattened; None if that is 0."""
    found = chains.run(stages, np.zeros((1, *shape))).reshape(-1)
    return found if found.any() else None
