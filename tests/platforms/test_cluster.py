"""MPI ranks on two machines that share no cache, working folder or host name."""

import json
import os
import select
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nplayers.cli import main
from nplayers.training import read_checkpoint
from tests.support.c_programs import need
from tests.support.mpi import MPIEXEC, ROOT, needs_mpi
from tests.support.tiny import write_npz

pytestmark = [pytest.mark.toolchains, needs_mpi]

NAMESPACES = ["unshare", "--map-root-user", "--net", "--mount"]
TRAIN = (
    "train --model lenet-cl --data data.npz --validation 8 --batch-size 15 --optimizer sgd "
    "--lr 0.02 --schedule constant --crop 1 --epochs 2"
)
# The command, on a machine that notes what it sees, and that may die in the second epoch.
RANK = """
import json, os, signal, socket, sys
from pathlib import Path
from nplayers.cli import main
from nplayers.training.replay.replayer import Replayer

def mortal(self, feed, step=Replayer.__call__):
    if feed.number == 5 and Path("doomed").exists():
        Path("doomed").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self, feed)

Replayer.__call__ = mortal
sys.modules["matplotlib"] = None
Path("seen").write_text(json.dumps([socket.gethostname(), os.getpid(), os.listdir("../nodes")]))
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    """Each machine's folder. The first has the C engine, and the second no compiler."""
    need("unshare", "nsenter", "ip", "hostname")
    trial = "mount -t tmpfs none /run && ip netns add a && ip link add type veth"
    allowed = subprocess.run([*NAMESPACES, "sh", "-c", trial], capture_output=True, text=True)
    if allowed.returncode:
        pytest.skip(f"namespaces are not allowed: {allowed.stderr.strip()}")
    if "HYDRA" not in subprocess.run([MPIEXEC, "--version"], capture_output=True, text=True).stdout:
        pytest.skip("needs MPICH's mpiexec")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    Path("disk").mkdir()
    assert main(f"{TRAIN} --out alone".replace("data.npz", write_npz("data.npz")).split()) == 0
    folders = [Path("nodes/node0"), Path("nodes/node1")]
    for folder, more in zip(folders, ["", "CC=absent"], strict=True):
        folder.mkdir(parents=True)
        shutil.copy("data.npz", folder)
        (folder / "profile").write_text(f'export HOME="$PWD" NPLAYERS_CACHE="$PWD/cache" {more}')
    if (built := Path(os.environ["NPLAYERS_CACHE"], "native")).exists():
        shutil.copytree(built, folders[0] / "cache" / "native")
    return folders


def on_the_cluster(line):
    rank = [sys.executable, "-c", RANK, *shlex.split(line)]
    command = [*NAMESPACES, "sh", ROOT / "tests/support/cluster.sh", "start", MPIEXEC, *rank]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )


def ends(pid):
    """mpiexec may return while a rank that it has killed is still on its way out."""
    try:
        with os.fdopen(os.pidfd_open(pid), "rb") as process:
            return bool(select.select([process], [], [], 30)[0])
    except ProcessLookupError:
        return True


def test_a_killed_rank_stops_the_other_and_the_run_resumes(nodes):
    # What has the name of the output folder on another machine is no concern of the run's.
    (nodes[1] / "run").write_text("notes")
    for victim, flags in (nodes[1], ""), (nodes[0], "--resume"):
        (victim / "doomed").touch()
        job = on_the_cluster(f"{TRAIN} {flags}")
        assert job.returncode and not (victim / "doomed").exists(), job.stderr
        for node in nodes:
            host, pid, others = json.loads((node / "seen").read_text())
            assert (host, ends(pid), others) == (node.name, True, [])
        assert len(read_checkpoint(nodes[0] / "run/checkpoint.h5").state["history"]["epochs"]) == 1
    job = on_the_cluster("train --resume")
    assert job.returncode == 0, job.stderr
    assert "resuming after step 4" in job.stdout and "ranks 2" in job.stdout
    assert (nodes[1] / "run").read_text() == "notes"
    found = read_checkpoint(nodes[0] / "run/checkpoint.h5").weights
    for key, wanted in read_checkpoint("alone/checkpoint.h5").weights.items():
        np.testing.assert_allclose(found[key], wanted, rtol=1e-3, atol=2e-5, err_msg=key)


def test_a_machine_with_another_copy_of_the_data_is_named(nodes):
    arrays = dict(np.load("data.npz"))
    np.savez(nodes[1] / "data.npz", **arrays | {"x_train": 255 - arrays["x_train"]})
    job = on_the_cluster(TRAIN)
    assert job.returncode and "rank 1 has other data than rank 0" in job.stderr
    assert not (nodes[0] / "run/checkpoint.h5").exists()
