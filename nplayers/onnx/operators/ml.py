"""The operators of `ai.onnx.ml` with which scikit-learn's pipelines prepare a network's input."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd import Tensor
from nplayers.autograd.backend import Array
from nplayers.layers.shaping import where

from ..builder import Builder, Computed
from .elementwise import comparison
from .reductions import lp_norm
from .shaping import take


def scaler(
    b: Builder, x: Computed, /, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)
) -> Computed:
    """(x − offset) · scale, with one number for each feature or one for all."""
    centered = b.broadcast(operator.sub, x, np.array(offset, np.float32))
    return b.broadcast(operator.mul, centered, np.array(scale, np.float32))


def imputer(
    b: Builder,
    x: Computed,
    /,
    *,
    imputed_value_floats: Sequence[float],
    replaced_value_float: float = 0.0,
) -> Computed:
    """x, with a value for each feature in place of the one that marks a gap."""
    values, gap = np.array(imputed_value_floats, np.float32), np.array(replaced_value_float)
    return b.broadcast(_filled, x, gap, values)


def normalizer(b: Builder, x: Computed, /, *, norm: str = "MAX") -> Computed:
    """Each row over its norm."""
    if norm not in ("L1", "L2"):
        raise ValueError(f"ONNX's runtimes disagree on its norm {norm!r}; L1 and L2 are supported")
    return lp_norm(b, x, p=int(norm[1]))


def binarizer(b: Builder, x: Computed, /, *, threshold: float = 0.0) -> Any:
    """1 above the threshold, and 0 elsewhere."""
    return comparison(operator.gt)(b, x, np.array(threshold))


def feature_extractor(b: Builder, x: Computed, indices: Array, /) -> Computed:
    """Some columns. Those of a single row, which has no batch axis, come with one."""
    places = range(x.shape[-1])
    y = take(b, x, x.ndim - 1, [places[index] for index in indices.ravel()])
    return y.reshape((1, *y.shape)) if y.ndim == 1 else y


def _filled(x: Tensor, gap: float, values: Any) -> Tensor:
    return where(x == x, x, values) if math.isnan(gap) else where(x == gap, values, x)
