import csv
import io
import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from scipy.special import softmax

from nplayers import datasets, layers
from nplayers.autograd import manual_seed
from nplayers.cli import main
from nplayers.folding import fold
from tests.support.layouts import pictures, save_picture


def artifact(shape=(3, 8, 8), classes=("ant", "bee", "cat"), **options):
    manual_seed(0)
    model = layers.Sequential(layers.Flatten(), layers.Linear(int(np.prod(shape)), len(classes)))
    fold(model, shape, classes=list(classes), **options).save("model.h5")
    return lambda inputs: softmax(model(np.float32(inputs)).numpy(), axis=1)


@pytest.fixture
def predict(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["predict", "model.h5", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


def probabilities(printed):
    """Each sample's probabilities, in the order of the class names."""
    rows = [sorted(row["predictions"], key=lambda p: p["class"]) for row in json.loads(printed.out)]
    return [[each["probability"] for each in row] for row in rows]


def test_the_table_lines_up(predict, tmp_path):
    artifact(classes=("#1", "#2"))
    names = ["a.png", "a much longer name.png", "b.png"]
    for name, image in zip(names, pictures(3, (3, 8, 8)), strict=True):
        save_picture(tmp_path / name, image)
    assert [line.index("#") for line in predict(*names).out.splitlines()] == [24] * 3


def test_a_line_for_each_image_of_files_and_folders(predict, tmp_path):
    images, expected = pictures(3, (3, 8, 8)), artifact()
    names = [str(Path(name)) for name in ("z.png", "album/B.PNG", "album/deep/a.png")]
    for name, image in zip(names, images, strict=True):
        save_picture(tmp_path / name, image)
    (tmp_path / "album/._B.PNG").touch()
    lines = predict("z.png", "album", "--batch-size", 2).out.splitlines()
    for line, name, row in zip(lines, names, expected(images / 255), strict=True):
        assert line.split() == [name, ["ant", "bee", "cat"][row.argmax()], f"{row.max():.1%}"]


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
def test_images_are_prepared_as_in_training(predict, tmp_path, resize, device):
    for index, shape in enumerate([(3, 90, 40), (1, 5, 9), (3, 300, 500)]):
        save_picture(tmp_path / f"photos/{index}/a.jpg", pictures(1, shape)[0])
    data = datasets.load("folder", "photos", image_size=(6, 8), channels=1, resize=resize)
    expected = artifact(data.sample_shape, preprocessing=data.preprocessing)(data.images / 255)
    printed = predict("photos", "--top", 9, "--format", "json", "--device", device)
    np.testing.assert_allclose(probabilities(printed), expected, atol=1e-6)


def test_npy_pictures_in_their_usual_layouts(predict):
    images = pictures(3, (3, 8, 8))
    expected, last = artifact()(images / 255), images.transpose(0, 2, 3, 1)
    for array, count in [(images, 3), (images / 255, 3), (last, 3), (images[0], 1), (last[0], 1)]:
        np.save("a.npy", array)
        printed = predict("a.npy", "--top", 3, "--format", "json", "--batch-size", 2)
        np.testing.assert_allclose(probabilities(printed), expected[:count], atol=1e-6)
        rows = [row["row"] for row in json.loads(printed.out)]
        assert rows == ([0, 1, 2] if count == 3 else [None])


def test_pixels_that_are_not_uint8_are_refused(predict):
    artifact(preprocessing={"shape": [3, 8, 8], "resize": "crop"})
    np.save("a.npy", np.full((3, 8, 8), 255))
    assert "uint8 are divided by 255" in predict("a.npy", status=1).err


def test_a_model_of_signals_takes_arrays_and_no_pictures(predict, tmp_path, rng):
    signals = rng.normal(size=(2, 4, 20))
    expected = artifact((4, 20))(signals)
    save_picture(tmp_path / "logs/plot.png")
    np.save("logs/a.npy", signals)
    printed = predict("logs", "--top", 3, "--format", "json")
    np.testing.assert_allclose(probabilities(printed), expected, atol=1e-6)
    assert predict("logs").out.startswith(f"{Path('logs/a.npy')}[0]  ")
    assert "arrays of shape (4, 20)" in predict("logs/plot.png", status=1).err


def test_csv_names_stay_text_in_a_spreadsheet(predict, tmp_path):
    changed = ["=1+1", "+a", "-a", "@a", " =a", "\ta", "'a", "007", "1e5", "1.10", "3-4", "12:30"]
    changed += ["TRUE", "MARCH1", "1 Jan", "50%", "1234567890123456"]
    kept = ["7", "10", "cat", "may", "e1", "a,b;c", 'say "a"', "two\nlines", "é", "n01.png"]
    artifact(classes=changed + kept)
    save_picture(tmp_path / "=cmd.png")
    printed = predict("=cmd.png", "--top", 99, "--format", "csv").out
    (row,) = csv.DictReader(io.StringIO(printed))
    assert row["file"] == "'=cmd.png"
    names = {value for key, value in row.items() if key.startswith("class")}
    assert names == {*(f"'{name}" for name in changed), *kept}
    shares = [float(value) for key, value in row.items() if key.startswith("probability")]
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(1, abs=1e-4)
    predict("=cmd.png", "--top", 99, "--out", "out.csv")
    assert (tmp_path / "out.csv").read_text("utf-8") == "\ufeff" + printed
    assert len(predict("=cmd.png", "--top", 99).out.splitlines()) == 1


def test_an_unreadable_image_is_named_or_counted(predict, tmp_path):
    artifact()
    save_picture(tmp_path / "album/a.png")
    (tmp_path / "album/b.png").write_text("not a picture")
    predict("album/a.png", "--out", "out.json")
    earlier = (tmp_path / "out.json").read_text()
    assert "b.png" in predict("album", "--out", "out.json", status=1).err
    assert (tmp_path / "out.json").read_text() == earlier
    printed = predict("album", "--skip-unreadable")
    assert len(printed.out.splitlines()) == 1
    assert "skipped 1 of 2" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.png"], "absent.png does not exist"),
        (["empty"], "empty has no images"),
        (["small.npy"], "shape (3, 4, 4), and the model takes (3, 8, 8)"),
        (["nan.npy"], "nan.npy holds NaN"),
        (["none.npy"], "no sample"),
        (["text.npy"], "text.npy is not a whole .npy file"),
        (["nan.npy", "--out", "model.h5"], "would overwrite"),
    ],
)
def test_mistakes_get_one_line(predict, tmp_path, arguments, message):
    artifact()
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.npy").write_text("1, 2, 3")
    np.save("small.npy", np.zeros((3, 4, 4)))
    np.save("nan.npy", np.full((3, 8, 8), np.nan))
    np.save("none.npy", np.zeros((0, 3, 8, 8)))
    printed = predict(*arguments, status=1)
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


def test_a_format_that_is_not_written_is_refused(predict, tmp_path):
    artifact()
    save_picture(tmp_path / "a.png", pictures(1, (3, 8, 8))[0])
    assert "text, .csv or .json" in predict("a.png", "--out", "out.xlsx", status=1).err
    assert not (tmp_path / "out.xlsx").exists()


def test_white_sets_the_scale_of_deep_pictures(predict):
    expected, levels = artifact((1, 8, 8)), 4 * np.arange(64).reshape(8, 8)
    PIL.Image.fromarray(np.uint16(4 * levels)).save("deep.png")
    printed = predict("deep.png", "--white", 1020, "--top", 3, "--format", "json")
    assert not printed.err
    np.testing.assert_allclose(probabilities(printed), expected([[levels / 255]]), atol=1e-5)
