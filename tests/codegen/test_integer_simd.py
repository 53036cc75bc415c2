"""The int8 kernels for application processors give NumPy's integers, with every instruction set."""

import math
import platform

import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from tests.support.c_programs import (
    SANITIZED,
    STRICT,
    need,
    on_64_bit_arm,
    on_this_machine,
    on_webassembly,
    shell,
    write,
)
from tests.support.quantized import random_inputs

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")

# The two instructions, as Intel's manual defines them, for a processor that lacks them.
MOCK_VNNI = """
#include <immintrin.h>
#define __AVXVNNI__ 1
#define DOT(name, n, first, second) \\
    static __attribute__((noinline, unused)) __m256i name(__m256i sums, __m256i a, __m256i b) { \\
        union { __m256i all; unsigned at[8]; } s = {sums}; \\
        union { __m256i all; first at[8 * n]; } x = {a}; \\
        union { __m256i all; second at[8 * n]; } y = {b}; \\
        for (int i = 0; i < 8 * n; i++) s.at[i / n] += (unsigned)(x.at[i] * y.at[i]); \\
        return s.all; }
DOT(mock_dpbusd, 4, unsigned char, signed char)
DOT(mock_dpwssd, 2, short, short)
#define _mm256_dpbusd_avx_epi32 mock_dpbusd
#define _mm256_dpwssd_avx_epi32 mock_dpwssd
"""


def weights(rng, *shape, extreme=False):
    """The first and last outputs reach the largest sums that there can be, without saturating."""
    weight = rng.choice([-127, 127], shape) if extreme else rng.integers(-127, 128, shape)
    weight[0], weight[-1] = 127, -127
    rows = weight.reshape(len(weight), -1)
    gain = rng.choice([0.6, -0.6], len(rows)) / (np.sqrt((rows**2).sum(1)) + np.abs(rows.sum(1)))
    offset = 256 * 128 * (1 - gain * rows.sum(1))
    return weight.astype(np.int8), (gain * 2**32).astype(np.int32), offset.astype(np.int32)


def convolution(rng, channels, outputs, *taps, groups=1, extreme=False, residual=False, **fields):
    arrays = weights(rng, outputs, channels // groups, *taps, extreme=extreme)
    border = tuple(n // 2 for n in taps)
    fields = {"before": border, "after": border, "zero": 77, "groups": groups} | fields
    if residual:
        return rt.ResidualConvolution(*arrays, addend_multiplier=-5_000_001, **fields)
    return rt.IntegerConvolution(*arrays, **fields)


def program_of(branches):
    """Each (shape, primitive) on the input's first bytes. A join also gets them permuted."""
    size = max(math.prod(shape) for shape, _ in branches)
    nodes, ends = [(rt.Quantize(1.0), [0])], []

    def push(primitive, *inputs):
        nodes.append((primitive, inputs or [len(nodes)]))
        return len(nodes)

    for shape, primitive in branches:
        push(rt.Slice((0,), (math.prod(shape),), (1,)), 1)
        inputs = [push(rt.Reshape(shape))]
        if getattr(primitive, "arity", 1) == 2:
            inputs.append(push(rt.Lookup(np.arange(256, dtype=np.uint8) * np.uint8(37))))
        push(primitive, *inputs)
        ends.append(push(rt.Reshape((math.prod(primitive.output_shape(shape)),))))
    push(rt.Concat(0), *ends)
    push(rt.Dequantize(1.0))
    return nl.Program(rt.Graph(nodes), (size,))


@pytest.fixture(scope="module")
def case():
    rng = np.random.default_rng(0)

    def layer(shape, outputs, *taps, **fields):
        return shape, convolution(rng, shape[0], outputs, *taps, **fields)

    program = program_of(
        [
            # Winograd: whole and ragged tiles and channels, and several bands.
            layer((16, 8, 8), 16, 3, 3, extreme=True),
            layer((37, 27, 23), 37, 3, 3, residual=True, low=20, high=240),
            layer((32, 3, 4), 21, 3, 3, extreme=True, zero=255),
            layer((64, 11, 10), 48, 3, 3, before=(0, 3), after=(0, 0)),
            # The deepest for which 64 times a sum fits int32, and the next.
            layer((115, 8, 8), 16, 3, 3, extreme=True, zero=255),
            layer((116, 8, 8), 16, 3, 3, extreme=True, zero=255),
            layer((3, 70, 81), 5, 3, 3, stride=(2, 2)),
            layer((1, 13, 10), 24, 5, 4, stride=(2, 1), extreme=True),
            layer((30, 5, 3), 43, 1, 1, extreme=True, high=99),
            layer((19, 6, 5), 19, 1, 1, residual=True),
            layer((107, 3, 3), 107, 1, 1, residual=True),  # Four panels, then two, then one.
            layer((16, 7, 9), 8, 1, 1, stride=(2, 3)),
            layer((18, 33), 27, 3, groups=3, dilation=(2,)),
            layer((6, 5, 7), 12, 2, 3, groups=6),
            layer((8, 5, 6), 8, 3, 3, groups=8, extreme=True),
            layer((35, 41, 21), 35, 5, 3, groups=35, stride=(2, 2)),
            layer((5, 27), 5, 3, groups=5, residual=True),
            layer((7, 3, 2), 9, 3, 2, before=(0, 0), after=(0, 0)),
            ((1001,), rt.IntegerDense(*weights(rng, 35, 1001, extreme=True))),
            ((5, 3), rt.IntegerDense(*weights(rng, 2, 3))),
            ((3, 111), rt.IntegerAdd((9_000_001, -7_000_001), 128 * 256, low=3, high=200)),
            ((3, 111), rt.IntegerMultiply((100, 255), 17_000_001, 128 * 256)),
        ]
    )
    x = random_inputs(program.input_shape, count=4)
    x[3, :6] = [0.5, 1.5, 254.5, -3e9, 3e9, 255.5]
    return program, x


def assert_exact(printed, case):
    program, x = case
    np.testing.assert_array_equal(np.array(printed.split(), float), program(x).ravel())


def test_compiled_layers_give_the_same_integers(compiler, case):
    program, x = case
    x = x.copy()
    x[3, 6:8], x[2, 8] = [np.inf, -np.inf], np.nan
    np.testing.assert_array_equal(program.compile()(x), program(x))


def test_the_case_takes_every_kernel(case, tmp_path):
    nl.export.to_c(case[0], tmp_path / "net.c")
    body = (tmp_path / "net.c").read_text().partition("void net_run(")[2].partition("\n}")[0]
    calls = [line.strip() for line in body.splitlines()]
    sides = [call[-3] for call in calls if call.startswith("simd_winograd(")]
    assert sides == ["4", "4", "2", "4", "4", "2"]
    kernels = "direct depthwise dense add_bytes multiply_bytes look_up quantize copy_bytes"
    called = {call.removeprefix("lost |= ").partition("(")[0] for call in calls}
    assert {f"simd_{name}" for name in kernels.split()} <= called


@pytest.mark.toolchains
@pytest.mark.parametrize(
    "command",
    [
        ["gcc", *SANITIZED, "-march=native"],
        ["clang", "-O2", "-march=native"],
        pytest.param(["gcc", *SANITIZED, "-march=native", "-mno-avx512f"], marks=on_x86),
        ["gcc", "-O2", "-std=c99", "-pedantic"],
        pytest.param(["gcc", "-O1", "-U__SSE2__"], marks=on_x86),  # The plain loops.
    ],
    ids=" ".join,
)
def test_exports_on_this_machine(case, tmp_path, command):
    files = write(tmp_path, [case])
    assert_exact(on_this_machine(tmp_path, files, *command[1:], compiler=command[0]), case)


@on_x86
@pytest.mark.toolchains
def test_vnni_builds_and_is_right_with_its_instructions_mocked(case, tmp_path):
    need("gcc")
    if not np._core._multiarray_umath.__cpu_features__["AVX2"]:
        pytest.skip("needs AVX2")
    files = write(tmp_path, [case])
    for target in ("-march=alderlake", "-march=cascadelake"):
        assembly = shell(tmp_path, "gcc", *STRICT, "-O1", target, "-S", files[1], "-o", "-")
        assert "vpdpbusd" in assembly and "vpdpwssd" in assembly
    (tmp_path / "vnni.h").write_text(MOCK_VNNI)
    flags = "-O1", "-mavx2", "-include", "vnni.h"
    assert_exact(on_this_machine(tmp_path, files, *flags, compiler="gcc"), case)


@pytest.mark.toolchains
@pytest.mark.parametrize("target", ["armv8-a", "armv8.2-a+dotprod"])
def test_neon(case, tmp_path, target):
    assert_exact(on_64_bit_arm(tmp_path, write(tmp_path, [case]), f"-march={target}"), case)


@pytest.mark.toolchains
def test_webassembly(case, tmp_path):
    assert_exact(on_webassembly(tmp_path, write(tmp_path, [case]), "-msimd128"), case)
