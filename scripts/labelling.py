"""Names beside the points of a scatter plot."""

from collections.abc import Sequence
from typing import Any

from nplayers.extras import require


def name_points(axes: Any, points: Sequence[tuple[str, float, float]], size: float) -> None:
    """Write each (name, x, y)'s name on the side of its point where it covers the least."""
    box = require("matplotlib.transforms", "plot").Bbox.from_bounds
    axes.figure.draw_without_rendering()
    dots = axes.transData.transform([place for _, *place in points])
    taken = [box(x - 4, y - 4, 8, 8) for x, y in dots]
    for (name, *place), (x, y) in zip(points, dots, strict=True):
        text = axes.text(*place, name, size=size, va="bottom")
        width, height = text.get_window_extent().size
        places = [
            box(x + across, y + up, width, height)
            for across in (-width / 2, 7, -7 - width)
            for up in (5, -5 - height, -height / 2)
        ]
        taken.append(min(places, key=lambda place: place.count_overlaps(taken)))
        text.set_position(axes.transData.inverted().transform(taken[-1].p0))
