"""`--task anomaly`, and what the other commands make of a detector."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile

import nplayers as nl
from nplayers.cli import main

TRAIN = "train --data motor --task anomaly --normal good --quiet"


def run(command):
    return main(command.split())


def metrics(folder="run"):
    return json.loads(Path(folder, "metrics.json").read_text())


def vibration(rng, steps, speed):
    angles = speed * np.arange(steps) + rng.uniform(0, 7)
    return np.c_[np.sin(angles), np.cos(angles)] + 0.3 * rng.standard_normal((steps, 2))


def record(rng, name, count, speed, steps=64):
    Path("motor", name).mkdir(parents=True)
    for number in range(count):
        np.savetxt(f"motor/{name}/{number}.csv", vibration(rng, steps, speed), "%.4f", ",")


def write_table(rng, path, count, faults=0, labeled=True):
    lines = ["kind,load,heat" + ",state" * labeled]
    for number in range(count + faults):
        kind, load = (("pump", 80), ("fan", 20))[number % 2]
        load += rng.standard_normal()
        heat = "" if number % 7 == 0 else f"{load / 2 + rng.standard_normal():.3f}"
        if number >= count:
            kind, load = ("boiler", load) if number % 4 == 0 else (kind, 100 - load)
        lines.append(
            f"{kind},{load:.3f},{heat}" + f",{'ok' if number < count else 'bad'}" * labeled
        )
    Path(path).write_text("\n".join(lines))


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def motor(rng):
    record(rng, "good", 60, 0.5)
    record(rng, "fast", 10, 0.9)


def test_from_recordings_to_every_command(motor, capsys):
    assert run(f"{TRAIN} --false-alarms 0.1 --cv 2") == 0
    found = metrics()
    assert (found["test_auc"], found["test_caught"], found["cv"]) == (1, 1, [1, 1])
    assert (found["train_samples"], found["test_samples"], found["false_alarms"]) == (48, 22, 0.1)

    assert run("evaluate run/model.h5 --data motor --out report") == 0
    report = json.loads(Path("report/evaluation.json").read_text())
    assert report["classes"] == found["test_classes"]
    assert report["false_alarms"] == found["test_false_alarms"]

    shutil.copytree("motor/fast", "faults/fast")
    assert run("evaluate run/model.h5 --data faults --split all --out report") == 0
    report = json.loads(Path("report/evaluation.json").read_text())
    assert (report["caught"], report["auc"], report["false_alarms"]) == (1, None, None)

    assert run("predict run/model.h5 motor/fast --out answers.csv") == 0
    with Path("answers.csv").open(encoding="utf-8-sig") as file:
        answers = list(csv.DictReader(file))
    assert [row["anomaly"] for row in answers] == ["1"] * 10
    assert all(float(row["score"]) > float(row["threshold"]) for row in answers)

    capsys.readouterr()
    assert run("inspect run/model.h5") == 0
    assert f"a score above {found['threshold']:g} is an anomaly" in capsys.readouterr().out
    assert run("quantize run/model.h5 small.h5") == 0
    assert "false alarms, 22 of split test" in capsys.readouterr().out
    assert run("fold run/checkpoint.h5 again.h5") == 0
    for name in ("small.h5", "again.h5"):
        assert nl.load(name).trained_on.threshold == found["threshold"]


def test_other_classes_have_no_effect(motor, rng):
    assert run(TRAIN) == 0
    shutil.rmtree("motor/fast")
    record(rng, "broken", 70, 2.0, steps=700)
    assert run(f"{TRAIN} --out other") == 0
    assert Path("run/model.h5").read_bytes() == Path("other/model.h5").read_bytes()


def test_other_rows_have_no_effect():
    for faults in (4, 90):
        write_table(np.random.default_rng(0), "log.csv", 200, faults)
        flags = f"--task anomaly --target state --normal ok --out run{faults}"
        assert run(f"train --data log.csv {flags}") == 0
        assert metrics(f"run{faults}")["test_caught"] == 1
    assert Path("run4/model.h5").read_bytes() == Path("run90/model.h5").read_bytes()
    assert b"boiler" not in Path("run90/model.h5").read_bytes()


def test_a_table_without_labels(rng, capsys):
    write_table(rng, "log.csv", 200, labeled=False)
    assert run("train --data log.csv --task anomaly") == 0
    assert metrics()["test_auc"] is None and metrics()["test_false_alarms"] < 0.2
    assert run("evaluate run/model.h5 --data log.csv --out report") == 0

    write_table(rng, "labeled.csv", 50, 20)
    flags = "--target state --normal ok --split all --out labeled"
    assert run(f"evaluate run/model.h5 --data labeled.csv {flags}") == 0
    assert json.loads(Path("labeled/evaluation.json").read_text())["caught"] == 1

    # Another model would refuse these as being in another unit.
    Path("new.csv").write_text("heat,load,kind\n" + "40,80000,pump\n" * 5)
    capsys.readouterr()
    assert run("predict run/model.h5 new.csv --format json") == 0
    assert [each["anomaly"] for each in json.loads(capsys.readouterr().out)] == [True] * 5


def test_one_long_recording_without_labels(rng):
    np.savetxt("log.csv", vibration(rng, 4000, 0.5), "%.4f", ",", header="x,y", comments="")
    assert run("train --data log.csv --task anomaly --window 64") == 0
    assert metrics()["split_by"] == "time"
    changed = np.r_[vibration(rng, 640, 0.5), vibration(rng, 640, 0.9)]
    np.savetxt("new.csv", changed, "%.4f", ",", header="x,y", comments="")
    alarms = [each.anomaly for each in nl.load("run/model.h5").predict("new.csv")]
    assert sum(alarms[:19]) < 5 and all(alarms[20:])


def test_sound(rng):
    for name, count, pitch, seconds in (("hum", 40, 440, 0.5), ("whine", 45, 620, 0.9)):
        Path("sounds", name).mkdir(parents=True)
        for number in range(count):
            times = np.arange(int(8000 * seconds)) / 8000
            sound = np.sin(2 * np.pi * pitch * times) + 0.3 * rng.standard_normal(len(times))
            wavfile.write(f"sounds/{name}/{number}.wav", 8000, (5000 * sound).astype(np.int16))
    assert run("train --data sounds --task anomaly --normal hum") == 0
    program = nl.load("run/model.h5")
    assert metrics()["test_auc"] == 1 and program.input_shape == (1, 4000)
    assert program.predict("sounds/whine/0.wav")[0].anomaly
    assert run("export run/model.h5 hum.c --compact") == 0
    assert "#define HUM_RAW_BYTES 8000\n" in Path("hum.h").read_text()


def test_each_window_of_a_long_sound_has_its_time(rng):
    def hum(seconds, pitch):
        steps = np.arange(8000 * seconds)
        return (5000 * np.sin(pitch * steps) + rng.normal(0, 500, len(steps))).astype(np.int16)

    wavfile.write("hum.wav", 8000, hum(30, 0.3))
    wavfile.write("new.wav", 8000, np.r_[hum(1, 0.3), hum(1, 0.5)])
    assert run("train --data hum.wav --task anomaly --quiet") == 0
    assert run("predict run/model.h5 new.wav --out found.json") == 0
    found = json.loads(Path("found.json").read_text())
    assert [each["time"] for each in found] == [0, 0.5, 1] and found[2]["anomaly"]
    assert [each.time for each in nl.load("run/model.h5").predict("new.wav")] == [0, 0.5, 1]


def test_resuming_fits_again_and_may_change_only_the_rate(motor, capsys):
    assert run(TRAIN) == 0
    first = Path("run/model.h5").read_bytes(), metrics()["threshold"]
    assert run("train --resume") == 0
    assert Path("run/model.h5").read_bytes() == first[0]
    assert run("train --resume --false-alarms 0.3") == 0
    assert metrics()["threshold"] < first[1]
    assert run("train --resume --normal fast") == 1
    Path("motor/good/0.csv").unlink()
    Path("motor/good/1.csv").unlink()
    assert run("train --resume") == 1
    assert "the training data has changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data motor --task anomaly", "say which classes of motor are normal"),
        ("train --data motor --task anomaly --normal god", "one or more of fast, good"),
        ("train --data motor --normal good", "add --task anomaly"),
        (f"{TRAIN} --false-alarms 0.001", "48 normal training samples are too few"),
        (f"{TRAIN} --model cnn-1d", "leave out --model"),
        ("sweep --data motor --task anomaly --normal good", "no optimizer or learning rate"),
    ],
)
def test_refusals(command, message, motor, capsys):
    assert run(command) == 1
    assert message in capsys.readouterr().err
    assert not Path("run/model.h5").exists()


def test_the_fan(test_data):
    if not (test_data / "fan").exists():
        pytest.skip("needs the fan's recordings")
    assert run(f"train --data {test_data / 'fan'} --task anomaly --normal normal") == 0
    assert metrics()["test_auc"] >= 0.98 and metrics()["test_false_alarms"] <= 0.1
