"""One sensor log as loggers write it: its clock, its sessions, and its damage."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.io import savemat

from nplayers.datasets import detect, load
from nplayers.datasets.unlabeled import read_samples
from tests.support.recordings import save_log
from tests.support.tables import lines, read, samples

STEPS = np.arange(120)
LABELS = np.where(STEPS // 20 % 2, "run", "sit")
WINDOWS = (STEPS.reshape(12, 10) + 0.5).tolist()


def windows(path, columns, order=slice(None), **options):
    """Channel `a` of each window, where that holds each row's number."""
    columns = {"a": STEPS + 0.5, "label": LABELS} | columns
    save_log(path, {name: np.array(cells)[order] for name, cells in columns.items()})
    data = read(path, **{"window": 10, "hop": 10} | options)
    assert data.columns == ["a"]
    return data.images[:, 0].tolist()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.csv"


@pytest.mark.parametrize(
    "clock",
    [
        {"time": STEPS / 50},
        {"Time (s)": STEPS / 50},
        {"t": STEPS * 20},
        {"millis": 5000 + STEPS * 20},
        {"timestamp": 1_700_000_000 * 10**9 + STEPS * 10**7},
        {"unixtime": 1_700_000_000 + STEPS / 50},
        {"when": [f"2024-03-01 10:00:{step / 4:06.3f}" for step in STEPS]},
        {"date": ["2024-03-01"] * 120, "clock": [f"10:00:{step / 4:06.3f}" for step in STEPS]},
    ],
    ids=range(8),
)
def test_a_time_column_orders_the_rows_and_is_no_channel(clock, path, rng):
    late = np.r_[:10, 11:90, 10, 90:120]
    for order in (STEPS, STEPS[::-1], rng.permutation(120), np.roll(STEPS, 45), late):
        assert windows(path, clock, order) == WINDOWS


@pytest.mark.parametrize(
    ("name", "values"),
    [("T", np.sin(STEPS).round(1)), ("T (°C)", STEPS // 9 / 2), ("B (µT)", STEPS / 7)],
)
def test_a_reading_that_is_named_like_a_time_is_a_channel(name, values, path):
    save_log(path, {name: values, "a": STEPS + 0.5, "label": LABELS})
    data = read(path, window=10, hop=10)
    assert (data.columns, data.images[:, 1].tolist()) == ([name, "a"], WINDOWS)


@pytest.mark.parametrize("start", [5000, 1_700_000_000_000])
def test_whole_numbers_that_tick_are_a_clock_under_any_name(start, path, rng):
    ticks, readings = start + STEPS * 20 + rng.integers(3, size=120), {"a": STEPS + 0.5}
    columns = {"stamp": ticks} | readings if start < 1e6 else readings | {"stamp": ticks}
    save_log(path, columns | {"label": LABELS})
    assert read(path, window=10).columns == ["a"]


def test_rising_readings_that_do_not_tick_are_a_channel(path, rng):
    save_log(path, {"pulses": rng.integers(50, size=120).cumsum(), "label": LABELS})
    assert read(path, window=10).columns == ["pulses"]


@pytest.mark.parametrize("form", ["X:{},Y:{}", "x = {} y = {}", "({}, {})", "[{}, {}]"])
def test_readings_as_a_sketch_prints_them(form, tmp_path):
    printed = [form.format(step % 7 + 0.5, -step / 4) for step in STEPS]
    text = "\r\n".join([printed[0][form.index("{}") + 5 :], *printed, printed[0][:5]])
    for name in ("tap", "wave"):
        (tmp_path / f"{name}.csv").write_text(text, newline="")
    with warnings.catch_warnings(action="ignore"):
        data = read(tmp_path, window=10, hop=10)
    assert np.hstack(data.images[:12]).tolist() == [list(STEPS % 7 + 0.5), list(-STEPS / 4)]


def test_named_readings_in_another_order_are_refused(tmp_path):
    usual = "".join(f"X:{np.sin(step):.3f},Y:{np.cos(step):.3f}\n" for step in range(60))
    for name in ("tap", "wave"):
        (tmp_path / f"{name}.csv").write_text(usual + "Y:2.5,X:1.5\n" * 2)
    with pytest.raises(ValueError, match=r"row 61.*'Y:2.5' is not a number"):
        read(tmp_path, window=10)


def test_with_no_header_a_first_column_that_rises_is_the_clock(tmp_path):
    for name in ("tap", "wave"):
        np.savetxt(tmp_path / f"{name}.csv", np.c_[STEPS * 0.02, np.sin(STEPS)])
    assert read(tmp_path, window=10).columns == ["column 2"]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"subject": STEPS // 40}, {}),
        ({"subject": STEPS // 40}, {"split_by": "random"}),
        ({"subject": STEPS // 40, "time": STEPS % 40}, {"ignore": "subject"}),
        ({"athlete": STEPS // 40, "time": STEPS % 40}, {"split_by": "athlete"}),
    ],
)
def test_subjects_that_were_logged_at_once_are_cut_apart(columns, options, path):
    in_turn = STEPS.reshape(3, 40).T.ravel()
    assert windows(path, columns, in_turn, **options) == WINDOWS
    assert samples(path, read(path, window=10, hop=10, **options))[0][:, 0].tolist() == WINDOWS


@pytest.mark.parametrize("names", [["ann", "bo", "cy"], [4, 7, 9]])
def test_subjects_that_take_turns_under_another_name_are_asked_for(names, path):
    columns = {"athlete": np.repeat(names, 40), "time": STEPS % 40}
    with pytest.raises(ValueError, match="--split-by athlete"):
        windows(path, columns, STEPS.reshape(3, 40).T.ravel())


@pytest.mark.parametrize(
    "columns",
    [
        {"session": STEPS // 30},
        {"subject": STEPS // 60, "session": STEPS // 30 % 2},
        {"subject": STEPS // 30 % 2},
        {"time": STEPS % 30 / 50},
        {"time": STEPS + STEPS // 30 * 3600},
    ],
    ids=range(5),
)
def test_no_window_spans_two_sessions(columns, path):
    found = sorted(windows(path, columns, window=8, hop=4))
    starts = [first + step for first in range(0, 120, 30) for step in range(0, 23, 4)]
    assert found == [[start + step + 0.5 for step in range(8)] for start in starts]


def test_a_subject_splits_before_a_session_that_has_fewer_values(path):
    save_log(
        path,
        {
            "subject": STEPS // 40,
            "session": STEPS // 20 % 2,
            "a": STEPS / 7,
            "label": STEPS // 10 % 2,
        },
    )
    assert load("table", path, window=10).split_by == "subject"


def test_gestures_between_empty_lines_are_each_a_recording(tmp_path):
    for name in ("flex", "punch"):
        blocks = [lines([[step + 0.5, 1] for step in block]) for block in STEPS.reshape(5, 24)]
        (tmp_path / f"{name}.csv").write_text("aX,aY\n" + "\n".join(blocks))
    assert read(tmp_path).images[:5, 0].tolist() == (STEPS.reshape(5, 24) + 0.5).tolist()


TEXT = lines([["a", "b", "label"], *zip(STEPS + 0.5, -STEPS / 4, LABELS, strict=True)])


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("\n", ";\n"),
        TEXT.replace("\n", ";\r\n").replace("sit;\r\n8.5", "sit;8.5").replace("run;", "run,;", 3),
        TEXT + "120.5,-3",
        TEXT.replace("label\n", "label\n-,-,\n"),
        TEXT + "120.5,-30,",
        TEXT + "120.5,-30,ru",
        TEXT + "\0" * 200_000,
        TEXT + "12" + "\0" * 512,
        "".join(f"10:00:01.{n // 3:03} -> {x}\n" for n, x in enumerate(TEXT.splitlines())),
        "".join(f"10:00:01.123 -> {x}\n" for x in ("IMU ready\n" + TEXT).splitlines()).replace(
            ",", "\t"
        ),
        TEXT.replace("\n5.5,", "\n,").replace("\n6.5,-1.5", "\nNaN,NA"),
    ],
    ids=range(11),
)
def test_what_loggers_leave_in_a_file_changes_no_sample(text, path):
    path.write_text(text, newline="")
    with warnings.catch_warnings(action="ignore"):
        data = read(path, window=10, hop=10)
    assert (data.columns, data.classes) == (["a", "b"], ["run", "sit"])
    assert data.images[:, 0].tolist() == WINDOWS
    np.testing.assert_array_equal(data.images[:, 1].ravel(), -STEPS / 4)


def test_a_log_like_wisdm_has_no_header_and_its_subject_first(path, rng):
    steps, readings = np.arange(600), rng.normal(size=(600, 3)).round(2)
    cells = [
        [33 + i // 200, "ab"[i // 50 % 2], 49 * 10**12 + i * 10**7, *readings[i]] for i in steps
    ]
    path.write_text(lines(cells).replace("\n", ";\n"))
    data = read(path, target="2", window=50, hop=50)
    assert (data.split_by, data.labels.tolist()) == ("column 1", [0, 1] * 6)
    np.testing.assert_array_equal(np.hstack(data.images).T, readings.astype(np.float32))


def test_a_gap_of_a_whole_window_is_not_invented(path):
    cells = ["" if 40 <= step < 60 else step + 0.5 for step in STEPS]
    assert windows(path, {"a": cells}) == WINDOWS[:4] + WINDOWS[6:]


def test_a_gap_in_a_signal_is_filled_from_its_neighbours(tmp_path):
    (tmp_path / "X_TRAIN.tsv").write_text("1\t2\tNaN\t\t8\n2\tNaN\t1\t2\t3\n")
    (tmp_path / "x.ts").write_text("@classLabel true a\n@data\n1,?,5:a\n")
    assert read(tmp_path / "X_TRAIN.tsv").images[:, 0].tolist() == [[2, 4, 6, 8], [1, 1, 2, 3]]
    assert read(tmp_path / "x.ts").images.tolist() == [[[1, 3, 5]]]


def test_a_log_at_another_rate_is_refused(path, tmp_path):
    save_log(path, {"time": STEPS * 10, "a": STEPS + 0.5, "label": LABELS})
    data, new = read(path, window=10), tmp_path / "new.csv"
    assert len(samples(save_log(new, {"time": STEPS / 101, "a": STEPS + 0.5}), data)[0]) == 23
    with pytest.raises(ValueError, match=r"new\.csv has a row every 20 of 'time'.*every 10"):
        samples(save_log(new, {"time": STEPS * 20, "a": STEPS + 0.5}), data)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("form", ["bare", "header", "clock"])
def test_a_signal_down_the_columns_is_one_sample_of_an_imported_model(channels, form, path, rng):
    signal = np.r_[[np.arange(20)], rng.normal(size=(channels - 1, 20))].astype(np.float32)
    columns = ({"time": np.arange(20) / 50} if form == "clock" else {}) | dict(
        zip("xyz", signal, strict=False)
    )
    text = save_log(path, columns).read_text()
    path.write_text(text.partition("\n")[2] if form == "bare" else text)
    model = SimpleNamespace(input_shape=(channels, 20), classes=None, preprocessing=None)
    with warnings.catch_warnings(action="ignore"):
        (found,) = read_samples([str(path)], model, 8)
    np.testing.assert_array_equal(found.inputs, signal[None])


def test_a_format_that_is_not_read_says_so(tmp_path, rng):
    savemat(tmp_path / "walk.mat", {"x": rng.normal(size=(50, 3))})
    with pytest.raises(
        ValueError, match=r"walk\.mat is not a text file, and its format is not read"
    ):
        read(tmp_path / "walk.mat")
    with pytest.raises(ValueError, match=r"walk\.mat, whose format is not read"):
        detect(tmp_path)
