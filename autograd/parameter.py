"""The tensors that a model learns, and the generator behind their initial values."""

from typing import Any

import numpy as np

from .backend import Array
from .tensor import Tensor

_generator = np.random.default_rng()


class Parameter(Tensor):
    """A tensor that a module learns: `Module.parameters()` finds it, and it has a gradient."""

    __slots__ = ()
    _is_weight = True

    def __init__(self, array: Any, requires_grad: bool = True) -> None:
        super().__init__(array, requires_grad)

    def __eq__(self, other: Any) -> Any:
        """As a tensor's; but `if` and `in` ask of two parameters whether they are the same one."""
        if not isinstance(other, Parameter):
            return super().__eq__(other)
        alike = (self.shape, self.device) == (other.shape, other.device)
        return _Identity(self.data == other.data, self is other) if alike else False

    def __ne__(self, other: Any) -> Any:
        if not isinstance(other, Parameter):
            return super().__ne__(other)
        alike = (self.shape, self.device) == (other.shape, other.device)
        return _Identity(self.data != other.data, self is not other) if alike else True

    __hash__ = object.__hash__


class _Identity(Tensor):
    """A comparison of two parameters, element by element, with a truth value of its own."""

    __slots__ = ("_truth",)

    def __init__(self, array: Array, truth: bool) -> None:
        super().__init__(array)
        self._truth = truth

    def __bool__(self) -> bool:
        return self._truth


def manual_seed(seed: int) -> None:
    """Seed the library's generator, so that weights and dropout repeat on every device."""
    global _generator
    _generator = np.random.default_rng(seed)


def generator() -> np.random.Generator:
    """The library's generator. It lives on the host."""
    return _generator
