"""Constants and BatchNorm merged into the weights before them."""

from collections.abc import Callable

import numpy as np

from nplayers.autograd.backend import Shape
from nplayers.runtime import Primitive, Reshape, ScaleShift, chains
from nplayers.runtime.primitive import Stages


def merge(stages: Stages, shape: Shape) -> list[Primitive]:
    """The same function in fewer stages, also inside residuals and blocks."""
    merged: list[tuple[Primitive, Shape]] = []
    for stage, before in chains.placed(stages, shape):
        if isinstance(stage, Reshape) and stage.shape == before:
            continue
        if merged and isinstance(stage, ScaleShift):
            last, its_input = merged[-1]
            bias = np.zeros_like(stage.scale) if stage.bias is None else stage.bias
            if (both := last.scaled(stage.scale, bias, its_input)) is not None:
                merged[-1] = both, its_input
                continue
        merged.append((rewrite_inner(stage, before, merge), before))
    return [stage for stage, _ in merged]


def rewrite_inner(
    stage: Primitive, shape: Shape, rewrite: Callable[[Stages, Shape], Stages]
) -> Primitive:
    """`stage` with `rewrite(chain, its input's shape)` in place of each chain inside it."""

    def change(chain: Stages) -> Stages:
        nonlocal shape
        before, shape = shape, chains.shapes(chain, shape)[-1]
        return rewrite(chain, before)

    return stage.map_inner(change)
