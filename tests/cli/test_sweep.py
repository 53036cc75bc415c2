"""`nplayers sweep`: the search, its printed command, stopping, and several workers."""

import json
import shlex
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from nplayers.cli import main
from nplayers.training import loop, read_checkpoint, sweep
from tests.support.shell import words_of
from tests.support.tiny import write_npz

optuna = pytest.importorskip("optuna")

# A worker in another process, which draws no curves.
WORKER = """
import sys
from nplayers.cli import main

sys.modules["matplotlib"] = None
sys.exit(main(sys.argv[1:]))
"""
DIE_AFTER_TWO_EPOCHS = """
import os
from nplayers.training import Checkpoint

def save_then_die(checkpoint, path, save=Checkpoint.save):
    save(checkpoint, path)
    if len(checkpoint.state["history"]["epochs"]) == 2:
        os._exit(9)

Checkpoint.save = save_then_die
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NPLAYERS_OFFLINE", "1")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    write_npz("my data.npz")


def command(flags):
    common = "--model lenet-cl --data 'my data.npz' --min-epochs 1 --batch-sizes 16 32"
    return shlex.split(f"sweep {common} {flags}")


def trials(url="sqlite:///sweep/study.db"):
    storage = optuna.storages.RDBStorage(url)
    try:
        return optuna.load_study(study_name="sweep", storage=storage).trials
    finally:
        storage.engine.dispose()


def states(*url):
    return [trial.state.name for trial in trials(*url)]


def test_the_printed_command_repeats_the_best_trial(capsys):
    flags = "--trials 8 --epochs 3 --option rescale=true --image-size 16x18 --no-flip"
    assert main(command(flags)) == 0
    assert sorted(set(states())) == ["COMPLETE", "PRUNED"]
    assert len({trial.params["lr"] for trial in trials()}) == 8
    best = max((t for t in trials() if t.state.name == "COMPLETE"), key=lambda t: t.value)
    found = json.loads(Path(f"sweep/trial-{best.number:03d}/metrics.json").read_text())
    assert found["test_accuracy"] is None
    printed = words_of(capsys.readouterr().out.splitlines()[-1])
    assert (printed[0], main(printed[1:])) == ("nplayers", 0)
    repeated = json.loads(Path("sweep/best/metrics.json").read_text())
    assert repeated["validation_accuracy"] == best.value
    assert (repeated["settings"], repeated["step_losses"]) == (
        found["settings"],
        found["step_losses"],
    )


@pytest.mark.skipif(sys.platform == "win32", reason="no name there has a question mark")
def test_a_folders_name_is_not_read_as_part_of_a_url():
    assert main(command("--trials 1 --epochs 1 --out 'why?a=%41#'")) == 0
    assert list(Path().rglob("*.db")) == [Path("why?a=%41#/study.db")]
    assert not Path("why").exists()


def test_an_interrupted_trial_is_taken_up_again(monkeypatch):
    def interrupt(trainer):
        if trainer.history.epochs:
            raise KeyboardInterrupt
        end_epoch(trainer)

    end_epoch, arguments = loop.Trainer._end_epoch, command("--trials 1 --epochs 2")
    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "_end_epoch", interrupt)
        assert main(arguments) == 130
    assert main(arguments) == 0
    assert states() == ["FAIL", "COMPLETE"]
    assert (trials()[1].params, list(trials()[1].intermediate_values)) == (trials()[0].params, [2])


def test_a_killed_trial_resumes_from_its_checkpoint(monkeypatch):
    arguments = command("--trials 1 --epochs 3 --min-epochs 3 --lr-range 1e-3 1e-2")
    checkpoint = Path("sweep/trial-000/checkpoint.h5")
    worker = subprocess.run([sys.executable, "-c", DIE_AFTER_TWO_EPOCHS + WORKER, *arguments])
    assert (worker.returncode, states()) == (9, ["RUNNING"])
    before = read_checkpoint(checkpoint).state["history"]["epochs"]
    monkeypatch.setattr(sweep, "GRACE_SECONDS", 1)
    assert main(arguments) == 0
    assert states() == ["FAIL", "COMPLETE"]
    after = read_checkpoint(checkpoint).state["history"]["epochs"]
    assert (after[:2], len(after)) == (before, 3)


def test_workers_share_a_study_through_a_url():
    url = "sqlite:///shared.db"
    arguments = command(f"--trials 6 --epochs 2 --storage {url} --threads 1")
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, *arguments], stdout=subprocess.PIPE)
        for _ in range(2)
    ]
    outputs = [worker.communicate(timeout=120)[0].splitlines() for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0]
    assert outputs[0][-1] == outputs[1][-1]
    # Two workers may each start the last trial at the same moment.
    assert len({trial.params["lr"] for trial in trials(url)}) == len(states(url)) in (6, 7)


def test_a_sweep_closes_its_database_however_it_ends(monkeypatch):
    connections, connect = [], sqlite3.dbapi2.connect

    def kept(*arguments, **options):
        connections.append(connect(*arguments, **options))
        return connections[-1]

    monkeypatch.setattr(sqlite3.dbapi2, "connect", kept)
    assert main(command("--trials 1 --epochs 1 --option colour=red")) == 1
    assert main(command("--trials 1 --epochs 1")) == 0
    assert connections
    for connection in connections:
        with pytest.raises(sqlite3.ProgrammingError, match="closed database"):
            connection.cursor()


def test_a_study_grows_but_keeps_its_settings(capsys):
    assert main(command("--trials 1 --epochs 1 --option colour=red")) == 1
    assert main(command("--trials 1 --epochs 1")) == main(command("--trials 2 --epochs 1")) == 0
    assert states() == ["FAIL", "COMPLETE", "COMPLETE"]
    assert main(command("--trials 3 --epochs 1 --model lenet")) == 1
    assert "model was lenet-cl, not lenet" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--validation test", "validation set"),
        ("--epochs 2 --min-epochs 3", "under min_epochs"),
        ("--lr-range 1 0.1", "lr_range"),
        ("--storage nonsense", "cannot open the study's database"),
        (
            "--trials 2 --model lenet --optimizers sgd --lr-range 1e30 1e31",
            "no trial ran to its end",
        ),
    ],
)
def test_a_mistake_gets_one_line(flags, message, capsys):
    assert main(command(flags)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_trials_of_other_optimisers_go_without_the_recipes_decay(capsys):
    assert main(command("--trials 1 --epochs 1 --model lenet --optimizers sgd --out sweep")) == 0
    assert read_checkpoint("sweep/trial-000/checkpoint.h5").settings["weight_decay"] == 0
    assert "--weight-decay 0.0" in capsys.readouterr().out
