"""Comparisons that the tests of layers, models and folds share."""

import numpy as np

import nplayers as nl
from nplayers.autograd.backend import device_of, to_device, to_host

TOLERANCE = {np.float64: 1e-10, np.float32: 5e-5}
LAYOUTS = ("channels-first", "channels-last", "batch-last", "strided")


def assert_close(actual, expected, tolerance=1e-10):
    """Equal shapes, and values within `tolerance` of the largest expected one."""
    actual, expected = to_host(actual), to_host(expected)
    assert actual.shape == expected.shape
    assert np.isfinite(expected).all()
    largest = float(np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def joined(arrays):
    """Gradients as one vector, since a few of them are zero in truth and noise in practice."""
    return np.concatenate([np.zeros(0), *(to_host(array).ravel() for array in arrays)])


def laid_out(array, layout, device):
    """A copy of `array` on `device` with other strides, read-only where that can be said."""
    if layout == "strided":
        result = to_device(np.repeat(array[..., ::-1], 2, axis=-1), device)[..., ::-2]
    else:
        axes = list(range(array.ndim))
        if layout != "channels-first" and array.ndim > 1:
            axes.append(axes.pop(1 if layout == "channels-last" else 0))
        stored = to_device(array.transpose(axes).copy(), device)
        result = stored.transpose(np.argsort(axes).tolist())
    if device == "cpu":
        result.flags.writeable = False
    return result


def shaken(model, rng):
    """`model` with each parameter moved off its initial value, such as a scale of exactly 1."""
    for parameter in model.parameters():
        values = parameter.numpy()
        noise = 0.3 * (np.abs(values).max() or 1) * rng.standard_normal(values.shape)
        parameter.data = to_device((values + noise).astype(values.dtype), parameter.device)
    return model


def assert_matches_pytorch(model, shape, rng, device, dtype=np.float64, tolerance=None, twin=None):
    """Compare the output and all gradients, for a random batch, upstream gradient and layouts."""
    from tests.support import reference  # Skips the test where there is no PyTorch.

    tolerance = tolerance or TOLERANCE[dtype]
    model.to(device, dtype).zero_grad()
    twin = twin or reference.twin(model)
    twin.zero_grad()
    batch = rng.standard_normal(shape).astype(dtype)
    twin_input = reference.torch.tensor(batch.astype(np.float64), requires_grad=True)
    expected = twin(twin_input)
    upstream = rng.standard_normal(expected.shape).astype(dtype)
    expected.backward(reference.torch.tensor(upstream.astype(np.float64)))

    x = nl.Tensor(laid_out(batch, rng.choice(LAYOUTS), device), requires_grad=True)
    output_grad = laid_out(upstream, rng.choice(LAYOUTS), device)
    y = model(x)
    y.backward(output_grad)

    assert_close(y.data, expected.detach().numpy(), tolerance)
    assert_close(x.grad, twin_input.grad.numpy(), tolerance)
    assert_close(
        joined(parameter.grad for parameter in model.parameters()),
        joined(parameter.grad.numpy() for parameter in twin.parameters()),
        tolerance,
    )
    assert model.output_shape(shape[1:]) == y.shape[1:]
    assert (y.dtype, y.device) == (dtype, device)
    for leaf in (x, *model.parameters()):
        assert (leaf.grad.shape, leaf.grad.dtype) == (leaf.shape, dtype)
        assert device_of(leaf.grad) == device
    np.testing.assert_array_equal(x.numpy(), batch)
    np.testing.assert_array_equal(to_host(output_grad), upstream)
