"""Ops with one float64 number for each sample, of which ReSPro and Rescale are made."""

from nplayers.autograd import Tensor, record
from nplayers.autograd.backend import Array
from nplayers.kernels import samples


def norms(x: Tensor) -> Tensor:
    """The Euclidean norm of each sample. Its gradient at 0 is 0."""
    data = x.data
    found = samples.norms(data)
    return record(found, [x], lambda g: [samples.scale(data, g * samples.reciprocal(found))])


def scale(x: Tensor, factors: Tensor) -> Tensor:
    """Each sample times its factor."""
    data, by, wanted = x.data, factors.data, factors.requires_grad

    def backward(g: Array) -> list[Array | None]:
        return [samples.scale(g, by), samples.dots(data, g) if wanted else None]

    return record(samples.scale(data, by), [x, factors], backward)


def reciprocal(values: Tensor) -> Tensor:
    """1 / values, and 0, with gradient 0, where a value is 0."""
    inverse = samples.reciprocal(values.data)
    return record(inverse, [values], lambda g: [-(g * inverse) * inverse])
