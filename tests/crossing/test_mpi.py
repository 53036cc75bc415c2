"""Presets and features on two ranks. Starting MPI is slow, so all share one launch."""

import shlex
import subprocess
import sys
from pathlib import Path

import nplayers as nl
from nplayers.kernels import engine
from tests.support.checks import assert_close
from tests.support.crossing import (
    FEATURES,
    PRESETS,
    assert_same_course,
    flag,
    held_out,
    read,
)
from tests.support.mpi import MPIEXEC, needs_mpi

RESUMED = "table", "sound", "gru"
SGD = "--epochs 2 --batch-size 12 --optimizer sgd --lr 0.01 --engine numpy"


@needs_mpi
def test_two_ranks_give_the_results_of_one(command, run_of, files):
    """The classifiers begin in one process, and two resume them, by replay where there is C."""
    with engine.training(quiet=True) as fastest:
        how = "--engine c --replay" if fastest == "c" else "--engine numpy"
    presets = {
        name: f"train --model {PRESETS[name]} {SGD}"
        for name in ("fast", "tensor", "respro", "masked", "sheet", "windows")
    }
    lines = [f"{line} --out {name}" for name, line in presets.items()]
    for name in RESUMED:
        command(f"train {FEATURES[name]} {how} --max-steps 1 --out {name}")
        lines.append(f"train {flag(name, '--model')} {how} --resume --out {name}")
    lines.append(f"train {FEATURES['log detector']} --out detector")
    jobs = [[word.replace("data/", f"{files}/") for word in shlex.split(line)] for line in lines]
    script = "import sys; from nplayers.cli import main; sys.modules['matplotlib'] = None; "
    script += f"sys.exit(any(map(main, {jobs})))"
    subprocess.run([MPIEXEC, "-n", "2", sys.executable, "-c", script], check=True, timeout=300)

    for name, line in presets.items():
        command(f"{line} --out {name}-alone")
        assert read(f"{name}/metrics.json")["ranks"] == 2
        assert_same_course(name, f"{name}-alone", 2e-3)
    for name in RESUMED:
        metrics = read(f"{name}/metrics.json")
        assert (metrics["ranks"], bool(metrics["replayed_steps"])) == (2, fastest == "c"), name
        assert_same_course(name, run_of(name))
    alone = run_of("log detector") / "model.h5"
    assert Path("detector/model.h5").read_bytes() == alone.read_bytes()
    command("quantize sound/model.h5 small.h5")
    x = held_out(run := run_of("sound")).images
    assert_close(nl.load("small.h5")(x), nl.load(run / "small.h5")(x), 1e-2)
