"""Random networks with branches, from all the layers and joins, each with only a `forward`.

`network(rng, shape, count)` needs no PyTorch. `twin(network)` is the same network in it.
"""

import math

import numpy as np

import nplayers as nl
from tests.support import random_layers
from tests.support.random_layers import coin, integers

MOST_NUMBERS = 500


class Network(nl.Module):
    """Steps `(function, inputs)`, where value 0 is the input and value i + 1 step i's output.

    A function takes `nl` or `torch`, that library's list of `layers`, and its inputs.
    """

    def __init__(self):
        self.layers, self.steps = [], []

    def forward(self, x):
        return self.evaluate(nl, self.layers, x)

    def evaluate(self, library, layers, x):
        values = [x]
        for function, inputs in self.steps:
            values.append(function(library, layers, *(values[each] for each in inputs)))
        return values[-1]


def network(rng, shape, count):
    """`count` steps on samples of `shape`, and then all loose ends side by side in one vector."""
    model, shapes = Network(), [shape]
    while len(model.steps) < count:
        newest = len(shapes) - 1
        first = newest if rng.random() < 0.7 else integers(rng, 0, newest)
        maker = rng.choice([_layer, _layer, _layer, _function, _join, _join])
        known = len(model.layers)
        function, others = maker(rng, model.layers, shapes, shapes[first])
        inputs = [first, *others]
        probes = [nl.Tensor(np.ones((2, *shapes[each]), np.float32)) for each in inputs]
        after = function(nl, model.eval().layers, *probes).shape[1:]
        if 4 <= math.prod(after) <= MOST_NUMBERS and len(after) <= 4:
            model.steps.append((function, inputs))
            shapes.append(after)
        else:
            del model.layers[known:]
    loose = sorted(set(range(len(shapes))).difference(*(inputs for _, inputs in model.steps)))
    model.steps.append((lambda lib, _, *xs: lib.cat([x.flatten(1) for x in xs], 1), loose))
    return model.train()


def twin(model):
    """`model` in float64 PyTorch, with the same parameters and mode but fresh statistics."""
    from tests.support import reference

    torch = reference.torch

    class Twin(torch.nn.ModuleList):
        def forward(self, x):
            return model.evaluate(torch, self, x)

    class Sum(torch.nn.ModuleList):
        def forward(self, x):
            return sum(branch(x) for branch in self)

    def convert(layer):
        if isinstance(layer, nl.Parallel):
            return Sum(map(convert, layer))
        if getattr(layer, "shortcut", None) is not None:
            return Sum(map(convert, [nl.Sequential(*layer), layer.shortcut]))
        if isinstance(layer, nl.Sequential) and isinstance(layer[0], nl.Parallel):
            return reference.ConformalLayers(*map(convert, layer))
        return reference.twin(layer)

    return Twin(map(convert, model.layers)).train(model.training)


def _ranked(name, shape):
    return getattr(nl, f"{name}{len(shape) - 1}d")


def _activation(rng, shape):
    plain = [nl.Sigmoid, nl.Tanh, nl.SiLU, nl.GELU, nl.ReLU6, nl.Hardswish, nl.Hardsigmoid]
    layers = [
        *(each() for each in plain),
        *(nl.GELU("tanh"), nl.LeakyReLU(0.2), nl.Softmax(integers(rng, 1, len(shape)))),
    ]
    return layers[rng.integers(len(layers))]


def _sample_norm(rng, shape):
    if coin(rng) and shape[-1] > 2:
        return nl.LayerNorm(shape[integers(rng, 0, len(shape) - 1) :])
    groups = [g for g in range(1, shape[0] + 1) if shape[0] % g == 0 and math.prod(shape) > 2 * g]
    return nl.GroupNorm(int(rng.choice(groups or [1])), shape[0])


def _adaptive_pool(rng, shape):
    name = "AdaptiveAvgPool" if coin(rng) else "AdaptiveMaxPool"
    return _ranked(name, shape)(integers(rng, 1, 5, len(shape) - 1))


def _zero_pad(rng, shape):
    return _ranked("ZeroPad", shape)(integers(rng, 0, 2, 2 * len(shape) - 2))


def _same(rng, shape, channels=None):
    kernel = integers(rng, 1, 4, len(shape) - 1)
    return _ranked("Conv", shape)(shape[0], channels or shape[0], kernel, padding="same")


def _branches(rng, shape):
    """RepVGG's, perhaps in a ReSPro block."""
    channels, layer = shape[0], _ranked("Conv", shape)
    branches = nl.Parallel(
        nl.Sequential(layer(channels, channels, 3, padding=1, bias=False), nl.BatchNorm(channels)),
        nl.Sequential(_same(rng, shape), nl.BatchNorm(channels)),
        nl.BatchNorm(channels),
    )
    return nl.Sequential(branches, nl.ReSPro(1.5), nl.Rescale()) if coin(rng) else branches


def _projection(rng, shape):
    activation = [nl.ReLU(), nl.ReSPro(), nl.Identity()][rng.integers(3)]
    return nl.Residual(_same(rng, shape, 3), activation, shortcut=_same(rng, shape, 3))


def _layer(rng, layers, shapes, shape):
    """A layer, which may be applied twice where it keeps the shape."""
    makers = [_activation, _activation, _sample_norm, lambda *at: random_layers.stack(*at, 2)]
    if 2 <= len(shape) <= 4:
        makers += [_adaptive_pool, _zero_pad, _same, _branches, _projection]
        makers += [random_layers.convolution, random_layers.max_pool]
    place = len(layers)
    layers.append(rng.choice(makers)(rng, shape))
    if rng.random() < 0.2 and layers[place].output_shape(shape) == shape:
        return lambda lib, own, x: own[place](own[place](x)), []
    return lambda lib, own, x: own[place](x), []


def _function(rng, layers, shapes, shape):
    axis, order = integers(rng, 1, len(shape)), (1 + rng.permutation(len(shape))).tolist()
    part = (*[slice(None)] * axis, slice(integers(rng, 0, shape[axis - 1] // 2), None, 2))
    functions = [
        lambda lib, _, x: x[part],
        lambda lib, _, x: x.permute(0, *order),
        lambda lib, _, x: x.reshape(x.shape[0], shape[0], -1),
        lambda lib, _, x: 1.5 - x / 3,
        lambda lib, _, x: x - x.mean(axis, keepdim=True) / 2,
        lambda lib, _, x: x * x.sum(axis, keepdim=True).sigmoid(),
        lambda lib, _, x: x / (1 + x**2),
        lambda lib, _, x: x.clip(-0.7, 0.9),
    ]
    return rng.choice(functions), []


def _join(rng, layers, shapes, shape):
    alike = [value for value, each in enumerate(shapes) if each == shape]
    axis = integers(rng, 1, len(shape))
    joins = [
        lambda lib, _, a, b: a + b,
        lambda lib, _, a, b: a - 0.5 * b,
        lambda lib, _, a, b: a * b.tanh(),
        lambda lib, _, a, b: lib.cat([a, b], axis),
        lambda lib, _, a, b: lib.stack([a, b], axis),
        lambda lib, _, a, b: lib.where(a > 0.123, a, b),
    ]
    return rng.choice(joins), [int(rng.choice(alike))]
