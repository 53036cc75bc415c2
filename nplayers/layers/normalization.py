"""Normalisation by fixed statistics, and by those of the batch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from nplayers.autograd import Parameter, Tensor, record
from nplayers.autograd.backend import Array, Shape, array_module
from nplayers.kernels import batch_norm, channels
from nplayers.runtime import Primitive, ScaleShift, ShapeError
from nplayers.runtime.affine import check_channels

from .activations import PReLU
from .arguments import count
from .building import reserve
from .module import Buffer, Module, acts_as, snapshot
from .step import current_step


class Normalize(Module):
    """(x − mean) / std, with one pair of numbers for each channel, or one for all.

    It is never part of a ReSPro block: a block after it starts from the normalised input.
    """

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        means, deviations = (np.ravel(np.asarray(each, np.float64)) for each in (mean, std))
        if 1 not in (len(means), len(deviations)) and len(means) != len(deviations):
            raise ValueError(f"Normalize got {len(means)} means and {len(deviations)} deviations")
        if not (np.isfinite([*means, *deviations]).all() and (deviations > 0).all()):
            raise ValueError(f"Normalize needs a finite mean and a positive std, not {mean}, {std}")
        self.mean, self.std = (tuple(a.tolist()) for a in np.broadcast_arrays(means, deviations))

    def forward(self, x: Tensor) -> Tensor:
        affine = _standardiser(self.mean, self.std, array_module(x.data))
        shape = affine.output_shape(x.shape[1:])
        return record(affine.run(x.data), [x], lambda g: [affine.transpose(g, shape)])

    def lower(self, input_shape: Shape) -> list[Primitive]:
        return [_standardiser(self.mean, self.std, np)]


@functools.lru_cache(maxsize=16)  # So that the numbers go to a GPU once.
def _standardiser(mean: tuple[float, ...], std: tuple[float, ...], xp: Any) -> ScaleShift:
    return ScaleShift(xp.asarray(1 / np.array(std)), xp.asarray(-np.array(mean) / std))


class BatchNorm(Module):
    """weight·(x − mean) / √(variance + eps) + bias for each channel of (N, C, ...), of any rank.

    In training the statistics are the batch's, and running averages of them are kept, with the
    unbiased variance; in evaluation those averages are used. `momentum=None` weighs all batches
    alike. The weight starts at 1 and the bias at 0; without `affine` they stay there.
    """

    linear = True
    _layouts: ClassVar[dict[int, str]] = {}

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
    ) -> None:
        if eps < 0 or not 0 <= (momentum or 0) <= 1:
            raise ValueError(f"BatchNorm needs eps ≥ 0, momentum in [0, 1]; not {eps}, {momentum}")
        self.num_features, self.affine = count(num_features, "num_features"), bool(affine)
        self.eps, self.momentum = float(eps), None if momentum is None else float(momentum)
        reserve((2, num_features))
        self.weight = Parameter(np.ones(num_features, np.float32)) if affine else None
        self.bias = Parameter(np.zeros(num_features, np.float32)) if affine else None
        self.running_mean = Buffer(np.zeros(num_features, np.float32))
        self.running_var = Buffer(np.ones(num_features, np.float32))
        self.num_batches_tracked = Buffer(np.zeros((), np.int64))

    def forward(self, x: Tensor, slope: Tensor | None = None) -> Tensor:
        """With a `slope`, a PReLU follows in the same op, which saves memory and passes."""
        self._check(x.shape[1:])
        inputs, step = x.data, current_step()
        size = step.samples(len(x)) * math.prod(x.shape[2:])

        by_batch = self.training and size > 0
        if by_batch:
            if size == 1:
                raise ShapeError("BatchNorm", x.shape[1:], "several values a channel in training")
            mean, variance = batch_norm.statistics(inputs, size, step.sum_each)
            self._track(mean, variance, size)
        else:
            mean, variance = self.running_mean.data, self.running_var.data
        weight, bias = self._affine(lambda tensor: tensor.data, array_module(inputs))
        norm = batch_norm.norm(mean, variance, self.eps, weight, bias)
        bend, sum_each = None if slope is None else slope.data, step.sum_each if by_batch else None

        def backward(g: Array) -> list[Array | None]:
            shares = batch_norm.gradients(inputs, g, norm, bend, size, sum_each)
            return shares if slope is not None else [*shares, None]

        y = channels.scale_shift(inputs, norm.scale, norm.shift, bend)
        return record(y, [x, self.weight, self.bias, slope], backward)

    def fuse(self, following: Module) -> Callable[[Tensor], Tensor] | None:
        if type(following) is not PReLU or not acts_as(self, BatchNorm):
            return None

        def both(x: Tensor) -> Tensor:
            try:
                check_channels("PReLU", x.shape[1:], following.num_parameters)
                return self.forward(x, following.weight)
            except ShapeError:
                return following(self(x))  # Raises again, under the right layer's name.

        return both

    def lower(self, input_shape: Shape) -> list[Primitive]:
        self._check(input_shape)
        weight, bias = self._affine(snapshot, np)
        scale = weight / np.sqrt(snapshot(self.running_var) + self.eps)
        return [ScaleShift(scale, bias - scale * snapshot(self.running_mean))]

    def _affine(self, read: Callable[[Tensor], Array], xp: Any) -> tuple[Array, Array]:
        if self.weight is None or self.bias is None:
            return xp.ones(self.num_features, self.dtype), xp.zeros(self.num_features, self.dtype)
        return read(self.weight), read(self.bias)

    def _check(self, shape: Shape) -> None:
        layouts = self._layouts or {len(shape): ", ..."}
        if shape[:1] != (self.num_features,) or len(shape) not in layouts:
            wanted = " or ".join(f"(N, {self.num_features}{rest})" for rest in layouts.values())
            raise ShapeError("BatchNorm", shape, wanted)

    def _track(self, mean: Array, variance: Array, size: int) -> None:
        seen, means, variances = self.num_batches_tracked, self.running_mean, self.running_var
        seen.data = array_module(mean).asarray(seen.data + 1)
        share = 1 / seen.data if self.momentum is None else self.momentum
        means.data = batch_norm.blend(means.data, mean, 1.0, share)
        variances.data = batch_norm.blend(variances.data, variance, size / (size - 1), share)


class BatchNorm1d(BatchNorm):
    """`BatchNorm` for (N, C) or (N, C, L)."""

    _layouts: ClassVar[dict[int, str]] = {1: "", 2: ", L"}


class BatchNorm2d(BatchNorm):
    """`BatchNorm` for (N, C, H, W)."""

    _layouts: ClassVar[dict[int, str]] = {3: ", H, W"}


class BatchNorm3d(BatchNorm):
    """`BatchNorm` for (N, C, D, H, W)."""

    _layouts: ClassVar[dict[int, str]] = {4: ", D, H, W"}
