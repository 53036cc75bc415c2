import collections
import os

import pytest

import nplayers as nl
from nplayers.kernels import engine
from tests.support.c_programs import UNOPTIMIZED


class Counted:
    """The library, with a count of the calls of each kernel."""

    def __init__(self, library):
        self.library, self.calls = library, collections.Counter()

    def __getattr__(self, name):
        if name != "vector_lanes":
            self.calls[name] += 1
        return getattr(self.library, name)


@pytest.fixture(params=["native vectors", "16 lanes"])
def each_width(request, compiler, monkeypatch):
    """C is built for this machine, and then with AVX-512's width, which any processor can run."""
    flags = os.environ.get("NPLAYERS_CFLAGS", "")
    if request.param == "16 lanes":
        if "-DLANES" in flags:
            pytest.skip("NPLAYERS_CFLAGS has chosen a width")
        # Optimising vectors that are wider than the registers takes a compiler ten times as long.
        monkeypatch.setenv("NPLAYERS_CFLAGS", f"{flags} -DLANES=16 {UNOPTIMIZED}")
    return request.param


@pytest.fixture
def both(c_engine, monkeypatch):
    """Gives a function's results on C and on NumPy, and counts the C kernels that ran."""
    counted = Counted(engine.library())

    def run(function):
        nl.kernels.release_buffers()  # So that the sanitizers see a workspace of the exact size.
        nl.kernels.set_engine("c")
        monkeypatch.setattr(engine, "_required", counted)
        found = function()
        nl.kernels.set_engine("numpy")
        return found, function()

    run.calls = counted.calls
    return run
