"""Reverse-mode differentiation over NumPy or CuPy arrays."""

from .backend import DeviceError
from .checking import gradcheck
from .contraction import einsum
from .parameter import Parameter, manual_seed
from .tape import no_grad
from .tensor import Tensor, grad, record

__all__ = [
    "DeviceError",
    "Parameter",
    "Tensor",
    "einsum",
    "grad",
    "gradcheck",
    "manual_seed",
    "no_grad",
    "record",
]
