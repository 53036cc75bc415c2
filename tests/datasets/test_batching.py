import itertools
import threading

import numpy as np
import pytest

from nplayers.datasets import Dataset, batches, batching, count_batches
from tests.support.layouts import pictures

AUGMENTED = {"shuffle": True, "crop": 2, "flip": True}


@pytest.fixture
def data():
    return Dataset(pictures(101, (2, 5, 6)) | 1, np.arange(101))


def epoch(*arguments, **options):
    inputs, labels, _, _ = zip(*batches(*arguments, **options), strict=True)
    return np.concatenate(inputs), np.concatenate(labels)


@pytest.mark.parametrize(
    ("n", "min_size", "sizes"),
    [(21, 1, [10, 10, 1]), (21, 2, [10, 11]), (20, 2, [10, 10]), (1, 2, [1]), (0, 1, [])],
)
def test_sizes(data, n, min_size, sizes):
    made = list(batches(data.subset(slice(n)), 10, min_size=min_size))
    assert [len(batch.inputs) for batch in made] == [batch.total for batch in made] == sizes
    assert count_batches(n, 10, min_size) == len(sizes)


def test_an_epoch_has_each_sample_once_with_its_label(data):
    inputs, labels = epoch(data, 16, shuffle=True)
    assert sorted(labels) == list(range(101)) != labels.tolist()
    np.testing.assert_array_equal(inputs, data.images[labels])
    assert epoch(data, 16)[1].tolist() == list(range(101))


def test_only_seed_and_epoch_decide(data, monkeypatch):
    first = epoch(data, 16, **AUGMENTED)[0]
    assert not np.array_equal(first, epoch(data, 16, epoch=1, **AUGMENTED)[0])
    assert not np.array_equal(first, epoch(data, 16, seed=1, **AUGMENTED)[0])
    monkeypatch.setattr(batching, "_GROUP_BYTES", 1)
    np.testing.assert_array_equal(first, epoch(data, 7, **AUGMENTED)[0])


@pytest.mark.parametrize("ranks", [2, 3, 12])
def test_the_ranks_shares_make_up_the_single_process_batch(data, ranks, monkeypatch):
    monkeypatch.setattr(batching, "_GROUP_BYTES", 2000)
    streams = [batches(data, 10, rank=rank, ranks=ranks, **AUGMENTED) for rank in range(ranks)]
    for whole, *shares in zip(batches(data, 10, **AUGMENTED), *streams, strict=True):
        np.testing.assert_array_equal(np.concatenate([s.inputs for s in shares]), whole.inputs)
        for share in shares:
            assert share.total == len(whole.labels)
            assert list(share.labels) == list(whole.labels[share.offset :][: len(share.labels)])


@pytest.mark.parametrize("size", [(5,), (4, 5), (3, 4, 3)])
def test_augmentation_makes_every_shift_and_mirror_and_nothing_else(size, rng):
    sample = rng.uniform(1, 2, (2, *size))
    padded = np.pad(sample, [(0, 0)] + [(1, 1)] * len(size))
    expected = set()
    for corner in itertools.product(range(3), repeat=len(size)):
        window = padded[:, *(slice(at, at + side) for at, side in zip(corner, size, strict=True))]
        expected |= {window.tobytes(), window[..., ::-1].tobytes()}
    copies = np.broadcast_to(sample, (800, *sample.shape))
    inputs, _ = epoch((copies, np.zeros(800)), 64, crop=1, flip=True)
    assert {made.tobytes() for made in inputs} == expected


def test_flipping_leaves_the_data_alone(data):
    before = data.images.copy()
    flipped = (epoch(data, 16, flip=True)[0] != before).any((1, 2, 3))
    assert 30 < flipped.sum() < 70
    np.testing.assert_array_equal(data.images, before)


def test_the_next_batch_is_prepared_while_one_is_in_use(data, monkeypatch):
    monkeypatch.setattr(batching, "_GROUP_BYTES", 1)
    taken, take = threading.Semaphore(0), data.take
    data.take = lambda rows: (taken.release(), take(rows))[1]
    threads = threading.active_count()
    stream = batches(data, 10)
    next(stream)
    assert taken.acquire(timeout=10)
    assert taken.acquire(timeout=10)
    stream.close()
    assert not taken.acquire(blocking=False)
    assert threading.active_count() <= threads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "at least 1"),
        ({"crop": 5}, "from 0 to 4"),
        ({"crop": -1}, "from 0 to 4"),
        ({"rank": 2, "ranks": 2}, "rank 2"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(data, options, message):
    with pytest.raises(ValueError, match=message):
        batches(data, **{"batch_size": 4} | options)


def test_reflected_shifts_are_windows_of_the_reflected_sample(rng):
    samples = rng.normal(size=(200, 2, 4, 5))
    (batch,) = batches((samples, np.zeros(200)), 200, crop=2, reflect=True)
    down, across = [2, 1, 0, 1, 2, 3, 2, 1], [2, 1, 0, 1, 2, 3, 4, 3, 2]
    shifts = {
        next(
            (i, j)
            for i, j in np.ndindex(5, 5)
            if np.array_equal(shifted, sample[:, down[i : i + 4]][:, :, across[j : j + 5]])
        )
        for sample, shifted in zip(samples, batch.inputs, strict=True)
    }
    assert len(shifts) == 25


def test_alternating_flips_show_both_forms_whatever_the_ranks():
    data = np.tile(np.float32([0, 1]), (100, 1, 1)), np.arange(100)

    def mirrored(epoch, ranks):
        options = {"shuffle": True, "flip": True, "alternate": True, "epoch": epoch, "ranks": ranks}
        shares = (b for rank in range(ranks) for b in batches(data, 16, rank=rank, **options))
        return {int(label) for b in shares for label in b.labels[b.inputs[:, 0, 0] == 1]}

    first = mirrored(0, 1)
    assert 30 < len(first) < 70
    assert mirrored(4, 3) == first
    assert mirrored(1, 2) == mirrored(7, 1) == set(range(100)) - first
