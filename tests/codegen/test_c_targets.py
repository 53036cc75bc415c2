"""One export on other processors, under QEMU and Node. Debian packages all of the toolchains."""

import numpy as np
import pytest

import nplayers as nl
from tests.support.c_programs import check, on_64_bit_arm, on_cortex_m, on_webassembly, write

pytestmark = pytest.mark.toolchains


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
    check(on_64_bit_arm(tmp_path, write(tmp_path, cases)), cases)


@pytest.mark.parametrize("compact", [False, True])
def test_a_bare_metal_cortex_m4(cases, tmp_path, compact):
    check(on_cortex_m(tmp_path, write(tmp_path, cases, compact=compact)), cases)


@pytest.mark.parametrize("flags", [[], ["-msimd128"]], ids=["scalar", "simd"])
def test_webassembly(cases, tmp_path, flags):
    check(on_webassembly(tmp_path, write(tmp_path, cases), *flags), cases)
