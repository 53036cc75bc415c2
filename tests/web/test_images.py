"""The module prepares an image as `read_image` does, with Pillow."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageCms

import nplayers as nl
from nplayers.datasets.images.preprocessing import read_image
from tests.support.browser import in_node, mirror

PIXELS = """Promise.all(given.map(async ({data, ...size}) =>
    Object.values((await model.predict({data: Uint8Array.from(data), ...size})).values)))"""
IN_BROWSER = """async ([source, files, how]) => {
    const url = URL.createObjectURL(new Blob([source], {type: "text/javascript"}));
    const model = await (await import(url)).load();
    const forms = {
        blob: (blob) => blob,
        image: (blob) => Object.assign(new Image(), {src: URL.createObjectURL(blob)}),
        bitmap: createImageBitmap.bind(window),
        frame: async (blob) => new VideoFrame(await createImageBitmap(blob), {timestamp: 0}),
        canvas: async (blob) => {
            const bitmap = await createImageBitmap(blob);
            const canvas = new OffscreenCanvas(bitmap.width, bitmap.height);
            canvas.getContext("2d").drawImage(bitmap, 0, 0);
            return canvas;
        },
    };
    return Promise.all(files.map(async (file) => {
        const blob = new Blob([Uint8Array.from(atob(file), (c) => c.charCodeAt(0))]);
        const answer = model.predict(await forms[how](blob));
        return answer.then(({values}) => Object.values(values), String);
    }));
}"""


def noise(rng, height, width, depth=3):
    return rng.integers(0, 256, (height, width, depth), np.uint8)


@pytest.mark.parametrize(
    "recipe",
    [
        {"shape": [3, 9, 12], "resize": "crop"},
        {"shape": [1, 12, 9], "resize": "pad", "range": [0, 255]},
        {"shape": [3, 9, 12], "resize": "stretch", "interpolation": "bicubic"},
        {
            "shape": [3, 14, 14],
            "resize": "crop",
            "interpolation": "bicubic",
            "crop_fraction": 0.875,
        },
    ],
)
def test_resizing_is_pillows(tmp_path, rng, recipe):
    sizes = [recipe["shape"][1:], (1, 1), (5, 7), (61, 40), (33, 102), (90, 2), (24, 16), (4200, 9)]
    # Which axis Pillow takes first depends on its version. With no pixel near black or white to be
    # clipped in between, that changes only the rounding.
    images = [64 + noise(rng, *size, 3 + place % 2) // 3 for place, size in enumerate(sizes)]
    nl.export.to_mjs(mirror(recipe["shape"], preprocessing=recipe), module := tmp_path / "m.mjs")
    given = [{"data": x.ravel().tolist(), "height": len(x), "width": x.shape[1]} for x in images]
    for image, found in zip(images, in_node(module, PIXELS, given), strict=True):
        wanted = read_image(Image.fromarray(image), recipe).ravel()
        errors = np.abs(np.array(found) * (1 if "range" in recipe else 255) - wanted)
        assert errors.max() < 1.01 and errors.mean() < 0.4, image.shape


@pytest.fixture(scope="module")
def prepared(browser, tmp_path_factory):
    """How far Chromium's sample of each file is from Pillow's, in levels; or its error."""
    recipe = {"shape": [3, 20, 24], "resize": "stretch", "white": 4095}
    module = tmp_path_factory.mktemp("module") / "model.mjs"
    nl.export.to_mjs(mirror((3, 20, 24), preprocessing=recipe), module)
    page = browser.new_page()

    def errors(files, how="blob"):
        texts = [base64.b64encode(file).decode() for file in files]
        found = page.evaluate(IN_BROWSER, [module.read_text(encoding="utf-8"), texts, how])
        return [
            x
            if isinstance(x, str)
            else abs(255 * np.array(x) - read_image(f, recipe).ravel()).max()
            for x, f in zip(found, files, strict=True)
        ]

    return errors


def encoded(pixels, form="PNG", mode=None, **options):
    image = Image.fromarray(pixels)
    image.convert(mode).save(stream := io.BytesIO(), form, **options)
    return stream.getvalue()


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_turned_upright(prepared, rng, form):
    files = []
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x112] = orientation
        files.append(encoded(noise(rng, 30, 44), form, exif=exif, subsampling=0, lossless=True))
    assert max(prepared(files)) < 2.1


@pytest.mark.parametrize("how", ["blob", "image", "bitmap", "frame", "canvas"])
def test_each_kind_of_source_is_put_on_white(prepared, rng, how):
    assert max(prepared([encoded(noise(rng, 50, 31, 4))], how)) < 2.1


def test_palettes_gray_profiles_and_images_of_several_strips(prepared, rng):
    pixels = noise(rng, 40, 30)
    # Swapping two of a profile's primaries would swap those colors, were it obeyed.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    files = [encoded(pixels, icc_profile=swapped), encoded(pixels, "GIF", transparency=3)]
    files += [encoded(pixels, "JPEG", "L"), encoded(pixels, "BMP")]
    files.append(encoded(noise(rng, 90, 4, 4).repeat(100, axis=0)))
    assert max(prepared(files)) < 2.1


def test_what_a_browser_would_misread_is_refused(prepared):
    deep, tiff = encoded(np.full((4, 4), 4000, np.uint16)), encoded(np.zeros((4, 4), "u1"), "TIFF")
    first, second = prepared([deep, tiff])
    assert "16 bits" in first and "JPEG, PNG or WebP" in second
