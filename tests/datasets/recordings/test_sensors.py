"""Folders of sensor logs: their layouts, their samples and their splits."""

import itertools
import shutil

import numpy as np
import pytest

from nplayers.datasets import balanced_split, detect, load
from nplayers.datasets.splits import folds
from tests.support.recordings import origins, save_log, save_numbered
from tests.support.tables import read, samples, trained_on


def named(pattern, count=5):
    return [pattern.format(label=label, n=n) for label in ("tap", "wave") for n in range(count)]


def labels_by_file(data):
    return {file: data.classes[n] for file, n in zip(origins(data), data.labels, strict=True)}


def three_splits(folder, **options):
    train, test = (load("table", folder, split, **options) for split in ("train", "test"))
    return [*balanced_split(train, 0.2), test]


EXPECTED = dict(enumerate(["tap"] * 5 + ["wave"] * 5))


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}/{n}.csv",
        "export/data/{label}/day{n}/log.TXT",
        "{label}.{n}f.csv",
        "training/{label}.{n}.json.csv",
        "{label}_{n:02}.csv",
        "recordings/{label} ({n}).csv",
    ],
)
def test_each_short_recording_is_a_sample(pattern, tmp_path):
    (save_numbered(tmp_path, named(pattern)) / "README.txt").write_text("Ten gestures, by hand")
    assert detect(tmp_path) == "table"
    data = read(tmp_path)
    assert (data.sample_shape, data.columns, labels_by_file(data)) == (
        (2, 20),
        ["a", "b"],
        EXPECTED,
    )


def test_an_archive_is_read_as_its_folder(tmp_path):
    folder = save_numbered(tmp_path / "data", named("{label}/{n}.csv"))
    assert labels_by_file(read(shutil.make_archive(tmp_path / "a", "zip", folder))) == EXPECTED


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}ing/{label}.{n}.csv",
        "{split}/{label}/{n}.csv",
        "{label}/{split}/{n}.csv",
        "{label}_{split}.csv",
        "{label}/{split}.csv",
    ],
)
def test_given_splits_hold(pattern, tmp_path):
    cases = itertools.product(("train", "test"), ("tap", "wave"))
    save_numbered(tmp_path, [pattern.format(split=s, label=label, n=1) for s, label in cases])
    train, test = (load("table", tmp_path, split, window=10) for split in ("train", "test"))
    assert labels_by_file(train) == {0: "tap", 1: "wave"}
    assert labels_by_file(test) == {2: "tap", 3: "wave"}


@pytest.mark.parametrize(
    ("table", "files", "suffix"),
    [
        ("labels.csv", "{}.csv", ""),
        ("gestures.csv", "{}.csv", ".csv"),
        ("train.csv", "raw/{}.csv", ""),
        ("meta/gestures.csv", "raw/{}.csv", ".csv"),
    ],
)
def test_a_table_of_labels_and_its_subjects(table, files, suffix, tmp_path):
    save_numbered(tmp_path, [files.format(n) for n in range(10)])
    who = [f"p{n % 5}" for n in range(10)]
    columns = {"file": [f"{n}{suffix}" for n in range(10)], "kind": EXPECTED.values(), "who": who}
    save_log(tmp_path / table, columns)
    assert labels_by_file(read(tmp_path, target="kind")) == EXPECTED
    parts = three_splits(tmp_path, target="kind", split_by="who", window=8)
    assert sorted(len({who[file] for file in origins(part)}) for part in parts) == [1, 1, 3]
    again = load("table", tmp_path, "test", like=trained_on(parts[0]), split_by="who")
    np.testing.assert_array_equal(again.images, parts[2].images)


@pytest.mark.parametrize(
    "names", ["rec1.csv rec2.csv rec3.csv", "0_ann_1.csv 0_ann_2.csv 1_bo_1.csv 1_bo_2.csv"]
)
def test_names_that_may_be_no_labels_are_refused(names, tmp_path):
    with pytest.raises(ValueError, match=r"no labels.*folder per class.*--task anomaly"):
        read(save_numbered(tmp_path, names))


@pytest.mark.parametrize("counts", [(1, 1), (2, 2), (1, 6), (6, 6)])
def test_a_recording_stays_on_one_side_unless_its_class_has_no_other(counts, tmp_path):
    names = [f"{c}.{n}.csv" for c, count in zip("pq", counts, strict=True) for n in range(count)]
    parts = three_splits(save_numbered(tmp_path, names, 200), window=10)
    rows = [{(a, b) for each in part.images for a, b in each.T.tolist()} for part in parts]
    assert all(set(part.labels) == {0, 1} for part in parts)
    assert all(one.isdisjoint(other) for one, other in itertools.combinations(rows, 2))
    for file in set(origins(parts[2])) & set(origins(parts[0])):
        assert counts[names[file].startswith("q")] == 1
        steps = [[b for a, b in each if int(a) == file] for each in rows]
        assert max(steps[0]) < min(steps[1]) <= max(steps[1]) < min(steps[2])
    for train, test in folds(read(tmp_path, window=10), 2):
        assert set(train.labels) == set(test.labels) == {0, 1}


@pytest.mark.parametrize("names", ["index middle thumb", "bus car train"])
def test_a_class_may_be_named_as_a_table_of_labels_is(names, tmp_path):
    save_numbered(tmp_path, [f"{name}.csv" for name in names.split()])
    assert read(tmp_path, window=10).classes == names.split()


@pytest.mark.parametrize(
    "pattern",
    [
        "subject{n}/{label}.csv",
        "User_{n}/{label}/1.csv",
        "{label}/sub_0{n}.csv",
        "{label}_person{n}.csv",
        "{label}/a{n}f_nohash_0.csv",
    ],
)
def test_people_that_the_paths_name_stay_whole_and_are_no_classes(pattern, tmp_path):
    assert labels_by_file(read(save_numbered(tmp_path, named(pattern)))) == EXPECTED
    parts = three_splits(tmp_path, window=10)
    assert sorted(len({file % 5 for file in origins(part)}) for part in parts) == [1, 1, 3]


def test_a_file_that_names_nobody_leaves_the_people_whole(tmp_path):
    save_numbered(tmp_path, [*named("{label}/a{n}f_nohash_0.csv"), "_noise_/kitchen.csv"])
    people = [{file % 5 for file in origins(part) if file < 10} for part in three_splits(tmp_path)]
    assert sorted(map(len, people)) == [1, 1, 3]


def test_people_are_the_classes_where_nothing_else_is(tmp_path):
    save_numbered(tmp_path, [f"speaker{n % 3}/take{n // 3}.csv" for n in range(18)])
    assert all(set(part.labels) == {0, 1, 2} for part in three_splits(tmp_path))


def test_a_sensor_at_rest_is_in_no_other_unit(tmp_path, rng):
    for name in named("data/{label}/{n}.csv"):
        save_log(tmp_path / name, {"gyro": rng.normal(0, 100, 50)})
    data = read(tmp_path / "data")
    assert (
        len(samples(save_log(tmp_path / "a.csv", {"gyro": rng.normal(0, 0.01, 50)}), data)[0]) == 1
    )
    with pytest.raises(ValueError, match="Are the unit"):
        samples(save_log(tmp_path / "a.csv", {"gyro": rng.normal(0, 1e5, 50)}), data)


def test_long_recordings_get_windows_unasked(tmp_path):
    data = read(save_numbered(tmp_path, "tap.csv wave.csv", 2000))
    assert (data.sample_shape, labels_by_file(data)) == ((2, 128), {0: "tap", 1: "wave"})


def test_recordings_of_about_one_length_are_padded_and_a_long_one_has_windows(tmp_path):
    data = read(save_numbered(tmp_path / "data", named("{label}/{n}.csv"), [16, *[20] * 7, 24, 96]))
    assert (data.sample_shape, origins(data)) == ((2, 24), [*range(9), *[9] * 7])
    assert data.images[0, 1].tolist() == [min(step, 15) + 0.5 for step in range(24)]
    np.testing.assert_array_equal(samples(tmp_path / "data/tap/0.csv", data)[0], data.images[:1])
    with pytest.raises(ValueError, match=r"new\.csv has 7 steps, and is too short.*had 16"):
        samples(save_numbered(tmp_path, "new.csv", 7) / "new.csv", data)


def test_labels_and_subjects_may_be_columns_of_the_files(tmp_path):
    for n in range(10):
        columns = {
            "subject": [n // 2] * 40,
            "a": [n + 0.5] * 40,
            "kind": ["sit"] * 20 + ["run"] * 20,
        }
        save_log(tmp_path / f"log{n}.csv", columns)
    parts = three_splits(tmp_path, target="kind", window=10, hop=10)
    assert (parts[0].columns, parts[0].split_by) == (["a"], "subject")
    assert sorted(len({file // 2 for file in origins(part)}) for part in parts) == [1, 1, 3]
    assert [parts[2].classes[n] for n in parts[2].labels[:4]] == ["sit", "sit", "run", "run"]
    with pytest.raises(ValueError, match=r"--window.*give one table"):
        read(tmp_path, target="kind")
    with pytest.raises(ValueError, match="no column 'site'"):
        read(tmp_path, target="kind", window=10, split_by="site")


def test_a_column_that_numbers_the_folders_is_no_channel(tmp_path, rng):
    for n, name in enumerate(named("{label}/{n}.csv")):
        save_log(tmp_path / name, {"a": rng.normal(size=20), "gesture": [n // 5] * 20})
    with pytest.raises(ValueError, match=r"gives the answer away.*--ignore gesture"):
        read(tmp_path)
    assert read(tmp_path, ignore="gesture").columns == ["a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"time,a,b\n", "has a header and no rows"),
        (b"time,a,c\n0,1,2\n1,2,3\n", "has no column 'b'"),
        (b"price,rooms\n1,2\n3,4\n", "has no(ne of the channels.*give one table| column 'a')"),
        (b"1,2,3,4\n2,3,4,5\n", "has no column 'a'"),
        (b"time,a,b\n0,1,\n1,2,\n", "has no readings of channel 2"),
        (b"MATLAB 5.0 MAT-file" + bytes(range(256)), "is not a text file"),
    ],
    ids=range(7),
)
def test_a_bad_recording_is_named(content, message, tmp_path):
    data = read(save_numbered(tmp_path, named("{label}/{n}.csv")))
    (tmp_path / "wave/bad.csv").write_bytes(content)
    for attempt in (lambda: read(tmp_path), lambda: samples(tmp_path / "wave/bad.csv", data)):
        with pytest.raises(ValueError, match=f"bad.csv {message}"):
            attempt()


@pytest.mark.parametrize("name", ["wave/7.mat", "idle/rest.cbor", "tap/tap.7a.json"])
def test_a_recording_in_another_format_is_never_lost_in_silence(name, tmp_path):
    save_numbered(tmp_path, named("{label}/{n}.csv"))
    for other in ("wave/0.mat", "wave/1.csv.json", "wave/device.json", "small8.h5"):
        (tmp_path / other).touch()
    assert labels_by_file(read(tmp_path)) == EXPECTED
    with pytest.raises(ValueError, match=rf"{name[5:]} is among the recordings.*is not read"):
        read(save_numbered(tmp_path, [name]))


def test_a_text_file_that_starts_as_the_others_do_is_a_recording(tmp_path):
    save_numbered(tmp_path, [*named("{label}/{n}.csv"), "idle/0.txt"])
    (tmp_path / "wave/how.txt").write_text("Hold it in the left hand")
    assert labels_by_file(read(tmp_path)) == EXPECTED | {10: "idle"}


def test_plots_beside_the_recordings_are_not_the_data(tmp_path):
    save_numbered(tmp_path, [*named("{label}/{n}.csv"), "tap/plot.png", "wave/plot.png"])
    assert detect(tmp_path) == "table"


def test_steps_along_the_rows_are_not_taken_for_channels(tmp_path, rng):
    for name in named("{label}.{n}.csv"):
        np.savetxt(tmp_path / name, rng.normal(size=(3, 40)), delimiter=",")
    with pytest.raises(ValueError, match=r"3 row\(s\) of 40 numbers.*transpose.*--window 3"):
        read(tmp_path)
    assert read(tmp_path, window=3).sample_shape == (40, 3)


def test_a_recording_shorter_than_a_window_is_never_lost_in_silence(tmp_path):
    save_numbered(tmp_path, "a.1.csv a.2.csv b.1.csv", [40, 9, 20])
    with pytest.warns(UserWarning, match=r"1 of 3 recordings are too short.*a\.2\.csv has 9 rows"):
        read(tmp_path, window=10)
    with pytest.raises(ValueError, match=r"b\.1\.csv has 20 rows, too few for --window 30"):
        read(tmp_path, window=30)


def test_recordings_without_labels_are_all_normal_for_a_detector(tmp_path):
    save_numbered(tmp_path, [f"{n:04}.csv" for n in range(10)])
    train, test = (load("table", tmp_path, split, task="anomaly") for split in ("train", "test"))
    assert (train.classes, len(train), len(test)) == (["normal"], 8, 2)
    assert len(load("table", tmp_path / "0000.csv", "all", task="anomaly", window=10)) == 3


def test_a_detector_does_not_learn_from_files_whose_names_differ_from_normal(tmp_path):
    save_numbered(tmp_path, [f"{name}_{n}.csv" for name in ("normal", "worn") for n in range(5)])
    with pytest.raises(ValueError, match="with --normal: it has normal, worn"):
        load("table", tmp_path, task="anomaly")
