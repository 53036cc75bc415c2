"""All that the stand-in allows is in the real CuPy, which can be imported without a GPU."""

import inspect
import re
from pkgutil import resolve_name

import pytest

from tests import standin
from tests.standin import allowed, sparse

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


@pytest.mark.parametrize("name", standin.MODULES)
def test_names(name):
    real = resolve_name(name)
    assert {
        member for member in public(standin.MODULES[name]) if not hasattr(real, member)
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
    ours = standin.MODULES["cupy"]
    array = addressless((2, 3), "float32")
    assert set(dir(ours.ndarray)) - set(dir(array)) <= {"_values", "__weakref__"}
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
