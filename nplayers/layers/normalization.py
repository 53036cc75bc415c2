"""Normalization by fixed statistics, by the batch's, and by each sample's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from nplayers.autograd import Parameter, Tensor, record
from nplayers.autograd.backend import Array, Shape, array_module, device_cache, to_device, write
from nplayers.autograd.tensor import as_tensor
from nplayers.autograd.views import as_axes
from nplayers.kernels import batch_norm as kernels
from nplayers.kernels import channels, samples
from nplayers.kernels.channels import Limits
from nplayers.runtime import ScaleShift, ShapeError
from nplayers.runtime.primitive import as_number, as_shape, host_float64
from nplayers.tracing import Symbol, traced_as
from nplayers.tracing.recording import mixing

from .activations import Fusable, hardtanh, prelu
from .arguments import apply_linear, converted, count, floats, module_for_constants, weight_for
from .config import reserve
from .module import Module, acts_as
from .pending import Pending
from .state import Buffer
from .step import current_step


class Normalize(Module):
    """(x − mean) / std, with one pair of numbers for each channel, or one for all.

    It is never part of a ReSPro block: a block after it starts from the normalized input.
    """

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        means, stds = (np.ravel(np.asarray(each, np.float64)) for each in (mean, std))
        if 1 not in (len(means), len(stds)) and len(means) != len(stds):
            raise ValueError(f"Normalize got {len(means)} means and {len(stds)} stds")
        if not (np.isfinite([*means, *stds]).all() and (stds > 0).all()):
            raise ValueError(f"Normalize needs a finite mean and a positive std, not {mean}, {std}")
        self.mean, self.std = (tuple(a.tolist()) for a in np.broadcast_arrays(means, stds))

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, _standardizer(self.mean, self.std, module_for_constants(x)))


@device_cache(16)  # So that the numbers go to a GPU once.
def _standardizer(mean: tuple[float, ...], std: tuple[float, ...], xp: Any) -> ScaleShift:
    return ScaleShift(xp.asarray(1 / np.array(std)), xp.asarray(-np.array(mean) / std))


class _Statistics(NamedTuple):
    """Each channel's mean and variance, and the batch's `size` values if they are its own."""

    mean: Array
    variance: Array
    size: int = 0


def _refuse_statistics(x: Symbol) -> NoReturn:
    raise mixing("normalizes by the batch's own statistics")


@traced_as(_refuse_statistics)
def _batch_size(x: Tensor) -> int:
    """How many values each channel has in the global batch."""
    size = current_step().samples(len(x)) * math.prod(x.shape[2:])
    if size == 1:
        raise ShapeError("BatchNorm", x.shape[1:], "several values per channel in training")
    return size


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """What `BatchNorm` computes. In training the running averages, if any, are updated."""
    x = floats(x, "batch_norm")
    given = [weight_for(x, each) for each in (running_mean, running_var, weight, bias)]
    if x.ndim < 2 or any(each is not None and each.shape != x.shape[1:2] for each in given):
        raise ShapeError("batch_norm", x.shape[1:], "a channel for each entry of its arrays")
    means, variances, weight, bias = given
    tracked = means is not None and variances is not None
    if not (training and (size := _batch_size(x))):
        if not tracked:
            raise ValueError("batch_norm needs running statistics, or a batch and training=True")
        return _normalize(x, _Statistics(means.data, variances.data), eps, weight, bias)
    mean, variance = kernels.statistics(x.data, size, current_step().sum_each)
    if tracked:
        moved = kernels.blend(
            means.data, variances.data, mean, variance, size / (size - 1), momentum
        )
        for running, values in zip((running_mean, running_var), moved, strict=True):
            target = as_tensor(running)
            write(target.data, to_device(values, target.device))
    return _normalize(x, _Statistics(mean, variance, size), eps, weight, bias)


def _trace_normalize(
    x: Symbol,
    by: _Statistics,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: Tensor | Limits | None = None,
) -> Tensor:
    gain = 1.0 if weight is None else host_float64(weight.data)
    shift = 0.0 if bias is None else host_float64(bias.data)
    scale = gain / np.sqrt(host_float64(by.variance) + eps)
    y = x.then(ScaleShift(scale, shift - scale * host_float64(by.mean)))
    if isinstance(activation, Limits):
        return hardtanh(y, *activation)
    return y if activation is None else prelu(y, activation)


@traced_as(_trace_normalize)
def _normalize(
    x: Tensor,
    by: _Statistics,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: Tensor | Limits | None = None,
) -> Tensor:
    norm = kernels.norm(by.mean, by.variance, eps, *_affine(x, weight, bias))
    return _apply(x, norm, by.size, weight, bias, activation)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Array, Array]:
    xp = array_module(x.data)
    gain = xp.ones(x.shape[1], x.dtype) if weight is None else weight.data
    return gain, xp.zeros(x.shape[1], x.dtype) if bias is None else bias.data


def _apply(
    x: Tensor,
    norm: kernels.Norm,
    size: int,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: Tensor | Limits | None,
) -> Tensor:
    """The op. A PReLU's slopes or a clip may follow in it, which saves memory and passes."""
    inputs, xp = x.data, array_module(x.data)
    slope = activation if isinstance(activation, Tensor) else None
    after = activation if slope is None else slope.data
    sum_each = current_step().sum_each if size else None

    def backward(g: Array) -> list[Array | None]:
        gradients = kernels.gradients(inputs, g, norm, after, size, sum_each)
        return gradients if len(gradients) == 4 else [*gradients, None]

    def backward_frozen(g: Array) -> list[Array | None]:
        return [channels.scale_shift(g, norm.scale, xp.zeros(1, g.dtype)), None, None, None]

    learns = any(each is not None and each.requires_grad for each in (weight, bias))
    fixed = not (size or learns or activation is not None)
    op = [x, weight, bias, slope], backward_frozen if fixed else backward
    if activation is None and not x.is_leaf:
        return Pending(record(inputs, *op), inputs, norm.scale, norm.shift)
    return record(channels.scale_shift(inputs, norm.scale, norm.shift, after), *op)


class BatchNorm(Module):
    """weight·(x − mean) / √(variance + eps) + bias for each channel of (N, C, ...), of any rank.

    In training the statistics are the batch's, and running averages of them are kept, with the
    unbiased variance; in evaluation, or after `freeze_statistics`, those averages are used.
    `momentum=None` weighs all batches alike. The weight starts at 1 and the bias at 0; without
    `affine` they stay there.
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

    def forward(self, x: Tensor, slope: Tensor | Limits | None = None) -> Tensor:
        """With a `slope` a PReLU follows in the same op, and with limits a clip."""
        self._check(x.shape[1:])
        means, variances, seen = self.running_mean, self.running_var, self.num_batches_tracked
        weight, bias = self.weight, self.bias
        if not (self.training and not self.statistics_frozen and (size := _batch_size(x))):
            statistics = _Statistics(means.data, variances.data)
            return _normalize(x, statistics, self.eps, weight, bias, slope)
        sums = current_step().sum_each(list(kernels.moments(x.data)))
        running = kernels.Running(means.data, variances.data, seen.data)
        norm, (means.data, variances.data, seen.data) = kernels.track(
            *_affine(x, weight, bias), self.eps, sums, size, running, self.momentum
        )
        return _apply(x, norm, size, weight, bias, slope)

    def fuse(self, following: Module) -> Callable[[Tensor], Tensor] | None:
        if not isinstance(following, Fusable) or Fusable not in type(following).__bases__:
            return None  # A user's subclass may do more than the kernel would.
        if not acts_as(self, BatchNorm):
            return None

        def both(x: Tensor) -> Tensor:
            try:
                inputs = converted(x, self.running_mean)
                return self.forward(inputs, following.as_kernel_argument(inputs))
            except ShapeError:
                return following(self(x))  # Raises again, under the right layer's name.

        return both

    def _check(self, shape: Shape) -> None:
        layouts = self._layouts or {len(shape): ", ..."}
        if shape[:1] != (self.num_features,) or len(shape) not in layouts:
            wanted = " or ".join(f"(N, {self.num_features}{rest})" for rest in layouts.values())
            raise ShapeError("BatchNorm", shape, wanted)


class BatchNorm1d(BatchNorm):
    """`BatchNorm` for (N, C) or (N, C, L)."""

    _layouts: ClassVar[dict[int, str]] = {1: "", 2: ", L"}


class BatchNorm2d(BatchNorm):
    """`BatchNorm` for (N, C, H, W)."""

    _layouts: ClassVar[dict[int, str]] = {3: ", H, W"}


class BatchNorm3d(BatchNorm):
    """`BatchNorm` for (N, C, D, H, W)."""

    _layouts: ClassVar[dict[int, str]] = {4: ", D, H, W"}


def layer_norm(
    x: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    """weight·(x − mean) / √(variance + eps) + bias, over the last axes: `normalized_shape`."""
    x, shape = floats(x, "layer_norm"), _normalized_shape(normalized_shape)
    if x.shape[1:][-len(shape) :] != shape:
        raise ShapeError("layer_norm", x.shape[1:], f"(N, ..., {', '.join(map(str, shape))})")
    return _scale_shift(_standardize(x, range(-len(shape), 0), eps), weight, bias, shape)


def group_norm(
    x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """As `layer_norm`, over each group of channels, with a weight and a bias for each channel."""
    x, groups = floats(x, "group_norm"), count(num_groups, "num_groups")
    if x.ndim < 2 or x.shape[1] % groups:
        raise ShapeError("group_norm", x.shape[1:], f"(N, C, ...), where {groups} divides C")
    grouped = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    y = _standardize(grouped, [2], eps).reshape(x.shape)
    return _scale_shift(y, weight, bias, (x.shape[1], *(1,) * (x.ndim - 2)))


def _trace_standardize(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centered = x - x.mean(axes, keepdims=True)
    return centered * ((centered * centered).mean(axes, keepdims=True) + eps) ** -0.5


@traced_as(_trace_standardize)
def _standardize(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    over = as_axes(axes, x.ndim)
    y, inverse_std = samples.standardize(x.data, over, float(eps))
    return record(y, [x], lambda g: [samples.standardize_gradient(y, g, inverse_std, over)])


def _scale_shift(x: Tensor, weight: Any, bias: Any, shape: Shape) -> Tensor:
    if weight is not None:
        x = x * weight_for(x, weight).reshape(shape)
    return x if bias is None else x + weight_for(x, bias).reshape(shape)


def _normalized_shape(value: Any) -> Shape:
    if not (shape := as_shape([value] if np.ndim(value) == 0 else value, "normalized_shape")):
        raise ValueError("normalized_shape must have at least one size")
    return shape


class _SampleNorm(Module):
    def _initialize(self, shape: Shape, eps: float, weight: bool, bias: bool) -> None:
        if as_number(eps, "eps") < 0:
            raise ValueError(f"eps must not be negative, as {eps} is")
        self.eps = float(eps)
        self.weight = Parameter(np.ones(reserve(shape), np.float32)) if weight else None
        self.bias = Parameter(np.zeros(reserve(shape), np.float32)) if weight and bias else None


class LayerNorm(_SampleNorm):
    """weight·(x − mean) / √(variance + eps) + bias, over the last axes: `normalized_shape`.

    The weight and the bias have that shape, and start at 1 and 0.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape = _normalized_shape(normalized_shape)
        self.elementwise_affine = bool(elementwise_affine)
        self._initialize(self.normalized_shape, eps, elementwise_affine, bias)

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(_SampleNorm):
    """As `LayerNorm`, over each of `num_groups` groups of the channels of (N, C, ...).

    The weight and the bias have one number for each channel.
    """

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        self.num_groups = count(num_groups, "num_groups")
        self.num_channels, self.affine = count(num_channels, "num_channels"), bool(affine)
        if num_channels % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide num_channels={num_channels}")
        self._initialize((self.num_channels,), eps, affine, affine)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:2] != (self.num_channels,):
            raise ShapeError("GroupNorm", x.shape[1:], f"(N, {self.num_channels}, ...)")
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
