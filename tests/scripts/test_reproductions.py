"""The reproduction scripts, end to end on a few images written in the official layouts."""

import json
import sys

import adversarial
import corruptions
import efficiency
import numpy as np
import pytest
import reproduction
import seeds

import nplayers as nl

pytest.importorskip("matplotlib")


@pytest.fixture
def run(tmp_path, rng, monkeypatch):
    """Run a script for one epoch."""
    monkeypatch.setenv("NPLAYERS_OFFLINE", "1")
    monkeypatch.setattr(nl.training.History, "plot", lambda *arguments: None)  # slow, tested apart
    labels = np.arange(20, dtype=np.uint8) % 10
    for prefix in "train", "t10k":
        header = np.array([2051, 20, 28, 28, 2049, 20], ">i4").tobytes()
        (tmp_path / f"{prefix}-images-idx3-ubyte").write_bytes(header[:16] + rng.bytes(20 * 784))
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(header[16:] + labels.tobytes())
    for name in ["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]:
        records = [bytes([label]) + rng.bytes(3072) for label in labels]
        (tmp_path / f"{name}.bin").write_bytes(b"".join(records))

    def run(script, *arguments):
        common = ["--data", str(tmp_path), "--out", str(tmp_path / "out"), "--epochs", "1"]
        monkeypatch.setattr(sys, "argv", ["script", *common, *arguments])
        script.main()
        return tmp_path / "out"

    return run


def test_corruptions_are_scored_beside_the_papers_and_resume(run, monkeypatch):
    monkeypatch.setattr(corruptions, "CORRUPTIONS", ("fog", "contrast"))
    monkeypatch.setenv("NPLAYERS_ENGINE", "numpy")  # Compiling eleven programs would take longest.
    out = run(corruptions, "--only", "lenet")
    assert [path.name for path in out.iterdir()] == ["lenet"]
    run(corruptions)
    report = (out / "corruptions.json").read_bytes()
    quantized = ["lenet-int8", "lenet-cl-int8", "lenet-cl-rescale-int8"]
    for baseline, measured in json.loads(report)["measured"].items():
        assert list(measured["models"]) == [*corruptions.NETWORKS, *quantized]
        assert measured["models"][baseline]["scores"][0]["mce"] == 1
    rates = {name: run["settings"]["lr"] for name, run in json.loads(report)["runs"].items()}
    assert (rates["lenet-cl"], rates["lenet-cl-rescale"]) == (0.01, 0.001)
    assert "112.7" in (out / "corruptions.md").read_text(encoding="utf-8")
    assert (out / "corruptions.png").exists()

    (out / "scores" / "contrast.json").unlink()
    kept = (out / "scores" / "fog.json").stat().st_mtime_ns
    monkeypatch.delattr(reproduction, "run_experiment")
    run(corruptions)
    assert (out / "corruptions.json").read_bytes() == report
    assert (out / "scores" / "fog.json").stat().st_mtime_ns == kept


def test_adversarial_has_every_attack_on_every_network(run, monkeypatch):
    monkeypatch.setattr(adversarial, "EPSILONS", [0, 0.3])
    out = run(adversarial, "--pgd-limit", "2", "--steps", "2")
    report = json.loads((out / "adversarial.json").read_bytes())
    assert [len(curves) for curves in report["curves"].values()] == [5, 5, 4, 4]
    for name, curve in report["curves"]["FGSM, white-box"].items():
        assert curve["accuracy"][0] == report["runs"][name]["test_accuracy"]
    assert_trained_alike(report["runs"], crop=0)
    assert (out / "adversarial.png").exists()


def test_adversarial_runs_on_each_device(run, device, monkeypatch):
    monkeypatch.setattr(adversarial, "NETWORKS", {"a": ("tcnn-mnist", {"width": 0.2})})
    monkeypatch.setattr(adversarial, "ATTACKS", [("pgd", None)])
    out = run(adversarial, "--limit", "2", "--steps", "1", "--device", device)
    assert json.loads((out / "adversarial.json").read_bytes())["runs"]["a"]["device"] == device


def test_efficiency_keeps_published_and_measured_points_apart(run, tmp_path):
    metrics = {"model": "tcnn0", "dataset": "cifar10", "parameters": 1000, "test_accuracy": 0.5}
    (tmp_path / "metrics.json").write_text(json.dumps(metrics))
    out = run(efficiency, "--metrics", str(tmp_path / "metrics.json"))
    report = json.loads((out / "efficiency.json").read_bytes())
    tcnn0 = {p["source"]: p["accuracy"] for p in report["points"] if p["model"] == "tcnn0"}
    assert tcnn0 == {"measured": 50, "published": 75.1}
    assert_trained_alike(report["runs"], crop=2)
    assert len(list(out.glob("efficiency-*.png"))) == 4


def test_seeds_give_a_mean_and_a_deviation_and_resume(run, monkeypatch):
    chosen = ["--only", "lenet", "cnn-7k"]
    run(seeds, *chosen, "--seed", "1", "--seeds", "1")
    out = run(seeds, *chosen, "--seeds", "2")
    lines = (out / "seeds.md").read_text(encoding="utf-8").splitlines()[2:]
    report = json.loads((out / "seeds.json").read_bytes())
    for line, runs, data in zip(lines, report.values(), ["cifar10", "mnist"], strict=True):
        assert [(each["dataset"], each["settings"]["seed"]) for each in runs] == [
            (data, 0),
            (data, 1),
        ]
        scores = [100 * each["test_accuracy"] for each in runs]
        shown = [float(cell) for cell in line.split("|")[4:6]]
        assert shown == pytest.approx([np.mean(scores), np.std(scores, ddof=1)], abs=0.006)
    monkeypatch.delattr(reproduction, "run_experiment")
    run(seeds, *chosen, "--seeds", "2")


def assert_trained_alike(runs, crop):
    """All have one recipe, and the size in their names, as nearly as whole channels allow."""
    recipes = [metrics["settings"] | {"model": None, "options": None} for metrics in runs.values()]
    assert all(recipe == recipes[0] and recipe["crop"] == crop for recipe in recipes)
    for name, metrics in runs.items():
        thousands = int(name.split("-")[1].removesuffix("k"))
        assert metrics["parameters"] == pytest.approx(1000 * thousands, rel=0.05)


def test_kept_work_is_redone_when_a_file_or_an_option_changes(tmp_path):
    file, results = tmp_path / "model.h5", iter(range(9))

    def remembered(content, option):
        file.write_bytes(content)
        return reproduction.remembered(tmp_path / "kept.json", [file], option, results.__next__)

    calls = [(b"a", 1), (b"a", 1), (b"b", 1), (b"b", 2), (b"b", 2)]
    assert [remembered(*call) for call in calls] == [0, 0, 1, 2, 2]
