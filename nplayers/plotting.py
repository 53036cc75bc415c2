"""The one style of every plot that nplayers saves."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nplayers.extras import require
from nplayers.files import writing

# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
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


@contextmanager
def figure(path: str | os.PathLike[str], **options: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a matplotlib figure and its axes, then save the figure to `path` atomically.

    `options` are those of `pyplot.subplots`, such as `ncols`, `sharex` and `figsize`. The suffix
    of `path` picks the format. No window opens, and pyplot's state is left alone.
    """
    matplotlib = require("matplotlib", "plot")
    canvas = require("matplotlib.figure", "plot").Figure
    colours = {"axes.prop_cycle": matplotlib.cycler(color=_COLOURS)}
    with matplotlib.rc_context(_STYLE | colours):
        fig = canvas(figsize=options.pop("figsize", (7, 4.2)), layout="constrained")
        yield fig, fig.subplots(**options)
        with writing(path, "png") as temporary:
            fig.savefig(temporary, format=Path(path).suffix[1:] or "png", dpi=130)


@contextmanager
def optional_plots() -> Iterator[None]:
    """Without matplotlib, warn instead of failing: the figures are already in the JSON."""
    try:
        yield
    except ModuleNotFoundError as error:
        warnings.warn(f"no plots were drawn, as {error}", stacklevel=3)
