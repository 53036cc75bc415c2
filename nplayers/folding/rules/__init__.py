"""The rewrites that every strategy applies, by name. Each keeps the function exactly.

`channels` and `integers` are no rows here: each is a pass of its own, which runs after these.
"""

from ..rewriting import Rule
from . import constants, convolutions, moves, slices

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
    "slices joined": slices.join_slices,
    "slices moved before reshapes": slices.slice_before_reshape,
    "slices moved before joins": slices.slice_before_concat,
    "final state only": slices.final_state_only,
    "padding into windows": moves.into_window,
    "branches into one convolution": convolutions.merge_branches,
    "stacks into one convolution": convolutions.merge_stack,
}

INT8_RULES = {
    name: rule for name, rule in RULES.items() if rule.__module__ != convolutions.__name__
}
"""For a quantized model: the weights of merged layers would no longer be int8."""

__all__ = ["INT8_RULES", "RULES"]
