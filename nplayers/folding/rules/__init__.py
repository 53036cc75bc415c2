"""The rewrites that every strategy applies, by name. Each keeps the function exactly.

`channels` is no row here: it takes a tolerance, and judges its result on the whole graph.
"""

from ..rewriting import Rule
from . import constants, convolutions, moves

RULES: dict[str, Rule] = {
    "no-ops dropped": moves.drop_no_op,
    "constants joined": constants.join_constants,
    "constants by channel": constants.by_channel,
    "constants into weights": constants.into_earlier_weights,
    "constants into later weights": constants.into_later_weights,
    "transposes cancelled": moves.join_transposes,
    "transposes moved on": moves.delay_transpose,
    "transposes into weights": moves.transpose_into_dense,
    "reshapes joined": moves.join_reshapes,
    "padding into windows": moves.into_window,
    "branches into one convolution": convolutions.merge_branches,
    "stacks into one convolution": convolutions.merge_stack,
}

__all__ = ["RULES"]
