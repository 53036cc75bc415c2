"""A model's layers as a table."""

import math

from nplayers.autograd.backend import Shape
from nplayers.reports import plain_table
from nplayers.runtime import chains

from .containers import spliced
from .module import Module, describe, lower


def summary(model: Module, shape: Shape) -> str:
    """Each layer's output shape, parameters and multiply-adds for one sample, and the totals."""
    rows = [("layer", "output", "parameters", "multiply-adds"), ("input", str(shape), "", "")]
    cost = chains.multiply_adds(lower(model, shape), shape)
    for layer in spliced([model], blocks_too=True):
        stages = lower(layer, shape)
        own = chains.multiply_adds(stages, shape)
        shape = chains.shapes(stages, shape)[-1]
        rows.append((describe(layer), str(shape), f"{_count(layer):,}", f"{own:,}"))
    return plain_table([*rows, ("total", "", f"{_count(model):,}", f"{cost:,}")])


def _count(module: Module) -> int:
    return sum(math.prod(parameter.shape) for parameter in module.parameters())
