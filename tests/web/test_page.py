"""Each kind of page, opened from the disk in headless Chromium and used as a person would."""

import base64
import io
import json

import numpy as np
import pytest
import scipy.io.wavfile
from PIL import Image

import nplayers as nl
from nplayers import runtime as rt
from nplayers.cli import main
from tests.support.browser import mirror, program_of

HOSTILE = ["</script><script>alert(1)</script>", "<!-- <script>", "<img src=x> $title \u2028 \\"]
IMAGES = {"shape": [3, 16, 16], "resize": "crop"}
TRANSFER = """([kind, data]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], `${kind}.png`));
    const options = {bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files};
    document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""


@pytest.fixture
def open_page(browser, tmp_path):
    """Exports and opens a page at a phone's width. It may ask for nothing, and must fit."""
    page, faults = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.set_default_timeout(60_000)
    page.on("request", lambda asked: faults.append(asked.url))
    page.on("filechooser", lambda _: None)  # Or the first one may open before it is listened for.
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("console", lambda said: said.type == "error" and faults.append(said.text))
    path = tmp_path / "a & b.html"

    def opened(program):
        nl.export.to_html(program, path)
        page.goto(path.as_uri())
        page.locator("button:visible").first.wait_for()
        assert page.title() == "a & b"
        return page

    yield opened
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()
    assert [each for each in faults if not str(each).startswith("blob:")] == [path.as_uri()]


def choose(page, *paths):
    """Choose files by the keyboard, and give the card of each."""
    page.locator("#choose").focus()
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Enter")
    before = page.locator("article").count()
    chooser.value.set_files(paths)
    settle(page, before + len(paths))
    return page.locator("article").all()[: len(paths)]


def settle(page, count):
    page.locator("article:has(.verdict, .problem, table)").nth(count - 1).wait_for()


def verdict(card):
    return card.locator(".verdict").text_content()


def colors(**info):
    """It names an image's strongest channel."""
    stages = [rt.AveragePool((16, 16), (16, 16)), rt.Reshape((3,)), rt.Dense(10 * np.eye(3))]
    return program_of(stages, (3, 16, 16), preprocessing=IMAGES, **info)


def png(color):
    Image.new("RGB", (40, 30), color).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def test_images_are_chosen_dropped_and_pasted_and_names_stay_text(open_page, tmp_path):
    page = open_page(colors(classes=HOSTILE))
    (good := tmp_path / "<b>red.png").write_bytes(png("red"))
    (bad := tmp_path / "notes.jpg").write_text("no image")
    (empty := tmp_path / "empty.png").touch()
    first, *others = choose(page, bad, empty, good)[::-1]
    assert verdict(first) == HOSTILE[0]
    assert first.locator("h2").text_content() == good.name
    assert first.locator("li .figure").all_text_contents() == ["100.0%", "0.0%", "0.0%"]
    assert all("not an image" in card.text_content() for card in others)
    for place, (kind, color) in enumerate([("drop", "lime"), ("paste", "blue")], 1):
        page.evaluate(TRANSFER, [kind, base64.b64encode(png(color)).decode()])
        settle(page, 3 + place)
        assert verdict(page.locator("article").first) == HOSTILE[place]
    assert page.locator("script").count() == 1


def test_names_that_run_from_right_to_left_leave_the_sentence_in_order(open_page):
    page = open_page(colors(classes=["אדום", "ירוק", "\u202eeulb"]))
    places = page.locator("#purpose").evaluate("""({firstChild: text}) =>
        ["אדום", "ירוק", "eulb", "."].map((word) => {
            const range = new Range(), start = text.data.indexOf(word);
            range.setStart(text, start), range.setEnd(text, start + word.length);
            const {y, x} = range.getBoundingClientRect();
            return [Math.round(y / 20), x];
        })""")
    assert places == sorted(places)


def test_the_camera_is_watched_until_it_is_stopped(open_page):
    page = open_page(colors(classes=["red", "green", "blue"], task="multilabel"))
    page.get_by_role("button", name="Use the camera").click()
    assert "green" in verdict(page)  # Chromium's mock camera shows a green screen.
    stream = page.evaluate_handle("document.querySelector('video').srcObject")
    page.get_by_role("button", name="Stop the camera").click()
    page.locator("video").wait_for(state="detached")
    assert not stream.evaluate("(stream) => stream.active")


def test_photographs_get_the_classes_that_predict_names(open_page, test_data, tmp_path, capsys):
    flags = ["--model", "lenet", "--image-size", "48", "--epochs", "3"]
    assert main(["train", "--data", str(test_data / "photos"), "--out", str(tmp_path), *flags]) == 0
    paths = sorted(test_data.glob("photos/test/*/*.jpg"))
    for orientation, path in enumerate(paths[:: len(paths) // 8][:8], 1):
        (exif := Image.Exif())[0x112] = orientation
        with Image.open(path) as image:
            factor = 8 if orientation in (1, 6) else 1
            large = image.resize((factor * image.width, factor * image.height))
        paths.append(tmp_path / f"turned-{orientation}.jpg")
        large.save(paths[-1], exif=exif)
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "model.h5"), *map(str, paths), "--format", "json"]) == 0
    wanted = [each["predictions"][0] for each in json.loads(capsys.readouterr().out)]

    page = open_page(nl.load(tmp_path / "model.h5"))
    choose(page, *paths)
    labels = page.locator(".verdict").all_text_contents()
    shown = page.locator("li:first-child .figure").all_text_contents()
    for label, percent, theirs in zip(labels, shown, wanted, strict=True):
        assert label == theirs["class"] or theirs["probability"] < 0.51
        assert float(percent[:-1]) / 100 == pytest.approx(theirs["probability"], abs=0.02)
    assert len(set(labels)) == 2


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_form_is_filled_in_by_keyboard(open_page, tmp_path, rng, task):
    kinds, sizes = rng.choice(HOSTILE[:2], 60), rng.uniform(-5, 5, 60).round(2)
    targets = sizes * 3 if task == "regression" else np.where(sizes > 0, "big", "small")
    rows = (f"{a},{b},{c}\n" for a, b, c in zip(kinds, sizes, targets, strict=True))
    (data := tmp_path / "data.csv").write_text("".join(["<i>kind</i>,size,y\n", *rows]))
    flags = f"--target y --task {task} --epochs 2 --out".split()
    assert main(["train", "--data", str(data), *flags, str(tmp_path / "run")]) == 0
    program = nl.load(tmp_path / "run/model.h5")
    page = open_page(program)
    assert page.locator("label").all_text_contents() == ["<i>kind</i>", "size"]
    assert page.locator("option").all_text_contents() == ["(unknown)", *sorted(HOSTILE[:2])]

    def submit(text):
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.press("Delete")
        page.keyboard.type(f"{text}\n")

    for key in ("Tab", "ArrowDown", "ArrowDown", "Tab"):
        page.keyboard.press(key)
    for text, value in [("-2.5", -2.5), ("3,25", 3.25), ("", np.nan)]:
        submit(text)
        (wanted,) = program.predict(np.float32([[1, value]]))
        if task == "regression":
            assert float(verdict(page)) == pytest.approx(wanted, rel=1e-3)
        else:
            top = page.locator("li .figure").first.text_content()
            assert verdict(page) == wanted.label
            assert top == f"{wanted.probabilities[wanted.label]:.1%}"
    submit("5000")
    assert "Is the unit the same?" in page.locator("form").text_content()
    for text in ("big", "1,234", "1e99"):
        submit(text)
        assert f"not “{text}”" in page.locator("form .problem").text_content()
        assert not page.locator(".verdict").count()


@pytest.mark.parametrize(
    ("info", "summary", "lines"),
    [
        (
            {"classes": ["up", "down"]},
            ["down in 2 of 3 windows"],
            ["rows 1–4up100.0%", "rows 5–12down100.0%"],
        ),
        (
            {"task": "anomaly", "threshold": 0.0, "false_alarms": 0.05},
            ["anomaly in 1 of 3 windows"],
            ["rows 1–4anomaly20", "rows 5–12normal-20"],
        ),
        ({"task": "regression"}, [], ["rows 1–420", "rows 5–8-20", "rows 9–12-20"]),
    ],
)
def test_a_recording_gets_an_answer_for_each_window(open_page, tmp_path, info, summary, lines):
    weight = np.outer([1, -1] if "classes" in info else [1], [1.0] * 4 + [0.0] * 4)
    table = {"table": {"columns": ["x", "y"], "window": 4, "hop": 4}}
    stages = [rt.Reshape((8,)), rt.Dense(weight)]
    page = open_page(program_of(stages, (2, 4), preprocessing=table, **info))
    (good := tmp_path / "walk.csv").write_text("t,y,x\n" + "0,1,5\n" * 4 + "0,1,-5\n" * 8)
    (bad := tmp_path / "other.csv").write_text("t,y\n0,1\n")
    card, refused = choose(page, good, bad)
    assert card.locator(".verdict").all_text_contents() == summary
    assert card.locator("tr:has(td)").all_text_contents() == lines
    assert "it has no column “x”" in refused.text_content()


def test_a_sound_is_named_and_another_file_explained(open_page, tmp_path):
    audio = {"audio": {"sample_rate": 8000, "steps": 800, "shortest": 400, "hop": None}}
    times = np.arange(800) / 8000
    tones = [wave(2 * np.pi * pitch * times) for pitch in (300, 900) for wave in (np.sin, np.cos)]
    stages = [rt.Reshape((800,)), rt.Dense(np.array(tones)), rt.Elementwise("abs")]
    stages.append(rt.Dense(np.kron(np.eye(2), [0.5, 0.5])))
    page = open_page(program_of(stages, (1, 800), classes=["low", "high"], preprocessing=audio))
    for name, pitch in [("low", 300), ("high", 900)]:
        sound = 9000 * np.sin(2 * np.pi * pitch * np.arange(22_050) / 44_100)
        scipy.io.wavfile.write(tmp_path / f"{name}.wav", 44_100, sound.astype(np.int16))
    (tmp_path / "song.wav").write_bytes(b"ID3" + bytes(99))
    low, high, song = choose(page, *(tmp_path / f"{name}.wav" for name in ("low", "high", "song")))
    assert [verdict(low), verdict(high)] == ["low", "high"]
    assert "not a WAV file" in song.text_content()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (nl.Program([rt.Rectifier()], (3, 4, 4)), r"outputs \(3, 4, 4\): export NAME.mjs"),
        (mirror((8, 8, 3)), "channels first"),
        (mirror((3, 2, 2), guessed_scale=True), "--pixels BLACK WHITE"),
    ],
)
def test_a_model_that_no_page_suits_is_refused(tmp_path, program, message):
    with pytest.raises(ValueError, match=message):
        nl.export.to_html(program, tmp_path / "page.html")
    assert not list(tmp_path.iterdir())
