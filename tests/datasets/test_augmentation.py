import numpy as np
import pytest
from scipy import ndimage

import nplayers as nl
from nplayers.datasets import Dataset, augmentation, batches, batching
from nplayers.datasets.augmentation import Warp
from tests.support.layouts import pictures

WARPED = {"rotate": 30, "zoom": 0.2, "elastic": 1.0}


@pytest.fixture
def cache():
    """These tests train, so they keep the cache that has the C engine."""


@pytest.mark.parametrize("reflect", [False, True])
def test_rotations_and_zooms_are_scipys(rng, reflect):
    images, warp = rng.normal(size=(6, 2, 9, 14)), Warp(180, 0.7)
    draws, center = warp.draw(rng, 6), np.array([4, 6.5])
    mode = "mirror" if reflect else "grid-constant"
    for found, image, (turn, size) in zip(
        warp.apply(images, draws, reflect), images, draws, strict=True
    ):
        cos, sin = np.cos(np.pi * turn), np.sin(np.pi * turn)
        matrix = np.array([[cos, sin], [-sin, cos]]) / (1 + 0.7 * size)
        offset = center - matrix @ center
        wanted = [ndimage.affine_transform(c, matrix, offset, order=1, mode=mode) for c in image]
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_pixels_are_rounded_and_an_elastic_field_is_smooth_and_as_strong_as_asked(rng):
    images, warp = pictures(400, (1, 20, 28)), Warp(elastic=1.5)
    draws = warp.draw(rng, 400)
    places = warp.sources(draws, 20, 28)
    moves = places - np.indices((20, 28))[:, None]
    np.testing.assert_allclose(moves.std(1), 1.5, rtol=0.15)
    assert np.diff(moves).std() < 0.25 * moves.std()
    wanted = ndimage.map_coordinates(
        images[-1, 0], places[:, -1], float, order=1, mode="grid-constant"
    )
    found = warp.apply(images, draws, False)
    assert found.dtype == np.uint8 and np.abs(found[-1, 0] - wanted).max() < 0.501


def test_only_seed_and_epoch_decide(monkeypatch):
    data = Dataset(pictures(45, (2, 7, 6)), np.arange(45))

    def by_label(ranks=1, **options):
        options |= WARPED | {"shuffle": True, "crop": 1, "ranks": ranks}
        shares = [b for rank in range(ranks) for b in batches(data, 11, rank=rank, **options)]
        order = np.concatenate([b.labels for b in shares]).argsort()
        return np.concatenate([b.inputs for b in shares])[order]

    first = by_label()
    assert (first != by_label(epoch=1)).any((1, 2, 3)).all()
    monkeypatch.setattr(batching, "_GROUP_BYTES", 1)
    monkeypatch.setattr(augmentation, "_PIXELS", 100)
    np.testing.assert_array_equal(by_label(ranks=3), first)


def test_masks_take_the_nearest_pixel_and_what_is_uncovered_is_ignored():
    masks = np.tile(np.arange(144).reshape(12, 12), (20, 1, 1))
    ramps = np.stack([*np.indices((12, 12)), np.ones((12, 12))], dtype=np.float32)
    data = Dataset(np.tile(ramps, (20, 1, 1, 1)), masks, task="segmentation")
    data.ignore_index = 255
    (batch,) = batches(data, 20, crop=1, flip=True, **WARPED)
    rows, columns, inside = batch.inputs.swapaxes(0, 1)
    for found, wanted in zip(np.divmod(batch.labels, 12), (rows, columns), strict=True):
        assert np.abs(found - wanted)[inside == 1].max() < 0.501
    assert set(batch.labels[inside == 0]) == {255}


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 5, 5), {"rotate": -5}, "from 0 to 180 degrees"),
        ((1, 5, 5), {"zoom": 1.1}, "from 0 to below 1"),
        ((1, 5, 5), {"elastic": np.nan}, "0 or more pixels"),
        ((1, 5, 5), {"zoom": 0.1, "deferred": True}, "cannot be deferred"),
        ((2, 5), {"rotate": 5}, "need images"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(shape, options, message):
    with pytest.raises(ValueError, match=message):
        batches((np.zeros((4, *shape)), np.arange(4)), 4, **options)


def test_fit_trains_on_warped_batches_and_resumes_exactly(device, tmp_path):
    data = Dataset(pictures(24, (1, 6, 6)), np.arange(24) % 3)

    def losses(**options):
        nl.manual_seed(0)
        model = nl.Sequential(nl.Flatten(), nl.Linear(36, 3)).to(device)
        options = WARPED | {"epochs": 2, "batch_size": 8, "seed": 1, "progress": False} | options
        return nl.fit(model, data, **options).step_losses

    whole = losses()
    assert whole == losses(replay=False)
    for name in WARPED:
        assert whole[0] != losses(max_steps=1, **{name: 0})[0]
    losses(max_steps=4, checkpoint=tmp_path / "c.h5")
    assert losses(checkpoint=tmp_path / "c.h5", resume=True) == whole
