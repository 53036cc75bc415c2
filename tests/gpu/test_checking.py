"""The comparison of each CUDA kernel with CuPy's plain operations, on the first use of a GPU."""

import re
import sys

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import DEVICE_REPLACEMENTS
from nplayers.kernels.cuda import checking, launching
from nplayers.kernels.cuda.probes import probes
from tests.support.checks import assert_close
from tests.support.replaying import trained

pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def restart(device, tmp_path, monkeypatch):
    """An empty cache folder, and a function that forgets what a new process would not know."""
    if not launching.can_launch():
        pytest.skip("the mock's kernels need C++")

    def forget():
        checking._faulty.cache_clear()
        launching._kernel.cache_clear()

    monkeypatch.setenv("NPLAYERS_CACHE", str(tmp_path))
    forget()
    yield forget
    forget()


@pytest.fixture
def damage(monkeypatch):
    """Change the text of the float32 kernels."""

    def change(old, new):
        sources = launching.sources("float")
        names = [name for name, text in sources.items() if old in text]
        assert names
        for name in names:
            monkeypatch.setitem(sources, name, sources[name].replace(old, new))

    return change


def losses(device):
    def make():
        return nl.Sequential(
            *(nl.Conv2d(3, 4, 3, bias=False), nl.BatchNorm2d(4), nl.PReLU(), nl.MaxPool2d(2)),
            *(nl.Dropout(), nl.Flatten(), nl.Linear(16, 3)),
        ).to(device)

    pixels = np.random.default_rng(0).integers(256, size=(20, 3, 6, 6), dtype=np.uint8)
    options = {"epochs": 1, "batch_size": 4, "lr": 0.05, "crop": 1, "clip_grad_norm": 1.0}
    return np.array(trained(make, (pixels, np.arange(20) % 3), None, **options)[1].step_losses)


@pytest.mark.parametrize("dtype", launching.REALS)
def test_every_kernel_is_tried_and_passes(dtype, monkeypatch):
    names, find = set(), launching._kernel
    with monkeypatch.context() as patch:
        patch.setattr(launching, "_kernel", lambda *key: names.add(key[0]) or find(*key))
        assert checking.faults(dtype) == {}
    assert probes(dtype).keys() == DEVICE_REPLACEMENTS.keys()
    assert names == launching.sources("float").keys()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("x[i] = sum;", "x[i] = -sum;", "convolution.transpose, pooling.average_transpose"),
        ("*new_seen = *seen + 1", "*new_seen = *seen", "batch_norm.track"),
        ("p.second[i] * n.b", "p.second[i] * n.a", "updates.adam_step"),
        ("s.width - 1 - x", "x", "batches.take"),
        (
            "copy.source[from]",
            "copy.source[i]",
            "convolution.held, layout.copy, backend.write_each",
        ),
        ("x[input] * g[i]", "x[input]", "convolution.weight_gradient"),
        ("struct Mass", "no C++ struct Mass", "softmax.cross_entropy"),
    ],
)
def test_a_broken_kernel_is_replaced_with_one_line(old, new, named, damage, capsys):
    nl.set_engine("numpy")
    damage(old, new)
    assert_close(losses("cuda"), losses("cpu"), 1e-4)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(f"CUDA kernels for {named}.* failed their check .* plain operations", line)


def test_it_runs_once_for_each_card_and_version(restart, damage, monkeypatch, tmp_path, capsys):
    runs = []
    monkeypatch.setattr(
        checking, "faults", lambda dtype: runs.append(dtype) or {"samples.dots": "no"}
    )

    def checks_again():
        before = len(runs)
        restart()
        assert not checking.is_verified(nl.kernels.samples.dots)
        assert checking.is_verified(nl.kernels.samples.norms)
        assert len(capsys.readouterr().err.splitlines()) == 1
        return len(runs) > before

    assert checks_again() and not checks_again()
    monkeypatch.setattr(checking, "card_name", lambda: "another card")
    assert checks_again() and not checks_again()
    monkeypatch.setattr(sys.modules["cupy"], "__version__", "99")
    assert checks_again()
    damage("0x85EBCA6Bu", "1")
    assert checks_again()
    for path in (tmp_path / "gpu").iterdir():
        path.write_text("{", encoding="utf-8")
    assert checks_again() and not checks_again()


def test_the_variable_skips_it(damage, monkeypatch, tmp_path):
    monkeypatch.setenv("NPLAYERS_CHECK_GPU", "0")
    damage("0x85EBCA6Bu", "1")
    assert checking.is_verified(nl.kernels.random.dropout_factors) and not list(tmp_path.iterdir())
