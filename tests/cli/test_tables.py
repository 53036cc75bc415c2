"""From a person's file to predictions."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers import cli
from nplayers.datasets.tables.sheet import Sheet
from tests.support import c_programs
from tests.support.layouts import save_picture


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NPLAYERS_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setenv("NPLAYERS_ENGINE", "numpy")  # or each empty cache would build the C engine


def run(command):
    assert not cli.main(command.split())


def save(name, rows):
    if name.endswith(".xlsx"):
        book = pytest.importorskip("openpyxl").Workbook()
        for row in rows:
            book.active.append(row)
        book.save(name)
    else:
        with open(name, "w", newline="") as file:  # noqa: PTH123
            csv.writer(file).writerows(rows)


def predictions(name, tmp_path):
    run(f"predict run/model.h5 {name} --out found.csv")
    with (tmp_path / "found.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def metrics(tmp_path):
    return json.loads((tmp_path / "run/metrics.json").read_text())


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_sheet(suffix, tmp_path, rng, capsys):
    kinds = np.arange(100) % 2
    pressure, width = 1e5 + 5 * kinds + rng.normal(size=100), rng.normal(size=100) / 1000
    rows = zip(range(100), pressure, width, np.where(kinds, "high", "low"), strict=True)
    save(f"a.{suffix}", [["id", "pressure", "width", "kind"], *rows])
    run(f"train --model mlp --data a.{suffix} --target kind --epochs 15")
    said = "".join(capsys.readouterr())
    assert all(part in said for part in ("inputs: pressure, width", "high (32/8/10)", "id (ids)"))
    save(f"new.{suffix}", [["Width", "note", "Pressure"], [0, "x", 100_005], [0, "y", 100_000]])
    assert [row["class"] for row in predictions(f"new.{suffix}", tmp_path)] == ["high", "low"]
    run(f"evaluate run/model.h5 --dataset table --data a.{suffix}")
    report = json.loads((tmp_path / "evaluation/evaluation.json").read_text())
    assert (report["samples"], report["accuracy"]) == (20, metrics(tmp_path)["test_accuracy"])


def test_quantities_of_any_scale(tmp_path, rng):
    a, b = rng.uniform(-1, 1, (2, 200))
    save("a.csv", [["a", "b", "big", "small"], *zip(a, b, 5e4 + 1e3 * a, b / 1e3, strict=True)])
    run("train --model mlp --data a.csv --task regression --target big small --epochs 30")
    save("new.csv", [["b", "a"], [0.5, -0.5]])
    (row,) = predictions("new.csv", tmp_path)
    assert float(row["big"]) == pytest.approx(49_500, abs=60)
    assert float(row["small"]) == pytest.approx(5e-4, abs=6e-5)


def test_several_labels_a_row(tmp_path, rng):
    inputs = rng.normal(size=(200, 2))
    tags = [";".join(np.array(["hot", "wet"])[row > 0]) for row in inputs]
    save("a.csv", [["heat", "rain", "tags"], *zip(*inputs.T, tags, strict=True)])
    run("train --model mlp --data a.csv --task multilabel --epochs 15")
    save("new.csv", [["heat", "rain"], [1, 1], [-1, 1], [-1, -1]])
    rows = predictions("new.csv", tmp_path)
    found = [[float(row[tag]) > 0.5 for tag in ("hot", "wet")] for row in rows]
    assert found == [[True, True], [False, True], [False, False]]


def test_windows_over_a_recording(tmp_path, rng):
    steps = np.arange(2400)
    is_fast = steps // 400 % 2
    swing = 1000 + np.sin(steps * (0.3 + is_fast)) + rng.normal(0, 0.1, 2400)
    rows = list(zip(steps / 50, swing, np.where(is_fast, "run", "walk"), strict=True))
    save("a.csv", [["time", "swing", "activity"], *rows])
    run("train --model cnn-1d --data a.csv --target activity --window 32 --epochs 15")
    assert metrics(tmp_path)["test_accuracy"] > 0.9
    save("new.csv", [["swing"], *swing[:800, None]])
    found = {int(row["row"]): row["class"] for row in predictions("new.csv", tmp_path)}
    assert list(found) == list(range(0, 769, 16))
    assert (found[160], found[640]) == ("walk", "run")


def test_signals_go_on_to_a_c_file_that_takes_raw_readings(tmp_path, rng):
    c_programs.need("cc")
    labels = np.arange(40) % 2
    waves = np.sin(np.arange(30) * (0.3 + labels[:, None, None]) + rng.uniform(0, 6, (40, 2, 1)))
    readings = (waves * [[20], [0.01]] + [[1000], [-3]]).astype(np.float32)
    rows = [
        ":".join([*(",".join(map(str, channel)) for channel in sample), str(label)])
        for sample, label in zip(readings, labels, strict=True)
    ]
    (tmp_path / "a.ts").write_text("\n".join(["@classLabel true 0 1", "@data", *rows]))
    run("train --model cnn-1d --data a.ts --epochs 20")
    cases = [(nl.load("run/model.h5"), readings)]
    c_programs.shell(tmp_path, "cc", *c_programs.write(tmp_path, cases), "-o", "main", "-lm")
    printed = c_programs.shell(tmp_path, "./main")
    c_programs.check(printed, cases)
    classes = np.array(printed.split(), float).reshape(40, 2).argmax(axis=1).tolist()
    assert classes == [int(row["class"]) for row in predictions("a.ts", tmp_path)]
    assert classes == labels.tolist()


def test_pictures_with_a_table_of_labels(tmp_path, capsys):
    for index in range(20):
        pixels = np.full((3, 4, 4), 200 * (index % 2) + index, np.uint8)
        save_picture(tmp_path / f"images/{index}.png", pixels)
    train = "train --model mlp --dataset folder --data . --epochs 20"
    assert cli.main(train.split())
    assert "one class, 'images'" in capsys.readouterr().err
    save("labels.csv", [["file", "label"], *([i, ["dark", "light"][i % 2]] for i in range(20))])
    run(train)
    rows = predictions("images/2.png images/3.png", tmp_path)
    assert [row["class"] for row in rows] == ["dark", "light"]
    run("evaluate run/model.h5 --dataset folder --data .")
    assert "Accuracy 100.00% on 4 samples" in capsys.readouterr().out


def test_a_run_parses_its_table_once(rng, monkeypatch):
    save("a.csv", [["a", "label"], *zip(rng.normal(size=40), "xy" * 20, strict=True)])
    parsed, read = [], Sheet.read
    monkeypatch.setattr(Sheet, "read", lambda sheet: parsed.append(read(sheet)))
    run("train --data a.csv --epochs 1 --max-steps 1")
    assert len(parsed) == 1


def test_the_manuals_c_program_gives_the_class_that_predict_does(tmp_path, rng):
    header = ["species", "island", "bill", "depth", "flipper", "mass", "sex"]
    rows = [
        [name, rng.choice(["Biscoe", "Dream"]), *rng.normal((bill, 18, 197, 3750), 2), sex]
        for name, bill in [("Adelie", 39), ("Chinstrap", 50)]
        for sex in ["MALE", "FEMALE"] * 15
    ]
    save("penguins.csv", [header, *rows])
    run("train --data penguins.csv --target species --epochs 20 --quiet")
    run("export run/model.h5 net.c")
    page = (Path(__file__).parents[2] / "docs" / "tables.md").read_text(encoding="utf-8")
    (tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    save("new.csv", [header[1:], ["Dream", 50.5, "", 197, 3750, "MALE"]])
    assert predictions("new.csv", tmp_path)[0]["class"] == "Chinstrap"
    assert c_programs.on_this_machine(tmp_path, ["main.c", "net.c"], "-std=c11") == "Chinstrap\n"
