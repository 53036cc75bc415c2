"""An array's address for ctypes, in a tenth of the time of `array.ctypes`."""

import ctypes
from typing import Any

import numpy as np

ALIGNED_IN_C_ORDER = 0x101
"""Two bits of `array.flags.num`."""

# In NumPy's C API, the address is the first field after the header that every object has.
_FIELD = object.__basicsize__


class Pointer(ctypes.c_void_p):
    """An address that keeps its array alive."""

    __slots__ = ("array",)
    array: Any


def address_of(array: np.ndarray) -> int:
    """As `pointer_to`, as a number."""
    return ctypes.c_size_t.from_address(id(array) + _FIELD).value


def pointer_to(array: np.ndarray) -> Pointer:
    """The address of the first element. It must be given nothing but a NumPy array."""
    pointer = Pointer.from_address(id(array) + _FIELD)
    pointer.array = array
    return pointer
