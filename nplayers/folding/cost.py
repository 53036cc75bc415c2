"""What a fold is tuned for, and what a stage costs where it runs: the estimates behind `auto`.

Only ratios decide anything. The constants of NumPy and C were fitted on AVX2 cores. Those of a GPU
are counts of launches with a mid-range card's nominal rates, and were not measured on one.
"""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from nplayers.autograd.backend import Shape
from nplayers.kernels.banded import Layout
from nplayers.native.geometry import PANEL, round_up
from nplayers.runtime import Block, Convolution, Dense, Primitive, Reshape
from nplayers.runtime.graph import chain
from nplayers.runtime.primitive import Stages

# Seconds in NumPy.
CALL = 30e-6  # Python's time for one kernel.
MULTIPLY_ADD = 1 / 55e9  # In a large matrix product.
MOVE = 0.25e-9  # To read or write one number of a batch.
BLAS_CALL = 400  # One product of a stack costs as much as packing this many numbers.
FETCH = 0.2e-9  # To read one weight from memory, once for the whole batch.
_BATCH_LAST = 0.6  # The fraction of a block's time that is left where it runs that way.

# Seconds in C, where a group of samples shares one reading of the weights.
_C_MULTIPLY_ADD, _C_MOVE, _C_FETCH, _C_GROUP = 1 / 45e9, 0.15e-9, 0.05e-9, 4
_C_WINOGRAD = 0.45  # The fraction of a wide 3×3 convolution's time that is left.
# In multiply-adds: to start a row of Q's block, to finish a window, and to copy a run of a strip.
_C_ROW, _C_WINDOW, _C_RUN = 20, 250, 90

# Seconds on a GPU, and the launches of a block, a ReSPro, another layer and a collapsed block's Q.
_LAUNCH, _GPU_MULTIPLY_ADD, _GPU_MOVE = 10e-6, 1 / 5e12, 4 / 500e9
_BLOCK_LAUNCHES, _RESPRO_LAUNCHES, _LAYER_LAUNCHES, _FORM_LAUNCHES = 6, 5, 2, 17

# A microcontroller has about this many times as much flash as RAM.
_FLASH_PER_RAM = 4


class Target(NamedTuple):
    """What a fold is for."""

    dtype: Any
    device: str
    batch_size: int
    tolerance: float
    max_memory: int


class Machine(NamedTuple):
    """Where a program runs, and what a batch costs there, in a unit of its own.

    Attributes:
        name: One of `artifact.program.TARGETS`.
        layers: The cost of (stages, shape, batch), layer by layer.
        matrix: That of a dense matrix of (outputs, inputs, batch).
        form: That of a banded quadratic form of (layout, stored numbers, batch).
        shares_blocks: Whether Q's tiles should share their blocks wherever the tolerance allows.
    """

    name: str
    layers: Callable[[Stages, Shape, int], float]
    matrix: Callable[[int, int, int], float]
    form: Callable[[Layout, int, int], float]
    shares_blocks: bool = False


def default_memory() -> int:
    """Half of the machine's, in bytes."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    except (AttributeError, ValueError):  # Windows has no sysconf.
        return 4 << 30


def seconds(stages: Stages, shape: Shape, batch: int) -> float:
    """The time for a batch to pass through a chain in NumPy, layer by layer."""
    total = 0.0
    for stage, before in chain(stages).walk(shape):
        moved = stage.workspace(before) + math.prod(stage.output_shape(before))
        total += CALL * (1 + 2 * len(stage.weights) if isinstance(stage, Block) else 1)
        total += batch * (stage.multiply_adds(before) * MULTIPLY_ADD + moved * MOVE)
        total += _weights(stage) * FETCH
    return total


def _layer_seconds(stages: Stages, shape: Shape, batch: int) -> float:
    total = 0.0
    for stage, before in chain(stages).placed_inner(shape):
        is_quick = isinstance(stage, Block) and stage.runs_batch_last(before, batch)
        total += seconds([stage], before, batch) * (_BATCH_LAST if is_quick else 1)
    return total


def _matrix_seconds(outputs: int, inputs: int, batch: int) -> float:
    return CALL + outputs * inputs * (FETCH + batch * MULTIPLY_ADD) + batch * inputs * MOVE


def _form_seconds(layout: Layout, stored: int, batch: int) -> float:
    across, down, _, window = layout.blocks
    packed = across * down * (window + BLAS_CALL / batch) / 2  # BLAS's copy stays in the cache.
    moved = packed + _strips(layout) + 4 * math.prod(layout.grid)
    return (
        4 * CALL + math.prod(layout.blocks) * (FETCH + batch * MULTIPLY_ADD) + batch * moved * MOVE
    )


def _c_layers(stages: Stages, shape: Shape, batch: int) -> float:
    total = 0.0
    for stage, before in chain(stages).walk(shape):
        is_wide = isinstance(stage, Convolution) and min(stage.weight.shape[:2]) >= PANEL
        is_tiled = isinstance(stage, Convolution) and stage.weight.shape[2:] == (3, 3)
        rate = _C_MULTIPLY_ADD * (_C_WINOGRAD if is_wide and is_tiled else 1)
        moved = 0 if isinstance(stage, Reshape) else math.prod(stage.output_shape(before))
        total += stage.multiply_adds(before) * rate + moved * _C_MOVE
        total += (
            _weights(stage) * _C_FETCH / (min(batch, _C_GROUP) if isinstance(stage, Dense) else 1)
        )
    return total


def _c_matrix(outputs: int, inputs: int, batch: int) -> float:
    return outputs * inputs * (_C_MULTIPLY_ADD + _C_FETCH / min(batch, _C_GROUP))


def _c_form(layout: Layout, stored: int, batch: int) -> float:
    across, down, rows, _ = layout.blocks
    # A row skips the zeros before and after its own band, but not those beside it.
    height = layout.band[0] + 1 if down > 1 else (layout.window[0] + 1) / 2
    length = height * layout.grid[1] * layout.window[1] + PANEL / 2
    work = across * down * (round_up(rows, 3) * (length + _C_ROW) + _C_WINDOW)
    work += _strips(layout) / layout.window[1] * _C_RUN
    moved = _strips(layout) + 3 * math.prod(layout.grid)
    return work * _C_MULTIPLY_ADD + moved * _C_MOVE + stored * _C_FETCH / min(batch, _C_GROUP)


def _gpu_layers(stages: Stages, shape: Shape, batch: int) -> float:
    total = 0.0
    for stage, before in chain(stages).walk(shape):
        launches = _LAYER_LAUNCHES if stage.arrays() else 1
        if isinstance(stage, Block):
            launches = _BLOCK_LAUNCHES + _RESPRO_LAUNCHES * len(stage.weights)
        moved = batch * (2 * stage.workspace(before) + math.prod(stage.output_shape(before)))
        total += _on_gpu(launches, batch * stage.multiply_adds(before), moved + _weights(stage))
    return total


def _gpu_matrix(outputs: int, inputs: int, batch: int) -> float:
    return _on_gpu(_LAYER_LAUNCHES, batch * outputs * inputs, (outputs + batch) * inputs)


def _gpu_form(layout: Layout, stored: int, batch: int) -> float:
    across, down, _, window = layout.blocks
    moved = 2 * batch * (across * down * window + _strips(layout)) + math.prod(layout.blocks)
    return _on_gpu(_FORM_LAUNCHES, batch * math.prod(layout.blocks), moved)


def _on_gpu(launches: int, multiply_adds: int, moved: int) -> float:
    return launches * _LAUNCH + multiply_adds * _GPU_MULTIPLY_ADD + moved * _GPU_MOVE


def _device_layers(stages: Stages, shape: Shape, batch: int) -> float:
    """Numbers in flash, and in RAM besides the input, where they count for more."""
    places = list(chain(stages).walk(shape))
    sizes = (
        math.prod(before) + math.prod(stage.output_shape(before))
        for stage, before in places
        if not isinstance(stage, Reshape | Block)
    )
    live = max(sizes, default=0) - math.prod(shape)
    return sum(_weights(stage) for stage, _ in places) + _FLASH_PER_RAM * max(live, 0)


def _device_form(layout: Layout, stored: int, batch: int) -> float:
    return stored + _FLASH_PER_RAM * _strips(layout) / layout.blocks[0]


def _strips(layout: Layout) -> int:
    """The numbers in all the strips, one for each column of tiles, that hold the windows."""
    return layout.blocks[0] * layout.grid[0] * layout.grid[1] * layout.window[1]


def _weights(stage: Primitive) -> int:
    return sum(array.size for array in stage.arrays())


NUMPY = Machine("numpy", _layer_seconds, _matrix_seconds, _form_seconds)
GPU = Machine("gpu", _gpu_layers, _gpu_matrix, _gpu_form)
C = Machine("c", _c_layers, _c_matrix, _c_form, shares_blocks=True)
MICROCONTROLLER = Machine(
    "microcontroller", _device_layers, lambda rows, columns, _: rows * columns, _device_form, True
)
MACHINES = NUMPY, GPU, C, MICROCONTROLLER
