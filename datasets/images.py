"""How an image file becomes a sample: the one path for training and for prediction."""

import functools
import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
# Phones' formats are listed even where Pillow cannot read them, so that none is lost in silence.
SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif",
)  # fmt: skip


class UnreadableImage(ValueError):
    """An image file is damaged, too large, or not an image."""


@dataclass(frozen=True)
class Framing:
    """What a user asks of pictures. None leaves the choice to the data."""

    image_size: int | Sequence[int] | None = None
    channels: int | None = None
    resize: str | None = None

    def following(self, shape: Sequence[int], preprocessing: Mapping[str, Any] | None) -> "Framing":
        """With the choices that are left open made as for a model whose input has `shape`."""
        if not is_picture(shape):
            return self
        resize = self.resize or (preprocessing or {}).get("resize")
        return Framing(self.image_size or tuple(shape[1:]), self.channels or shape[0], resize)

    def preprocessing(self, shape: Sequence[int]) -> dict[str, Any]:
        """The recipe for pictures whose own shape is `shape`."""
        size = np.asarray(shape[1:] if self.image_size is None else self.image_size)
        if size.dtype.kind not in "iu" or size.shape not in ((), (2,)):
            raise ValueError(f"image_size must be a side or (height, width): {self.image_size!r}")
        channels = shape[0] if self.channels is None else self.channels
        height, width = np.broadcast_to(size, 2).tolist()
        return describe_preprocessing((channels, height, width), self.resize or "crop")


def is_picture(shape: Sequence[int]) -> bool:
    """Whether an image file can become a sample of `shape`."""
    return len(shape) == 3 and shape[0] in (1, 3)


def describe_preprocessing(shape: Sequence[int], resize: str = "crop") -> dict[str, Any]:
    """The JSON-ready recipe by which `read_image` makes samples of `shape`, which is (C, H, W).

    `resize` says what becomes of a picture of other proportions: "crop" keeps its middle, "pad"
    puts white beside it, and "stretch" distorts it.
    """
    if not is_picture(shape):
        raise ValueError(f"images have the shape (1, H, W) or (3, H, W), not {tuple(shape)}")
    if min(shape) < 1 or shape[1] * shape[2] > MAX_PIXELS:
        raise ValueError(f"an image cannot have the size {shape[1]}×{shape[2]}")
    if resize not in ("crop", "pad", "stretch"):
        raise ValueError(f"resize must be crop, pad or stretch, not {resize!r}")
    return {"shape": [int(side) for side in shape], "resize": resize}


def read_image(path: str | os.PathLike[str], preprocessing: Mapping[str, Any]) -> NDArray[np.uint8]:
    """The file as a uint8 sample (C, H, W): upright, in true colours, on white, and resized.

    `preprocessing` is that of a data set or of an artifact.
    """
    from PIL import ImageOps

    with open_image(path) as image:
        try:
            # A JPEG decodes several times faster at a reduced size; twice the target keeps detail.
            image.draft(None, (2 * max(preprocessing["shape"][1:]),) * 2)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            opaque = _on_white(_in_eight_bits(image))
        except Exception as error:  # decoders raise all kinds on damaged files
            raise UnreadableImage(f"cannot read the image {path}: {error}") from error
        return _as_sample(opaque, preprocessing)


def open_image(path: str | os.PathLike[str]) -> "Image":
    """The image with only its header read, if it is within the size limit."""
    import PIL.Image

    too_large = f"the image {path} has more than {MAX_PIXELS:,} pixels: scale it down"
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116
            raise OSError("it is not a file")
        image = PIL.Image.open(path, formats=_formats())
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning) as error:
        raise UnreadableImage(too_large) from error
    except PIL.UnidentifiedImageError as error:
        formats = ", ".join(_formats())
        raise UnreadableImage(f"{path} is damaged, or is none of {formats}") from error
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        raise UnreadableImage(f"cannot read the image {path}: {reason}") from error
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise UnreadableImage(too_large)
    return image


def resized(images: NDArray[np.uint8], preprocessing: Mapping[str, Any]) -> NDArray[np.uint8]:
    """What `read_image` would make of each of the (N, C, H, W) `images`, were it a file."""
    import PIL.Image

    result = np.empty((len(images), *preprocessing["shape"]), np.uint8)
    for sample, image in zip(result, images, strict=True):
        pixels = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
        sample[...] = _as_sample(PIL.Image.fromarray(pixels), preprocessing)
    return result


@functools.cache
def _formats() -> tuple[str, ...]:
    """The formats that are opened. Pillow knows others, some of which run other programs."""
    import PIL.Image

    known = set(PIL.Image.registered_extensions().values())
    wanted = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF")
    return tuple(name for name in wanted if name in known)


def _in_eight_bits(image: "Image") -> "Image":
    """Scale 16-bit and floating-point grey, which Pillow's own conversion would clip."""
    import PIL.Image

    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not within 0 to {white}")
    grey = np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return PIL.Image.fromarray(grey)


def _on_white(image: "Image") -> "Image":
    import PIL.Image

    if not image.has_transparency_data:
        return image
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA"))


def _as_sample(image: "Image", preprocessing: Mapping[str, Any]) -> NDArray[np.uint8]:
    import PIL.Image
    from PIL import ImageOps

    channels, height, width = preprocessing["shape"]
    mode, size = "L" if channels == 1 else "RGB", (width, height)
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != size:
        bilinear = PIL.Image.Resampling.BILINEAR  # which Pillow widens to average when shrinking
        if preprocessing["resize"] == "crop":
            image = ImageOps.fit(image, size, bilinear)
        elif preprocessing["resize"] == "stretch":
            image = image.resize(size, bilinear)
        else:
            scale = min(width / image.width, height / image.height)
            across, down = (max(1, round(side * scale)) for side in image.size)
            inner = image.resize((across, down), bilinear)
            image = PIL.Image.new(mode, size, "white")
            image.paste(inner, ((width - across) // 2, (height - down) // 2))
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
