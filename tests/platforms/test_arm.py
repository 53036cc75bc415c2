"""64-bit Arm: the engine under QEMU, and the engine and the exports built for macOS."""

import re
import sys

import numpy as np
import pytest

import nplayers as nl
from nplayers.native import building, compilers
from tests.support.c_programs import STRICT, need, shell, write
from tests.support.mpi import ROOT
from tests.support.tiny import images

pytestmark = pytest.mark.toolchains

MAC = ["-target", "aarch64-macos", "-mcpu=apple_m1"]
# The start of a 64-bit Mach-O file for arm64, whose next word but one is its kind.
MACH_O = bytes.fromhex("cffaedfe0c000001")
EXECUTABLE, LIBRARY = 2, 6


def test_the_neon_kernels_give_what_numpy_gives():
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    files = [f"tests/native/test_{name}.py" for name in ("kernels", "strided", "batches", "sound")]
    # Without 16 lanes, and without the largest arrays, which would take as long as all the rest.
    left_out = "lanes or many_tasks or caches or large_transposed or (few_channels and size3)"
    chosen = ["-p", "tests.support.neon", "-k", f"not ({left_out})"]
    printed = shell(ROOT, sys.executable, "-m", "pytest", "-q", *chosen, *files)
    assert int(re.search(r"(\d+) passed", printed)[1]) > 500


@pytest.fixture
def build_for_a_mac(tmp_path):
    if not (zig := compilers.extra_compiler()):
        pytest.skip("needs ziglang")

    def build(*arguments):
        compilers.run_compiler([*zig, *MAC, *STRICT, *arguments, "-lm"], tmp_path / "built")
        built = (tmp_path / "built").read_bytes()
        assert built.startswith(MACH_O)
        return built[12], built

    return build


def test_the_engine_builds_for_macos(build_for_a_mac, tmp_path):
    (tmp_path / "library.c").write_text(source := building.training_source(), "utf-8")
    kind, built = build_for_a_mac(*building._FLAGS, "library.c")
    kernels = re.findall(r"(?m)^EXPORT \w+ (\w+)\(", source)
    assert kind == LIBRARY and "replay" in kernels
    assert [name for name in kernels if f"_{name}\0".encode() not in built] == []


def test_float_and_int8_exports_build_for_macos(build_for_a_mac, tmp_path):
    nl.manual_seed(0)
    x = images(32)[0].astype(np.float32) / 255
    layers = nl.Conv2d(2, 16, 3), nl.ReLU(), nl.MaxPool2d(2), nl.Flatten(), nl.Linear(144, 3)
    program = nl.fold(nl.Sequential(*layers).eval(), x.shape[1:])
    files = write(tmp_path, [(program, x[:1]), (nl.quantize(program, x), x[:1])])
    assert build_for_a_mac("-O2", *files)[0] == EXECUTABLE
