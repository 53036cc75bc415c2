import colorsys
import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats

from nplayers import datasets
from nplayers.datasets import CORRUPTIONS, corrupt
from nplayers.datasets.corruptions import SEVERITIES
from nplayers.datasets.corruptions.filters import resample, smear
from nplayers.datasets.corruptions.weather import diamond_square

DETERMINISTIC = {
    "defocus_blur",
    "zoom_blur",
    "brightness",
    "contrast",
    "pixelate",
    "jpeg_compression",
    "gaussian_blur",
    "saturate",
}


@pytest.fixture
def images(rng):
    return rng.integers(256, size=(3, 3, 32, 32), dtype=np.uint8)


def flat(level, count=16, channels=3):
    return np.full((count, channels, 32, 32), level, np.uint8)


def assert_truncates(actual, expected):
    """`actual` is the whole part of `expected`, but for rounding at whole numbers."""
    np.testing.assert_allclose(actual + 0.5, expected, rtol=0, atol=0.501)


@pytest.mark.parametrize("name", ["brightness", "contrast", "pixelate", "saturate"])
def test_reproduces_the_official_files_exactly(test_data, name):
    clean = datasets.load("cifar10", test_data, "test").images[:40]
    official = np.load(test_data / "cifar-10-c-sample" / f"{name}.npy").transpose(0, 3, 1, 2)
    ours = np.concatenate([corrupt(clean, name, severity) for severity in SEVERITIES])
    np.testing.assert_array_equal(ours, official)


def test_the_extras_come_after_the_benchmark():
    assert len(CORRUPTIONS) == 19
    assert CORRUPTIONS[15:] == ("speckle_noise", "gaussian_blur", "spatter", "saturate")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_any_size_grey_or_colour(rng, name):
    shapes = [(2, 1, 28, 28), (1, 3, 17, 45), (2, 3, 1, 1), (2, 1, 2, 5), (0, 3, 8, 8), (3, 9, 9)]
    for shape in shapes:
        images = rng.integers(256, size=shape, dtype=np.uint8)[..., ::-1]
        images.flags.writeable = False
        for severity in SEVERITIES:
            for batch in images, np.zeros_like(images):
                result = corrupt(batch, name, severity)
                assert (result.shape, result.dtype) == (shape, np.uint8)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_the_seed_decides_what_is_random(images, name):
    first = corrupt(images, name, 3, seed=1)
    assert (first != images).any()
    np.testing.assert_array_equal(first, corrupt(images, name, 3, seed=1))
    assert np.array_equal(first, corrupt(images, name, 3, seed=2)) == (name in DETERMINISTIC)


@pytest.mark.parametrize("name", sorted(set(CORRUPTIONS) - DETERMINISTIC))
def test_every_image_gets_its_own_draw(images, name):
    copies = corrupt(images[:1].repeat(40, axis=0), name, 5)
    assert len({copy.tobytes() for copy in copies}) > 30


@pytest.mark.parametrize("severity", SEVERITIES)
def test_noise_has_the_stated_statistics(severity):
    level = 128 / 255
    count, photons = [500, 250, 100, 75, 50][severity - 1], np.arange(500)
    # Truncation changes the spread of photon counts, so their distribution is summed exactly.
    chances = stats.poisson.pmf(photons, level * count)
    shot = np.cov(np.minimum(255 * photons // count, 255), aweights=chances, ddof=0)
    deviations = {
        "gaussian_noise": [0.04, 0.06, 0.08, 0.09, 0.1][severity - 1],
        "shot_noise": np.sqrt(shot) / 255,
        "speckle_noise": level * [0.06, 0.1, 0.12, 0.16, 0.2][severity - 1],
    }
    for name, deviation in deviations.items():
        noisy = corrupt(flat(128, 64), name, severity)
        assert noisy.std() / 255 == pytest.approx(deviation, rel=0.01)
        assert noisy.mean() == pytest.approx(127.5, abs=0.2)

    probability = [0.01, 0.02, 0.03, 0.05, 0.07][severity - 1]
    noisy = corrupt(flat(128, 64), "impulse_noise", severity)
    assert set(np.unique(noisy)) == {0, 128, 255}
    assert [(noisy == end).mean() for end in (0, 255)] == pytest.approx([probability / 2] * 2, 0.1)
    assert (noisy != 128).all(axis=1).mean() < probability / 10


def test_gaussian_blur(images):
    expected = ndimage.gaussian_filter(images / 1, (0, 0, 0.7, 0.7), mode="nearest")
    assert_truncates(corrupt(images, "gaussian_blur", 3), expected)


def test_defocus_blur(images):
    mean = ndimage.uniform_filter(images / 1, (1, 1, 3, 3), mode="mirror")
    assert_truncates(corrupt(images, "defocus_blur", 5), mean)
    point = ndimage.gaussian_filter(images / 1, 0.6, mode="mirror", radius=1, axes=(2, 3))
    assert_truncates(corrupt(images, "defocus_blur", 3), point)


@pytest.mark.parametrize(("severity", "count"), [(1, 7), (2, 12), (3, 16), (4, 21), (5, 26)])
def test_zoom_blur_averages_scipys_zooms(images, severity, count):
    planes = [images[0, 0] / 1]
    for factor in 1 + np.arange(count) / 100:
        side = int(np.ceil(32 / factor))
        centre = slice((32 - side) // 2, (32 - side) // 2 + side)
        zoomed = ndimage.zoom(planes[0][centre, centre], factor, order=1, mode="nearest")
        trim = (len(zoomed) - 32) // 2
        planes.append(zoomed[trim : trim + 32, trim : trim + 32])
    assert_truncates(corrupt(images, "zoom_blur", severity)[0, 0], np.mean(planes, axis=0))


def test_glass_blur_copies_from_above_and_the_left():
    coordinates = np.zeros((8, 3, 32, 32), np.uint8)
    coordinates[:, :2] = np.indices((32, 32))
    moves = (coordinates - corrupt(coordinates, "glass_blur", 1))[:, :2]
    assert not moves[..., :2, :].any()
    assert not moves[..., :2].any()
    assert moves.max() == 1
    assert moves[..., 2:, 2:].mean() == pytest.approx(0.5, abs=0.02)


def test_a_smear_is_one_sided_and_gaussian():
    dot = np.zeros((2, 1, 9, 9))
    dot[..., 6, 6] = 1
    level, upright = smear(dot, np.array([0, 90]), radius=2, sigma=1.5)[:, 0]
    weights = np.exp(-(np.arange(5) ** 2) / 4.5)
    np.testing.assert_allclose(level[6, 6:1:-1], weights / weights.sum(), rtol=1e-6)
    np.testing.assert_array_equal(upright, level.T)
    assert level.sum() == pytest.approx(1)


def test_motion_blur_stays_within_45_degrees():
    dots = flat(0, 200, 1)
    dots[..., 16, 16] = 255
    _, _, rows, columns = np.nonzero(corrupt(dots, "motion_blur", 5))
    assert (np.abs(rows - 16) <= 16 - columns).all()
    assert rows.min() <= 13
    assert rows.max() >= 19


def test_snow_whitens_and_falls_in_upright_streaks():
    snowy = corrupt(flat(0), "snow", 4).astype(int)
    assert snowy.min() == int(0.15 * 0.5 * 255)
    np.testing.assert_array_equal(snowy, snowy[..., ::-1, ::-1])
    assert np.abs(np.diff(snowy, axis=2)).mean() < np.abs(np.diff(snowy, axis=3)).mean()


def test_frost_is_cut_from_the_photographs(tmp_path):
    paths = [tmp_path / "large.png", tmp_path / "small.png"]
    Image.new("RGB", (300, 200), (201, 101, 1)).save(paths[0])
    Image.new("L", (40, 40), 51).save(paths[1])
    frosted = corrupt(flat(100), "frost", 3, frost_photographs=paths)
    colours = np.unique(frosted.transpose(0, 2, 3, 1).reshape(-1, 3), axis=0)
    assert colours.tolist() == [[110, 110, 110], [170, 130, 90]]


def test_fog_and_contrast_use_each_images_own_statistics():
    images = np.concatenate([flat(51, 1), flat(255, 1)])
    peak = np.array([0.2, 1])
    foggy = corrupt(images, "fog", 5)
    assert_truncates(foggy.max(axis=(1, 2, 3)), 255 * peak)
    assert_truncates(foggy.min(axis=(1, 2, 3)), 255 * peak**2 / (peak + 1.5))
    assert_truncates(corrupt(images, "contrast", 5), images)


def test_clouds_wrap_around_and_roughen_with_slower_decay(rng):
    def steps(decay):
        maps = diamond_square(rng, 200, 32, decay)
        return np.abs(maps - np.roll(maps, 1, axis=1)).mean(axis=(0, 2))

    smooth, rough = steps(3), steps(1.2)
    assert smooth[0] < 1.2 * smooth[1:].max()
    assert rough.mean() > 1.2 * smooth.mean()


@pytest.mark.parametrize(("ours", "scipys"), [("reflect", "mirror"), ("symmetric", "reflect")])
def test_resampling_matches_scipy(rng, ours, scipys):
    x = rng.random((2, 1, 5, 7))
    places = rng.uniform(-6, 12, (2, 2, 5, 7))
    expected = ndimage.map_coordinates(x[1, 0], places[:, 1], order=1, mode=scipys)
    np.testing.assert_allclose(resample(x, *places, ours)[1, 0], expected)


def test_the_elastic_warp_moves_a_corner_by_up_to_the_jitter():
    dots = flat(0, 200, 1)
    dots[..., 6, 26] = 255
    warped = corrupt(dots, "elastic_transform", 1)
    moves = np.array([ndimage.center_of_mass(dot[0, 1:12, 21:]) for dot in warped]) - 5
    assert np.abs(moves).max() == pytest.approx(2.56, abs=0.2)
    assert moves.std(axis=0) == pytest.approx([2.56 / np.sqrt(3)] * 2, rel=0.1)


def test_jpeg_is_pillows(images):
    file = io.BytesIO()
    Image.fromarray(images[1].transpose(1, 2, 0)).save(file, "JPEG", quality=58)
    expected = np.asarray(Image.open(file)).transpose(2, 0, 1)
    np.testing.assert_array_equal(corrupt(images, "jpeg_compression", 3)[1], expected)


def test_brightness_and_saturate_match_colorsys(images):
    hsv = [colorsys.rgb_to_hsv(*rgb) for rgb in images[0].reshape(3, -1).T / 255]
    for name, expected in {
        "brightness": [colorsys.hsv_to_rgb(h, s, min(v + 0.2, 1)) for h, s, v in hsv],
        "saturate": [colorsys.hsv_to_rgb(h, min(2 * s + 0.1, 1), v) for h, s, v in hsv],
    }.items():
        assert_truncates(corrupt(images[0], name, 4).reshape(3, -1).T, 255 * np.array(expected))


def test_saturate_leaves_one_channel_alone():
    levels = np.arange(256, dtype=np.uint8).reshape(1, 1, 16, 16)
    np.testing.assert_array_equal(corrupt(levels, "saturate", 5), levels)


def test_spatter_has_the_stated_colours():
    water = corrupt(flat(0), "spatter", 3)
    assert (water.max(axis=(2, 3)) == [87, 119, 119]).all()
    mud = corrupt(flat(0), "spatter", 5)
    assert_truncates(mud.max(axis=(0, 2, 3)), np.array([62.5, 41.5, 19.5]))
    assert mud[:, 0][mud[:, 0] > 0].min() == int(0.8 * 63)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((flat(0), "rain", 1), "unknown corruption 'rain'.*fog"),
        ((flat(0), "fog", 0), "severity.*not 0"),
        ((flat(0), "fog", 1, -1), "seed"),
        ((flat(0) / 255, "fog", 1), "uint8.*float64"),
        ((flat(0).transpose(0, 2, 3, 1), "fog", 1), r"N×C×H×W.*\(16, 32, 32, 3\)"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        corrupt(*arguments)
