import json
import shlex
import sys

import numpy as np
import pytest

import nplayers as nl
from nplayers.cli import main
from nplayers.reports import name_files
from nplayers.training import evaluate, fit

OWN_LAYER = """
import nplayers as nl

class Blank(nl.Module):
    def forward(self, x):
        return 0 * x

def build():
    return nl.Sequential(Blank(), nl.Flatten(), nl.Linear(3072, 10))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two quickly trained runs, a and b."""
    folder = tmp_path_factory.mktemp("runs")
    train = nl.datasets.load("shapes", size=300)
    for seed, name in enumerate("ab"):
        nl.manual_seed(seed)
        model = nl.Sequential(nl.Flatten(), nl.Linear(3072, 10))
        fit(model, train, epochs=2, checkpoint=folder / name / "checkpoint.h5", progress=False)
        nl.fold(model, (3, 32, 32), classes=train.classes).save(folder / name / "model.h5")
    return folder


def quoted(path):
    return shlex.quote(str(path))


@pytest.fixture
def command(runs, tmp_path, monkeypatch):
    """Run a command line beside the runs, and give its JSON, or None if it fails."""
    monkeypatch.chdir(runs)

    def run(line):
        name, *rest = shlex.split(line)
        if main([name, *rest, "--out", str(tmp_path), "--quiet"]) == 0:
            return json.loads((tmp_path / f"{name}.json").read_bytes())
        return None

    return run


def test_robustness_scores_19_and_15_against_a_baseline(command, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    report = command(
        "robustness a/model.h5 b/model.h5 --baseline b/model.h5 --dataset shapes --limit 20"
    )
    assert (report["source"], report["baseline"], list(report["models"])) == (
        "generated",
        "b",
        ["b", "a"],
    )
    a, b = (np.array(list(report["models"][name]["corrupted"].values())) for name in "ab")
    assert a.shape == (19, 5)
    for scores, count in zip(report["models"]["a"]["scores"], (19, 15), strict=True):
        assert scores["corruptions"] == count
        assert scores["mce"] == pytest.approx(np.mean(a[:count].sum(1) / b[:count].sum(1)))
    assert len(report["models"]["a"]["welch_pvalue"]) == 19
    text = (tmp_path / "robustness.md").read_text(encoding="utf-8")
    assert capsys.readouterr().out.startswith(f"{text}\nsaved ")
    assert "Generated corruptions, 20 images" in text
    assert "Relative mCE is undefined: b does not degrade under" in text
    assert report["models"]["a"]["scores"][0]["relative_mce"] is None
    assert (tmp_path / "robustness.png").exists()


def test_robustness_says_when_images_are_official(command, test_data, tmp_path, capsys):
    nl.fold(nl.models.build("lenet"), (3, 32, 32)).save(tmp_path / "lenet.h5")
    sample = test_data / "cifar-10-c-sample"
    model, data, sample = map(quoted, [tmp_path / "lenet.h5", test_data, sample])
    report = command(f"robustness {model} --data {data} --official {sample}")
    assert (report["source"], report["baseline"]) == ("official", None)
    assert len(report["models"]["lenet"]["corrupted"]) == 4
    assert "Official CIFAR-10-C images, 40 per set" in capsys.readouterr().out


def test_results_survive_a_missing_matplotlib(command, device, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert command(
        f"robustness a/model.h5 --dataset shapes --limit 9 --corruptions fog --device {device}"
    )
    assert ".[plot]" in capsys.readouterr().err


def test_attack_writes_white_box_and_transfer_curves(command, runs, device, tmp_path):
    pytest.importorskip("matplotlib")
    report = command(
        "attack a/checkpoint.h5 --source b/checkpoint.h5 --dataset shapes --limit 50 "
        f"--epsilons 51/255 0 --steps 3 --device {device}"
    )
    kinds = [(curve["model"], curve["attack"], curve["source"]) for curve in report["curves"]]
    assert kinds == [("a", attack, source) for source in (None, "b") for attack in ("fgsm", "pgd")]
    test = nl.datasets.load("shapes", split="test").subset(slice(50))
    clean = evaluate(nl.load(runs / "a" / "model.h5"), test).accuracy
    assert {curve["accuracy"][0] for curve in report["curves"]} == {clean}
    assert report["curves"][0]["epsilons"] == [0, 0.2]
    assert report["curves"][0]["accuracy"][1] < clean
    assert {"attack.md", "attack.png", "examples.png"} <= {p.name for p in tmp_path.iterdir()}


def test_attack_reports_zero_gradients_of_a_users_own_model(command, tmp_path, capsys):
    (tmp_path / "own.py").write_text(OWN_LAYER)
    own = {}
    exec(OWN_LAYER, own)
    train = nl.datasets.load("shapes", size=20)
    fit(own["build"](), train, max_steps=1, checkpoint=tmp_path / "own.h5", progress=False)
    line = f"attack {quoted(tmp_path)}/own.h5 --dataset shapes --limit 2 --attacks fgsm"
    line += " --epsilons 0.1"
    assert command(line) is None
    assert command(f"{line} --model {quoted(tmp_path)}/own.py:build")["curves"][0]["stuck"] == [1]
    assert "own: the loss gradient is zero for 100%" in capsys.readouterr().out


def test_a_model_that_hides_its_gradient_gets_only_the_transferred_attack(
    command, tmp_path, capsys
):
    code = OWN_LAYER.replace("0 * x", "0 * x + nl.Tensor(x.data.round())")
    (tmp_path / "own.py").write_text(code)
    exec(code, own := {})
    train = nl.datasets.load("shapes", size=20)
    fit(own["build"](), train, max_steps=1, checkpoint=tmp_path / "own.h5", progress=False)
    line = f"attack {quoted(tmp_path)}/own.h5 --dataset shapes --limit 2 --attacks fgsm"
    line += f" --epsilons 0.1 --model {quoted(tmp_path)}/own.py:build"
    assert command(line) is None
    assert "--source" in capsys.readouterr().err
    with_source = command(f"{line} --source a/checkpoint.h5")
    assert [curve["source"] for curve in with_source["curves"]] == ["a"]


@pytest.mark.parametrize(
    "line",
    ["robustness {}/model.h5 --corruptions fog", "attack {}/checkpoint.h5 --attacks fgsm"],
)
def test_a_second_model_gets_its_own_report(command, runs, tmp_path, line):
    pytest.importorskip("matplotlib")
    line += " --dataset shapes --limit 2"
    command(line.format(quoted(runs / "a")))
    first = {path: path.read_bytes() for path in tmp_path.iterdir()}
    command(line.format("b"))
    assert first == {path: path.read_bytes() for path in first}
    assert set(tmp_path.iterdir()) - set(first) == {p.with_stem(f"{p.stem}-2") for p in first}
    assert list(json.loads(next(tmp_path.glob("*-2.json")).read_text())["files"]) == ["b"]
    assert not any(str(runs).encode() in content for content in first.values())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("robustness a/checkpoint.h5 --dataset shapes", "checkpoint"),
        ("robustness a/model.h5", "--dataset"),
        ("robustness a/model.h5 --dataset shapes --corruptions rain", "rain"),
        ("robustness a/model.h5 --dataset shapes --frost absent.jpg", "absent.jpg"),
        ("robustness a/model.h5 --official absent", "absent"),
        ("robustness a/model.h5 small.h5 --dataset shapes", "same images"),
        ("attack a/checkpoint.h5 --source a/checkpoint.h5 --dataset shapes", "only model"),
        ("attack a/model.h5 --dataset shapes", "artifact"),
        ("attack a/checkpoint.h5 --dataset shapes --epsilons 8", "8/255"),
    ],
)
def test_a_mistake_gets_one_line(command, line, message, capsys):
    nl.fold(nl.Sequential(nl.Flatten(), nl.Linear(12, 10)), (3, 2, 2)).save("small.h5")
    assert command(line) is None
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


def test_files_get_short_distinct_names(tmp_path):
    paths = [tmp_path / name for name in ("a/model.h5", "b.h5", "x/c.h5", "y/c.h5", "b.h5")]
    assert list(name_files(paths)) == ["a", "b", str(paths[2]), str(paths[3])]


def test_both_commands_take_the_runs_data_and_end_with_their_files_and_a_command(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    images = nl.datasets.load("shapes", size=60)
    np.savez("data.npz", x=images.images, y=images.labels % 2)
    assert main(["train", "--model", "lenet", "--data", "data.npz", "--max-steps", "1"]) == 0
    words = ["robustness", "run/model.h5"]
    for flags in (["--corruptions", "fog"], ["--attacks", "fgsm", "--epsilons", "0"]):
        assert main([*words, *flags, "--limit", "4"]) == 0
        saved, hint = capsys.readouterr().out.replace("\\", "/").splitlines()[-2:]
        assert saved.startswith(f"saved {words[0]}/{words[0]}.md, ")
        words = hint.removeprefix("next: nplayers ").split()
    assert words[:2] == ["quantize", "run/model.h5"]
    transfer = ["attack", "run/model.h5", "--source", "run/checkpoint.h5", *flags, "--limit", "4"]
    assert main(transfer) == 0
    assert capsys.readouterr().out.replace("\\", "/").splitlines()[-1] == hint


def test_a_mistyped_path_is_not_replaced_by_the_published_set_of_the_model(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--model", "lenet", "--dataset", "shapes", "--max-steps", "1"]) == 0
    assert main(["robustness", "run/model.h5", "--data", "photos"]) == 1
    assert "photos does not exist" in capsys.readouterr().err
