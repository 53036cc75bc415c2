"""`cupy.RawKernel`: the CUDA source is compiled as C++, and its threads run one after another.

So a kernel's arithmetic and indexing are checked, provided that its threads do not cooperate:
`__shared__`, barriers and atomics do not compile here.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support.mock_cupy.array import ndarray, traffic, unwrap

COMPILER = shutil.which("c++")
KERNEL = re.compile(r'extern "C" __global__ void (\w+)\(([^)]*)\)')

_PRELUDE = """
extern "C" double sqrt(double), erfc(double), exp(double), log(double);
#define __global__
#define __device__ static
#define __align__(bytes) alignas(bytes)
static thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim;
"""
# Backwards, so that a kernel cannot rely on an earlier thread having run.
_LAUNCHER = """
extern "C" const int sizes_of_{name}[] = {{{sizes}}};
extern "C" void launch_{name}(unsigned blocks, unsigned threads, void **given) {{
    blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x--;)
        for (threadIdx.x = threads; threadIdx.x--;) {name}({arguments});
}}
"""
_MOST_ARGUMENT_BYTES = 4096


class CNumpyArray:
    """A pointer to a host array, whose bytes a launch reads."""

    def __init__(self, array):
        self.array = array


class RawKernel:
    """Refuses arguments that a GPU would silently misread."""

    def __init__(self, code, name):
        self.code, self.name = code, name

    def __call__(self, grid, block, args):
        library, signatures, dtypes = _compiled(self.code)
        (blocks,), (threads,), types = grid, block, signatures[self.name]
        sizes = (ctypes.c_int * len(types)).in_dll(library, f"sizes_of_{self.name}")
        values = [_by_value(each, kind, dtypes) for each, kind in zip(args, types, strict=True)]
        if [value.nbytes for value in values] != list(sizes) or sum(sizes) > _MOST_ARGUMENT_BYTES:
            raise TypeError(f"{self.name} takes arguments of {list(sizes)} bytes")
        if not (0 < blocks < 2**31 and 0 < threads <= 1024):
            raise ValueError(f"cannot launch {blocks} blocks of {threads} threads")
        traffic.launches += 1
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        getattr(library, f"launch_{self.name}")(blocks, threads, addresses)


def _by_value(argument, kind, dtypes):
    if isinstance(argument, CNumpyArray):
        argument = argument.array[()] if argument.array.ndim == 0 else argument.array
    dtype = dtypes.get(kind.removeprefix("const ").strip(" *"))
    if kind.endswith("*"):
        if type(argument) is np.uint64 and not argument:
            return np.array(argument)
        if not isinstance(argument, ndarray) or not argument.flags.c_contiguous:
            raise TypeError(f"{kind} takes a contiguous device array")
        value = np.array(unwrap(argument).ctypes.data, np.uint64)
    elif isinstance(argument, np.generic | np.ndarray) and argument.size == 1:
        value = np.array(argument)
    else:
        raise TypeError(f"{kind} takes a NumPy scalar or structure, not {type(argument)}")
    if dtype is not None and argument.dtype != dtype:
        raise TypeError(f"{kind} was given {argument.dtype}")
    return value


@functools.cache
def _compiled(code):
    signatures = {
        name: [re.sub(r"\w+$", "", each.strip()).strip() for each in parameters.split(",")]
        for name, parameters in KERNEL.findall(code)
    }
    launchers = "".join(
        _LAUNCHER.format(
            name=name,
            sizes=", ".join(f"sizeof({kind})" for kind in types),
            arguments=", ".join(f"*({kind} *)given[{i}]" for i, kind in enumerate(types)),
        )
        for name, types in signatures.items()
    )
    dtypes = {"int": np.int32, "unsigned": np.uint32, "float": np.float32, "double": np.float64}
    dtypes["long long"] = np.int64
    dtypes |= {new: dtypes[old] for old, new in re.findall(r"typedef (float|double) (\w+);", code)}
    return _library(_PRELUDE + code + launchers), signatures, dtypes


def _library(source):
    """Processes share what they build in the folder `MOCK_CUPY_CACHE`, if that is set."""
    cache = os.environ.get("MOCK_CUPY_CACHE")
    with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as folder:
        path = Path(cache or folder, f"{hashlib.sha256(source.encode()).hexdigest()[:24]}.so")
        if not path.exists():
            draft = Path(folder, "kernels.so")
            command = [COMPILER, "-std=c++17", "-O2", "-shared", "-fPIC", "-xc++", "-", "-o", draft]
            subprocess.run(command, input=source, encoding="utf-8", check=True)
            # Windows cannot replace a library that another process has built meanwhile, and loaded.
            with contextlib.suppress(PermissionError):
                draft.replace(path)
        return ctypes.CDLL(str(path))
