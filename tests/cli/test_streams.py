"""Closed pipes, full disks, closed streams and narrow encodings, in real processes."""

import io
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import nplayers as nl
from nplayers.cli.errors import exit_status
from tests.support.tiny import write_npz

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
PROGRAMS = [path for path in sorted(SCRIPTS.rglob("*.py")) if b"__main__" in path.read_bytes()]
PROGRAMS = [path for path in PROGRAMS if path.parent.name != "benchmarking"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and sh")
SMALL_DISK = """
import resource, signal, sys
from nplayers.cli import main

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, no_matplotlib):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    nl.fold(nl.Linear(2, 2), (2,)).save("model.h5")


def shell(line, **options):
    command = ["sh", "-c", f'"$0" -m nplayers {line}', sys.executable]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=120, **options)


@linux_only
@pytest.mark.parametrize("line", ["inspect model.h5", "inspect --help"])
def test_a_closed_pipe_is_silent(line):
    reader, writer = os.pipe()
    os.close(reader)
    result = shell(line, stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


@linux_only
def test_output_to_a_full_disk_gets_one_line():
    result = shell("inspect model.h5 >/dev/full")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "No space left" in result.stderr


@linux_only
@pytest.mark.parametrize("stderr", ["2>&-", "2>/dev/full"])
def test_a_good_run_needs_no_stderr(stderr):
    write_npz("data.npz", count=30)
    line = f"train --dataset npz --data data.npz --epochs 1 --max-steps 1 {stderr}"
    assert shell(line, stdout=subprocess.DEVNULL).returncode == 0
    result = shell(f"inspect absent.h5 {stderr}", stdout=subprocess.PIPE)
    assert (result.returncode, result.stdout) == (1, "")


@linux_only
@pytest.mark.parametrize("room", [1000, 120_000])
def test_a_sweep_on_a_full_disk_gets_one_line(room):
    pytest.importorskip("optuna")
    write_npz("data.npz")
    sweep = "sweep --dataset npz --data data.npz --trials 1 --epochs 1 --min-epochs 1"
    command = [sys.executable, "-B", "-c", SMALL_DISK, str(room), *sweep.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr


def test_arithmetic_out_of_range_gets_one_line(capsys):
    assert exit_status(lambda: 1e200**2) == 1
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("script", PROGRAMS, ids=lambda path: path.stem)
def test_help_prints_under_a_windows_code_page(script, monkeypatch):
    out = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", out)
    monkeypatch.setattr(sys, "argv", [script.name, "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(script), run_name="__main__")
    assert (stop.value.code, out.buffer.getvalue()[:6]) == (0, b"usage:")
