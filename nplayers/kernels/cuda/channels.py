"""BatchNorm, PReLU and scale-and-shift: a launch for each pass, and one to add up partial sums."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array

from .. import batch_norm, channels
from ..buffers import constant, empty
from ..channels import Activation, Limits
from ..layout import contiguous
from .checking import replaces
from .launching import MOST_SUMMERS, launch, structure

_LEAST_ELEMENTS_A_THREAD = 8


class _Channels(channels.Channels):
    """An array in its own memory order, shared out among threads as channels.cu describes."""

    def __init__(self, x: Array, count: int) -> None:
        super().__init__(x, count)
        period = count * self.inner
        most = min(MOST_SUMMERS, x.size // _LEAST_ELEMENTS_A_THREAD)
        self.threads = period * max(most // period, 1)

    def launch(self, name: str, *arguments: Any) -> None:
        layout = structure("4i", self.x.size, self.count, self.inner, self.threads)
        launch(name, self.threads, self.x, layout, self.x, *arguments)

    def launch_sums(self, name: str, sums: int, *arguments: Any) -> Array:
        """Run a kernel that leaves partial sums, and add them up to float64 (sums, count)."""
        parts = self.xp.empty((sums, self.count, self.threads // self.count), np.float64)
        self.launch(name, *arguments, parts)
        return parts.sum(axis=2)

    def real(self, values: Array) -> Array:
        """`values`, contiguous and of the array's type."""
        return contiguous(values.astype(self.x.dtype, copy=False))

    def activation(self, given: Activation) -> tuple[Array, Array | None]:
        """The kernels' `Activation`, and its slopes."""
        if given is None or isinstance(given, Limits):
            return structure("2d2i", *(given or (-math.inf, math.inf)), bool(given), 0), None
        return structure("2d2i", 0, 0, False, given.size), self.real(given)


def _scaled(x: Array, scale: Array, shift: Array, activation: Activation = None) -> Array:
    slopes = 1 if activation is None or isinstance(activation, Limits) else activation.size
    view = _Channels(x, max(scale.size, shift.size, slopes))
    numbers = view.real(scale), scale.size, view.real(shift), shift.size
    out = empty(view.x.shape, x)
    view.launch("scale_shift", *numbers, *view.activation(activation), out)
    return view.layout.restore(out)


replaces(channels.scale_shift)(_scaled)


@replaces(channels.prelu)
def _prelu(x: Array, slope: Array) -> Array:
    return _scaled(x, constant(1, 1, x), constant(0, 1, x), slope)


@replaces(channels.prelu_gradients)
def _prelu_gradients(x: Array, g: Array, slope: Array) -> list[Array]:
    view = _Channels(x, slope.size)
    g, out = view.real(view.of(g)), empty(view.x.shape, x)
    (to_slope,) = view.launch_sums("prelu_gradients", 1, g, *view.activation(slope), out)
    return [view.layout.restore(out), to_slope]


@replaces(batch_norm.moments)
def _moments(x: Array) -> tuple[Array, Array]:
    total, squares = _Channels(x, x.shape[1]).launch_sums("moments", 2)
    return total, squares


@replaces(batch_norm.track)
def _track(
    weight: Array,
    bias: Array,
    eps: float,
    sums: Sequence[Array],
    size: int,
    running: batch_norm.Running,
    momentum: float | None,
) -> Any:
    types = [each.dtype for each in (bias, *running, *sums)]
    if types != [*[weight.dtype] * 3, np.int64, np.float64, np.float64]:
        return NotImplemented
    norm = empty((4, weight.size), weight)
    moved = batch_norm.Running(*(empty(each.shape, each) for each in running))
    before = *map(contiguous, sums), float(size), *map(contiguous, running), float(eps)
    given = contiguous(weight), contiguous(bias), -1.0 if momentum is None else float(momentum)
    launch("track", weight.size, weight, weight.size, *before, *given, norm, *moved)
    return batch_norm.Norm(norm[0], norm[1], norm[2], norm[3], bias), moved


@replaces(batch_norm.gradients)
def _gradients(
    x: Array,
    g: Array,
    by: batch_norm.Norm,
    activation: Activation,
    size: int,
    sum_each: batch_norm.SumEach | None,
) -> list[Array]:
    view = _Channels(x, x.shape[1])
    kind, slopes = view.activation(activation)
    forward = (*map(view.real, (view.of(g), by.mean, by.scale, by.shift)), kind, slopes)
    sums = view.launch_sums("norm_sums", 3, *forward)
    whole = [None, None] if sum_each is None else sum_each([sums[0], sums[1]])
    statistics = view.real(by.inverse_std), sums, *whole, float(max(size, 1))
    out, to_parameters = empty(view.x.shape, x), empty(sums.shape, x)
    view.launch("norm_gradients", *forward, *statistics, out, to_parameters)
    return [view.layout.restore(out), *to_parameters[: 2 if slopes is None else 3]]
