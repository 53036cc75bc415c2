"""The module makes the samples of CSV and WAV files, and of rows, that `predict` makes."""

import warnings

import numpy as np
import pytest
import scipy.io.wavfile

import nplayers as nl
from nplayers.datasets.unlabeled import read_samples
from tests.support.browser import in_node, mirror

FILES = """Promise.all(given.map((path) => model.predictFile(file(path)).then(
    (answers) => answers.map(({start, values}) => [start, Object.values(values)]), String)))"""


def compare(program, folder, files, refused, tolerance=1e-6):
    """`files` has each one's text or None, and `refused` a part of the error for some of them."""
    for name, text in files.items():
        if text is not None:
            (folder / name).write_text(text, encoding="utf-8", newline="")
    nl.export.to_mjs(program, module := folder / "model.mjs")
    for name, found in zip(files, in_node(module, FILES, list(files)), strict=True):
        samples = read_samples([str(folder / name)], program, 1000)
        if name in refused:
            assert refused[name] in found, name
            with pytest.raises(ValueError, match=name), warnings.catch_warnings(action="ignore"):
                next(samples)
            continue
        assert not isinstance(found, str), (name, found)
        with warnings.catch_warnings(action="ignore"):
            (wanted,) = samples
        starts, values = zip(*found, strict=True)
        assert all(row in (s, None) for s, (_, row) in zip(starts, wanted.origins, strict=True)), (
            name
        )
        inputs = wanted.inputs.reshape(len(starts), -1)
        np.testing.assert_allclose(values, inputs, rtol=0, atol=tolerance, err_msg=name)


def text_of(header, rows, separator=","):
    lines = [header] * bool(header) + [separator.join(map(str, row)) for row in rows]
    return "\n".join(lines) + "\n"


def test_logs(tmp_path, rng):
    table = {"columns": ["ax", "ay"], "window": 20, "hop": 8, "interval": 10.0}
    table |= {"ranges": [[-1, 1]] * 2, "smallest": [0.01] * 2}
    values, times = rng.uniform(-1, 1, (70, 2)).round(3), 10 * np.arange(70)
    log, gaps = np.c_[times, values], np.c_[times, values].astype(object)
    gaps[[0, 30, 31, 69], 1], gaps[5, 2] = "", "NaN"
    moments = [f"2024-05-01 10:00:{time / 1000:06.3f}" for time in times]
    files = {
        "plain.csv": text_of("timestamp,ax,ay", log),
        "excel.csv": "\ufeff"
        + text_of('"AY";Ax', values, ";").replace(".", ",").replace("\n", "\r\n"),
        "bare.csv": text_of("", values, ", "),
        "numpy.txt": text_of("# t ax ay", log, " "),
        "labelled.csv": text_of("ax,note,ay", [(a, '"a, b"', b) for a, b in values]),
        "short.csv": text_of("ax,ay", values[:13]),
        "gaps.csv": text_of("time,ax,ay", gaps),
        "backwards.csv": text_of("Time (s),ax,ay", np.c_[times / 1000, values][::-1]),
        "late.csv": text_of("time,ax,ay", log[[*range(30), *range(31, 50), 30, *range(50, 70)]]),
        "anew.csv": text_of("time,ax,ay", np.c_[times % 400, values]),
        "pause.csv": text_of("millis,ax,ay", np.c_[times + 9000 * (times > 420), values]),
        "dates.csv": text_of("datetime,ax,ay", zip(moments, *values.T, strict=True)),
        "people.csv": text_of("subject,ax,ay", zip(times // 350, *values.T, strict=True)),
        "takes.csv": "ax,ay\n" + "\n".join(text_of("", take) for take in np.split(values[:66], 3)),
        "tiny.csv": text_of("ax,ay", values[:9]),
        "slow.csv": text_of("time,ax,ay", np.c_[2 * times, values]),
        "unit.csv": text_of("ax,ay", 1000 * values),
        "other.csv": text_of("ax,az", values),
        "word.csv": text_of("ax,ay", [*values, ("oops", 1), *values]),
        "empty.csv": "",
        "header.csv": "ax,ay\n",
    }
    refused = {"tiny.csv": "too short", "slow.csv": "resample", "unit.csv": "unit"}
    refused |= {"other.csv": "no column “ay”", "word.csv": "line 72, column 1, “oops”"}
    refused |= {"empty.csv": "empty", "header.csv": "no rows"}
    compare(mirror((2, 20), preprocessing={"table": table}), tmp_path, files, refused)


def test_the_header_of_pandas(tmp_path, rng):
    table, values = {"columns": ["0"], "window": 20, "hop": 8}, rng.random((30, 1))
    files = {"series.csv": text_of("0", values)}
    compare(mirror((1, 20), preprocessing={"table": table}), tmp_path, files, {})


def test_signals_with_no_names(tmp_path, rng):
    values = rng.normal(size=(40, 24)).round(3)
    files = {
        "lines.csv": text_of("", values),
        "one.csv": text_of("", values[:1]),
        "a_TEST.tsv": text_of("", [(1, *row[:20], *["NaN"] * 4) for row in values], "\t"),
        "named.csv": text_of("", [("up", *row) for row in values]),
        "column.csv": text_of("value", values[:, :1]),
        "clock.csv": text_of("time,value", np.c_[np.arange(40), values[:, 0]]),
        "few.csv": text_of("", values[:, :8]),
    }
    compare(mirror((1, 24)), tmp_path, files, {"few.csv": "too short"})
    files = {"log.csv": text_of("", values[:, :3]), "two.csv": text_of("", values[:, :2])}
    compare(mirror((3, 24)), tmp_path, files, {"two.csv": "2 columns"})
    files = {"rows.csv": text_of("", values.reshape(-1, 40)), "narrow.csv": text_of("", values)}
    compare(mirror((40,)), tmp_path, files, {"narrow.csv": "24 cells"})


@pytest.mark.parametrize("hop", [None, 150, 500])
def test_sounds(tmp_path, rng, hop):
    files = {}
    for name, rate, seconds, channels, dtype in [
        *[("same", 8000, 0.2, 1, "i2"), ("short", 8000, 0.03, 1, "u1"), ("cut", 8000, 1, 1, "i2")],
        *[("down", 44_100, 0.13, 2, "i4"), ("up", 6000, 0.1, 1, "f4"), ("odd", 8001, 0.1, 3, "f8")],
        ("blip", 8000, 0.01, 1, "i2"),
    ]:
        sound = rng.uniform(-1, 1, (round(rate * seconds), channels))
        if dtype[0] != "f":
            sound = (sound + (dtype == "u1")) * 2 ** (8 * int(dtype[1]) - 1)
        scipy.io.wavfile.write(tmp_path / f"{name}.wav", rate, sound.astype(dtype))
        files[f"{name}.wav"] = None
    whole = (tmp_path / "cut.wav").read_bytes()
    (tmp_path / "cut.wav").write_bytes(whole[:5000])
    (tmp_path / "piped.wav").write_bytes(whole[:40] + b"\xff" * 4 + whole[44:])
    (tmp_path / "law.wav").write_bytes(whole[:20] + b"\7\0" + whole[22:])
    # The same bytes, as 24-bit samples.
    form = np.array([8000, 24_000, 3 + (24 << 16)], "<u4").tobytes()
    (tmp_path / "deep.wav").write_bytes(whole[:24] + form + b"data\xff\xff\xff\xff" + whole[44:])
    files |= {"piped.wav": None, "law.wav": None, "deep.wav": None, "text.wav": "no sound at all"}
    refused = {"cut.wav": "cut off", "blip.wav": "lasts 0.01 s"}
    refused |= {"law.wav": "compressed", "text.wav": "not a WAV"}
    audio = {"sample_rate": 8000, "steps": 400, "shortest": 300, "hop": hop}
    compare(mirror((1, 400), preprocessing={"audio": audio}), tmp_path, files, refused, 1e-5)


def test_a_row_is_matched_by_name(tmp_path):
    table = {"columns": ["size", "kind"], "categories": [None, ["a", "A", "big cat"]]}
    program = mirror((2,), preprocessing={"table": table | {"units": ["mm", ""]}})
    nl.export.to_mjs(program, module := tmp_path / "model.mjs")
    rows = [
        {"kind": "A", "size": 1.5, "other": 0},
        {"Size": "2,5 mm", "KIND": " Big  Cat"},
        {"size": "1970-01-11", "kind": "a"},
        {"size": True, "kind": "a"},
        *({"size": 1}, {"size": "wide", "kind": "a"}, {"size": None, "kind": "a"}, [1, "a"]),
    ]
    calls = "given.map((row) => model.predict(row).then((a) => Object.values(a.values), String))"
    *values, absent, word, gap, array = in_node(module, f"Promise.all({calls})", rows)
    assert values == [[1.5, 1], [2.5, 2], [10, 0], [1, 0]]
    assert "no column “kind”" in absent and "not “wide”" in word
    assert "does not fill gaps" in gap and "an object with the columns size, kind" in array
