"""Fixtures that all tests share: seeds, devices and the real data sets."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from nplayers.autograd.backend import free_bytes, resolve_device
from nplayers.kernels import engine
from nplayers.kernels.cuda.checking import is_verified
from nplayers.kernels.cuda.launching import REALS
from nplayers.native import BuildError, compilers
from tests.support import mock_cupy


def pytest_addoption(parser):
    parser.addoption(
        "--toolchains", action="store_true", help="also build exports with every toolchain there is"
    )
    parser.addoption(
        "--gpu",
        action="store_true",
        help='run "cuda" tests on a real GPU instead of the mock; add -m gpu for only those',
    )


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "toolchains" in item.keywords and not config.getoption("--toolchains"):
            item.add_marker(pytest.mark.skip(reason="builds much C: add --toolchains"))


def pytest_collection_finish():
    # Or each full collection of garbage would walk all the tests, and all that they import.
    gc.collect()
    gc.freeze()


def pytest_configure(config):
    # MPICH's ranks sleep while they wait. By default they spin, on cores that the others need.
    os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
    config.addinivalue_line("markers", "toolchains: builds C with many compilers, in minutes")
    config.addinivalue_line("markers", 'gpu: runs on "cuda": the mock, or a GPU with --gpu')


@pytest.fixture(scope="session", autouse=True)
def offline(request, tmp_path_factory):
    """No test, and no process that one starts, downloads or touches the user's cache."""
    folder = tmp_path_factory.getbasetemp()
    # The workers of a run share their caches, so that they build each library once.
    shared = folder.parent if hasattr(request.config, "workerinput") else folder
    (shared / "mock-kernels").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPLAYERS_OFFLINE", "1")
        patch.setenv("NPLAYERS_CACHE", str(shared / "shared-cache"))
        patch.setenv("MOCK_CUPY_CACHE", str(shared / "mock-kernels"))
        yield


@pytest.fixture(autouse=True)
def own_engine(monkeypatch):
    """A test's choice of engine ends with it, and its backward passes stay on the reference."""
    monkeypatch.setattr(engine, "_chosen", None)
    monkeypatch.setattr(engine, "_loaded", None)
    monkeypatch.setattr(engine, "_has_seen_backward", True)
    monkeypatch.setattr(engine, "_required", None)
    monkeypatch.setattr(engine, "_may_ask_for_c", True)


@pytest.fixture(scope="session")
def compiler():
    """The C compiler's command. A test that takes this skips where there is none."""
    try:
        return compilers.compiler()
    except BuildError as error:
        pytest.skip(str(error))


@pytest.fixture
def no_compiler(tmp_path, monkeypatch):
    """A machine with no compiler of its own, and without the extra."""
    monkeypatch.setenv("PATH", str(tmp_path / "no programs"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)


@pytest.fixture
def no_matplotlib(monkeypatch):
    """No plots are drawn, here or in a process started here. They cost more than a small run."""
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    hiding = Path(__file__).with_name("support") / "no_matplotlib"
    monkeypatch.setenv("PYTHONPATH", str(hiding), prepend=os.pathsep)


@pytest.fixture
def silent_engine(own_engine, monkeypatch):
    """Training prints no note about its engine: C is already built, or else NumPy is asked for."""
    with engine.training(quiet=True) as fastest:
        if fastest == "numpy":
            monkeypatch.setenv("NPLAYERS_ENGINE", "numpy")


@pytest.fixture
def c_engine(compiler, own_engine):
    engine.set_engine("c")


@pytest.fixture(params=["numpy", "c"])
def each_engine(request, own_engine):
    """Each engine in turn."""
    if request.param == "c":
        request.getfixturevalue("compiler")
    engine.set_engine(request.param)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def test_data():
    """The folder of real data sets and reference vectors.

    It holds cifar-10-batches-py, mnist, tiny-imagenet-200, cifar-10-c-sample, photos, signals,
    tables, gestures, fan and digits; ONNX files in models and more-models; and vectors in golden.
    """
    folder = os.environ.get("NPLAYERS_TEST_DATA")
    if not folder:
        pytest.skip("NPLAYERS_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def mock_gpu(request, monkeypatch):
    """Install the mock as CuPy, and give its count of transfers and waits."""
    if request.config.getoption("--gpu"):
        pytest.skip("counts the mock's transfers")
    for name, module in mock_cupy.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    # What happens on the first use of a GPU is no part of a test's counts.
    free_bytes()
    for dtype in REALS:
        is_verified(print, dtype)
    mock_cupy.traffic.reset()
    return mock_cupy.traffic


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each device in turn."""
    if request.param == "cuda" and not request.config.getoption("--gpu"):
        request.getfixturevalue("mock_gpu")
    return resolve_device(request.param)
