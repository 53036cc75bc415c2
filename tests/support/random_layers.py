"""Random layers and stacks of them. Each function takes a generator and one sample's shape."""

import math

import numpy as np

import nplayers as nl


def integers(rng, low, high, count=None):
    """From `low` to `high` inclusive, as Python numbers."""
    values = rng.integers(low, high, count, endpoint=True).tolist()
    return values if count is None else tuple(values)


def coin(rng):
    return bool(rng.integers(2))


def _class_for(name, shape):
    return getattr(nl, f"{name}{len(shape) - 1}d")


def _window(rng, sizes, most_dilation=1, pooling=False):
    """A kernel size, stride, padding and dilation that fit `sizes`."""
    axes = []
    while len(axes) < len(sizes):
        kernel, dilation = integers(rng, 1, 4), integers(rng, 1, most_dilation)
        padding = integers(rng, 0, kernel // 2 if pooling else 3)
        if dilation * (kernel - 1) < sizes[len(axes)] + (0 if pooling else 2 * padding):
            axes.append((kernel, int(rng.choice([1, 1, 2, 3])), padding, dilation))
    return tuple(zip(*axes, strict=True))


def _channels(rng, channels):
    groups = int(rng.choice([g for g in range(1, channels + 1) if channels % g == 0] + [1]))
    return groups * integers(rng, 1, max(1, 5 // groups)), groups


def convolution(rng, shape, **options):
    out_channels, groups = _channels(rng, shape[0])
    window = _window(rng, shape[1:], most_dilation=2)
    return _class_for("Conv", shape)(
        shape[0], out_channels, *window, groups=groups, bias=coin(rng), **options
    )


def transposed_convolution(rng, shape, **options):
    out_channels, groups = _channels(rng, shape[0])
    while True:
        kernel, stride, padding, dilation = np.array(_window(rng, shape[1:], most_dilation=2))
        if np.all((np.array(shape[1:]) - 1) * stride + dilation * (kernel - 1) >= 2 * padding):
            break
    sizes = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    sizes["output_padding"] = rng.integers(np.maximum(stride, dilation))
    options |= {name: tuple(values.tolist()) for name, values in sizes.items()}
    return _class_for("ConvTranspose", shape)(
        shape[0], out_channels, groups=groups, bias=coin(rng), **options
    )


def tensor_convolution(rng, shape, **options):
    contract = shape[integers(rng, 3, len(shape)) :]
    produce = integers(rng, 1, 3, integers(rng, 0, 2))
    kernel, stride, padding, _ = _window(rng, shape[1:3])
    return nl.TensorConv2d(
        shape[0],
        integers(rng, 1, 3),
        kernel,
        contract,
        produce,
        stride,
        padding,
        coin(rng),
        **options,
    )


def average_pool(rng, shape, **options):
    window = _window(rng, shape[1:], pooling=True)[:3]
    options |= {"ceil_mode": coin(rng), "count_include_pad": coin(rng)}
    return _class_for("AvgPool", shape)(*window, **options)


def max_pool(rng, shape):
    window = _window(rng, shape[1:], most_dilation=2, pooling=True)
    return _class_for("MaxPool", shape)(*window, ceil_mode=coin(rng))


def respro(rng, shape):
    return nl.ReSPro([None, None, 0.7, 3.0][rng.integers(4)])


def linear_layer(rng, shape):
    makers = [
        lambda rng, shape: nl.Linear(shape[-1], integers(rng, 2, 5), bias=coin(rng)),
        lambda rng, shape: nl.BatchNorm(shape[0]),
        lambda rng, shape: [nl.Identity(), nl.Dropout(0.0), nl.Flatten()][rng.integers(3)],
        _skip,
    ]
    if 2 <= len(shape) <= 4:
        makers += [convolution, convolution, convolution, transposed_convolution, average_pool]
    if len(shape) == 3:
        makers.append(lambda rng, shape: nl.ToNeurons())
    if len(shape) >= 4:
        makers += [tensor_convolution] * 3
    return rng.choice(makers)(rng, shape)


def _skip(rng, shape):
    return nl.Residual(*_shape_keeping(rng, shape), nl.BatchNorm(shape[0]))


def _shape_keeping(rng, shape):
    if 2 <= len(shape) <= 4:
        return [_class_for("Conv", shape)(shape[0], shape[0], 3, padding=1, bias=coin(rng))]
    return [nl.Linear(shape[-1], shape[-1], bias=coin(rng))]


def _other_layer(rng, shape):
    makers = [
        lambda rng, shape: nl.ReLU(),
        lambda rng, shape: nl.PReLU(shape[0] if coin(rng) else 1),
        lambda rng, shape: nl.Hardtanh(-1.5, 2.0),
        lambda rng, shape: nl.Rescale(),
        lambda rng, shape: nl.Normalize(*rng.uniform(0.5, 1.5, (2, shape[0])).tolist()),
        lambda rng, shape: nl.Residual(*_shape_keeping(rng, shape), nl.ReSPro()),
        lambda rng, shape: nl.Residual(nl.PReLU(), *_shape_keeping(rng, shape)),
        lambda rng, shape: block(rng, shape, 3),
        lambda rng, shape: stack(rng, shape, 2),
    ]
    if 2 <= len(shape) <= 4:
        makers.append(max_pool)
    return rng.choice(makers)(rng, shape)


def _layers(rng, shape, count, makers, most=600):
    layers = []
    while len(layers) < count:
        layer = rng.choice(makers)(rng, shape)
        after = layer.output_shape(shape)
        if 4 <= math.prod(after) <= most and len(after) <= 6:
            layers.append(layer)
            shape = after
    return layers


def block(rng, shape, count):
    return nl.ConformalLayers(*_layers(rng, shape, count, [linear_layer, linear_layer, respro]))


def local_block(rng, shape, count):
    """A block of sliding windows only, so that its Q is banded."""

    def window(rng, shape):
        plain = [convolution, convolution, transposed_convolution, average_pool, _skip]
        return rng.choice(plain if len(shape) <= 4 else [tensor_convolution])(rng, shape)

    layers = _layers(rng, shape, count, [window, window, respro], most=3000)
    return nl.ConformalLayers(*layers, nl.ReSPro())


def stack(rng, shape, count):
    """A `Sequential` of `count` layers of any kind, containers among them."""
    makers = [linear_layer] * 4 + [respro] * 2 + [_other_layer] * 2
    return nl.Sequential(*_layers(rng, shape, count, makers))


def seeded(seed):
    """A generator for a test's choices, with the library's own seeded alike."""
    nl.manual_seed(seed)
    return np.random.default_rng(seed)


def sample_shape(rng, axes):
    """A small shape with channels and `axes` spatial axes."""
    return integers(rng, 1 if axes else 4, 6), *integers(rng, 3, {1: 14, 2: 8}.get(axes, 4), axes)
