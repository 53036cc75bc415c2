"""Which stages of a program collapse."""

import itertools
import math

from nplayers.autograd.backend import Shape
from nplayers.runtime import Block, Dense, Primitive, Reshape, chains
from nplayers.runtime.primitive import Stages

from . import cost
from .collapse import Collapse
from .conditioning import removes_offset
from .merging import rewrite_inner
from .probing import Target, dense_matrix, offset

# `auto` does not spend longer than this on one block; `collapse` does.
PATIENCE_SECONDS = 600


def collapse_stages(stages: Stages, shape: Shape, target: Target, forced: bool) -> list[Primitive]:
    """Collapse each block if `forced` or if it pays, and each linear run if it pays."""
    done: list[Primitive] = []
    shapes, place = chains.shapes(stages, shape), 0
    while place < len(stages):
        stage, before = stages[place], shapes[place]
        if stage.linear:
            run = [] if removes_offset(stage) else _narrowing(stages[place:], before)
            taken = run or [stage]
            done += _multiply_out(taken, before, target)
        elif isinstance(stage, Block):
            head = _narrowing(stages[place + 1 :], shapes[place + 1])
            plan = Collapse(stage, head, before, target)
            if _collapses(plan, forced) and _collapses(plan := plan.accurate(), forced):
                taken = [stage, *head]
                done.append(plan.build())
            else:
                taken = [stage]
                done.append(stage)
        else:
            taken = [stage]
            done.append(
                rewrite_inner(stage, before, lambda s, at: collapse_stages(s, at, target, forced))
            )
        place += len(taken)
    return done


def _narrowing(stages: Stages, shape: Shape) -> Stages:
    """The leading linear stages, up to the last point at which a sample is smallest."""
    run = list(itertools.takewhile(lambda stage: stage.linear, stages))
    sizes = [math.prod(each) for each in chains.shapes(run, shape)]
    return run[: len(run) - sizes[::-1].index(min(sizes))]


def _collapses(plan: Collapse, forced: bool) -> bool:
    if not forced:
        return plan.pays() and plan.build_seconds() < PATIENCE_SECONDS
    if (needed := plan.memory()) > plan.target.max_memory:
        raise ValueError(
            f"collapsing the block on {plan.shape} would need at least {_size(needed)}, and "
            f'max_memory is {_size(plan.target.max_memory)}: raise it, or use strategy "auto"'
        )
    return True


def _multiply_out(run: Stages, shape: Shape, target: Target) -> Stages:
    """A linear run as one dense layer, if that is less arithmetic and quicker."""
    after, batch = chains.shapes(run, shape)[-1], target.batch_size
    inputs, outputs = math.prod(shape), math.prod(after)
    if (
        inputs * outputs >= chains.multiply_adds(run, shape)
        or inputs * outputs * (8 + 2 * target.dtype.itemsize) > target.max_memory
        or cost.matrix_seconds(outputs, inputs, batch) >= cost.seconds(run, shape, batch)
    ):
        return run
    dense = Dense(dense_matrix(run, shape, target.device), offset(run, shape))
    return [Reshape((inputs,)), dense, Reshape(after)]


def _size(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count} bytes"
