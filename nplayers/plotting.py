"""The one style of every plot that nplayers saves."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nplayers.extras import require
from nplayers.files import PLOT_MARK, printable, writing

# Okabe and Ito's palette, which stays distinct under color blindness.
_COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_STYLE = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "grid.color": "#E5E5E5",
    "legend.frameon": False,
    "lines.markersize": 4,
}
# Pillow's options that sign the formats which Matplotlib does not, so that a plot can be redrawn.
_SIGNED: dict[str, dict[str, str | bytes]] = {
    **{form: {"software": PLOT_MARK} for form in ("tif", "tiff")},
    **{form: {"xmp": PLOT_MARK.encode()} for form in ("webp", "avif")},
    "gif": {"comment": PLOT_MARK},
}


@contextmanager
def figure(path: str | os.PathLike[str], **options: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a matplotlib figure and its axes, then save the figure to `path` atomically.

    `options` are those of `pyplot.subplots`, such as `ncols`, `sharex` and `figsize`. The suffix
    of `path` picks the format. No window opens, and pyplot's state is left alone.
    """
    matplotlib = require("matplotlib", "plot")
    canvas = require("matplotlib.figure", "plot").Figure
    colors = {"axes.prop_cycle": matplotlib.cycler(color=_COLORS)}
    with matplotlib.rc_context(_STYLE | colors):
        fig = canvas(figsize=options.pop("figsize", (7, 4.2)), layout="constrained")
        yield fig, fig.subplots(**options)
        form = Path(path).suffix[1:].lower() or "png"
        signed = {"pil_kwargs": dict(_SIGNED[form])} if form in _SIGNED else {}
        with writing(path, "plot") as temporary:
            fig.savefig(temporary, format=form, dpi=130, **signed)


def label(name: str, longest: int = 200) -> str:
    """`name` as text for a plot: no formula, and escapes for what the fonts cannot draw."""
    fonts = require("matplotlib.font_manager", "plot")
    families = fonts.FontProperties().get_family()
    faces = [
        fonts.get_font(fonts.findfont(fonts.FontProperties(family=[each]))) for each in families
    ]
    text = printable(name)
    text = text if len(text) <= longest else text[: longest - 1] + "…"
    drawn = (c if any(f.get_char_index(ord(c)) for f in faces) else ascii(c)[1:-1] for c in text)
    # A legend leaves out a label that starts with an underscore.
    return " " * text.startswith("_") + "".join(drawn).replace("$", r"\$")


@contextmanager
def optional_plots() -> Iterator[None]:
    """Without matplotlib, warn instead of failing: the figures are already in the JSON."""
    try:
        yield
    except ModuleNotFoundError as error:
        warnings.warn(f"no plots were drawn, as {error}", stacklevel=3)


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
