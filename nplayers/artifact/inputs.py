"""From a caller's array to the floats that a program computes on, and what is refused of it."""

import numpy as np

from nplayers.autograd.backend import Array
from nplayers.runtime.graph import Graph
from nplayers.runtime.joins import Multiply, Where
from nplayers.runtime.pointwise import Elementwise
from nplayers.runtime.primitive import Primitive, host_float64

from .info import ModelInfo

# Inputs this many times larger than any in training are taken for another unit. A lower factor
# would refuse outliers, and a higher one miss a factor of 100 between units.
_OTHER_UNIT = 16
# The samples of a batch that are looked at. A batch has one unit, so more would only cost time.
_INSPECTED = 16


def check_scale(batch: Array, info: ModelInfo) -> None:
    """Refuse a host batch that is plainly in other units than the model takes."""
    if not isinstance(batch, np.ndarray) or not batch.size or batch.dtype.kind not in "iuf":
        return
    if (known := info.range) is not None:
        if (problem := _mismatch(batch[:_INSPECTED], info, *known)) is not None:
            raise ValueError(
                f"{problem}, and the model was trained on {known[0]:.4g} to {known[1]:.4g}: give "
                "floats on that scale. Only images and uint8 are divided by 255"
            )
    elif info.guessed_scale and batch.dtype == np.uint8:
        raise ValueError(
            "the ONNX file does not say what scale its pixels have: convert it with nplayers fold "
            "--pixels BLACK WHITE, or give floats that are scaled as the file expects"
        )


def fills_gaps(graph: Graph, batch: Array) -> bool:
    """Whether a network replaces each NaN in a host batch on purpose, by a `where`.

    A rectifier, a sign or a maximum may lose a NaN too, and give a finite answer that is wrong.
    """
    if np.isinf(batch).any():
        return False
    values = {0: batch.astype(np.float64)}
    with np.errstate(all="ignore"):
        for made, (primitive, inputs) in enumerate(graph.nodes, 1):
            read = [values[value] for value in inputs]
            if not _keeps_gaps(primitive) and any(np.isnan(each).any() for each in read):
                return False
            values[made] = primitive.map_arrays(host_float64).run(*read)
    return bool(np.isfinite(values[len(graph.nodes)]).all())


def _keeps_gaps(primitive: Primitive) -> bool:
    """Whether a NaN comes out of this as NaN, or else is replaced on purpose."""
    return primitive.linear or isinstance(primitive, Where | Multiply | Elementwise)


def _mismatch(head: Array, info: ModelInfo, low: float, high: float) -> str | None:
    # argmax starts up faster than max, which counts where a whole call takes microseconds.
    peak, seen = max(head.item(head.argmax()), -head.item(head.argmin())), max(-low, high)
    if head.dtype == np.uint8:
        if low < -0.25 or high > 2:
            return "images and uint8 become 0 to 1"
        if peak == 1 and high >= 1 and info.dtype is not None and not info.takes_pixels:
            return "zeros and ones in uint8 become 0 and 1/255"
    elif peak > seen > 0:
        if info.takes_pixels and (peak > _OTHER_UNIT or _are_whole(head)):
            return f"the inputs reach {peak:g}"
        if peak > _OTHER_UNIT * seen and _mostly_exceed(head, seen):
            return f"the inputs are far too large, up to {peak:g}"
    elif peak <= 1 and head.ndim == 4 and low >= 0 and 127 < high <= 255 and not _are_whole(head):
        return "the inputs go no higher than 1"
    return None


def _are_whole(values: Array) -> bool:
    return bool((values % 1 == 0).all())


def _mostly_exceed(batch: Array, seen: float) -> bool:
    """Whether large values are the rule, and not one sample's or one reading's outlier."""
    sizes = np.abs(batch.reshape(len(batch), -1), dtype=np.float64)
    if len(batch) > 1:
        return bool((sizes.max(axis=1) > _OTHER_UNIT * seen).mean() > 0.5)
    return bool((sizes[sizes > 0] > seen).mean() > 0.5)
