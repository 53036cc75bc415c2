"""What a fold is tuned for, and how long a stage takes there: the estimate behind `auto`.

The constants were fitted on two AVX2 cores. Only their ratios decide anything.
"""

import math
import os
from typing import Any, NamedTuple

from nplayers.autograd.backend import Shape
from nplayers.kernels.banded import Layout
from nplayers.runtime import Block
from nplayers.runtime.graph import chain
from nplayers.runtime.primitive import Stages

CALL = 30e-6  # Python's time for one kernel.
MULTIPLY_ADD = 1 / 55e9  # In a large matrix product.
MOVE = 0.25e-9  # To read or write one number of a batch.
BLAS_CALL = 400  # One product of a stack costs as much as moving this many numbers.
FETCH = 0.2e-9  # To read one weight from memory, once for the whole batch.


class Target(NamedTuple):
    """What a fold is for."""

    dtype: Any
    device: str
    batch_size: int
    tolerance: float
    max_memory: int


def default_memory() -> int:
    """Half of the machine's, in bytes."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    except (AttributeError, ValueError):  # Windows has no sysconf.
        return 4 << 30


def seconds(stages: Stages, shape: Shape, batch: int) -> float:
    """The time for a batch to pass through a chain, layer by layer."""
    total = 0.0
    for stage, before in chain(stages).walk(shape):
        moved = stage.workspace(before) + math.prod(stage.output_shape(before))
        total += CALL * (1 + 2 * len(stage.weights) if isinstance(stage, Block) else 1)
        total += batch * (stage.multiply_adds(before) * MULTIPLY_ADD + moved * MOVE)
        total += sum(array.size for array in stage.arrays()) * FETCH
    return total


def matrix_seconds(outputs: int, inputs: int, batch: int) -> float:
    """The time to multiply a batch by a dense matrix."""
    return CALL + outputs * inputs * (FETCH + batch * MULTIPLY_ADD) + batch * inputs * MOVE


def form_seconds(layout: Layout, batch: int) -> float:
    """The time to evaluate a banded quadratic form on a batch."""
    across, down, _, window = layout.blocks
    weights = math.prod(layout.blocks)
    packed = across * down * (window + BLAS_CALL / batch)  # BLAS copies each window.
    copied = across * layout.grid[0] * layout.grid[1] * layout.window[1]
    moved = packed + copied + 4 * math.prod(layout.grid)
    return 4 * CALL + weights * (FETCH + batch * MULTIPLY_ADD) + batch * moved * MOVE
