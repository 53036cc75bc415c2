"""Small networks of today's common kinds, written once for PyTorch and for nplayers."""

import numpy as np
import pytest

import nplayers as nl

torch = pytest.importorskip("torch")

IMAGE, SIGNAL = (4, 10, 12), (4, 20)


def networks(nn, F, cat, listed, parameter):
    """Each network's class by name. The arguments are all that the two libraries differ in."""

    def unit(inputs, outputs, kernel=3, stride=1, groups=1):
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, 1, groups, False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs))

    class Net(nn.Module):
        shape = IMAGE

    class Dense(Net):
        def __init__(self):
            super().__init__()
            self.layers = listed([unit(4 + 3 * n, 3) for n in range(3)])
            self.linear = nn.Linear(13 * 3 * 3, 5)

        def forward(self, x):
            features = [x]
            for layer in self.layers:
                features.append(F.relu(layer(cat(features, 1)), inplace=True))
            y = F.max_pool2d(cat(features, dim=1), 3, stride=2, padding=1, ceil_mode=True)
            return self.linear(F.adaptive_avg_pool2d(y[:, :, :4, 1:5], 3).flatten(1))

    class Shuffle(Net):
        def __init__(self):
            super().__init__()
            self.stem = unit(4, 8, stride=2)
            self.branch = nn.Sequential(unit(4, 4, 1), nn.ReLU(True), unit(4, 4, groups=4))

        def forward(self, x):
            x = self.stem(x)
            for _ in range(2):
                left, right = x.chunk(2, dim=1)
                x = cat((left, self.branch(right)), dim=1)
                n, c, h, w = x.shape
                x = x.view(n, 2, c // 2, h, w).swapaxes(1, 2).contiguous().view(n, -1, h, w)
            return x.mean([2, 3])

    class Mobile(Net):
        def __init__(self):
            super().__init__()
            self.wide = nn.Sequential(unit(4, 12, 1), nn.Hardswish(True), unit(12, 12, 5, 1, 12))
            self.squeeze, self.excite = nn.Linear(12, 3), nn.Linear(3, 12)
            self.spatial, self.narrow = nn.Conv2d(2, 1, 7, padding="same"), unit(12, 4, 1)

        def forward(self, x):
            y = self.wide(x)
            gate = F.hardsigmoid(self.excite(F.silu(self.squeeze(y.mean((2, 3))))))
            y = y * gate[:, :, None, None].expand_as(y)
            pooled = cat([y.mean(1, keepdim=True), y.amax(dim=1, keepdim=True)], 1)
            y = self.narrow(y * self.spatial(pooled).sigmoid())
            y += x
            return F.dropout(y, 0.2, self.training).flatten(start_dim=1)

    class ConvNeXt(Net):
        def __init__(self):
            super().__init__()
            self.stem, self.local = nn.Conv2d(4, 6, 2, 2), nn.Conv2d(6, 6, 7, padding=3, groups=6)
            self.norm = nn.LayerNorm(6, eps=1e-6)
            self.mixer = nn.Sequential(nn.Linear(6, 12), nn.GELU("tanh"), nn.Linear(12, 6))
            self.gain, self.weight = parameter(6), parameter(6)

        def forward(self, x):
            x = self.stem(x)
            mean = x.mean(1, keepdim=True)
            x = (x - mean) / ((x - mean).pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
            x = self.weight[:, None, None] * x
            y = self.gain * self.mixer(self.norm(self.local(x).permute(0, 2, 3, 1)))
            return self.norm((x + y.permute(0, 3, 1, 2)).mean([-2, -1]))

    class RepVGG(Net):
        def __init__(self):
            super().__init__()
            self.wide, self.point, self.same = unit(4, 4), unit(4, 4, 1), nn.BatchNorm2d(4)
            self.row, self.column = (nn.Conv2d(4, 4, k, padding="same") for k in ((1, 3), (4, 1)))

        def forward(self, x):
            y = self.wide(x) + self.point(x) + self.same(x) - 0.5 * self.row(x) + self.column(x)
            return F.avg_pool2d(F.leaky_relu(y, 0.1), 3, 2, 1, count_include_pad=False)

    class Wave(Net):
        shape = SIGNAL

        def __init__(self):
            super().__init__()
            self.layers = listed([nn.Conv1d(4, 8, 2, dilation=2**n) for n in range(3)])
            self.norm = nn.GroupNorm(2, 4)

        def forward(self, x):
            skips = 0
            for n, layer in enumerate(self.layers):
                signal, gate = layer(F.pad(x, (2**n, 0))).split(4, dim=1)
                y = signal.tanh() * gate.sigmoid()
                x, skips = self.norm(x + y), skips + y
            weights = F.softmax(skips, dim=-1)
            return cat([(x * weights).sum(-1), x.var(dim=-1), x[:, :, -1]], 1)

    class UNet(Net):
        def __init__(self):
            super().__init__()
            self.down, self.up = unit(4, 6, stride=2), nn.ConvTranspose2d(6, 2, 3, 2, 1, 1)
            self.head = nn.Conv2d(18, 2, 3, padding=1, padding_mode="reflect")

        def forward(self, x):
            y = F.relu(self.down(x))
            near = F.interpolate(y, scale_factor=2)
            smooth = F.interpolate(y, size=x.shape[2:], mode="bilinear")
            y = self.head(cat([x, self.up(y), near, smooth], 1))
            return F.interpolate(y, size=(7, 15), mode="bilinear", align_corners=True)

    class Attention(Net):
        def __init__(self):
            super().__init__()
            self.patches, self.position = nn.Conv2d(4, 8, (5, 4), (5, 4)), parameter(1, 7, 8)
            self.token, self.qkv = parameter(1, 1, 8), nn.Linear(8, 24)

        def forward(self, x):
            x = self.patches(x).flatten(2).swapaxes(1, 2)
            x = cat([self.token.expand(x.shape[0], -1, -1), x], dim=1) + self.position
            n, length, width = x.shape
            q, k, v = (
                part.reshape(n, length, 2, 4).permute(0, 2, 1, 3)
                for part in self.qkv(x).chunk(3, dim=-1)
            )
            y = F.softmax(q @ k.swapaxes(-2, -1) / 2, dim=-1) @ v
            return (x + y.swapaxes(1, 2).reshape(n, length, width))[:, 0]

    return {each.__name__: each for each in Net.__subclasses__()}


def in_both(name):
    """A network in PyTorch, with statistics, and in nplayers with its `state_dict`."""
    torch.manual_seed(0)
    theirs = networks(
        torch.nn,
        torch.nn.functional,
        torch.cat,
        torch.nn.ModuleList,
        lambda *shape: torch.nn.Parameter(torch.randn(shape)),
    )[name]()
    theirs(torch.randn(8, *theirs.shape))
    ours = networks(
        nl, nl.functional, nl.cat, list, lambda *shape: nl.Parameter(np.ones(shape, np.float32))
    )[name]()
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    return theirs.eval(), ours.eval()


NAMES = ["Dense", "Shuffle", "Mobile", "ConvNeXt", "RepVGG", "Wave", "UNet", "Attention"]
