"""The modules `cupy` and `cupyx`, put together from the allowed names."""

import operator
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import numpy as np
import scipy.sparse

from tests.support.mock_cupy import allowed, raw, sparse
from tests.support.mock_cupy.array import (
    Device,
    check_keywords,
    ndarray,
    on_device,
    operand,
    traffic,
    unwrap,
    unwrap_index,
    wrap,
)
from tests.support.mock_cupy.fusion import FUSABLE, fuse, traceable

MODULES = {}
"""What the fixture puts into `sys.modules`."""


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes (allocated: {total:,} bytes).")


class CUDARuntimeError(RuntimeError):
    pass


class MemoryPool:
    def free_all_blocks(self):
        pass

    def total_bytes(self):
        return 0

    used_bytes = total_bytes


class Stream:
    def synchronize(self):
        traffic.waits += 1


def _define(path, value):
    parent, _, name = path.rpartition(".")
    if parent not in MODULES:
        MODULES[parent] = module_from_spec(ModuleSpec(parent, None, is_package=True))
        if "." in parent:
            _define(parent, MODULES[parent])
    setattr(MODULES[parent], name, value)


def _ufunc(name):
    ufunc = getattr(np, name)
    plain = on_device(ufunc, name, allowed.UFUNC_KEYWORDS, operand)
    call = traceable(name, plain, ufunc)

    def at(a, indices, b):
        traffic.launches += 1
        ufunc.at(operand(a), unwrap_index(indices), operand(b))

    if name in allowed.UFUNCS_WITH_AT.split():
        call.at = at
    return call


def _uploading(name):
    """`array` and `asarray`, the only functions that take host data."""

    def call(source, *arguments, **keywords):
        check_keywords(name, keywords, allowed.FUNCTIONS[name])
        if isinstance(source, ndarray):
            values = getattr(np, name)(unwrap(source), *arguments, **keywords)
            traffic.launches += values is not unwrap(source)
            return source if values is unwrap(source) else wrap(values)
        if isinstance(source, list | tuple) and source and isinstance(source[0], ndarray):
            traffic.launches += len(source)
            return wrap(getattr(np, name)(unwrap(source), *arguments, **keywords))
        values = getattr(np, name)(source, *arguments, **keywords)
        traffic.upload(values)
        return wrap(values.copy("F" if values.flags.fnc else "C"))

    return call


def _poisoned(allocate):
    """A pool hands out used memory, so a value that is read before it is written must show."""

    def call(*arguments, **keywords):
        array = allocate(*arguments, **keywords)
        array.fill(np.nan if array.dtype.kind == "f" else 113)
        return array

    return call


_TAKE_NO_ARRAY = "arange broadcast_arrays einsum empty eye full linspace ones result_type zeros"


def _function(path):
    function, name = operator.attrgetter(path)(np), path.rpartition(".")[2]
    if name in ("array", "asarray"):
        return _uploading(name)
    if name in ("empty", "empty_like"):
        function = _poisoned(function)
    lifted = on_device(function, name, allowed.FUNCTIONS[path])

    def plain(first, *arguments, **keywords):
        arrays = first if isinstance(first, list | tuple) else [first]
        if name not in _TAKE_NO_ARRAY.split() and not all(isinstance(a, ndarray) for a in arrays):
            raise TypeError(f"{name}() takes device arrays, not {type(first)}")
        result = lifted(first, *arguments, **keywords)
        return wrap(np.bool_(result)) if name in ("allclose", "array_equal") else result

    return traceable(name, plain, function if name in FUSABLE.split() else None)


def _get_array_module(*arrays):
    return MODULES["cupy"] if any(isinstance(array, ndarray) for array in arrays) else np


_WRITTEN_OUT = {
    "cupy.__version__": "14.1.0",
    "cupy.asnumpy": lambda a: a.get() if isinstance(a, ndarray) else np.asarray(a),
    "cupy.cuda.Device": Device,
    "cupy.cuda.function.CNumpyArray": raw.CNumpyArray,
    "cupy.cuda.get_current_stream": Stream,
    "cupy.cuda.memory.OutOfMemoryError": OutOfMemoryError,
    "cupy.cuda.runtime.CUDARuntimeError": CUDARuntimeError,
    "cupy.cuda.runtime.deviceSynchronize": Device().synchronize,
    "cupy.cuda.runtime.driverGetVersion": lambda: 0,
    "cupy.cuda.runtime.runtimeGetVersion": lambda: 0,
    "cupy.cuda.runtime.getDevice": lambda: Device._current,
    "cupy.cuda.runtime.getDeviceCount": lambda: 2,
    "cupy.cuda.runtime.getDeviceProperties": lambda device: {"name": b"mock"},
    "cupy.cuda.runtime.memGetInfo": lambda: Device.mem_info,
    "cupy.cuda.runtime.setDevice": lambda device: Device(device).use(),
    "cupy.fuse": fuse,
    "cupy.get_array_module": _get_array_module,
    "cupy.get_default_memory_pool": MemoryPool,
    "cupy.get_default_pinned_memory_pool": MemoryPool,
    "cupy.is_available": lambda: True,
    "cupy.ndarray": ndarray,
    "cupyx.scipy.sparse.issparse": lambda x: isinstance(x, sparse.spmatrix),
    "cupyx.scipy.sparse.spmatrix": sparse.spmatrix,
}


def _assemble():
    for path, value in _WRITTEN_OUT.items():
        _define(path, value)
    if raw.COMPILER:
        _define("cupy.RawKernel", raw.RawKernel)
    for name in allowed.SHARED_WITH_NUMPY.split():
        _define(f"cupy.{name}", getattr(np, name))
    for name in allowed.UFUNCS.split():
        _define(f"cupy.{name}", _ufunc(name))
    for path in allowed.FUNCTIONS:
        _define(f"cupy.{path}", _function(path))
    for matrix_class in sparse.CLASSES.values():
        _define(f"cupyx.scipy.sparse.{matrix_class.__name__}", matrix_class)
    for name, keywords in allowed.SPARSE_FUNCTIONS.items():
        function = sparse.on_device(getattr(scipy.sparse, name), name, keywords)
        _define(f"cupyx.scipy.sparse.{name}", function)


_assemble()
