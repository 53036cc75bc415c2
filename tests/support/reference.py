"""The library's layers written again from their definitions, plainly and in PyTorch."""

import math

import pytest

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # Its idle threads spin, and starve the code under test.
nn = torch.nn

_WEIGHTED = ("Conv", "Linear", "TensorConv")
_LINEAR = (*_WEIGHTED, "AvgPool", "BatchNorm", "Dropout", "Flatten", "Identity", "ToNeurons")


def twin(model):
    """`model` in float64 PyTorch, with the same parameters and mode but fresh statistics."""
    module = _build(model.config()).double().train(model.training)
    for theirs, ours in zip(module.parameters(), model.parameters(), strict=True):
        assert tuple(theirs.shape) == ours.shape
        theirs.data = torch.tensor(ours.numpy(), dtype=torch.float64)
    return module


def _build(config):
    arguments = {key: value for key, value in config.items() if key not in ("type", "algorithm")}
    layers = [_build(child) for child in arguments.pop("layers", [])]
    return (globals().get(config["type"]) or getattr(nn, config["type"]))(*layers, **arguments)


def _spliced(layers):
    for layer in layers:
        yield from _spliced(layer) if type(layer) is Sequential else [layer]


def _is_linear(layer):
    if isinstance(layer, Residual):
        return all(map(_is_linear, _spliced(layer)))
    return type(layer).__name__.startswith(_LINEAR)


def _factor(layer):
    if isinstance(layer, Residual):
        return 1 + math.prod(map(_factor, _spliced(layer)))
    name = type(layer).__name__
    if not name.startswith(_WEIGHTED):
        return 1
    kept = 0 if name.startswith("ConvTranspose") else 1
    return layer.weight.abs().movedim(kept, 0).flatten(1).sum(1).max()


def _block(layers, x):
    z, o, c, product = x, x.flatten(1).norm(dim=1), 1, 1
    for layer in layers:
        if isinstance(layer, ReSPro):
            alpha = layer.alpha or product or 1
            o = alpha / 2 * o + z.flatten(1).square().sum(1) / (2 * alpha)
            c, product = c * alpha / 2, 1
        elif not isinstance(layer, Rescale):
            z, product = layer(z), product * _factor(layer)
    o = o.reshape(-1, *[1] * (z.ndim - 1))
    y = torch.where(o > 0, z / torch.where(o > 0, o, 1), 0)
    return layers[-1](y * c) if layers and isinstance(layers[-1], Rescale) else y


class Sequential(nn.Sequential):
    def forward(self, x):
        run = []
        for layer in [*_spliced(self), None]:
            if isinstance(layer, ReSPro) or _is_linear(layer):
                run.append(layer)
                continue
            end = max((i + 1 for i, item in enumerate(run) if isinstance(item, ReSPro)), default=0)
            if end and isinstance(layer, Rescale):
                x = _block([*run, layer], x)
            else:
                x = _block(run[:end], x) if end else x
                for item in [*run[end:], layer]:
                    x = x if item is None else item(x)
            run = []
        return x


class ConformalLayers(nn.Sequential):
    def forward(self, x):
        return _block(list(_spliced(self)), x)


class Residual(Sequential):
    def forward(self, x):
        return x + super().forward(x)


class ReSPro(nn.Module):
    def __init__(self, alpha=None):
        super().__init__()
        self.alpha = alpha

    def forward(self, x):
        return _block([self], x)


class Rescale(nn.Module):
    def __init__(self, momentum=0.1):
        super().__init__()
        self.momentum, self.running = momentum, None

    def forward(self, x):
        if not self.training:
            return x / (self.running or 1)
        rms = x.square().mean().sqrt()
        previous = self.running or rms.item()
        self.running = previous + self.momentum * (rms.item() - previous)
        return x / rms


class BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.reshape(*x.shape[:2], -1)).reshape(x.shape)


BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm


class Normalize(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.mean, self.std = (torch.tensor(v, dtype=torch.float64) for v in (mean, std))

    def forward(self, x):
        return ((x.movedim(1, -1) - self.mean) / self.std).movedim(-1, 1)


class ToNeurons(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1)[:, None, ..., None]


class TensorConv2d(nn.Module):
    """The definition: an einsum of each window with the weight, whose contracted modes mirror."""

    def __init__(
        self, in_channels, out_channels, kernel_size, contract, produce, stride=1, padding=0, bias=0
    ):
        super().__init__()
        self.kernel, self.stride, self.padding = (
            (size, size) if isinstance(size, int) else size
            for size in (kernel_size, stride, padding)
        )
        self.modes = "abcdef"[: len(contract)], "pqrstu"[: len(produce)]
        shape = (out_channels, in_channels, *self.kernel, *reversed(contract), *produce)
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None

    def forward(self, x):
        (rows, columns), (contract, produce) = self.padding, self.modes
        x = nn.functional.pad(x, [0, 0] * (x.ndim - 4) + [columns, columns, rows, rows])
        windows = x.unfold(2, self.kernel[0], self.stride[0]).unfold(
            3, self.kernel[1], self.stride[1]
        )
        equation = f"NCHW...{contract}IJ,OCIJ{contract[::-1]}{produce}->NOHW...{produce}"
        y = torch.einsum(equation, windows, self.weight)
        return y if self.bias is None else (y.movedim(1, -1) + self.bias).movedim(-1, 1)
