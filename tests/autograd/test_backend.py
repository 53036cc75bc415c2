"""Choosing devices, and moving between them."""

import sys

import numpy as np
import pytest

from nplayers.autograd import DeviceError, Tensor
from nplayers.autograd.backend import device_of, resolve_device, to_device, to_host


def test_a_move_keeps_values_and_copies_only_when_it_must(rng, device):
    values = rng.standard_normal((3, 4), np.float32).T
    moved = to_device(values, device)
    assert device_of(moved) == device and to_device(moved, device) is moved
    np.testing.assert_array_equal(to_host(moved), values, strict=True)


def test_auto_takes_a_gpu(mock_gpu):
    assert resolve_device("auto") == "cuda"


def test_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert resolve_device("auto") == "cpu"
    with pytest.raises(DeviceError, match=r"pip install.*cuda12"):
        resolve_device("cuda")


def test_without_a_gpu(mock_gpu, monkeypatch):
    monkeypatch.setattr("cupy.is_available", lambda: False)
    assert resolve_device("auto") == "cpu"
    with pytest.raises(DeviceError, match="no GPU"):
        resolve_device("cuda")


def test_an_unknown_device():
    with pytest.raises(ValueError, match="tpu"):
        to_device(np.zeros(1), "tpu")


def test_tensors_on_two_devices_do_not_mix(mock_gpu):
    with pytest.raises(DeviceError, match="cpu and cuda"):
        Tensor(np.ones(2)) + Tensor(np.ones(2)).to("cuda")


@pytest.mark.parametrize("fault", [OSError("libcublas.so.12: not found\nsearched"), MemoryError()])
def test_a_gpu_on_which_no_kernel_runs(fault, mock_gpu, monkeypatch, capsys):
    def multiply(a, b):
        raise fault

    monkeypatch.setattr("cupy.ndarray.__matmul__", multiply)
    assert resolve_device("auto") == resolve_device("auto") == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert "using the CPU" in line and type(fault).__name__ in line
    with pytest.raises(DeviceError, match="cannot run a kernel"):
        resolve_device("cuda")
