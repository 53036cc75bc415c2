"""Pieces that size themselves to their input."""

import itertools
import math
from collections.abc import Callable, Sequence

from nplayers.autograd.backend import Shape
from nplayers.layers import Flatten, Linear, Module, ReLU, Sequential


def classifier(
    features: Sequence[Module],
    shape: Shape,
    widths: Sequence[int],
    dense: type[Linear] = Linear,
    activation: Callable[[], list[Module]] = lambda: [ReLU()],
) -> list[Module]:
    """`features`, then Flatten and dense layers of `widths`, with activations between them."""
    inputs = math.prod(Sequential(*features).output_shape(shape))
    head: list[Module] = []
    for before, after in itertools.pairwise([inputs, *widths]):
        head += [*(activation() if head else []), dense(before, after)]
    return [*features, Flatten(), *head]
