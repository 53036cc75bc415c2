"""Real CuPy over a device that does nothing.

CuPy's own argument checks, fusion, code generation and memory pool all run, and NVRTC compiles
every kernel. The calls of the driver, cuBLAS, cuSPARSE and cuFFT end here, where they are counted.
No kernel runs, so values are for the mock in `mock_cupy/` to check: a download gives zeros.

`install` must come before the first import of CuPy in a process, and cannot be undone.
"""

import ctypes
import os
import re
import sys

MEMORY_BYTES = 24 << 30

# What `cudaDeviceGetAttribute` gives for an H100: its warp, processors and compute capability.
_ATTRIBUTES = {10: 32, 16: 132, 75: 9, 76: 0}
_MOST_THREADS, _CUSPARSE_VERSION = 1024, 12510
_COPIES = {1: "upload", 2: "download"}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_set_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


class NullDevice:
    """What CuPy has asked of the device.

    Attributes:
        calls: The name of each kernel, library call, fill, copy and upload since `reset`.
        stalls: Likewise for what makes the host wait: downloads, waits and `memGetInfo`.
        answer: What the download of a single bool or int64 gives.
    """

    def __init__(self):
        self.calls, self.stalls, self.answer = [], [], 0
        self._kernels, self._sizes, self._pinned = [], {}, {}
        self._top = 1 << 40

    def reset(self):
        self.calls.clear()
        self.stalls.clear()

    def _replace(self, module, **functions):
        """For Python, and for the compiled modules, which read a pointer when they are imported."""
        for name, function in functions.items():
            setattr(module, name, function)
            if (capsule := module.__pyx_capi__.get(name)) is None:
                continue
            result, listed = re.fullmatch(
                r"(.*?)\((.*)\)", _capsule_name(capsule).decode()
            ).groups()
            given = [each for each in listed.split(", ") if not re.search("^void$|skip_dis", each)]
            callback = ctypes.PYFUNCTYPE(*map(_c_type, [result, *given]))(function)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # CuPy calls it even at exit.
            _set_capsule(capsule, ctypes.cast(callback, ctypes.c_void_p))

    def _replace_runtime(self, runtime):
        def stall(name):
            return lambda *_: self.stalls.append(name)

        def fill(*_):
            self.calls.append("fill")

        ignored = "_ensure_context eventDestroy eventRecord setDevice streamWaitEvent"
        waits = "deviceSynchronize eventSynchronize streamSynchronize"
        zeros = "eventQuery getDevice streamIsCapturing"
        self._replace(
            runtime,
            **dict.fromkeys(ignored.split(), _nothing),
            **dict.fromkeys(zeros.split(), lambda *_: 0),
            **{name: stall(name) for name in waits.split()},
            deviceGetAttribute=lambda attribute, _: _ATTRIBUTES.get(attribute, _MOST_THREADS),
            driverGetVersion=runtime._getLocalRuntimeVersion,
            runtimeGetVersion=runtime._getLocalRuntimeVersion,
            eventCreateWithFlags=lambda _: 1,
            getDeviceCount=lambda: 1,
            getDeviceProperties=lambda _: {"name": b"null device"},
            pointerGetAttributes=lambda _: runtime.PointerAttributes(0, 0, 0, 0),
            pointerGetMemoryType=lambda _: 0,
            malloc=self._allocate,
            free=self._sizes.pop,
            hostAlloc=self._pin,
            freeHost=self._pinned.pop,
            memGetInfo=self._memory,
            memcpy=self._copy,
            memcpyAsync=self._copy,
            memset=fill,
            memsetAsync=fill,
        )

    def _replace_driver(self, driver):
        def find(module, name):
            self._kernels.append(name)
            return len(self._kernels)

        self._replace(
            driver,
            funcGetAttribute=lambda *_: _MOST_THREADS,
            launchKernel=lambda kernel, *_: self.calls.append(self._kernels[kernel - 1]),
            moduleGetFunction=find,
            moduleLoadData=lambda _: 1,
            moduleUnload=_nothing,
        )

    def _replace_library(self, module, work):
        """Every function gives a handle, and those whose names match `work` count as calls."""
        for name, value in [*vars(module).items()]:
            if (
                callable(value)
                and not isinstance(value, type)
                and not re.search("^_|_version", name)
            ):
                setattr(module, name, self._counted(name) if re.search(work, name) else _handle)

    def _counted(self, name):
        return lambda *_: self.calls.append(name)

    def _allocate(self, size):
        address, self._top = self._top, self._top + size + -size % 512
        self._sizes[address] = size
        return address

    def _pin(self, size, flags):
        block = ctypes.create_string_buffer(size)
        self._pinned[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def _memory(self):
        self.stalls.append("memGetInfo")
        return MEMORY_BYTES - sum(self._sizes.values()), MEMORY_BYTES

    def _copy(self, target, source, size, kind, *stream):
        if (name := _COPIES.get(kind, "copy")) == "download":
            ctypes.memset(target, 0, size)
            ctypes.memset(target, self.answer, size in (1, 8))
        (self.stalls if name == "download" else self.calls).append(name)


device = NullDevice()


def install(compiles=True):
    """Put `device` under CuPy. Unless it `compiles`, NVRTC is left out too."""
    assert "cupy" not in sys.modules, "CuPy has already taken the driver's own functions"
    os.environ["NPLAYERS_CHECK_GPU"] = "0"
    # CUB's reductions call the driver from C++. CuPy's own take their place, one launch for one.
    os.environ["CUPY_ACCELERATORS"] = ""
    from cupy_backends.cuda.api import driver, runtime

    device._replace_runtime(runtime)
    device._replace_driver(driver)

    from cupy.cuda import compiler, cufft
    from cupy_backends.cuda.libs import cublas, cusparse

    device._replace_library(cublas, "gemm")
    device._replace_library(cusparse, "^(sp(MM|MV|GEMM_copy)|.*2(csr|coo|csc).*|.*ToDense)$")
    cusparse.getVersion = lambda _: _CUSPARSE_VERSION
    if not compiles:
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"  # No cache may keep these binaries.
        compiler._compile_using_nvrtc_no_warning = lambda *_: (b"no code", None)
    cufft.Plan1d = _Plan
    _Plan.fft = device._counted("fft")


class _Plan:
    """In place of cuFFT's plan, for transforms to and from real numbers."""

    work_area = gpus = None

    def __init__(self, length, *_, **__):
        self._length = length

    _create = classmethod(type.__call__)

    def get_output_array(self, array):
        is_real = array.dtype.kind == "f"
        dtype = array.dtype.char.swapcase()  # "f" and "F" are a real type and its complex one.
        shape = *array.shape[:-1], self._length // 2 + 1 if is_real else self._length
        return sys.modules["cupy"].empty(shape, dtype)


def _c_type(declaration):
    if declaration.endswith("*"):
        return ctypes.py_object if "opt_args" not in declaration else ctypes.c_void_p
    return ctypes.c_int if declaration.endswith("int") else ctypes.c_size_t


def _nothing(*_):
    return None


def _handle(*_):
    return 1
