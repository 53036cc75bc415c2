"""Seeded random int8 programs, with weights and inputs at their extremes, and an oracle for them.

Each program quantizes with a scale of 1 and dequantizes likewise, so its inputs and its outputs are
the integers themselves, and two builds must agree exactly.
"""

import itertools
import math

import numpy as np

import nplayers as nl
from nplayers import runtime as rt

KINDS = (
    *("convolution", "pointwise", "depthwise", "grouped", "residual", "dense", "average_pool"),
    *("mean", "max_pool", "add", "multiply", "excite", "lookup", "concat", "pad", "slice", "take"),
    "transpose",
)
_CHANNELS = (1, 2, 3, 4, 5, 8, 12, 16, 17, 32)


def random_program(seed, kinds=KINDS, steps=None, shape=None):
    """A program of a few steps drawn from `kinds`, over a signal or an image."""
    rng = np.random.default_rng(seed)
    size = rng.integers(3, 13, 2) if rng.random() < 0.7 else rng.integers(4, 40, 1)
    shape = shape or (int(rng.choice(_CHANNELS)), *map(int, size))
    net = _Network(rng, shape)
    for _ in range(steps or rng.integers(2, 7)):
        getattr(net, rng.choice(kinds))()
    if "dense" in kinds and rng.random() < 0.3:
        net.push(rt.Reshape((math.prod(net.shape),)))
        net.dense()
    return nl.Program(rt.Graph([*net.nodes, (rt.Dequantize(1.0), [net.last])]), shape)


def random_inputs(shape, seed=0, count=6):
    """Floats that are bytes: all 255, all 0, a mixture of those two, and then any."""
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 256, (max(count, 3), *shape))
    x[0], x[1], x[2] = 255, 0, 255 * (x[2] > 127)
    return x[:count].astype(np.float32)


def by_definition(primitive, x, *others):
    """What docs/format.md says of an integer primitive, in int64 and one tap at a time."""
    p, (x, *others) = primitive, (each.astype(np.int64) for each in (x, *others))
    if isinstance(p, rt.IntegerAdd):
        total = (x * p.multipliers[0] >> 16) + (others[0] * p.multipliers[1] >> 16) + p.offset
    elif isinstance(p, rt.IntegerMultiply):
        total = ((x - p.zeros[0]) * (others[0] - p.zeros[1]) * p.multiplier >> 24) + p.offset
    elif isinstance(p, rt.IntegerDense):
        total = (x @ p.weight.T.astype(np.int64) * p.multiplier >> 24) + p.offset
    elif isinstance(p, rt.IntegerAveragePool):
        taps = _taps(p, x, p.kernel_size, (1,) * len(p.kernel_size))
        total = (sum(part for _, part in taps) * p.multiplier >> 24) + p.offset
    else:
        weight, acc = p.weight.reshape(p.groups, -1, *p.weight.shape[1:]).astype(np.int64), 0
        for tap, part in _taps(p, x, p.weight.shape[2:], p.dilation):
            grouped = part.reshape(len(x), p.groups, -1, *part.shape[2:])
            acc = acc + np.einsum("goc,ngc...->n...go", weight[(..., *tap)], grouped)
        total = (acc.reshape(*acc.shape[:-2], -1) * p.multiplier >> 24) + p.offset
        total = np.moveaxis(total, -1, 1) + sum(a * p.addend_multiplier >> 16 for a in others)
    return (total >> 8).clip(p.low, p.high).astype(np.uint8)


def _taps(p, x, kernel, dilation):
    x = np.pad(x, [(0, 0), (0, 0), *zip(p.before, p.after, strict=True)], constant_values=p.zero)
    for tap in itertools.product(*map(range, kernel)):
        rows = zip(tap, kernel, dilation, p.stride, x.shape[2:], strict=True)
        yield tap, x[(..., *(slice(t * d, n - (k - 1 - t) * d, s) for t, k, d, s, n in rows))]


class _Network:
    """A graph as it grows. It runs on a few samples, so that no layer saturates throughout."""

    def __init__(self, rng, shape):
        self.rng, self.nodes, self.values = rng, [], [random_inputs(shape)]
        self.push(rt.Quantize(1.0))

    @property
    def last(self):
        return len(self.nodes)

    @property
    def shape(self):
        return self.values[-1].shape[1:]

    def push(self, primitive, *inputs):
        inputs = inputs or (self.last,)
        self.nodes.append((primitive, inputs))
        self.values.append(primitive.run(*(self.values[value] for value in inputs)))
        return self.last

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def byte(self):
        return self.pick(0, 0, 128, 255, int(self.rng.integers(256)))

    def limits(self):
        low, high = self.pick((0, 255), (0, 255), (0, 255), (37, 255), (0, 200), (90, 170))
        return {"low": low, "high": high}

    def weights(self, *shape):
        """A weight, with multipliers and offsets that spread its sums over the bytes."""
        weight = self.rng.integers(-127, 128, shape)
        if self.rng.random() < 0.4:
            weight = np.where(weight < 0, -127, 127)
            weight[0], weight[-1] = 127, -127
        rows, x = weight.reshape(len(weight), -1), self.values[-1]
        spread = np.sqrt((rows**2).sum(1)) * (x.std() + 8) + np.abs(rows.sum(1)) * 32 + 1
        gain = np.minimum(self.rng.uniform(30, 120, len(rows)) / spread, 0.4999)
        offset = 256 * (self.rng.uniform(64, 192, len(rows)) - gain * rows.sum(1) * x.mean())
        return weight.astype(np.int8), (gain * 2**32).astype(np.int32), offset.astype(np.int32)

    def window(self, same=False):
        """A kernel's size, its dilation, and the other fields of a window that fits."""
        columns, usual = [], self.rng.random() < 0.5
        stride = 1 if same else self.pick(1, 1, 2)
        for n in self.shape[1:]:
            k, d = (3, 1) if usual else (self.pick(1, 2, 3, 4, 5), self.pick(1, 1, 1, 2))
            s = stride if usual or same else self.pick(1, 1, 2, 3)
            reach = (k - 1) * d
            before = self.pick(1, 1, 1, 0) if usual else int(self.rng.integers(reach + 2))
            before = min(before, reach) if same else before
            after = reach - before if same else self.pick(before, before, 0, 1)
            columns.append((k, d, s, before, max(after, reach + 1 - n - before)))
        kernel, dilation, *rest = zip(*columns, strict=True)
        fields = dict(zip(("stride", "before", "after"), rest, strict=True))
        return kernel, dilation, fields | {"zero": self.byte()} | self.limits()

    def convolution(self, outputs=None, groups=1, addend=None):
        kernel, dilation, fields = self.window(same=addend is not None)
        arrays = self.weights(outputs or self.pick(*_CHANNELS), self.shape[0] // groups, *kernel)
        fields |= {"dilation": dilation, "groups": groups}
        if addend is None:
            return self.push(rt.IntegerConvolution(*arrays, **fields))
        share = self.rng.uniform(0.2, 1.2)
        arrays = *arrays[:2], arrays[2] - np.int32(share * 128 * 256)
        layer = rt.ResidualConvolution(*arrays, **fields, addend_multiplier=int(share * 2**24))
        return self.push(layer, self.last, addend)

    def pointwise(self, outputs=None):
        ones = (1,) * (len(self.shape) - 1)
        arrays = self.weights(outputs or self.pick(*_CHANNELS), self.shape[0], *ones)
        return self.push(rt.IntegerConvolution(*arrays, zero=self.byte(), **self.limits()))

    def depthwise(self):
        self.convolution(self.shape[0] * self.pick(1, 1, 1, 2), self.shape[0])

    def grouped(self):
        groups = self.pick(*(n for n in (1, 2, 3, 4) if self.shape[0] % n == 0))
        self.convolution(groups * self.pick(1, 2, 3, 8), groups)

    def residual(self):
        addend, channels = self.last, self.shape[0]
        if self.rng.random() < 0.2:
            return self.convolution(channels, self.pick(1, channels), addend)
        self.pointwise()
        return self.convolution(channels, 1, addend)

    def dense(self):
        arrays = self.weights(self.pick(3, 4, 10, 16, 33), self.shape[-1])
        self.push(rt.IntegerDense(*arrays, **self.limits()))

    def average_pool(self, kernel=None):
        fields = {}
        if kernel is None:
            kernel, _, fields = self.window()
        gain = min(self.rng.uniform(0.8, 1.5) / math.prod(kernel), 0.4999)
        offset = int(self.rng.integers(-5000, 5000))
        self.push(rt.IntegerAveragePool(kernel, int(gain * 2**32), offset, **fields))

    def mean(self):
        self.average_pool(self.shape[1:])

    def max_pool(self):
        kernel = tuple(min(n, self.pick(2, 2, 3)) for n in self.shape[1:])
        stride = tuple(self.pick(1, 2, 2) for _ in kernel)
        padding = tuple(self.pick(0, k // 2) for k in kernel)
        self.push(rt.MaxPool(kernel, stride, padding, self.pick(False, True)))

    def branch(self, squeezed=False):
        """The last value and another made from it, in either order."""
        first, channels = self.last, self.shape[0]
        if squeezed:
            self.mean()
        return self.pick(tuple, lambda pair: pair[::-1])((first, self.pointwise(channels)))

    def add(self):
        gains = self.rng.uniform(0.3, 1.2, 2) * (1, self.pick(1, 1, -1))
        multipliers, offset = (gains * 2**24).astype(int), int(256 * 128 * (1 - gains.sum()))
        inputs = self.branch(self.rng.random() < 0.2)
        self.push(rt.IntegerAdd(tuple(multipliers), offset, **self.limits()), *inputs)

    def multiply(self, squeezed=False):
        zeros, gain = (self.byte(), self.byte()), self.rng.uniform(0.002, 0.008)
        layer = rt.IntegerMultiply(zeros, int(gain * 2**32), 128 * 256, **self.limits())
        self.push(layer, *self.branch(squeezed))

    def excite(self):
        self.multiply(squeezed=True)

    def lookup(self):
        self.push(rt.Lookup(self.rng.permutation(256).astype(np.uint8)))

    def concat(self):
        self.push(rt.Concat(int(self.rng.integers(len(self.shape)))), *self.branch())

    def pad(self):
        before, after = self.rng.integers(0, 3, (2, len(self.shape)))
        self.push(rt.Pad(tuple(before), tuple(after), self.byte()))

    def slice(self):
        start = tuple(int(self.rng.integers(n // 3 + 1)) for n in self.shape)
        self.push(rt.Slice(start, self.shape, tuple(self.pick(1, 1, 2) for _ in start)))

    def take(self):
        axis = int(self.rng.integers(len(self.shape)))
        self.push(rt.Take(axis, tuple(self.rng.integers(0, self.shape[axis], 5))))

    def transpose(self):
        self.push(rt.Transpose(tuple(self.rng.permutation(len(self.shape)))))
