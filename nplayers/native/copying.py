"""The `copy_plan` of copying.h."""

from collections.abc import Sequence
from typing import Any

from .geometry import Size, struct

MOST_AXES = 8

CopyPlan = struct("copy_plan", rank=Size, axes=(Size * 3) * MOST_AXES)


def copy_axes(
    shape: Sequence[int], source: Sequence[int], target: Sequence[int]
) -> list[tuple[int, int, int]]:
    """The size and both steps of as few axes as do the copy, in the order that suits the cache."""
    axes: list[tuple[int, int, int]] = []
    for count, read, write in sorted(zip(shape, source, target, strict=True), key=lambda a: a[2]):
        if axes and (read, write) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = (axes[-1][0] * count, *axes[-1][1:])
        elif count > 1:
            axes.append((count, read, write))
    if len(axes) > 2 and axes[0][1] != 1:  # A sheet is read along its rows.
        axes.insert(1, axes.pop(min(range(1, len(axes)), key=lambda i: abs(axes[i][1]))))
    return [*axes, (1, 1, 1), (1, 0, 0)][: max(len(axes), 2)]


def copy_plan(axes: Sequence[tuple[int, int, int]]) -> Any:
    """The struct of at most MOST_AXES `copy_axes`."""
    return CopyPlan(len(axes), tuple(axes))
