"""What a run takes from its data, and how it finds that data again."""

import json
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.cli import main
from nplayers.datasets.catalogue import NAMES
from nplayers.training import Settings, read_checkpoint, run_experiment
from tests.support.layouts import save_picture, write_cifar10

ROOT = Path(__file__).resolve().parents[2]
SMALL = "--option widths=(8,8) --option depth=1"
OWN_MODEL = """
import nplayers as nl

def build(num_classes):
    return nl.Sequential(nl.Flatten(), nl.Linear(3 * 8 * 8, num_classes))
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(
        "nplayers.datasets.published.download.cache_folder", lambda: tmp_path / ".cache"
    )
    write_cifar10(tmp_path / ".cache/cifar10", "binary")


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        assert main(shlex.split(command)) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


def write_images(folder="photos", size=(8, 8), count=20):
    """Two classes that are each other's mirror image: one edge is bright."""
    rng = np.random.default_rng(0)
    for number in range(count):
        for name, step in (("left", 1), ("right", -1)):
            pixels = rng.integers(0, 100, (3, *size), np.uint8)
            pixels[..., : max(1, size[1] // 4)] += 150
            save_picture(Path(folder, name, f"{number}.png"), pixels[..., ::step])


def metrics(folder="run"):
    return json.loads(Path(folder, "metrics.json").read_text())


@pytest.mark.parametrize("size", [(16, 16), (40, 160)])
def test_own_images_are_learnt_without_flips_or_lost_edges(run, size):
    write_images(size=size)
    shown = run(f"train --data photos {SMALL} --epochs 20").out
    assert shown.startswith("chosen for photos: --dataset folder --model cnn-fast\n")
    assert metrics()["test_accuracy"] == 1
    assert run("predict run/model.h5 photos/right/0.png").out.split()[1] == "right"


@pytest.mark.parametrize("size", [(1, 2), (3, 3), (4, 4), (5, 37), (131, 7)])
def test_tiny_sets_of_odd_sizes_train(run, size):
    write_images(size=size, count=3)
    run("train --data photos --epochs 4")
    assert nl.load("run/model.h5").input_shape == (3, *size)


def test_a_preset_of_cifar_trains_on_the_given_images(run):
    write_images(size=(32, 32), count=5)
    run("train --model lenet --data photos --max-steps 1")
    assert nl.load("run/model.h5").classes == ["left", "right"]


@pytest.mark.parametrize("dataset", ["cifar10", "shapes"])
def test_a_named_set_never_stands_in_for_the_given_images(run, dataset):
    write_images(count=2)
    assert "--dataset" in run(f"train --dataset {dataset} --data photos --max-steps 1", 1).err


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ("--data photos", ("lenet-cl", "folder")),
        ("--data photos --resume", ("lenet-cl", "folder")),
        ("--data new", ("lenet-cl", "cifar10")),
        ("--model mlp", ("mlp", "cifar10")),
    ],
)
def test_the_script_for_cifar_takes_the_given_data(flags, chosen, monkeypatch):
    def script(flags, status):
        monkeypatch.setattr(sys, "argv", ["train_cifar.py", *flags.split()])
        with pytest.raises(SystemExit, match=str(status)):
            runpy.run_path(str(ROOT / "scripts/train_cifar.py"), run_name="__main__")

    write_images(size=(32, 32), count=5)
    script(f"{flags} --out pets --max-steps 1", 0)
    script("--resume --out pest --max-steps 2", 1)
    script("--resume --out pets --max-steps 2", 0)
    assert (metrics("pets")["model"], metrics("pets")["dataset"]) == chosen


def test_a_presets_usual_set_wins_and_is_downloaded(run):
    write_images("both", count=2)
    write_cifar10(Path("both"), "python")
    Path("empty").mkdir()
    for model, data in [(None, "both"), (None, "empty"), ("lenet", "both"), ("tcnn0", "new")]:
        settings = Settings.from_recipe(model, data=data)
        assert (settings.dataset, settings.model) == ("cifar10", model or "lenet-cl")
    assert "no such folder" in run("train --model lenet-cl --data new --max-steps 1").err


@pytest.mark.parametrize("command", ["train", "train --model cnn-fast", "sweep --model lenet"])
def test_a_mistyped_path_is_an_error_and_no_download(run, command):
    Path("photos").mkdir()
    error = run(f"{command} --data phtos", 1).err
    assert error == "nplayers: error: phtos does not exist, but photos does\n"


@pytest.mark.parametrize(
    ("shape", "model"),
    [((5,), "mlp"), ((3, 40), "cnn-1d"), ((1, 8, 8), "cnn-fast"), ((1, 4, 4, 4), "mlp")],
)
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_samples_pick_the_preset(run, rng, shape, model, task):
    np.savez("data.npz", x=rng.random((20, *shape)), y=np.arange(20) % 2)
    run(f"train --data data.npz --task {task} --max-steps 2")
    assert (metrics()["dataset"], metrics()["model"]) == ("npz", model)


def test_a_table_has_rows_or_windows(rng):
    rows = [f"{a},{b},{'xy'[i // 20 % 2]}\n" for i, (a, b) in enumerate(rng.random((160, 2)))]
    Path("log.csv").write_text("a,b,label\n" + "".join(rows))
    assert Settings.from_recipe(data="log.csv").model == "mlp"
    assert Settings.from_recipe(data="log.csv", data_options={"window": 8}).model == "cnn-1d"


def test_no_preset_is_guessed_for_arrays_whose_channels_may_be_last(run, rng):
    np.savez("data.npz", x=rng.random((20, 128, 16)), y=np.arange(20) % 2)
    assert "--model" in run("train --data data.npz --max-steps 1", 1).err


@pytest.mark.parametrize("model", ["cnn-fast", "tcnn-fast", "resnet20", "resnet18"])
def test_only_published_photographs_are_flipped_unasked(model):
    flipped = {n for n in NAMES if Settings.from_recipe(model, dataset=n).flip}
    assert flipped == {"cifar10", "cifar100", "tiny-imagenet"}
    assert Settings.from_recipe(model, dataset="folder", flip=True).flip


@pytest.mark.parametrize(("size", "expected"), [((9, 9), 224), ((64, 256), [112, 448])])
def test_fine_tuning_keeps_proportions_and_does_not_flip(size, expected):
    write_images(size=size, count=2)
    settings = Settings.from_recipe(data="photos", pretrained=True, unfreeze=True)
    assert (settings.model, settings.flip) == ("mobilenetv3-small", False)
    assert settings.data_options["image_size"] == expected
    begun = settings.to_json() | {"flip": True, "data_options": {"image_size": 224, "channels": 3}}
    assert settings.continuing(begun).to_json() == begun


def test_a_run_that_began_with_other_defaults_resumes_from_python(run):
    write_images(count=5)
    run("train --model cnn-fast --data photos --flip --max-steps 1")
    settings = Settings.from_recipe("cnn-fast", data="photos", max_steps=2)
    assert run_experiment(settings, "run", resume=True)["settings"]["flip"]
    with pytest.raises(ValueError, match="flip was True"):
        run_experiment(settings.changed(flip=False), "run", resume=True)


def test_a_run_on_a_downloaded_set_resumes_beside_other_files(run):
    run("train --model lenet --dataset cifar10 --data data --max-steps 1")
    write_images("data", count=2)
    run("train --resume --max-steps 2")
    assert (metrics()["dataset"], metrics()["steps"]) == ("cifar10", 2)


def test_a_sweep_keeps_the_preset_that_it_began_with(run):
    pytest.importorskip("optuna")
    write_images(count=5)
    sweep = "sweep --data photos --min-epochs 1 --epochs 1"
    run(f"{sweep} --trials 1 --model mlp")
    assert "began with mlp" in run(f"{sweep} --trials 2").out
    assert metrics("sweep/trial-001")["model"] == "mlp"


def test_a_mistyped_run_is_not_begun_anew(run):
    write_images(count=5)
    start = "train --resume --data photos --max-steps 1"
    run(f"{start} --out pets")
    for flags in ("--out pest", "--out other", "--out pest --data photos"):
        assert "no run to resume" in run(f"train --resume --max-steps 2 {flags}", 1).err
    assert not Path("pest").exists()
    run(f"{start} --out pets2")
    run(f"{start} --out pest --model mlp")


def assert_holds_no(text, folder):
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        assert text.encode() not in path.read_bytes(), path


def test_a_run_holds_no_absolute_path_and_moves_with_its_data(run, tmp_path, monkeypatch):
    home = tmp_path / "jsmith"
    write_images(home / "photos", count=5)
    (home / "mine.py").write_text(OWN_MODEL)
    data = f"--dataset folder --data '{home}/photos'"
    run(f"train --model '{home}/mine.py:build' {data} --out '{home}/run' --max-steps 1")
    assert "jsmith" not in str(read_checkpoint(home / "run/checkpoint.h5").settings)
    assert_holds_no("jsmith", home / "run")
    moved = Path(shutil.move(home, tmp_path / "jdoe"))
    monkeypatch.chdir(moved / "photos")
    assert "--model ../mine.py:build" in run("train --resume --out ../run", 1).err
    run("train --resume --out ../run --model ../mine.py:build --max-steps 2")
    assert metrics(moved / "run")["steps"] == 2
    assert_holds_no("jdoe", moved / "run")


def test_a_file_of_weights_is_named_from_the_run(tmp_path):
    settings = Settings.from_recipe("resnet18", pretrained=str(tmp_path / "w.safetensors"))
    assert settings.paths_from("run")["pretrained"] == "../w.safetensors"


def test_a_sweep_chooses_alike_and_holds_no_absolute_path(run, tmp_path):
    pytest.importorskip("optuna")
    home = tmp_path / "jsmith"
    write_images(home / "photos", count=5)
    (home / "mine.py").write_text(OWN_MODEL)
    sweep = f"sweep --data '{home}/photos' --trials 1 --min-epochs 1 --epochs 1"
    assert "--dataset folder --model cnn-fast" in run(sweep).out.splitlines()[0]
    run(f"{sweep} --model '{home}/mine.py:build' --out '{home}/sweep'")
    assert_holds_no("jsmith", home / "sweep")


def test_a_trial_that_fails_says_why_and_fails_alone(run, monkeypatch):
    pytest.importorskip("optuna")
    write_images(count=5)

    def failing_first(settings, out, **options):
        if out.name == "trial-000":
            raise FloatingPointError("the outputs ignore the input: add a Rescale")
        return run_experiment(settings, out, **options)

    monkeypatch.setattr("nplayers.training.sweep.run_experiment", failing_first)
    shown = run("sweep --model mlp --data photos --trials 2 --min-epochs 1 --epochs 1").out
    assert ": the outputs ignore the input\n" in shown
    assert f"best: {Path('sweep/trial-001')}" in shown
