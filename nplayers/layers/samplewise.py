"""Ops with one float64 number for each sample, of which ReSPro and Rescale are made."""

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array, fused
from nplayers.kernels import samples


def norms(x: Tensor) -> Tensor:
    """The Euclidean norm of each sample. Its gradient at 0 is 0."""
    data = x.data
    found = samples.norms(data)
    return record(found, [x], lambda g: [samples.scale(data, samples.quotient(g, found))])


def scale(x: Tensor, factors: Tensor) -> Tensor:
    """Each sample times its factor."""
    data, by, wanted = x.data, factors.data, factors.requires_grad

    def backward(g: Array) -> list[Array | None]:
        return [samples.scale(g, by), samples.dots(data, g) if wanted else None]

    return record(samples.scale(data, by), [x, factors], backward)


def divide(values: Array, divisors: Tensor) -> Tensor:
    """Constant `values` over `divisors`; 0, with gradient 0, where a divisor is 0."""
    by = divisors.data
    found = samples.quotient(values, by)
    return record(found, [divisors], lambda g: [_divisor_gradient(g, found, by)])


@fused
def _divisor_gradient(g: Array, quotients: Array, divisors: Array) -> Array:
    return -samples.quotient(g * quotients, divisors)
