"""Calls from several threads and from forked workers, and BLAS's setting after them."""

import ctypes
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import threadpoolctl

import nplayers as nl
from nplayers.kernels import blas, buffers
from nplayers.kernels.threads import map_tiles, serial_blas

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def limits():
    found = threadpoolctl.threadpool_info()
    return {each["num_threads"] for each in found if "numpy" in each["filepath"]}


@pytest.fixture(autouse=True)
def two_threads():
    """Two of ours and two of BLAS's, with no thread owning BLAS's setting."""
    before, original = nl.get_num_threads(), threadpoolctl.threadpool_info()

    def set_blas(limit):
        disown = getattr(threadpoolctl.OpenBLASController, "clear_controlling_thread", None)
        if disown:
            disown(force=True)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(threadpoolctl.threadpool_limits, limit, "blas").result()

    if not limits():
        pytest.skip("needs NumPy's own OpenBLAS")
    set_blas(2)
    nl.set_num_threads(2)
    yield
    nl.set_num_threads(before)
    set_blas(original)


@contextmanager
def held_by_another_thread(context):
    entered, leave = threading.Event(), threading.Event()

    def hold():
        with context:
            entered.set()
            leave.wait(60)

    thread = threading.Thread(target=hold)
    thread.start()
    entered.wait(60)
    try:
        yield
    finally:
        leave.set()
        thread.join()


def assert_passes_in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


@pytest.fixture
def serve(rng):
    """Calls a program, and checks its answer."""
    model = nl.Sequential(nl.Conv2d(3, 16, 3), nl.ReLU(), nl.Conv2d(16, 8, 3), nl.MaxPool2d(2))
    program, batch = nl.fold(model, (3, 24, 24)), rng.standard_normal((40, 3, 24, 24), np.float32)
    expected = program(batch)
    return lambda: np.testing.assert_array_equal(program(batch), expected)


def test_the_last_thread_to_leave_restores_what_the_first_found():
    with ThreadPoolExecutor(1) as first:
        first.submit(serial_blas.__enter__).result()
        with serial_blas:
            first.submit(serial_blas.__exit__).result()
            assert limits() == {1}
        assert limits() == {2}


def test_three_threads_share_a_program(serve):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: serve(), range(12)))
        assert limits() == {2}


def test_the_user_can_still_set_blas_from_any_thread(serve):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(serve).result()
        with threadpoolctl.threadpool_limits(3, "blas"):
            assert limits() == {3}
            with held_by_another_thread(serial_blas):
                assert limits() == {1}
            assert limits() == {3}


def test_a_limit_chosen_during_a_call_stays():
    with held_by_another_thread(serial_blas):
        threadpoolctl.threadpool_limits(3, "blas")
    assert limits() == {3}


@pytest.mark.parametrize("library", ["mkl", "accelerate"])
def test_a_limit_for_each_thread(library, monkeypatch, request):
    """On mocks of the two libraries. In both, a thread starts with the value 0."""
    local = threading.local()

    def get():
        return getattr(local, "limit", 0)

    def swap(limit):
        previous, local.limit = get(), limit
        return previous

    found = []
    if library == "mkl":
        dynlib = SimpleNamespace(MKL_Set_Num_Threads_Local=swap)
        found.append(SimpleNamespace(internal_api="mkl", dynlib=dynlib))
    else:
        accelerate = SimpleNamespace(BLASGetThreading=get, BLASSetThreading=swap)
        monkeypatch.setattr(sys, "platform", "darwin")
        monkeypatch.setattr(ctypes, "CDLL", lambda path: accelerate)
    controller = SimpleNamespace(select=lambda user_api: SimpleNamespace(lib_controllers=found))
    monkeypatch.setattr(threadpoolctl, "ThreadpoolController", lambda: controller)
    blas.settings.cache_clear()
    request.addfinalizer(blas.settings.cache_clear)
    blas.settings()
    monkeypatch.undo()

    both = threading.Barrier(2, timeout=20)

    def tile(_):
        both.wait()
        return get()

    with held_by_another_thread(serial_blas):
        assert map_tiles(tile, range(2), np.empty(0)) == [1, 1]
        assert get() == 0


@forks
def test_a_child_gets_the_users_setting_though_a_thread_was_inside(serve, monkeypatch):
    def check():
        assert limits() == {2}
        serve()
        assert limits() == {2}

    monkeypatch.setattr(blas, "_FORK_PATIENCE_SECONDS", 0.01)
    with held_by_another_thread(serial_blas):
        assert_passes_in_a_child(check)
        assert limits() == {1}
    assert limits() == {2}


@forks
def test_a_child_does_not_wait_for_the_buffers_lock(serve):
    with held_by_another_thread(buffers._pool._lock):
        assert_passes_in_a_child(serve)


@forks
def test_forks_while_threads_serve(serve):
    stop = threading.Event()

    def keep_serving():
        while not stop.is_set():
            serve()

    with ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(keep_serving) for _ in range(2)]
        try:
            for _ in range(9):
                assert_passes_in_a_child(serve)
        finally:
            stop.set()
    for server in servers:
        server.result()
