"""An artifact or an export holds what inference needs, and nothing else of the training data."""

import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.cli import main
from nplayers.datasets.statistics import sample_hashes
from tests.support.layouts import save_picture

RELEASED = Path(__file__).parents[1] / "released"


def shipped(artifact):
    """The bytes of the artifact and of each export."""
    pytest.importorskip("onnx")
    for name in ("net.onnx", "net.c"):
        assert main(["export", str(artifact), name]) == 0
    return b"".join(Path(name).read_bytes() for name in (artifact, "net.onnx", "net.c", "net.h"))


def spellings(value):
    """A number as text, as C's literals have it, and as bytes."""
    single = np.float32(value)
    texts = {f"{value:g}", f"{single:.9g}", str(single), repr(float(single)), float(single).hex()}
    return [*(text.encode() for text in texts), single.tobytes(), np.float64(single).tobytes()]


def marker(rng):
    return "".join(rng.choice(list("bcdfghjkmpqvwxz"), 12))


def table(folder, rng, window=""):
    file, ignored, note, kept = (marker(rng) for _ in range(4))
    largest, least = rng.integers(100_001, 999_999, 2) // 10 * 10 + 3.0
    values = rng.normal(size=(120, 2)).round(3)
    values[rng.integers(120), 0], values[rng.integers(120), 1] = largest, -least
    rows = [f"{a},{b},{note},{'ab'[n // 10 % 2]}" for n, (a, b) in enumerate(values)]
    (path := folder / f"{file}.csv").write_text("\n".join([f"{kept},b,{ignored},label", *rows]))
    flags = f"--data '{path}' --ignore {ignored} {window}"
    return flags, [file, ignored, note], [largest, -least], kept


def recording(folder, rng):
    return table(folder, rng, "--window 8")


def arrays(folder, rng):
    x, file, kept = rng.random((30, 3, 8, 8), np.float32), marker(rng), marker(rng)
    x[:, 0, 0, 0] = largest = 7 + rng.integers(1000, 9999) / 1e4
    np.savez(folder / f"{file}.npz", x=x, y=np.array([kept, "other"])[np.arange(30) % 2])
    return f"--model mlp --data '{folder / file}.npz'", [file], [largest], kept


def photos(folder, rng):
    files, kept = [marker(rng) for _ in range(20)], marker(rng)
    for number, file in enumerate(files):
        pixels = rng.integers(256, size=(3, 8, 8), dtype=np.uint8)
        save_picture(folder / (kept, "other")[number % 2] / f"{file}.png", pixels)
    return f"--model mlp --data '{folder}'", files, [], kept


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("plant", [table, recording, arrays, photos])
def test_nothing_planted_in_the_training_data_is_shipped(plant, seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    rng = np.random.default_rng(seed)
    (folder := tmp_path / marker(rng)).mkdir()
    flags, names, values, needed = plant(folder, rng)
    out = marker(rng)
    words = shlex.split(f"train {flags} --option width=4 --epochs 1 --out {out} --quiet")
    assert main(words) == 0

    run = nl.training.read_checkpoint(f"{out}/checkpoint.h5")
    data = nl.datasets.load(run.settings["dataset"], words[words.index("--data") + 1], like=run)
    hashes = [
        each.tobytes()
        for order in "<>"
        for each in sample_hashes(data).astype(f"{order}u8")[:, None]
    ]
    secrets = [
        *(name.encode() for name in (*names, folder.name, out, tmp_path.name)),
        *(spelling for value in values for spelling in spellings(value)),
        *(form for each in hashes for form in (each, each.hex().encode())),
        run.trained_on.samples.encode(),
    ]
    content = shipped(f"{out}/model.h5")
    assert [secret for secret in secrets if secret in content] == []
    assert needed.encode() in content
    assert str(tmp_path).encode() not in Path(out, "checkpoint.h5").read_bytes()


def test_an_old_artifact_opens_whole_and_is_saved_without_its_secrets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = nl.load(shutil.copy(RELEASED / "2d7536d/table/model.h5", "old.h5"))
    secrets = [b"insects.csv", b"finder", old.trained_on.sketch[:16].encode(), b"64.125"]
    assert all(secret in Path("old.h5").read_bytes() for secret in secrets)
    old.save("new.h5")
    exports = shipped("old.h5").removeprefix(Path("old.h5").read_bytes())
    assert [secret for secret in secrets if secret in exports + Path("new.h5").read_bytes()] == []
    x = np.float32([[3, 20, 41]])
    assert nl.load("new.h5").predict(x) == old.predict(x)


def test_ranges_are_rounded_outwards_once_and_for_all(tmp_path, rng):
    ends = np.sort(rng.normal(size=(200, 2)) * 10.0 ** rng.integers(-9, 9, (200, 1)), axis=1)
    ranges = [*ends.tolist(), [0, 0], [987654, 987654], [1e7 - 0.43, 1e7 + 0.37]]
    nl.Program([], (1,), preprocessing={"table": {"ranges": ranges}}).save(tmp_path / "a.h5")
    nl.load(tmp_path / "a.h5").save(tmp_path / "b.h5")
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "b.h5").read_bytes()
    rounded = nl.load(tmp_path / "a.h5").preprocessing["table"]["ranges"]
    for (low, high), (least, most) in zip(ranges, rounded, strict=True):
        assert least <= low <= high <= most
        assert most - least <= 4 * ((high - low) or abs(high))
        assert high == 0 or not {low, high} & {least, most}
