"""All that the mock allows is in the real CuPy, and the library's kernels compile in it.

Neither takes a GPU: CuPy imports and traces without a driver, and NVRTC compiles without one.
"""

import contextlib
import inspect
import re
import sys
import weakref
from pkgutil import resolve_name

import numpy as np
import pytest

from nplayers.autograd.backend import fused
from nplayers.kernels.cuda import launching
from tests.support import mock_cupy
from tests.support.mock_cupy import allowed, raw, sparse

cupy = pytest.importorskip("cupy")


def public(namespace):
    return {name for name in dir(namespace) if not name.startswith("_")}


def keywords_of(function):
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A compiled function has its signature atop its docstring.
        return set(re.findall(r"\w+", function.__doc__.splitlines()[0]))
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return {*parameters, *re.findall(r"'(\w+)'", inspect.getsource(function))}
    return set(parameters)


def addressless(shape, dtype):
    """A real CuPy array over memory that is never touched, which takes no driver to make."""
    memory = cupy.cuda.UnownedMemory(4096, 1 << 30, None, device_id=0)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


@pytest.mark.parametrize("name", mock_cupy.MODULES)
def test_names(name):
    real = resolve_name(name)
    assert {
        member for member in public(mock_cupy.MODULES[name]) if not hasattr(real, member)
    } == set()


@pytest.mark.parametrize(
    ("namespace", "table"),
    [
        ("cupy", allowed.FUNCTIONS),
        ("cupy.ndarray", allowed.METHODS),
        ("cupyx.scipy.sparse", allowed.SPARSE_FUNCTIONS),
        ("cupyx.scipy.sparse.csr_matrix", allowed.SPARSE_METHODS),
    ],
)
def test_keywords(namespace, table):
    for name, keywords in table.items():
        function = resolve_name(f"{namespace}.{name}")
        assert not keywords or set(keywords.split()) <= keywords_of(function), name


def test_ufuncs():
    for name in allowed.UFUNCS.split():
        assert isinstance(getattr(cupy, name), cupy.ufunc), name
    for name in allowed.UFUNCS_WITH_AT.split():
        assert callable(getattr(cupy, name).at), name


def test_members_of_arrays():
    ours = mock_cupy.MODULES["cupy"]
    array = addressless((2, 3), "float32")
    pythons = {"__weakref__", "__slotnames__"}  # The second comes when any test copies an array.
    assert set(dir(ours.ndarray)) - set(dir(array)) - pythons <= {"_values"}
    assert public(ours.ones(1).flags) <= public(array.flags)
    assert public(ours.cuda.Device) <= public(cupy.cuda.Device)
    assert public(ours.cuda.get_current_stream()) <= public(cupy.cuda.Stream)
    assert public(ours.get_default_memory_pool()) <= public(cupy.cuda.MemoryPool)


def test_members_of_sparse_matrices():
    """Some are set by the constructors, which cannot run here."""
    classes = [resolve_name(f"cupyx.scipy.sparse.{name}_matrix") for name in sparse.CLASSES]
    sources = "".join(inspect.getsource(base) for real in classes for base in real.__mro__[:3])
    members = set(re.findall(r"self\.(\w+) =", sources)).union(*map(public, classes))
    assert set(allowed.SPARSE_ATTRIBUTES.split()) <= members


def fused_functions():
    marker = fused(abs).__code__
    modules = [module for name, module in sys.modules.items() if name.startswith("nplayers.")]
    members = {id(member): member for module in modules for member in vars(module).values()}
    found = [f.__wrapped__ for f in members.values() if getattr(f, "__code__", None) is marker]
    assert found
    return found


def traced(function, dtype):
    """The kernel that CuPy makes of `function`. The arrays are empty, so it is never launched."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    arguments = [0.5 if p.annotation is float else addressless((0,), dtype) for p in parameters]
    fusion = cupy.fuse(function)
    with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # Comes after the tracing.
        fusion(*arguments)
    ((kernel, _),) = fusion._memo.values()
    return kernel


@pytest.mark.parametrize("function", fused_functions(), ids=lambda f: f.__name__)
@pytest.mark.parametrize(("dtype", "ctype"), [("float32", "float"), ("float64", "double")])
def test_fused_function_is_one_kernel_in_its_arrays_precision(function, dtype, ctype):
    kernel = traced(function, dtype)
    assert isinstance(kernel, cupy.ElementwiseKernel)
    asked = {"double"} if "np.float64" in inspect.getsource(function) else set()
    assert set(re.findall(r"typedef (.+) \w+_type;", kernel.preamble)) <= {ctype, "bool", *asked}


def compiled(source):
    """NVRTC's assembly for `source`, and its warnings."""
    nvrtc = cupy.cuda.nvrtc
    try:
        nvrtc.getVersion()
    except (OSError, RuntimeError):
        pytest.skip("needs NVRTC")
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["--std=c++17"])
        return nvrtc.getPTX(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def test_what_the_cuda_kernels_assume():
    array = addressless((2,), "float32")
    finalizer = weakref.finalize(array, int)
    del array
    assert not finalizer.alive
    structure = launching.by_value(np.zeros(2, np.int32))
    assert cupy.cuda.function.CNumpyArray(structure).ptr == structure.ctypes.data  # It is no copy.
    assert resolve_name("cupyx.scipy.sparse.csr_matrix").has_canonical_format.fset


@pytest.mark.parametrize("real", launching.REALS.values())
def test_cuda_kernels_compile_without_warnings_or_spills(real):
    for source in set(launching.sources(real).values()):
        assembly, warnings = compiled(source)
        names = {name for name, _ in raw.KERNEL.findall(source)}
        assert names == set(re.findall(r"\.entry (\w+)", assembly.decode())) != set()
        assert not warnings.strip("\0")
        # Each thread would copy a structure that spilled from the arguments into local memory.
        assert b".local" not in assembly, names
