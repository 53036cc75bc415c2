"""Powers of two that keep a deep block's numerator within float32's range."""

import numpy as np

from nplayers.autograd.backend import Shape
from nplayers.layers.respro import RANGE_DEPTH
from nplayers.runtime import Block, Primitive, ScaleShift, SplitBlock, chains
from nplayers.runtime.primitive import Stages

from ..rewriting import rewrite_inner
from .probing import offset

# The powers of two by which a numerator may drift. float32 has 127 each way; inputs need the rest.
_MOST_DRIFT = 32


def keep_in_range(stages: Stages, shape: Shape) -> list[Primitive]:
    """The same function, with factors in each deep block that undo its numerator's drift."""
    done: list[Primitive] = []
    for stage, before in chains.placed(stages, shape):
        if isinstance(stage, Block) and len(stage.weights) > RANGE_DEPTH:
            done.append(_steadied(stage, before))
        elif isinstance(stage, SplitBlock):  # Its rest expects the front's z as it is.
            done.append(stage)
        else:
            done.append(rewrite_inner(stage, before, keep_in_range))
    return done


def _steadied(block: Block, shape: Shape) -> Block:
    placed = enumerate(zip(block.segments, block.boundaries(shape), strict=False))
    # A factor does not pass through a bias, so none goes before the last one.
    first = max((term for term, each in placed if offset(*each) is not None), default=0)
    segments, weights = list(block.segments), list(block.weights)
    z, unit = np.random.default_rng(0).standard_normal((1, *shape)), 1.0
    for term, segment in enumerate(block.segments[:-1]):
        z = chains.run(segment, z)
        drift = int(np.frexp(np.abs(z).max())[1])
        if term >= first and abs(drift) > _MOST_DRIFT:
            segments[term] = (*segment, ScaleShift(np.array([2.0**-drift])))
            z, unit = z * 2.0**-drift, unit * 2.0**drift
        weights[term] = weights[term] * unit * unit
    return Block(segments, weights, block.scale * unit)
