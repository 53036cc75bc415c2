"""Choosing the engine, building it, and what happens when that fails."""

import collections
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import nplayers as nl
from nplayers.kernels import engine
from nplayers.native import BuildError, building
from tests.support.checks import assert_close

SOURCE = "int answer(void) { return 42; }\n"
posix = pytest.mark.skipif(os.name != "posix", reason="uses a shell script, signals or fork")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NPLAYERS_CACHE", str(tmp_path / "a cache [1]"))
    return tmp_path / "a cache [1]"


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def network():
    nl.manual_seed(0)
    return nl.Sequential(
        *(nl.Conv2d(3, 16, 3), nl.BatchNorm(16), nl.ReLU(), nl.Conv2d(16, 24, 3), nl.PReLU()),
        *(nl.MaxPool2d(2), nl.Conv2d(24, 24, 3, groups=24), nl.Conv2d(24, 8, 1), nl.ReSPro()),
        *(nl.AvgPool2d(2), nl.Rescale(), nl.Flatten(), nl.Linear(8 * 36, 10)),
    )


def gradients(x):
    model = network()
    (model(x) ** 2).sum().backward()
    return np.concatenate([parameter.grad.ravel() for parameter in model.parameters()])


@pytest.fixture
def batch(rng):
    return rng.normal(size=(37, 3, 32, 32)).astype(np.float32)


def test_the_choice_is_the_call_then_the_variable_then_auto(monkeypatch):
    monkeypatch.delenv("NPLAYERS_ENGINE", raising=False)
    assert nl.kernels.get_engine() == "auto"
    monkeypatch.setenv("NPLAYERS_ENGINE", "numpy")
    assert nl.kernels.get_engine() == "numpy"
    monkeypatch.setenv("NPLAYERS_ENGINE", "fast")
    with pytest.raises(ValueError, match="NPLAYERS_ENGINE must be"):
        nl.kernels.get_engine()
    nl.kernels.set_engine("auto")
    assert nl.kernels.get_engine() == "auto"
    with pytest.raises(ValueError, match="not 'C'"):
        nl.kernels.set_engine("C")


def test_a_first_backward_pass_turns_c_on_for_all_but_programs(compiler, monkeypatch, batch):
    monkeypatch.delenv("NPLAYERS_ENGINE", raising=False)
    monkeypatch.setattr(engine, "_has_seen_backward", False)
    model = network().eval()
    program = nl.fold(model, batch.shape[1:])
    before = program(batch), program(batch[:1])
    nl.Parameter(np.ones(3)).sum().backward()  # C has no kernels for float64.
    assert model(batch).requires_grad and engine.library() is None
    model(batch).sum().backward()
    assert engine.library() is not None
    np.testing.assert_equal((program(batch), program(batch[:1])), before)
    nl.set_engine("numpy")
    assert engine.library() is None


def test_a_loop_without_a_compiler_is_told_so_once(no_compiler, monkeypatch, capsys, batch):
    monkeypatch.delenv("NPLAYERS_ENGINE", raising=False)
    monkeypatch.setattr(engine, "_has_seen_backward", False)
    np.testing.assert_array_equal(gradients(batch[:2]), gradients(batch[:2]))
    assert capsys.readouterr().err.count("training on NumPy") == 1


def test_kernels_do_not_keep_reading_the_variable(monkeypatch, batch):
    monkeypatch.delenv("NPLAYERS_ENGINE", raising=False)
    reads, read = [], engine.get_engine
    monkeypatch.setattr(engine, "get_engine", lambda: reads.append(None) or read())
    network()(batch[:2])
    assert len(reads) == 1


def test_the_variable_alone_chooses_c(compiler, monkeypatch):
    monkeypatch.setenv("NPLAYERS_ENGINE", "c")
    assert engine.library() is not None


def test_auto_uses_c_only_while_training(compiler):
    nl.kernels.set_engine("auto")
    assert engine.library() is None
    with engine.training() as name:
        assert name == "c" and engine.library() is not None
    assert engine.library() is None
    with engine.training(has_kernels=False) as name:
        assert name == "numpy" and engine.library() is None


@posix
@pytest.mark.parametrize("fault", ["none", "missing", "fails", "silent", "quotes", "cache"])
def test_a_failure_is_one_line_on_auto_and_an_error_on_c(
    fault, cache, monkeypatch, capsys, request
):
    cure, cause = "set CC", ""
    if fault == "none":
        request.getfixturevalue("no_compiler")
        cure = "pip install ziglang"
    elif fault == "missing":
        monkeypatch.setenv("CC", cause := "no-such-compiler")
    elif fault == "quotes":
        monkeypatch.setenv("CC", "'gcc")
        cure = "CC cannot be read"
    else:
        body = "exit 0" if fault == "silent" else "echo out of cheese >&2; exit 1"
        monkeypatch.setenv("CC", script(cache.parent / "cc", body))
        cause = "out of cheese" if fault == "fails" else ""
    if fault == "cache":
        cache.write_text("a file, where a folder should be")
        cure = "set NPLAYERS_CACHE"

    nl.kernels.set_engine("auto")
    with engine.training() as name:
        assert name == "numpy" and engine.library() is None
    (line,) = (each for each in capsys.readouterr().err.splitlines() if "building" not in each)
    assert "NumPy" in line and cure in line
    with pytest.raises(BuildError, match=cure) as raised:
        nl.kernels.set_engine("c")
    assert cause in str(raised.value)
    assert nl.kernels.get_engine() == "auto"


def test_a_library_is_built_once_for_its_source_and_flags(compiler, cache, monkeypatch):
    builds = []

    def answer(source):
        return building.load("test", source, lambda: builds.append(source) or [source]).answer()

    assert [answer(SOURCE), answer(SOURCE), answer(SOURCE.replace("42", "7"))] == [42, 42, 7]
    assert len(builds) == 2
    monkeypatch.setenv("NPLAYERS_CFLAGS", "-O0")
    answer(SOURCE)
    monkeypatch.setattr(building, "_processor", lambda: ["another"])
    answer(SOURCE)
    assert len(builds) == 4
    assert len(list((cache / "native").iterdir())) == 4  # And no drafts.


LOAD = f"""
from nplayers.native import building
assert building.load("test", "", lambda: print("built") or [{SOURCE!r}]).answer() == 42
"""


def load_elsewhere():
    return subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE, text=True)


def test_processes_build_at_once_and_a_damaged_library_is_built_again(compiler, cache):
    for process in [load_elsewhere() for _ in range(3)]:
        process.communicate()
        assert process.returncode == 0
    for damage in (lambda whole: whole[:1000], lambda whole: whole[:-9] + b"x" + whole[-8:]):
        for path in (cache / "native").iterdir():
            path.write_bytes(damage(path.read_bytes()))
        process = load_elsewhere()
        assert (process.communicate()[0], process.returncode) == ("built\n", 0)


@posix
def test_ctrl_c_stops_a_build_and_leaves_nothing(cache, monkeypatch):
    started = cache.parent / "started"
    monkeypatch.setenv("CC", script(cache.parent / "cc", f"touch '{started}'; exec sleep 600"))
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = subprocess.Popen([sys.executable, "-c", handler + LOAD], stderr=subprocess.PIPE)
    while not started.exists() and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert not list((cache / "native").iterdir())


def test_a_network_has_numpys_gradients(both, batch):
    found, reference = both(lambda: gradients(batch))
    np.testing.assert_allclose(found, reference, atol=2e-3 * np.abs(reference).max())
    assert {"winograd", "direct", "depthwise", "pool", "moments", "sample_dots"} <= set(both.calls)


def test_results_do_not_depend_on_the_threads(c_engine, batch, monkeypatch):
    results = []
    for count in (1, 2, 3, 7):
        monkeypatch.setattr(nl.kernels.threads, "_threads", count)
        results.append(gradients(batch))
    assert all(np.array_equal(results[0], each) for each in results)


@posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_children_share_the_kernels(c_engine, batch, monkeypatch):
    monkeypatch.setattr(nl.kernels.threads, "_threads", 3)
    model = network().eval()
    wanted, agreed, stop = model(batch).numpy(), [], threading.Event()

    def serve():
        while not stop.is_set():
            agreed.append(np.array_equal(model(batch).numpy(), wanted))

    threads = [threading.Thread(target=serve) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(4):
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(int(not np.array_equal(model(batch).numpy(), wanted)))
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert agreed and all(agreed)


def test_your_own_loop_calls_the_kernels_that_fit_calls(both, batch):
    labels = np.arange(len(batch)) % 10

    def own_loop():
        model = network()
        optimizer = nl.Adam(model.parameters())
        nl.cross_entropy(model(batch), labels).backward()
        optimizer.step()

    def calls_of_fit(steps):
        both.calls.clear()
        options = {"max_steps": steps, "replay": False, "progress": False}
        both(lambda: nl.fit(network(), (batch, labels), **options))
        return both.calls.copy()

    both(own_loop)
    own = both.calls + collections.Counter(take_batch=1)
    assert (
        own == calls_of_fit(2) - calls_of_fit(1) and own["winograd_with_gradient"] and own["adam"]
    )


class Excited(nl.Module):
    def forward(self, x):
        return x * x.mean((2, 3), keepdims=True).sigmoid() + x.amax(1, keepdims=True)


def test_a_compiled_model_is_right_with_vectors_of_each_width(each_width, rng):
    nl.manual_seed(0)
    model = nl.Sequential(
        *(nl.Conv2d(3, 5, 5, padding=2), nl.ReLU(), nl.Conv2d(5, 20, 3, padding=1), nl.ReLU6()),
        nl.Residual(nl.Conv2d(20, 35, 3, padding=1), nl.PReLU(35), nl.Conv2d(35, 20, 3, padding=1)),
        *(nl.MaxPool2d(2), nl.Conv2d(20, 20, 3, groups=20), nl.ReLU(), Excited()),
        *(nl.Conv2d(20, 70, 1), nl.ReLU(), nl.AvgPool2d(2, 2, 1), nl.Conv2d(70, 48, 3, padding=1)),
        *(nl.ReSPro(), nl.Flatten(), nl.Linear(48 * 4 * 6, 12, bias=False)),
    )
    program, x = nl.fold(model, (3, 18, 24)), rng.normal(size=(2, 3, 18, 24)).astype(np.float32)
    assert_close(program.compile()(x), model.eval()(x).numpy(), 1e-4)
