"""From a folder of recordings to predictions, by the commands and in Python."""

import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers import cli
from nplayers.runtime import Dense, Reshape
from tests.support import c_programs
from tests.support.recordings import as_int16, save_log, save_wav, tone

PAGE = (Path(__file__).parents[2] / "docs/recordings.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NPLAYERS_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setenv("NPLAYERS_ENGINE", "numpy")  # or each empty cache would build the C engine


def run(command):
    assert not cli.main(command.split())


def stored(name):
    return json.loads(Path(name).read_text())


def sensors(rng):
    for n in range(24):
        readings = {"time": np.arange(16) * 10, "x": rng.normal(n % 2, 0.1, 16)}
        save_log(Path(f"data/{'ab'[n % 2]}.{n}.csv"), readings)
    return "--option width=2", ("table", "cnn-1d", "recording")


def sounds(rng):
    names = [f"{n}.wav" for n in range(24)]
    for name in names:
        save_wav(Path("data/clips", name), rng.normal(0, 0.1, 700))
    table = {"file": names, "word": "ab" * 12, "who": [f"p{n // 4}" for n in range(24)]}
    save_log(Path("data/labels.csv"), table)
    flags = "--target word --split-by who --sample-rate 4000 --duration 0.2 --label-smoothing 0"
    return flags, ("audio", "cnn-audio", "who")


@pytest.mark.parametrize("write", [sensors, sounds])
def test_every_command_takes_the_folder(write, rng, capsys):
    flags, chosen = write(rng)
    run(f"train --data data {flags} --epochs 2 --batch-size 8 --max-steps 1 --out run")
    run("train --out run --resume --cv 2 --max-steps 100")
    metrics = stored("run/metrics.json")
    assert (metrics["dataset"], metrics["model"], metrics["split_by"]) == chosen
    assert len(metrics["cv"]) == 2
    run("evaluate run/model.h5 --data data")
    scores = stored("evaluation/evaluation.json")
    assert (scores["samples"], scores["loss"]) == (metrics["test_samples"], metrics["test_loss"])
    run("quantize run/model.h5 small.h5")
    assert f"{metrics['test_samples']} of split test" in capsys.readouterr().out
    run("predict small.h5 data --out found.json")
    assert [(each["row"], "time" in each) for each in stored("found.json")] == [(None, False)] * 24


def summing(shape, preprocessing):
    """A model that says "event" if a sample's values add up to more than 5."""
    size = np.prod(shape)
    dense = Dense(np.outer([0, 1], np.ones(size)), np.array([5.0, 0]))
    layers = [Reshape((int(size),)), dense]
    program = nl.Program(layers, shape, classes=["calm", "event"], preprocessing=preprocessing)
    program.save("model.h5")
    return nl.load("model.h5")


def places(answers):
    return [(each.row, each.time, each.label) for each in answers]


def test_an_event_in_the_last_rows_of_a_log_gets_a_window_and_its_time(capsys):
    program = summing((1, 40), {"table": {"columns": ["x"], "window": 40, "hop": 20}})
    spike = 9.0 * (np.arange(90) == 88)
    save_log(Path("new.csv"), {"time": 100 + np.arange(90) / 4, "x": spike})
    expected = [(0, 100, "calm"), (20, 105, "calm"), (40, 110, "calm"), (50, 112.5, "event")]
    assert places(program.predict("new.csv")) == expected
    for array in (spike, spike[None], spike[:, None]):
        assert places(program.predict(array)) == [(row, None, x) for row, _, x in expected]
    run("predict model.h5 new.csv")
    assert capsys.readouterr().out.splitlines()[-1] == "new.csv[50]  event 98.2%  at 112.5"
    run("predict model.h5 new.csv --out found.csv")
    rows = csv.DictReader(Path("found.csv").read_text("utf-8-sig").splitlines())
    assert [(int(row["row"]), float(row["time"]), row["class"]) for row in rows] == expected
    with pytest.raises(ValueError, match="19 steps, and is too short"):
        program.predict(spike[:19])
    pandas = pytest.importorskip("pandas")
    assert places(program.predict(pandas.read_csv("new.csv"))) == expected


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_is_sorted_and_cut_as_its_file_is(library, rng):
    frames = pytest.importorskip(library)
    program = summing((1, 20), {"table": {"columns": ["x"], "window": 20, "hop": 20}})
    steps = rng.permutation(80)
    columns = {"subject": steps // 40, "time": steps % 40 / 4, "x": 0.3 * (steps >= 60)}
    found = places(program.predict(frames.DataFrame(columns)))
    assert found == places(program.predict(save_log(Path("new.csv"), columns)))
    assert [each[1:] for each in found] == [(0, "calm"), (5, "calm"), (0, "calm"), (5, "event")]
    dates = np.datetime64("2024-03-01T10:00:00.000") + 250 * (steps % 40)
    dated = program.predict(frames.DataFrame(columns | {"time": dates}))
    assert [(each.row, each.label) for each in dated] == [(row, x) for row, _, x in found]


def test_a_csv_has_the_times_of_a_long_recording_after_a_short_one():
    summing((1, 20), {"table": {"columns": ["x"], "window": 20, "hop": 20, "shortest": 20}})
    for name, rows in (("short", 20), ("long", 40)):
        save_log(Path(f"{name}.csv"), {"time": np.arange(rows) / 4, "x": np.zeros(rows)})
    run("predict model.h5 short.csv long.csv --out found.csv")
    rows = csv.DictReader(Path("found.csv").read_text("utf-8-sig").splitlines())
    assert [row["time"] for row in rows] == ["", "0.0", "5.0"]


def test_a_long_signal_on_one_line_has_an_answer_for_each_window():
    program = summing((1, 40), {"table": {"length": 40}})
    Path("new.ts").write_text("@data\n" + ",".join(map(str, 9 * (np.arange(120) == 100))))
    events = [(0, 80, "event")]
    assert places(program.predict("new.ts")) == [(0, s, "calm") for s in (0, 20, 40, 60)] + events


@pytest.mark.parametrize(
    ("hop", "expected"),
    [
        (None, [(None, 0.25, "event")]),
        (800, [(0, 0, "calm"), (800, 0.1, "calm"), (1600, 0.2, "event"), (2200, 0.275, "calm")]),
    ],
)
def test_a_long_sound_as_a_file_or_an_array(hop, expected):
    audio = {"sample_rate": 8000, "steps": 800, "shortest": 600, "hop": hop}
    program, sound = summing((1, 800), {"audio": audio}), np.zeros(3000)
    sound[2000:2100] = 0.5
    np.save("new.npy", as_int16(sound))
    for given in (save_wav(Path("new.wav"), sound), "new.npy", sound, as_int16(sound)):
        assert places(program.predict(given)) == expected
    with pytest.raises(ValueError, match="is too short"):
        program.predict(sound[:299])


def test_a_model_that_does_not_know_its_rate_is_told(capsys):
    program = summing((1, 800), None)
    with pytest.raises(ValueError, match="give --sample-rate"):
        program.predict(save_wav(Path("new.wav"), np.abs(tone(50, 0.05, 16000)), 16000))
    run("predict model.h5 new.wav --sample-rate 8000")
    assert capsys.readouterr().out.startswith("new.wav  event")


def test_the_manuals_program_names_what_predict_names(rng):
    c_programs.need("cc")
    table = {"table": {"columns": ["x", "y"], "window": 8, "hop": 4}}
    layers = [Reshape((16,)), Dense(rng.normal(size=(5, 16)))]
    program = nl.Program(layers, (2, 8), classes=list("abcde"), preprocessing=table)
    nl.quantize(program, rng.normal(size=(64, 2, 8))).save("small.h5")
    run("export small.h5 gesture.c --compact")
    Path("main.c").write_text(re.search(r"```c\n(.*?)```", PAGE, re.DOTALL)[1])
    subprocess.run([shutil.which("cc"), "main.c", "gesture.c", "-lm"], check=True)
    x, y = rng.normal(size=(2, 40)).round(3)
    log = save_log(Path("new.csv"), {"timestamp": np.arange(40) * 10.0, "x": x, "y": y})
    found = subprocess.check_output("./a.out", input=log.read_text().partition("\n")[2], text=True)
    assert found.split() == [each.label for each in nl.load("small.h5").predict(log)]
