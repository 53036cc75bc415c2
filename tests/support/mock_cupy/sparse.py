"""The mock's sparse matrices, which wrap SciPy's."""

import numpy as np
import scipy.sparse

from tests.support.mock_cupy import allowed
from tests.support.mock_cupy.array import check_keywords, ndarray, traffic, unwrap, wrap

# At worst: CuPy 14.3 spares some of them its checks.
_THROUGH_THE_CONSTRUCTOR = "T astype copy multiply tocoo tocsc tocsr transpose"


class spmatrix:
    """`cupyx.scipy.sparse.spmatrix`."""

    __array_priority__ = 101
    _known_canonical = False

    def __init__(self, arg1, shape=None, dtype=None, copy=False):
        if scipy.sparse.issparse(arg1):
            traffic.upload(arg1.data)
            copy = True
        elif isinstance(arg1, tuple) and isinstance(arg1[0], ndarray):
            traffic.waits += 1  # CuPy reads the indices back, to check them.
        host_class = getattr(scipy.sparse, type(self).__name__)
        self._matrix = host_class(_unwrap(arg1), shape=shape, dtype=dtype, copy=copy)
        if self._matrix.dtype.char not in "?fdFD":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")

    def get(self):
        traffic.download(self._matrix.data)
        return self._matrix.copy()

    @property
    def has_canonical_format(self):
        """CuPy asks the device once, unless it was told."""
        traffic.waits += not self._known_canonical
        self._known_canonical = True
        return self._matrix.has_canonical_format

    @has_canonical_format.setter
    def has_canonical_format(self, value):
        if value and not self._matrix.has_canonical_format:
            raise ValueError("the matrix has unsorted or repeated indices")
        self._known_canonical = value

    def __getattr__(self, name):
        traffic.waits += name in _THROUGH_THE_CONSTRUCTOR.split()
        if name in allowed.SPARSE_ATTRIBUTES.split():
            return _wrap(getattr(self._matrix, name))
        if name in allowed.SPARSE_METHODS:
            return on_device(getattr(self._matrix, name), name, allowed.SPARSE_METHODS[name])
        raise AttributeError(f"the mock's sparse matrices have no {name!r}")

    def __matmul__(self, other):
        return _product(_factor(self), _factor(other))

    def __rmatmul__(self, other):
        return _product(_factor(other), _factor(self))

    def __add__(self, other):
        return _wrap(self._matrix + _factor(other))

    def __sub__(self, other):
        return _wrap(self._matrix - _factor(other))

    def __mul__(self, number):
        return _wrap(self._matrix * float(number))

    __rmul__ = __mul__


CLASSES = {name: type(f"{name}_matrix", (spmatrix,), {}) for name in allowed.SPARSE_FORMATS.split()}


def on_device(function, name, accepted):
    """SciPy's `function` for the device's matrices, with only the `accepted` keywords."""

    def call(*arguments, **keywords):
        check_keywords(name, keywords, accepted)
        return _wrap(function(*_unwrap(arguments), **keywords))

    return call


def _factor(other):
    if not isinstance(other, spmatrix | ndarray):
        raise TypeError(f"Unsupported type {type(other)}")
    if other.ndim not in (1, 2):
        raise ValueError("could not interpret dimensions")
    if isinstance(other, ndarray) and other.ndim == 2 and other.shape[1] >= 1_048_560:
        raise ValueError("before CuPy 14.3 the dense side must have under 1,048,560 columns")
    if isinstance(other, spmatrix):
        _ = other.has_canonical_format
    return _unwrap(other)


def _product(left, right):
    product = left @ right
    traffic.launches += 1 + (isinstance(right, np.ndarray) and not right.flags.f_contiguous)
    return _wrap(np.asfortranarray(product) if isinstance(product, np.ndarray) else product)


def _unwrap(argument):
    if type(argument) in (tuple, list):
        return type(argument)(_unwrap(item) for item in argument)
    return argument._matrix if isinstance(argument, spmatrix) else unwrap(argument)


def _wrap(result):
    if not scipy.sparse.issparse(result):
        return wrap(result)
    if result.format not in CLASSES:
        result = result.tocsr()
    matrix = object.__new__(CLASSES[result.format])
    matrix._matrix = result
    return matrix
