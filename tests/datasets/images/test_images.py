import io
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from nplayers.datasets import UnreadableImage, load, read_image
from nplayers.datasets.unlabeled import read_samples
from tests.support.layouts import pictures, save_picture

RED, WHITE = [255, 0, 0], [255, 255, 255]


def read(path, height, width, channels=3, resize="crop"):
    return read_image(path, {"shape": [channels, height, width], "resize": resize})


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_exif_orientation_6_is_turned_upright(suffix, tmp_path):
    upright = np.zeros((3, 32, 16), np.uint8)
    upright[:, :16, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_picture(tmp_path / f"a.{suffix}", np.rot90(upright, 1, (1, 2)), exif=exif)
    assert np.array_equal(read(path, 32, 16) > 127, upright > 127)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_grey_is_scaled(suffix, tmp_path):
    values = np.array([[0, 256, 32768, 65535]], np.int32 if suffix == "pgm" else np.uint16)
    Image.fromarray(values).save(tmp_path / f"a.{suffix}")
    assert read(tmp_path / f"a.{suffix}", 1, 4).tolist() == [[[0, 1, 128, 255]]] * 3


def test_floats_from_0_to_1_are_scaled_and_others_refused(tmp_path):
    Image.fromarray(np.float32([[0, 0.2, 1]])).save(tmp_path / "a.tif")
    assert read(tmp_path / "a.tif", 1, 3, channels=1).tolist() == [[[0, 51, 255]]]
    Image.fromarray(np.float32([[0, 0.2, 900]])).save(tmp_path / "a.tif")
    with pytest.raises(UnreadableImage, match="not within 0 to 1"):
        read(tmp_path / "a.tif", 1, 3)


@pytest.mark.parametrize(
    ("mode", "colour", "name", "options", "expected"),
    [
        ("P", (255, 0, 0), "a.png", {}, RED),
        ("P", (255, 0, 0), "a.gif", {"transparency": 0}, WHITE),
        ("CMYK", (0, 255, 255, 0), "a.jpg", {}, RED),
        ("CMYK", (0, 255, 255, 0), "a.tif", {}, RED),
        ("L", 90, "a.png", {}, [90] * 3),
        ("1", 1, "a.png", {}, WHITE),
        ("LA", (0, 0), "a.png", {}, WHITE),
        ("RGBA", (255, 0, 0, 128), "a.png", {}, [255, 127, 127]),
        ("RGB", (1, 2, 3), "a.png", {"transparency": (1, 2, 3)}, WHITE),
        ("RGB", (255, 0, 0), "misnamed.jpg", {"format": "PNG"}, RED),
    ],
)
def test_true_colours_on_white(mode, colour, name, options, expected, tmp_path):
    Image.new(mode, (40, 24), colour).save(tmp_path / name, **options)
    pixels = read(tmp_path / name, 8, 8).transpose(1, 2, 0)
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, (8, 8, 3)), atol=2)


@pytest.mark.parametrize(
    ("resize", "row", "column"),
    [
        ("crop", [100] * 3, [100] * 3),
        ("stretch", [0, 100, 200], [100] * 3),
        ("pad", [0, 100, 200], [255, 100, 255]),
    ],
)
def test_other_proportions(resize, row, column, tmp_path):
    thirds = np.repeat(np.uint8([0, 100, 200]), 90) * np.ones((1, 90, 1), np.uint8)
    (pixels,) = read(save_picture(tmp_path / "a.png", thirds), 15, 15, 1, resize)
    assert (pixels[7, 2::5].tolist(), pixels[2::5, 7].tolist()) == (row, column)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_shrinking_averages(suffix, tmp_path):
    pixels = read(save_picture(tmp_path / f"a.{suffix}", pictures(1, (3, 256, 256))[0]), 4, 4)
    assert abs(pixels - 127.5).max() < 8


@pytest.mark.parametrize("resize", ["crop", "pad", "stretch"])
def test_a_sliver(resize, tmp_path):
    path = save_picture(tmp_path / "a.png", np.zeros((1, 1, 500), np.uint8))
    assert read(path, 8, 8, resize=resize).min() == 0


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side, tmp_path):
    png = save_picture(tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">2I", side, side) + png[24:29]
    (tmp_path / "a.png").write_bytes(
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    with pytest.raises(UnreadableImage, match=r"a\.png has more than 80,000,000 pixels"):
        read(tmp_path / "a.png", 8, 8)


@pytest.mark.parametrize("keep", [0, 20, 700])
@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_truncated_image_is_named(name, keep, tmp_path):
    path = save_picture(tmp_path / name, pictures(1)[0])
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UnreadableImage, match=name):
        read(path, 8, 8)


@pytest.mark.parametrize(("dtype", "white"), [(np.int32, 255), (np.uint16, 1023)])
def test_few_bits_in_a_deep_file_are_named_and_can_be_set(dtype, white, tmp_path):
    (tmp_path / "a").mkdir()
    for name, top in (("1.tif", white), ("2.tif", 100)):
        Image.fromarray(np.array([[0, white // 3, top]], dtype)).save(tmp_path / "a" / name)
    for skip in (False, True):
        with pytest.raises(ValueError, match=f"0 to {white} of 0 to 65535.*--white"):
            load("folder", tmp_path, "all", skip_unreadable=skip)
    assert load("folder", tmp_path, "all", white=65535).images.max() == round(white / 257)
    data = load("folder", tmp_path, "all", white=white)
    model = SimpleNamespace(input_shape=(3, 1, 3), classes=None, preprocessing=data.preprocessing)
    for inputs in (data.images, next(read_samples([str(tmp_path / "a")], model, 2)).inputs):
        assert inputs[0, 0].tolist() == [[0, 85, 255]]
    with pytest.raises(UnreadableImage, match="not within 0 to 200"):
        load("folder", tmp_path, "all", white=200)


def deep_png(values):
    """A 16-bit PNG of (H, W, C), each row stored as its difference from the pixel before."""
    height, width, channels = values.shape
    stored = values.astype(">u2").view(np.uint8)
    rows = np.diff(stored, axis=1, prepend=np.uint8(0)).reshape(height, -1)
    header = struct.pack(">2I5B", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\1" + row.tobytes() for row in rows))
    chunks = (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_tiff(values, order, compression):
    height, width, channels = values.shape
    pixels = values.astype(f"{order}u2").tobytes()
    pixels = pixels if compression == 1 else zlib.compress(pixels)
    tags = {256: width, 257: height, 258: 16, 259: compression, 262: 2, 273: 8, 277: channels}
    tags |= {278: height, 279: len(pixels)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, n, 0) for tag, n in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(pixels))
    return start + pixels + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("white", [255, 1023])
@pytest.mark.parametrize("opaque", ["white", 65535])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_few_bits_in_a_16_bit_png_of_any_kind(channels, opaque, white, rng):
    values = rng.integers(0, white + 1, (4, 5, channels))
    expected = np.rint(values[..., : 1 if channels < 3 else 3] / white * 255) * np.ones(3)
    if channels % 2 == 0:
        values[..., -1] = white if opaque == "white" else opaque
        values[0, 0, -1], expected[0, 0] = 0, 255
    with pytest.raises(ValueError, match="--white"):
        read(deep_png(values), 4, 5)
    sample = read_image(deep_png(values), {"shape": [3, 4, 5], "resize": "crop", "white": white})
    np.testing.assert_array_equal(sample.transpose(1, 2, 0), expected)


@pytest.mark.parametrize("compression", [1, 8])
@pytest.mark.parametrize("order", "<>")
def test_few_bits_in_a_16_bit_colour_tiff(order, compression, rng, tmp_path):
    values, path = rng.integers(0, 1024, (4, 5, 3)), tmp_path / "a.tif"
    path.write_bytes(deep_tiff(values, order, compression))
    with pytest.raises(ValueError, match="--white"):
        read(path, 4, 5)
    with Image.open(path) as image:
        for source in (path, path.read_bytes(), image, image):
            sample = read_image(source, {"shape": [3, 4, 5], "resize": "crop", "white": 1023})
            np.testing.assert_array_equal(sample.transpose(1, 2, 0), np.rint(values / 1023 * 255))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_hot_pixel_hides_no_12_bit_range(channels, rng):
    values = rng.integers(0, 4096, (28, 28, channels))
    values[3, 4] = 65535
    with pytest.raises(ValueError, match="--white"):
        read(deep_png(values), 28, 28)
    steps = {"shape": [channels, 28, 28], "resize": "crop", "white": 4095}
    expected = np.rint(values / 4095 * 255).clip(0, 255)
    np.testing.assert_array_equal(read_image(deep_png(values), steps).transpose(1, 2, 0), expected)


def test_a_few_12_bit_spots_on_black_are_not_read_as_nearly_black():
    values = np.zeros((64, 64, 1), int)
    values[3, 4:7] = 4000
    with pytest.raises(ValueError, match=r"0 to 4000 .*--white"):
        read(deep_png(values), 64, 64)


def test_few_bits_in_a_16_bit_ppm(rng):
    values = rng.integers(0, 256, (4, 5, 3))
    ppm = b"P6 5 4 65535\n" + values.astype(">u2").tobytes()
    with pytest.raises(ValueError, match="--white"):
        read(ppm, 4, 5)
    sample = read_image(ppm, {"shape": [3, 4, 5], "resize": "crop", "white": 255})
    np.testing.assert_array_equal(sample.transpose(1, 2, 0), values)


def test_full_16_bit_colour_is_read_as_pillow_reads_it(rng):
    png = deep_png(rng.integers(0, 65536, (4, 5, 3)))
    np.testing.assert_array_equal(read(png, 4, 5).transpose(1, 2, 0), Image.open(io.BytesIO(png)))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_a_stack_is_refused_and_an_animation_gives_its_first_frame(suffix, tmp_path):
    first, *others = (Image.new("L", (4, 4), level) for level in (0, 100, 200))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=others)
    if suffix == "tif":
        with pytest.raises(UnreadableImage, match="3 pages"):
            read(tmp_path / "a.tif", 4, 4)
    else:
        np.testing.assert_allclose(read(tmp_path / f"a.{suffix}", 4, 4), 0, atol=2)
    with Image.open(tmp_path / f"a.{suffix}") as image:
        image.seek(2)
        np.testing.assert_allclose(read(image, 4, 4), 200, atol=2)


@pytest.mark.parametrize(("form", "side"), [("TIFF", 4), ("MPO", 8)])
def test_a_preview_is_no_second_frame(form, side, tmp_path):
    preview = Image.new("RGB", (side, side))
    image = Image.new("RGB", (8, 8), "white")
    image.save(tmp_path / "a", form, save_all=True, append_images=[preview])
    assert read(tmp_path / "a", 8, 8).min() == 255


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(64, 256)] * 2, (32, 128)),
        ([(256, 64), (128, 32)], (128, 32)),
        ([(150, 200), (100, 133)], (32, 43)),
        ([(25, 101), (30, 122), (50, 199)], (32, 127)),
        ([(4, 300)] * 2, (4, 300)),
        ([(20, 100)] * 2, (20, 100)),
        ([(150, 200), (200, 150)], (32, 32)),
        ([(64, 256)] * 9 + [(64, 64)], (32, 32)),
    ],
)
def test_proportions_that_all_images_share_are_kept(sizes, expected, tmp_path):
    for number, size in enumerate(sizes):
        save_picture(tmp_path / f"a/{number}.png", np.zeros((1, *size), np.uint8))
    assert load("folder", tmp_path, "all").sample_shape == (3, *expected)
    assert load("folder", tmp_path, "all", image_size=32).sample_shape == (3, 32, 32)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_proportions_are_those_of_the_upright_image(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_picture(tmp_path / f"a/1.{suffix}", pictures(1, (3, 16, 48))[0], exif=exif)
    assert load("folder", tmp_path, "all").sample_shape == (3, 48, 16)


def test_a_picture_that_cannot_be_made_grey_is_skipped_and_counted(tmp_path):
    save_picture(tmp_path / "a/1.png")
    Image.new("LAB", (8, 8)).save(tmp_path / "a/2.tif")
    with pytest.warns(UserWarning, match="skipped 1 of 2"):
        assert len(load("folder", tmp_path, "all", channels=1, skip_unreadable=True)) == 1


def test_bytes_file_objects_and_pil_images(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_picture(tmp_path / "a.png", pictures(1, (3, 4, 6))[0], exif=exif)
    with path.open("rb") as file, Image.open(path) as image:
        for source in (path.read_bytes(), file, image, image, bytes(path)):
            np.testing.assert_array_equal(read(source, 6, 4), read(path, 6, 4))
        assert (file.closed, image.size) == (False, (6, 4))
    with pytest.raises(UnreadableImage, match="<bytes> is damaged"):
        read(b"\0not a picture", 6, 4)
