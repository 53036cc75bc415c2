"""Gradients checked against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .backend import Array, to_device, to_host
from .tape import no_grad
from .tensor import Tensor, grad, unshared


def gradcheck(
    function: Callable[..., Tensor],
    *inputs: Any,
    eps: float = 1e-6,
    atol: float = 1e-7,
    rtol: float = 1e-5,
    seed: int = 0,
) -> bool:
    """Check the gradient of `function(*inputs)` for each input, in float64.

    Along a few random directions v, with random output weights u, the tape's ⟨∇⟨u, f⟩, v⟩ must
    equal ⟨u, f(x + eps·v) − f(x − eps·v)⟩ / (2·eps). Returns True, or raises AssertionError.
    """
    rng = np.random.default_rng(seed)
    points = [Tensor(Tensor(each).data.astype(np.float64), requires_grad=True) for each in inputs]
    output = function(*map(unshared, points))
    weights = rng.standard_normal(output.shape)

    def value(place: int, step: Array) -> float:
        moved = list(map(unshared, points))
        moved[place] = points[place] + Tensor(to_device(step, points[place].device))
        return float(np.sum(function(*moved).numpy() * weights))

    for place, gradient in enumerate(grad(output, points, weights)):
        for _ in range(3):
            direction = rng.standard_normal(gradient.shape)
            with no_grad():
                change = value(place, eps * direction) - value(place, -eps * direction)
            expected, found = change / (2 * eps), float(np.sum(to_host(gradient) * direction))
            if not abs(found - expected) <= atol + rtol * abs(expected):
                raise AssertionError(
                    f"wrong gradient for input {place}: along a random direction the tape gives "
                    f"{found:.9g} and finite differences give {expected:.9g}"
                )
    return True
