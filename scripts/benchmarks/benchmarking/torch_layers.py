"""The papers' layers in eager PyTorch, written for speed.

Tensors keep the public shape (N, C, H, W, *neuron) while their strides stay those of the lowered,
channels-last convolution, so that nothing is copied between layers that contract the same modes.
"""

import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class ReSPro(nn.Module):
    """Marks a ReSPro's place; `run_block` does its work."""

    def __init__(self, alpha: float | None = None) -> None:
        super().__init__()
        self.alpha = alpha


class Rescale(nn.Module):
    """Holds the running root mean square that ends a block."""

    running_rms: Tensor
    num_batches_tracked: Tensor

    def __init__(self, momentum: float = 0.1) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("running_rms", torch.ones((), dtype=torch.float64))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def divisor(self, z: Tensor, o: Tensor) -> Tensor:
        """The root mean square of z / o, found without forming z / o."""
        if not self.training:
            return self.running_rms
        rms = ((_norms(z) / o).square().sum() / z.numel()).sqrt()
        average = self.running_rms.lerp(rms, self.momentum)
        self.running_rms = torch.where(self.num_batches_tracked > 0, average, rms).detach()
        self.num_batches_tracked += 1
        return rms


def run_block(layers: Iterable[nn.Module], x: Tensor) -> Tensor:
    """y = z / o through linear layers and ReSPros, with o carried as o / c in float64."""
    z, o = x, _norms(x)
    c: Any = 1.0
    automatic: Any = 1.0
    for layer in layers:
        if isinstance(layer, ReSPro):
            alpha = layer.alpha or automatic
            c = c * alpha / 2
            o = o + _norms(z).square() / (2 * alpha * c)
            automatic = 1.0
        elif isinstance(layer, Rescale):
            c = layer.divisor(z, o)
        else:
            z = layer(z)
            if isinstance(layer, nn.Conv2d | nn.Linear | TensorConv2d):
                axes = [0, *range(2, layer.weight.ndim)]
                automatic = automatic * layer.weight.abs().sum(axes).amax().double()
    scale: Tensor = (c * o).reciprocal()
    return z * scale.to(z.dtype).view(-1, *[1] * (z.ndim - 1))


def _norms(x: Tensor) -> Tensor:
    samples = x.permute(_memory_order(x)).flatten(1)
    norms: Tensor = torch.linalg.vector_norm(samples, dim=1)
    return norms.double()


def _memory_order(x: Tensor) -> list[int]:
    """The batch axis, then the others from the slowest to the fastest."""
    return [0, *sorted(range(1, x.ndim), key=x.stride, reverse=True)]


class ToNeurons(nn.Module):
    """(N, C, H, W) to (N, 1, H, W, C, 1)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1)[:, None, ..., None]


class TensorConv2d(nn.Module):
    """A tensor convolution, as one channels-last convolution over N × Π kept images."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[int],
        contract: Sequence[int],
        produce: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        bias: bool,
    ) -> None:
        super().__init__()
        if bias:
            raise ValueError("the PyTorch peer's TensorConv2d has no bias")
        self.contract, self.produce, self.stride, self.padding = contract, produce, stride, padding
        shape = (out_channels, in_channels, *kernel_size, *reversed(contract), *produce)
        self.weight = nn.Parameter(torch.empty(shape))

    def forward(self, x: Tensor) -> Tensor:
        outputs, _, *window = self.weight.shape[:4]
        produced = 4 + len(self.contract)
        weight = self.weight.permute(
            0, *range(produced, self.weight.ndim), 2, 3, 1, *reversed(range(4, produced))
        ).reshape(outputs * math.prod(self.produce), *window, -1)

        kept = x.shape[4 : x.ndim - len(self.contract)]
        public, lowered = (2, 3, 1), tuple(range(1 + len(kept), 4 + len(kept)))
        images = x.movedim(public, lowered).reshape(-1, *x.shape[2:4], weight.shape[-1])
        y = functional.conv2d(
            images.movedim(3, 1), weight.movedim(3, 1), None, self.stride, self.padding
        ).movedim(1, 3)
        y = y.reshape(len(x), *kept, *y.shape[1:3], outputs, *self.produce)
        return y.movedim(lowered, public)


class Whitening2d(nn.Conv2d):
    """A fixed convolution, whose padding repeats the edge."""

    def __init__(self, in_channels: int, components: int, eps: float, **window: Any) -> None:
        super().__init__(in_channels, 2 * components, padding_mode="replicate", **window)
        self.requires_grad_(False)
        self.register_buffer("fitted", torch.tensor(0))


class BatchNorm(nn.BatchNorm1d):
    """BatchNorm over axis 1 at any rank, which leaves the layout as it finds it."""

    def _check_input_dim(self, input: Tensor) -> None:
        """The kernels take any rank."""

    def forward(self, x: Tensor) -> Tensor:
        if self.num_features > 1 and x.ndim <= 4:  # Just as BatchNorm1d and BatchNorm2d run.
            return super().forward(x)
        order = _memory_order(x)
        dense = x.permute(order)
        if self.num_features > 1:
            rows = math.prod(dense.shape[: order.index(1)])
            y = super().forward(dense.reshape(rows, self.num_features, -1))
        elif self.training and handwritten_is_faster(x.device):
            y = self._handwritten(dense.reshape(-1))
        else:
            y = super().forward(dense.reshape(len(x), 1, -1))
        return torch.permute(y.view(dense.shape), [order.index(axis) for axis in range(x.ndim)])

    def _handwritten(self: Any, x: Tensor) -> Any:
        y, mean, variance = _one_channel_norm(x, self.weight, self.bias, self.eps)
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance * (len(x) / (len(x) - 1)), self.momentum)
        self.num_batches_tracked += 1
        return y


class _OneChannelNorm(torch.autograd.Function):
    """The built-in kernels share work out by channel, so one channel can leave a device idle."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        mean = x.mean()
        centred = x - mean
        variance = centred @ centred / len(x)
        inverse_std = (variance + eps).rsqrt()
        ctx.save_for_backward(centred, inverse_std, weight)
        ctx.mark_non_differentiable(mean, variance)
        return (centred * (inverse_std * weight)).add_(bias), mean, variance

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        centred, inverse_std, weight = ctx.saved_tensors
        grad, scale = grads[0], inverse_std * weight
        bias_grad, weight_grad = grad.sum(), grad @ centred * inverse_std
        slope = weight_grad * inverse_std * scale / len(grad)
        x_grad = (grad * scale).addcmul_(centred, -slope).sub_(bias_grad * scale / len(grad))
        return x_grad, weight_grad[None], bias_grad[None], None


_one_channel_norm: Callable[..., Any] = _OneChannelNorm.apply


@functools.cache
def handwritten_is_faster(device: torch.device) -> bool:
    """Race the two one-channel BatchNorms, forward and backward, on a layer of tcnn0's size."""
    x = torch.randn(64, 1, 7 * 7 * 6**4, device=device, requires_grad=True)
    weight, bias = (torch.ones(1, device=device, requires_grad=True) for _ in range(2))

    def seconds(norm: Callable[[], Tensor]) -> float:
        start = time.perf_counter()
        y = norm()
        torch.autograd.grad(y, (x, weight, bias), y.detach())[1].item()
        return time.perf_counter() - start

    norms = (
        lambda: _one_channel_norm(x.view(-1), weight, bias, 1e-5)[0],
        lambda: functional.batch_norm(x, None, None, weight, bias, training=True),
    )
    with torch.enable_grad():
        handwritten, built_in = (min(seconds(norm) for _ in range(3)) for norm in norms)
    return handwritten < built_in
