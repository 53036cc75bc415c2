"""The mock's array. It wraps a NumPy array, since `np.asarray` sees through a subclass."""

import ctypes
import operator
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tests.support.mock_cupy import allowed


@dataclass
class Traffic:
    """Copies to and from the device, unless empty, waits, and launches.

    A copy to the host is also a wait. A launch is any call that computes, fills or copies on the
    device: a view or an allocation is none, and a call to cuBLAS or cuSPARSE is one.
    """

    launches: int = 0
    to_device: int = 0
    to_host: int = 0
    waits: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0

    def reset(self):
        self.__init__()

    def upload(self, array):
        self.to_device += array.size > 0
        self.bytes_to_device += array.nbytes

    def download(self, array):
        self.to_host += array.size > 0
        self.bytes_to_host += array.nbytes
        self.waits += array.size > 0


traffic = Traffic()


class Device:
    """`cupy.cuda.Device`. There are two, with 8 GiB each."""

    _current = id = 0
    mem_info = (8 << 30, 8 << 30)

    def __init__(self, device=None):
        self.id = Device._current if device is None else device

    def use(self):
        Device._current = self.id

    def __enter__(self):
        self._before = Device()
        self.use()
        return self

    def __exit__(self, *error):
        self._before.use()

    def synchronize(self):
        traffic.waits += 1


class MemoryPointer:
    """An address, which keeps its memory alive."""

    def __init__(self, mem, ptr):
        self.mem, self.ptr = mem, ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr + offset)

    def __sub__(self, offset):
        return self + -offset


class ndarray:
    """`cupy.ndarray`. Most of its methods and operators are added below, from `allowed`."""

    __module__ = "cupy"  # opt_einsum picks its backend by this.
    __slots__ = ("__weakref__", "_values", "device")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, values, dtype=None, memptr=None, strides=None):
        """From NumPy's array; or as CuPy's, from a shape and memory that must be large enough."""
        if memptr is not None:
            low, high = byte_bounds(memptr.mem)
            block = (ctypes.c_byte * (high - low)).from_address(low)
            block.owner = memptr.mem
            values = np.ndarray(values, dtype, block, memptr.ptr - low, strides)
        if values.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {values.dtype}")
        self._values, self.device = values, Device()

    @property
    def flags(self):
        flags = self._values.flags
        return SimpleNamespace(**{name: getattr(flags, name) for name in allowed.FLAGS.split()})

    @property
    def data(self):
        return MemoryPointer(self._values, self._values.ctypes.data)

    def get(self, *, order="C"):
        traffic.download(self._values)
        return self._values.copy(order)

    def set(self, arr):
        if (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise ValueError(f"cannot set {self.dtype}{self.shape} from {arr.dtype}{arr.shape}")
        traffic.upload(arr)
        self._values[...] = arr

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, specification):
        return format(self.get(), specification)

    def __repr__(self):
        return f"mock {self._values!r}"

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index):
        result = unwrap(self)[unwrap_index(index)]
        traffic.launches += _is_new(result, [self])
        return wrap(result)

    def __setitem__(self, index, value):
        target, source = unwrap(self), operand(value)
        traffic.launches += target.size > 0
        target[unwrap_index(index)] = source

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        if "out" in keywords:
            (keywords["out"],) = keywords["out"]
        return getattr(getattr(sys.modules["cupy"], ufunc.__name__), method)(*inputs, **keywords)

    def __array_function__(self, function, types, arguments, keywords):
        module = sys.modules[function.__module__.replace("numpy", "cupy", 1)]
        return getattr(module, function.__name__)(*arguments, **keywords)


def wrap(result):
    """Put a result of NumPy's on the device. A scalar becomes a 0-d array, as in CuPy."""
    if isinstance(result, np.ndarray | np.generic):
        return ndarray(np.asarray(result))
    if isinstance(result, tuple | list):
        return type(result)(wrap(item) for item in result)
    return result


def unwrap(argument):
    """The NumPy values of an argument, in which no host array may take part."""
    if isinstance(argument, ndarray):
        if argument.device.id != Device._current:
            raise ValueError(f"an array of GPU {argument.device.id} met GPU {Device._current}")
        return argument._values
    if isinstance(argument, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>: a host array met the device")
    if type(argument) in (tuple, list):
        return type(argument)(unwrap(item) for item in argument)
    return argument


def operand(argument):
    """The values of a ufunc's argument: a device array or a number."""
    if not isinstance(argument, ndarray | int | float | complex | np.generic):
        raise TypeError(f"Unsupported type {type(argument)}")
    return unwrap(argument)


def unwrap_index(index):
    """An index for NumPy. CuPy uploads host indices, and waits to learn a mask's count."""
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, list | np.ndarray):
            part = np.asarray(part)
            traffic.upload(part)
        elif isinstance(part, ndarray):
            part = part._values
            traffic.waits += part.dtype == bool
        parts.append(part)
    # With an ellipsis NumPy gives a 0-d view where it would give a scalar, as CuPy does.
    return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)


def check_keywords(name, keywords, accepted):
    if keywords and (unknown := set(keywords) - set(accepted.split())):
        raise TypeError(f"the mock's {name}() does not take {sorted(unknown)}")


# All other results are in C order whatever their inputs' layout, as CuPy allocates them.
_KEEP_LAYOUT = """
    array as_strided asarray asfortranarray astype broadcast_to copy diagonal einsum empty
    empty_like expand_dims flip full full_like moveaxis ones ones_like reshape sliding_window_view
    squeeze swapaxes transpose view zeros zeros_like
"""
_SIZED_BY_VALUES = "bincount flatnonzero nonzero unique"
_IN_PLACE = "copyto fill put_along_axis"
_BY_PART = "concatenate hstack stack vstack"


def _is_new(result, arguments):
    """Whether `result` has values, and is no view of an argument."""
    arrays = [each._values for each in arguments if isinstance(each, ndarray)]
    is_array = isinstance(result, np.ndarray | np.generic) and result.size > 0
    return is_array and not any(np.may_share_memory(result, each) for each in arrays)


def _launches(name, arguments, result, out):
    if name in ("empty", "empty_like"):
        return 0
    if name in _BY_PART.split():
        return len(arguments[0])
    in_place = name in _IN_PLACE.split() or name in _IN_PLACE_OPERATORS
    is_ufunc = isinstance(getattr(np, name, None), np.ufunc)
    through_temporary = name == "matmul" and out is not None and not out.flags.c_contiguous
    writes = in_place or is_ufunc or out is not None
    return (writes or _is_new(result, arguments)) + through_temporary


def _for_cublas(*operands):
    """CuPy copies the operands of a product that cuBLAS cannot read where they lie."""
    stack = np.broadcast_shapes(*(each.shape[:-2] for each in operands))
    for each in operands:
        if not (each.flags.c_contiguous or (each.flags.f_contiguous and not stack)):
            traffic.launches += 1
            each = each.copy()
        yield each


def on_device(function, name, accepted, convert=unwrap):
    """NumPy's `function` for device arrays, with only the `accepted` keywords."""
    keeps_layout, waits = name in _KEEP_LAYOUT.split(), name in _SIZED_BY_VALUES.split()

    def call(*arguments, **keywords):
        check_keywords(name, keywords, accepted)
        traffic.waits += waits
        values = [*map(convert, arguments)]
        if name in ("dot", "matmul"):
            values[:2] = _for_cublas(*values[:2])
        with np.errstate(all="ignore"):
            result = function(*values, **{key: unwrap(item) for key, item in keywords.items()})
        traffic.launches += _launches(name, arguments, result, keywords.get("out"))
        if keywords.get("out") is not None:
            return keywords["out"]
        if isinstance(result, np.ndarray) and not keeps_layout:
            result = np.asarray(result, order="C")
        return wrap(result)

    return call


BINARY_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
COMPARISONS = "lt le eq ne ge gt"
_IN_PLACE_OPERATORS = {f"i{name}" for name in BINARY_OPERATORS.split()}


def reflected(function):
    return lambda self, other: function(other, self)


def _add_operators():
    def lift(name):
        return on_device(getattr(operator, f"__{name}__"), name, "", operand)

    def in_place(function):
        def call(self, other):
            function(self, other)
            return self

        return call

    for name in f"{BINARY_OPERATORS} {COMPARISONS} matmul neg pos abs invert".split():
        setattr(ndarray, f"__{name}__", lift(name))
    for name in f"{BINARY_OPERATORS} matmul".split():
        setattr(ndarray, f"__r{name}__", reflected(lift(name)))
    for name in BINARY_OPERATORS.split():
        setattr(ndarray, f"__i{name}__", in_place(lift(f"i{name}")))

    def defer(function):
        """Let a sparse matrix or a Tensor on the right answer, as CuPy does."""

        def call(self, other):
            outranked = getattr(other, "__array_priority__", 0) > self.__array_priority__
            if outranked or getattr(other, "__array_ufunc__", 0) is None:
                return NotImplemented
            return function(self, other)

        return call

    for name in f"{BINARY_OPERATORS} matmul".split():
        setattr(ndarray, f"__{name}__", defer(getattr(ndarray, f"__{name}__")))


def _add_members():
    for name in allowed.ATTRIBUTES.split():
        setattr(ndarray, name, property(lambda self, name=name: wrap(getattr(self._values, name))))
    for name, keywords in allowed.METHODS.items():
        setattr(ndarray, name, on_device(getattr(np.ndarray, name), name, keywords))

    copying_astype = ndarray.astype

    def astype(self, *arguments, **keywords):
        result = copying_astype(self, *arguments, **keywords)
        return self if result._values is self._values else result

    ndarray.astype = astype


_add_operators()
_add_members()
