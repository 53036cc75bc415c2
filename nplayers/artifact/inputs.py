"""The inputs that a model refuses: those in another unit, and NaN that it does not fill in."""

import numpy as np

from nplayers.autograd.backend import Array, to_host
from nplayers.runtime.activations import Elementwise
from nplayers.runtime.graph import Graph
from nplayers.runtime.joins import Multiply, Where
from nplayers.runtime.primitive import Primitive, host_float64
from nplayers.runtime.quantized import is_quantized

from .info import ModelInfo

# Inputs this many times larger than any in training are taken for another unit. A lower factor
# would refuse outliers, and a higher one miss a factor of 100 between units.
_OTHER_UNIT = 16
# The samples of a batch that are looked at. A batch has one unit, so more would only cost time.
_INSPECTED = 16
# Added noise takes a few pixels past 0 and 1. Normalized images have many further out than this.
_NOISE, _OUTSIDE_FRACTION = 0.4, 0.1
# A row of this many numbers up to 255 is taken for a flattened image.
_FLAT_IMAGE = 64


def check_scale(batch: Array, info: ModelInfo) -> None:
    """Refuse a host batch that is plainly in other units than the model takes."""
    if (known := info.range) is None and batch.itemsize > 1:
        return
    if not isinstance(batch, np.ndarray) or not batch.size or batch.dtype.kind not in "iuf":
        return
    if known is not None:
        some = batch if len(batch) <= _INSPECTED else batch[:: len(batch) // _INSPECTED]
        if (problem := _mismatch(some, info, *known)) is not None:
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
    is_float = not is_quantized(graph, batch.shape[1:])
    graph = graph.map_arrays(host_float64 if is_float else to_host)
    values = {0: batch.astype(np.float64 if is_float else np.float32)}
    with np.errstate(all="ignore"):
        for made, (primitive, inputs) in enumerate(graph.nodes, 1):
            read = [values[value] for value in inputs]
            if not _keeps_gaps(primitive) and any(np.isnan(each).any() for each in read):
                return False
            values[made] = primitive.run(*read)
    return bool(np.isfinite(values[len(graph.nodes)]).all())


def _keeps_gaps(primitive: Primitive) -> bool:
    """Whether a NaN comes out of this as NaN, or else is replaced on purpose."""
    return primitive.linear or isinstance(primitive, Where | Multiply | Elementwise)


def _mismatch(some: Array, info: ModelInfo, low: float, high: float) -> str | None:
    # argmax starts up faster than max, which counts where a whole call takes microseconds.
    least, most = some.item(some.argmin()), some.item(some.argmax())
    peak, seen = max(most, -least), max(-low, high)
    if some.dtype == np.uint8:
        if low < -0.25 or high > 2:
            return "images and uint8 become 0 to 1"
        if peak == 1 and high >= 1 and info.dtype is not None and not info.takes_pixels:
            return "zeros and ones in uint8 become 0 and 1/255"
    elif (most > high or least < -_NOISE) and info.takes_pixels:
        outside = (some < -_NOISE) | (some > high + _NOISE)
        is_normalized = info.low is not None and outside.mean() > _OUTSIDE_FRACTION
        if peak > _OTHER_UNIT or _are_whole(some) or is_normalized:
            return f"the inputs reach {max(least, most, key=abs):g}"
    elif peak > _OTHER_UNIT * seen > 0:
        if _mostly_exceed(some, seen):
            return f"the inputs are far too large, up to {peak:g}"
    elif peak <= 1 and low >= 0 and 127 < high <= 255 and not info.columns:
        are_images = some.ndim == 4 or some[0].size >= _FLAT_IMAGE
        if are_images and not _are_whole(some):
            return "the inputs go no higher than 1"
    return None


def _are_whole(values: Array) -> bool:
    return bool((values % 1 == 0).all())


def _mostly_exceed(batch: Array, seen: float) -> bool:
    """Whether large values are the rule, and not one sample's or one reading's outlier."""
    sizes = np.abs(batch.reshape(len(batch), -1), dtype=np.float64)
    if len(batch) > 1:
        return bool((sizes.max(axis=1) > _OTHER_UNIT * seen).mean() > 0.5)
    return bool((sizes > seen).sum() > max(1, np.count_nonzero(sizes) / 2))
