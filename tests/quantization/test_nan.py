"""No byte stands for NaN, so a sample that quantizes one has NaN as its outputs, everywhere."""

import subprocess

import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from tests.support import c_programs
from tests.support.checks import assert_close
from tests.support.onnx_runtime import in_onnx_runtime


@pytest.fixture(scope="module")
def case():
    """Sample 1 has a NaN, and sample 2 makes one in a square root between two integer parts."""
    rng = np.random.default_rng(0)
    stages = [
        *(rt.Quantize(1 / 64, 128), rt.Dequantize(1 / 64, 128), rt.Elementwise("power", 0.5)),
        *(rt.Quantize(1 / 128), rt.MaxPool((7,)), rt.Dequantize(1 / 128)),
    ]
    x = rng.random((4, 2, 21), np.float32)
    x[1, 1, 20], x[2, 0, 3] = np.nan, -1
    return nl.Program(stages, (2, 21)), x


def check(y, x):
    y = np.reshape(y, (4, 2, 3))
    assert np.isnan(y[1:3]).all()
    assert_close(np.float32(y[::3]), np.sqrt(x[::3]).reshape(2, 2, 3, 7).max(axis=-1), 0.02)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_in_python(case, each_engine, device):
    program, x = case[0].to(device), case[1]
    check(program(x), x)
    check([program(each[None]) for each in x], x)


@pytest.mark.parametrize("compact", [False, True])
def test_in_c(case, compact, compiler, tmp_path):
    program, x = case
    nl.export.to_c(program, tmp_path / "net.c", compact=compact)
    x.tofile(tmp_path / "x.raw")
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "net.h"
        static char workspace[NET_WORKSPACE_BYTES] __attribute__((aligned(64)));
        int main(void) {
            float x[NET_INPUT_SIZE], y[NET_OUTPUT_SIZE];
            for (FILE *file = fopen("x.raw", "rb"); fread(x, sizeof x, 1, file);) {
                net_run(x, y, workspace);
                for (int i = 0; i < NET_OUTPUT_SIZE; i++) printf("%g ", (double)y[i]);
            }
        }
    """)
    check(np.float32(c_programs.on_this_machine(tmp_path, ["main.c", "net.c"], "-O2").split()), x)


def test_compiled(case, compiler):
    check(case[0].compile()(case[1]), case[1])


@pytest.mark.filterwarnings("ignore:invalid value")
def test_in_onnx_and_back(case, tmp_path):
    program, x = case
    check(in_onnx_runtime(program, x, tmp_path), x)
    nl.export.to_onnx(program, tmp_path / "net.onnx")
    # The square root comes back as a table of bytes, so sample 2 gets its NaN from the input.
    x = x[[0, 1, 1, 3]]
    check(nl.fold(nl.from_onnx(tmp_path / "net.onnx"), (2, 21))(x), x)


def test_a_model_of_images_pays_for_no_check(case, tmp_path):
    images = nl.Program(case[0].graph, (2, 21), report={"trained_on": {"dtype": "uint8"}})
    for program, checks in (case[0], True), (images, False):
        nl.export.to_onnx(program, tmp_path / "net.onnx")
        assert (b"IsNaN" in (tmp_path / "net.onnx").read_bytes()) == checks
        source = nl.codegen.generate(program.graph, (2, 21), takes_pixels=not checks)
        assert ("output[i] = NAN" in "".join(source.text("run"))) == checks


def test_c_refuses_the_flags_that_ignore_nan(case, tmp_path):
    c_programs.need("cc")
    nl.export.to_c(case[0], tmp_path / "net.c", compact=True)
    for flags, is_refused in ("-Ofast", True), ("-Ofast -fno-fast-math", False):
        command = ["cc", "-E", *flags.split(), "net.c"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert bool(run.returncode) == ("add -fno-fast-math" in run.stderr) == is_refused
