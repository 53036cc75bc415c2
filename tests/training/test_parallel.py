"""Data-parallel training under a real mpiexec."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nplayers.cli import main
from nplayers.training import read_checkpoint
from tests.support.c_programs import UNOPTIMIZED
from tests.support.mpi import MPIEXEC, ROOT, needs_mpi
from tests.support.tiny import write_npz

MODELS = """
import os, signal
from nplayers import layers as nl

def tensor_network(num_classes):
    return nl.Sequential(
        nl.ToNeurons(),
        nl.TensorConv2d(1, 1, 3, (3, 1), (2, 2), stride=3), nl.BatchNorm(1), nl.PReLU(),
        nl.Dropout(0.25),
        nl.TensorConv2d(1, num_classes, 5, (2, 2), ()), nl.BatchNorm(num_classes), nl.Flatten(),
    )

class Mortal(nl.Identity):
    calls = 0

    def lower(self, input_shape):
        return []

    def forward(self, x):
        if "DEATH" not in os.environ:
            return x
        from mpi4py import MPI

        self.calls += self.training
        if self.calls == 6 and MPI.COMM_WORLD.rank == 1:
            if os.environ["DEATH"] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise {"bug": RuntimeError, "disk": OSError}[os.environ["DEATH"]]("rank 1 fails")
        return x

def mortal(num_classes):
    return nl.Sequential(tensor_network(num_classes), Mortal())
"""
# From Python, on the mock device: ranks that start from different weights, a share of no
# samples (the last batch has 2 for 3 ranks), evaluation, and each kind of loss.
SCRIPT = """
import sys
import numpy as np
import nplayers as nl
from nplayers.training import evaluate, fit, mpi_group
from tests.support import mock_cupy
from tests.support.tiny import images, network

sys.modules.update(mock_cupy.MODULES)
with mpi_group() as group:
    alone, shared = network(0).to("cpu", np.float64), network(group.rank).to("cuda", np.float64)
    options = {"epochs": 2, "batch_size": 8, "seed": 0, "progress": False}
    fit(alone, images(26), **options)
    group.select_gpu()
    fit(shared, images(26), group=group, **options)
    for key, expected in alone.state_dict().items():
        np.testing.assert_allclose(shared.state_dict()[key], expected, atol=1e-9)
    ours, expected = evaluate(shared, images(9), 8, group=group), evaluate(alone, images(9))
    np.testing.assert_array_equal(ours.confusion, expected.confusion)
    np.testing.assert_allclose(ours.loss, expected.loss)
    x = np.random.default_rng(0).standard_normal((26, 3))
    for targets, loss in [
        (x, nl.MSELoss()),
        (x, nl.L1Loss(reduction="sum")),
        (x > 0, nl.BCEWithLogitsLoss()),
        (x.argmax(1), nl.CrossEntropyLoss([1, 5, 2], label_smoothing=0.1)),
        (x, lambda outputs, targets: ((outputs - targets) ** 4).mean()),
    ]:
        noisy = lambda inputs, random: inputs + random.random(inputs.shape)
        data, runs = (x, targets), []
        for each in (None, group):
            nl.manual_seed(0)
            model = nl.Linear(3, 3).to("cpu", np.float64)
            more = {"loss": loss, "augment": noisy, "clip_grad_norm": 0.5, "group": each}
            last = fit(model, data, data, **options | more).epochs[-1]
            runs.append([last.train_loss, last.validation_loss, last.metric[1]])
        np.testing.assert_allclose(*runs, rtol=1e-9)
    print(f"<{group.rank} {group.local_rank} {group.size}>")
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, no_matplotlib):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NPLAYERS_OFFLINE", "1")
    monkeypatch.setattr(sys, "path", [*sys.path])
    write_npz("data.npz")
    Path("nets.py").write_text(MODELS)


def command(flags):
    """Batches of 15, 15, 15 and 7. SGD shows a wrongly scaled gradient, which Adam hides."""
    common = "--validation 8 --batch-size 15 --optimizer sgd --lr 0.02 --schedule constant"
    return f"train --dataset npz --data data.npz {common} --crop 1 --flip {flags}".split()


def mpiexec(ranks, *arguments, **environment):
    return subprocess.run(
        [MPIEXEC, "-n", str(ranks), sys.executable, *arguments],
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )


def assert_same_weights(first, second):
    first, second = (read_checkpoint(f"{out}/checkpoint.h5").weights for out in (first, second))
    for key, expected in second.items():
        np.testing.assert_allclose(first[key], expected, rtol=1e-3, atol=2e-5, err_msg=key)


@needs_mpi
@pytest.mark.parametrize("model", ["lenet-cl", "nets.py:tensor_network"])
def test_the_number_of_ranks_does_not_change_the_result(model, each_engine, monkeypatch):
    monkeypatch.setenv("NPLAYERS_ENGINE", each_engine)
    assert main(command(f"--model {model} --epochs 3 --out alone")) == 0
    # One epoch alone, one on two ranks, and one alone again.
    assert main(command(f"--model {model} --epochs 1")) == 0
    job = mpiexec(2, "-m", "nplayers", *command(f"--model {model} --epochs 2 --resume"))
    assert job.returncode == 0, job.stderr
    assert (job.stdout.count("epoch 2/2"), job.stdout.count("test accuracy")) == (1, 1)
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (metrics["ranks"], metrics["engine"]) == (2, each_engine)
    assert metrics["threads"] <= max(1, os.cpu_count() // 2)
    assert main(command(f"--model {model} --epochs 3 --resume")) == 0
    assert_same_weights("run", "alone")


@needs_mpi
def test_ranks_build_the_c_engine_on_an_empty_cache_together(compiler, tmp_path):
    flags = "--model lenet-cl --epochs 1 --engine auto"
    assert main(command(f"{flags} --out alone")) == 0
    empty = {"NPLAYERS_CACHE": str(tmp_path / "empty"), "NPLAYERS_CFLAGS": UNOPTIMIZED}
    job = mpiexec(2, "-m", "nplayers", *command(flags), **empty)
    assert job.returncode == 0, job.stderr
    assert job.stderr.count("building the C kernels") == 1
    assert_same_weights("run", "alone")


@needs_mpi
def test_fit_and_evaluate_on_three_ranks():
    job = mpiexec(3, "-c", SCRIPT, PYTHONPATH=str(ROOT))
    assert job.returncode == 0, job.stderr
    assert all(f"<{rank} {rank} 3>" in job.stdout for rank in range(3))


@needs_mpi
@pytest.mark.parametrize("death", ["kill", "bug", "disk"])
def test_a_dying_rank_ends_the_job_and_the_checkpoint_resumes(death):
    flags = "--model nets.py:mortal --epochs 2"
    job = mpiexec(2, "-m", "nplayers", *command(flags), DEATH=death)
    assert job.returncode != 0
    assert death == "kill" or "rank 1 fails" in job.stderr
    assert len(read_checkpoint("run/checkpoint.h5").state["history"]["epochs"]) == 1
    assert main(command(f"{flags} --resume")) == main(command(f"{flags} --out alone")) == 0
    assert_same_weights("run", "alone")


@needs_mpi
def test_a_mistake_is_reported_once():
    job = mpiexec(2, "-m", "nplayers", *command("--option colour=red"))
    assert job.returncode != 0
    assert (job.stderr.count("nplayers: error"), "Traceback" in job.stderr) == (1, False)


def test_a_launcher_without_mpi4py_names_the_extra(monkeypatch, capsys):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    assert main(command("")) == 1
    assert '".[mpi]"' in capsys.readouterr().err


# A shell's first terminal becomes its own. Without mpi4py, any attempt at a group is an error.
IN_SLURM = """
import os, sys
if sys.argv[1] != "second srun":
    os.open(os.ttyname(os.openpty()[1]), os.O_RDWR)
os.environ["SLURM_TASK_PID"] = str(os.getpid() if sys.argv[1] == "the task" else os.getppid())
if sys.argv[1] == "mpiexec":
    os.environ["MPI_LOCALNRANKS"] = "2"
sys.modules["mpi4py.MPI"] = None
from nplayers.training import mpi_group
with mpi_group() as group:
    print(group.size)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
@pytest.mark.parametrize("started", ["typed", "the task", "second srun", "mpiexec"])
def test_a_command_in_slurms_interactive_shell_runs_alone(started):
    slurm = {"SLURM_STEP_NUM_TASKS": "4", "PMI_SIZE": "4", "SLURM_PTY_PORT": "45418"}
    command = [sys.executable, "-c", IN_SLURM, started]
    run = subprocess.run(
        command, env=os.environ | slurm, capture_output=True, text=True, start_new_session=True
    )
    assert run.stdout == "1\n" if started == "typed" else ".[mpi]" in run.stderr
