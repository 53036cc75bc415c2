"""A model's layers as a table."""

from collections.abc import Iterable
from typing import NamedTuple

from nplayers.autograd.backend import Shape
from nplayers.reports import plain_table
from nplayers.runtime import chains
from nplayers.runtime.primitive import Stages


class Row(NamedTuple):
    """A layer, or the whole model, on samples of `shape`."""

    name: str
    parameters: int
    stages: Stages
    shape: Shape


def table(layers: Iterable[Row], whole: Row) -> str:
    """Each layer's output shape, parameters and multiply-adds for one sample, and the totals."""
    rows = [("layer", "output", "parameters", "multiply-adds"), ("input", str(whole.shape), "", "")]
    for row in (*layers, whole):
        output = "" if row is whole else str(chains.shapes(row.stages, row.shape)[-1])
        cost = chains.multiply_adds(row.stages, row.shape)
        rows.append((row.name, output, f"{row.parameters:,}", f"{cost:,}"))
    return plain_table(rows)
