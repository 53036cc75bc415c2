"""Runs that move between Linux and Windows. `scripts/wine --across` sets up the latter."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from nplayers.cli import main
from tests.released.runs import RUNS, SMALL_CNN, write_data
from tests.support.sounds import write_tones

PYTHON = os.environ.get("NPLAYERS_TEST_WINDOWS_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs Wine: run scripts/wine --across")

DATA = "données à Łódź"
OWN = """
import nplayers as nl

def build(num_classes):
    return nl.Sequential(nl.Flatten(), nl.Dropout(0.1), nl.Linear(192, num_classes))
"""
FLAGS = {
    **{name: RUNS[name][0] for name in ("npz", "folder", "table", "regression", "recording")},
    "listed": f"{SMALL_CNN} --data listed",
    "sound": "--model cnn-audio --option width=2 --data tones --sample-rate 4000",
    "generated": f"{SMALL_CNN} --dataset shapes --image-size 8 --batch-size 500",
    "own": "--model mine.py:build --data arrays.npz",
}
ON_WINDOWS = """
import json, sys
from nplayers.cli import main

assert sys.platform == "win32"
sys.modules["matplotlib"] = None
for words in json.load(sys.stdin):
    assert main(words) == 0, words
"""


def write_listed():
    """JPEG files in a table, whose paths sort differently with each system's slash."""
    rng, lines = np.random.default_rng(0), ["file,label"]
    for number in range(30):
        path = Path("listed", ["day", "day2", "Zoë"][number % 3], f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(rng.integers(0, 128 << number % 2, (12, 12, 3), np.uint8)).save(path)
        lines.append(f"{path.relative_to('listed')},{['é', 'Ł'][number % 2]}")
    Path("listed/labels.csv").write_text("\n".join(lines), "utf-8")


def command(name, slash, out, resume=False, stop=True):
    words = FLAGS[name].split()
    for place in range(1, len(words)):
        if words[place - 1] == "--data" or ".py:" in words[place]:
            words[place] = f"{DATA}{slash}{words[place]}"
    if resume:  # The checkpoint has the rest.
        words = [*words[:2] * (name == "own"), "--resume"]
    else:
        words = ["--epochs", "2", "--batch-size", "5", *words, *["--max-steps", "3"] * stop]
    return ["train", *words, "--quiet", "--out", f"{out}{slash}{name}"]


def uses(name, slash, out):
    """Commands on the artifact of the run without a stop."""
    artifact, stem = f"whole{slash}{name}{slash}model.h5", f"{out}{slash}{name}"
    exports = [["export", artifact, f"{stem}.{suffix}"] for suffix in ("c", "onnx")]
    samples = {"sound": "tones", "listed": "listed", "own": "pictures", "generated": "pictures"}
    given = f"{DATA}{slash}{samples.get(name) or RUNS[name][1]}"
    return [*exports, ["predict", artifact, given, "--format", "json", "--out", f"{stem}.json"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    top = tmp_path_factory.mktemp("across")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPLAYERS_ENGINE", "numpy")
        patch.setattr(sys, "path", [*sys.path])
        patch.setitem(sys.modules, "matplotlib", None)
        (top / "first" / DATA).mkdir(parents=True)
        patch.chdir(top / "first" / DATA)
        write_data(), write_listed(), write_tones(Path("tones"), {"low": 300, "high": 900})
        Path("mine.py").write_text(OWN)
        patch.chdir("..")
        windows = []
        for name in FLAGS:
            linux = [command(name, "/", "whole", stop=False), command(name, "/", "from Linux")]
            assert not any(map(main, [*linux, *uses(name, "/", "by Linux")]))
            windows += [command(name, "\\", "from Linux", resume=True)]
            windows += [command(name, "\\", "from Windows"), *uses(name, "\\", "by Windows")]
        run = subprocess.run(
            ["wine", PYTHON, "-c", ON_WINDOWS],
            input=json.dumps(windows).encode(),
            env=os.environ | {"NPLAYERS_CACHE": "cache", "PYTHONPYCACHEPREFIX": "C:\\bytecode"},
            capture_output=True,
        )
        assert run.returncode == 0, run.stderr.decode("cp1252", "replace")
        patch.chdir(shutil.move(top / "first", top / "moved"))
        for name in FLAGS:
            assert main(command(name, "/", "from Windows", resume=True)) == 0
    return top / "moved"


@pytest.mark.parametrize("name", FLAGS)
@pytest.mark.parametrize("start", ["from Linux", "from Windows"])
def test_a_run_resumes_on_the_other_system_with_the_same_scores(folder, start, name):
    found, wanted = (
        json.loads((folder / out / name / "metrics.json").read_bytes()) for out in (start, "whole")
    )
    assert len(wanted["step_losses"]) > 3
    assert found["step_losses"] == pytest.approx(wanted["step_losses"], rel=1e-4)
    assert found["test_loss"] == pytest.approx(wanted["test_loss"], rel=1e-4)
    assert found.get("test_accuracy") == wanted.get("test_accuracy")


@pytest.mark.parametrize("name", FLAGS)
def test_both_systems_export_and_predict_the_same(folder, name):
    linux, windows = (folder / f"by {system}" / name for system in ("Linux", "Windows"))
    for suffix in (".c", ".h", ".onnx"):
        assert windows.with_suffix(suffix).read_bytes() == linux.with_suffix(suffix).read_bytes()
    found = json.loads(windows.with_suffix(".json").read_bytes().replace(b"\\\\", b"/"))
    near = lambda number: pytest.approx(float(number), rel=1e-4, abs=1e-5)  # noqa: E731
    assert found == json.loads(linux.with_suffix(".json").read_bytes(), parse_float=near)
