"""Where reports go, and that names in them and on the terminal stay text."""

import html
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nplayers as nl
from nplayers import reports
from nplayers.cli import main

PLAIN = ["ant", "bee", "cat", "dog"]
NAMES = ["\x1b[2Jwiped", "<img src=x> [a](b) *c*", "two\n# lines", "_$x^$ 猫 \u202e"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        save_model(f"{name}.h5")
        np.savez(f"{name}.npz", x=rng.random((8, 3), np.float32), y=np.array(PLAIN * 2))


def save_model(path, classes=PLAIN):
    nl.fold(nl.Linear(3, 4), (3,), classes=classes).save(path)


def evaluate(model="a.h5", data="a.npz", *more):
    return main(["evaluate", str(model), "--dataset=npz", f"--data={data}", "--split=all", *more])


def contents(folder="evaluation"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_the_first_model_keeps_its_files_and_the_second_gets_its_own(capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    assert evaluate() == 0
    first = contents()
    assert evaluate("b.h5") == 0
    assert "evaluation-2.md" in capsys.readouterr().out
    both = contents()
    assert first.items() < both.items()
    assert both.keys() - first.keys() == {"evaluation-2.json", "evaluation-2.md", "confusion-2.png"}
    assert json.loads(both["evaluation-2.json"])["model"] == "b.h5"
    assert evaluate(Path("b.h5").absolute()) == evaluate() == 0
    assert contents() == both
    assert not Path("evaluation/earlier").exists()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    save_model("a.h5")
    assert evaluate("a.h5", "../a.npz", "--out=../evaluation") == 0
    assert both.items() < contents("../evaluation").items()


@pytest.mark.parametrize("change", ["data", "weights"])
def test_a_superseded_report_is_kept_with_its_plot(change, monkeypatch):
    pytest.importorskip("matplotlib")
    evaluate()
    first = contents()
    if change == "weights":
        shutil.copy("b.h5", "a.h5")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert evaluate(data="b.npz" if change == "data" else "a.npz") == 0
    assert contents("evaluation/earlier/1") == first
    assert contents().keys() == {"evaluation.json", "evaluation.md"}
    assert contents()["evaluation.json"] != first["evaluation.json"]


def test_a_report_without_an_id_is_known_by_its_models_path():
    evaluate()
    record = Path("evaluation/evaluation.json")
    old = json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "models_id"})
    record.write_text(old)
    assert evaluate("b.h5") == 0
    assert record.read_text() == old
    assert evaluate() == 0
    assert "models_id" in record.read_text()


@pytest.mark.parametrize("name", ["evaluation.md", "evaluation.json", "confusion.png"])
def test_a_users_file_with_a_reports_name_is_refused(name, capsys):
    (path := Path("evaluation", name)).parent.mkdir()
    if path.suffix == ".png":
        Image.new("RGB", (4, 4)).save(path)
    else:
        path.write_text('{"model": "a.h5"}')
    before = contents()
    assert evaluate() == 1
    assert name in capsys.readouterr().err
    assert contents() == before


def test_names_stay_text_on_the_terminal_and_in_the_report(capsys, rng):
    pytest.importorskip("matplotlib")
    save_model("a.h5", NAMES)
    data = "<b>\x1b[31m.npz" if sys.platform != "win32" else "c.npz"
    np.savez(data, x=rng.random((8, 3), np.float32), y=np.array(NAMES * 2))
    assert evaluate(data=data) == 0
    printed = capsys.readouterr()
    assert not printed.err
    for text in (printed.out, Path("evaluation/evaluation.md").read_text("utf-8")):
        assert not re.search("[\x1b\u202e<]|^#", text, re.MULTILINE)
        assert "two\\n# lines" in text
    report = json.loads(Path("evaluation/evaluation.json").read_text())
    assert [row["class"] for row in report["classes"]] == NAMES
    np.save("x.npy", np.ones(3, np.float32))
    for form in ("table", "csv", "json"):
        assert main(["predict", "a.h5", "x.npy", "--top=4", f"--format={form}"]) == 0
    assert main(["predict", "\x1b[2J.h5", "x.npy"]) == 1
    assert "\x1b" not in "".join(capsys.readouterr())  # CSV keeps a line break, in quotes.
    assert main(["inspect", "a.h5"]) == 0
    train = "train --model mlp --max-steps 1 --validation 0 --test-size 0 --engine numpy --out run"
    assert main([*train.split(), "--dataset", "npz", "--data", data]) == 0
    assert not re.search("\x1b|^#", "".join(capsys.readouterr()), re.MULTILINE)


def test_the_score_stands_beside_its_baseline(capsys, rng):
    np.savez("c.npz", x=rng.random((8, 3), np.float32), y=np.array(PLAIN + ["cat"] * 4))
    assert evaluate(data="c.npz") == 0
    assert "baseline 62.50% (the majority class)" in capsys.readouterr().out
    assert json.loads(contents()["evaluation.json"])["baseline"] == 5 / 8


@pytest.mark.parametrize(
    "name",
    [
        *("<script>x</script>", "<http://a.b>", "![a](b)", "[a]: b", "**a** _b_ `c` ~~d~~", "&lt;"),
        *("a|b", "a\\|b", "a\\", "\\<b>", "# a", "> a", "- a", "1. a", "<=50K", "a_b", "C:\\_a"),
    ],
)
def test_markdown_renders_a_name_as_it_is(name):
    render = (
        pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"]).render
    )
    escaped = html.escape(name, quote=False)
    assert render(reports.markdown(name)) == f"<p>{escaped}</p>\n"
    assert f"<td>{escaped}</td>" in render(reports.table(["Class", "Samples"], [[name, "1"]]))


def test_ordinary_names_are_left_alone():
    for name in ("top_left", "<=50K", "R&D", "speed [m/s]", "-1", "é 猫"):
        assert reports.markdown(name) == name


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
@pytest.mark.parametrize("name", ["out.txt", "out.csv", "out.json"])
def test_predictions_replace_only_predictions(task, name, rng):
    labels = {"classification": np.arange(8) % 2, "multilabel": rng.random((8, 2)) < 0.5}
    data = rng.random((8, 3), np.float32), labels.get(task, rng.random((8, 2)))
    nl.fit(model := nl.Linear(3, 2), data, task=task, max_steps=1, progress=False)
    nl.fold(model, (3,)).save("a.h5")
    np.save("x.npy", data[0])
    line = ["predict", "a.h5", "x.npy", "--out", name]
    assert main(line) == main(line) == 0
    Path(name).write_text("label\ncat\ndog\n")
    assert main(line) == 1
    assert Path(name).read_text() == "label\ncat\ndog\n"
