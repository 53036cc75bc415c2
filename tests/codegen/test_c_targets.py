"""One export on other processors, under QEMU and Node. Debian packages all of the toolchains."""

from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from tests.support.c_programs import STRICT, check, need, shell, write

pytestmark = pytest.mark.toolchains

# A Cortex-M starts from a table of its stack and its first function, with the FPU off.
START = """
extern void _start(void);
static void reset(void)
{
    *(volatile unsigned *)0xe000ed88 |= 0xf << 20;
    __asm__ volatile("dsb; isb");
    _start();
}
__attribute__((section(".vectors"), used))
static void *const vectors[] = {(void *)0x20400000, reset};
"""

WASI = """
const wasi = new (require("node:wasi").WASI)({version: "preview1"});
const compiled = new WebAssembly.Module(require("node:fs").readFileSync("all.wasm"));
wasi.start(new WebAssembly.Instance(compiled, {wasi_snapshot_preview1: wasi.wasiImport}));
"""


@pytest.fixture(scope="module")
def cases():
    nl.manual_seed(0)
    x = np.random.default_rng(0).random((2, 3, 16, 16), np.float32)
    model = nl.Sequential(
        *(nl.Conv2d(3, 18, 3, padding=1), nl.ReLU()),
        nl.Residual(nl.Conv2d(18, 18, 3, padding=1), nl.BatchNorm(18), nl.GELU()),
        *(nl.MaxPool2d(2), nl.Conv2d(18, 18, 3, groups=18), nl.ReLU6(), nl.Conv2d(18, 70, 1)),
        *(nl.ReSPro(), nl.AvgPool2d(2), nl.Rescale(), nl.Flatten(), nl.Linear(630, 10)),
    )
    model(x)
    return [(nl.fold(model.eval(), x.shape[1:], strategy="layers"), x)]


def test_64_bit_arm(cases, tmp_path):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    files = write(tmp_path, cases)
    shell(tmp_path, "aarch64-linux-gnu-gcc", *STRICT, "-O2", "-static", *files, "-o", "all", "-lm")
    check(shell(tmp_path, "qemu-aarch64", "all"), cases)


@pytest.mark.parametrize("compact", [False, True])
def test_a_bare_metal_cortex_m4(cases, tmp_path, compact):
    need("arm-none-eabi-gcc", "qemu-system-arm")
    (tmp_path / "start.c").write_text(START)
    files = [*write(tmp_path, cases, compact=compact), "start.c"]
    target = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
    link = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "-o", "all.elf", "-lm"]
    shell(tmp_path, "arm-none-eabi-gcc", *STRICT, "-O2", *target, *files, *link)
    board = ["-machine", "mps2-an386", "-display", "none", "-semihosting", "-kernel", "all.elf"]
    check(shell(tmp_path, "qemu-system-arm", *board), cases)


@pytest.mark.parametrize("flags", [[], ["-msimd128"]], ids=["scalar", "simd"])
def test_webassembly(cases, tmp_path, flags):
    need("clang", "wasm-ld", "node")
    if not Path("/usr/include/wasm32-wasi").is_dir():
        pytest.skip("needs wasi-libc")
    target = ["--target=wasm32-wasi", "--sysroot=/usr", *flags]
    shell(tmp_path, "clang", *STRICT, "-O2", *target, *write(tmp_path, cases), "-o", "all.wasm")
    check(shell(tmp_path, "node", "--experimental-wasi-unstable-preview1", "-e", WASI), cases)
