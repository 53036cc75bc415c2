"""How an image file becomes a sample: the one path for training and for prediction."""

import contextlib
import functools
import io
import os
import re
import stat
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..dataset import Trained

MAX_PIXELS = 80_000_000
INTERPOLATIONS = ("bilinear", "bicubic")
# Images whose greatest value lies between this and 255 are on the scale of bytes.
_MIN_BYTE_WHITE = 127


@dataclass(frozen=True)
class Framing:
    """What a user asks of images. None leaves the choice to the data."""

    image_size: int | Sequence[int] | None = None
    channels: int | None = None
    resize: str | None = None
    white: float | None = None
    interpolation: str | None = None
    crop_fraction: float | None = None

    def following(self, shape: Sequence[int], preprocessing: Mapping[str, Any] | None) -> "Framing":
        """With the choices that are left open made as for a model whose input has `shape`."""
        if not is_image_shape(shape):
            return self
        stored = preprocessing or {}
        return Framing(
            self.image_size or tuple(shape[1:]),
            self.channels or shape[0],
            self.resize or stored.get("resize"),
            self.white or stored.get("white"),
            self.interpolation or stored.get("interpolation"),
            self.crop_fraction or stored.get("crop_fraction"),
        )

    def preprocessing(self, shape: Sequence[int]) -> dict[str, Any]:
        """The recipe for images whose own shape is `shape`."""
        size = np.asarray(shape[1:] if self.image_size is None else self.image_size)
        if size.dtype.kind not in "iu" or size.shape not in ((), (2,)):
            raise ValueError(f"image_size must be a side or (height, width): {self.image_size!r}")
        channels = shape[0] if self.channels is None else self.channels
        height, width = np.broadcast_to(size, 2).tolist()
        recipe = describe_preprocessing((channels, height, width), self.resize or "crop")
        if self.interpolation not in (None, *INTERPOLATIONS):
            raise ValueError(f"interpolation is bilinear or bicubic, not {self.interpolation!r}")
        if self.interpolation == "bicubic":
            recipe["interpolation"] = self.interpolation
        if self.crop_fraction is not None and not 0 < self.crop_fraction <= 1:
            raise ValueError(f"crop_fraction is above 0 and at most 1, not {self.crop_fraction}")
        if self.crop_fraction is not None and recipe["resize"] == "crop":
            recipe["crop_fraction"] = float(self.crop_fraction)
        if self.white is None:
            return recipe
        if not 0 < self.white < np.inf:
            raise ValueError(f"white is the value of a white pixel, above 0, not {self.white}")
        return recipe | {"white": float(self.white)}


def is_image_shape(shape: Sequence[int]) -> bool:
    """Whether an image file can become a sample of `shape`."""
    return len(shape) == 3 and shape[0] in (1, 3)


def describe_preprocessing(shape: Sequence[int], resize: str = "crop") -> dict[str, Any]:
    """The JSON-ready recipe by which `read_image` makes samples of `shape`, which is (C, H, W).

    `resize` says what becomes of an image of other proportions: "crop" keeps its middle, "pad"
    puts white beside it, and "stretch" distorts it.
    """
    if not is_image_shape(shape):
        raise ValueError(f"images have the shape (1, H, W) or (3, H, W), not {tuple(shape)}")
    if min(shape) < 1 or shape[1] * shape[2] > MAX_PIXELS:
        raise ValueError(f"an image cannot have the size {shape[1]}×{shape[2]}")
    if resize not in ("crop", "pad", "stretch"):
        raise ValueError(f"resize must be crop, pad or stretch, not {resize!r}")
    return {"shape": [int(side) for side in shape], "resize": resize}


def preprocessing_for(model: Trained, white: float | None = None) -> dict[str, Any]:
    """The recipe that makes images into samples for `model`, which need not have stored one."""
    shape = model.input_shape
    return Framing(white=white).following(shape, model.preprocessing).preprocessing(shape)


def on_scale_of(preprocessing: Mapping[str, Any] | None, pixels: NDArray[np.uint8]) -> NDArray[Any]:
    """uint8 images as floats from 0 to 255, for a model that was trained on such, or as is."""
    low, high = (preprocessing or {}).get("range", (0, 1))
    if low >= 0 and _MIN_BYTE_WHITE < high <= 255:
        return pixels.astype(np.float32)
    return pixels


if TYPE_CHECKING:
    from PIL.Image import Image

# Data of up to 14 bits stays below this fraction of a 16-bit file's white.
_DARK_FRACTION = 0.25
# So many of the brightest pixels may be a sensor's hot ones, which say nothing of its range.
_HOT_FRACTION = 0.001
_WHITE = 65535
_ADVICE = "white, or --white, sets the value of white, such as 255, 1023 or 4095"
_ORIENTATION, _TIFF_WIDTH, _TIFF_HEIGHT, _TIFF_PLANES = 0x112, 256, 257, 284

Source: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes] | Image"


class UnreadableImage(ValueError):
    """An image file is damaged, too large, or not an image."""


class UnknownWhite(ValueError):
    """An image may be dark, or may use only some of its file's bits."""


def read_image(path: Source, preprocessing: Mapping[str, Any]) -> NDArray[np.uint8]:
    """The image as a uint8 sample (C, H, W): upright, in true colors, on white, and resized.

    `path` may also be a file's bytes, a binary file object or a PIL image. `preprocessing` is that
    of a data set or of an artifact.
    """
    import PIL.Image
    from PIL import ImageOps

    if "shape" not in (preprocessing or {}):
        raise ValueError(
            "the model was not trained on image files or uint8 images, so its preprocessing does "
            'not say how to read one: give {"shape": [C, H, W], "resize": "crop"}'
        )
    name, white = _name(path), preprocessing.get("white")
    opened = contextlib.nullcontext(path) if isinstance(path, PIL.Image.Image) else open_image(path)
    with opened as image:
        try:
            if image is not path:  # A caller's own is at the frame that they chose.
                _check_single_frame(image)
            if _has_deep_color(image):
                values = _deep_color(image)
                image = _in_eight_bits(values, white, image.info.get("transparency"), name)
            else:
                image = image.copy() if image is path else image  # the caller's stays as it is
                # A JPEG decodes much faster at a reduced size; twice the target keeps detail.
                side = max(preprocessing["shape"][1:]) / preprocessing.get("crop_fraction", 1)
                image.draft(None, (2 * int(side),) * 2)
                image.load()
                ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith(("I", "F")):
                values = np.asarray(image)[..., None]
                image = _in_eight_bits(values, white, image.info.get("transparency"), name)
            return _as_sample(_on_white(image), preprocessing)
        except UnknownWhite:
            raise
        except Exception as error:  # decoders raise all kinds on damaged files
            raise UnreadableImage(f"cannot read the image {name}: {error}") from error


def upright_size(path: str) -> tuple[int, int]:
    """The height and width of an image as it is shown, from its header."""
    import PIL.Image

    with open_image(path) as image:
        # Some versions of Pillow give a TIFF's size already turned.
        tags = getattr(image, "tag_v2", {})
        size = tags.get(_TIFF_HEIGHT, image.height), tags.get(_TIFF_WIDTH, image.width)
        with contextlib.suppress(Exception):  # Damage is reported when the image is read.
            # A PNG's own method would decode the pixels.
            if PIL.Image.Image.getexif(image).get(_ORIENTATION) in (5, 6, 7, 8):
                return size[::-1]
        return size


def open_image(source: "str | os.PathLike[str] | bytes | IO[bytes]") -> "Image":
    """The image with only its header read, if it is within the size limit."""
    import PIL.Image

    name = _name(source)
    too_large = f"the image {name} has more than {MAX_PIXELS:,} pixels: scale it down"
    try:
        if isinstance(source, bytes | bytearray | memoryview) and not _is_path(source):
            source = io.BytesIO(source)
        if isinstance(source, str | bytes | os.PathLike) and not stat.S_ISREG(
            os.stat(source).st_mode  # noqa: PTH116
        ):
            raise OSError("it is not a file")
        image = PIL.Image.open(source, formats=_formats())
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning) as error:
        raise UnreadableImage(too_large) from error
    except PIL.UnidentifiedImageError as error:
        formats = ", ".join(_formats())
        raise UnreadableImage(f"{name} is damaged, or is none of {formats}") from error
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        raise UnreadableImage(f"cannot read the image {name}: {reason}") from error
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


def _is_path(source: object) -> bool:
    if isinstance(source, bytes):
        return os.path.exists(source)  # noqa: PTH110 (a Path takes no bytes)
    return isinstance(source, str | os.PathLike)


def _name(source: Any) -> str:
    if _is_path(source):
        return os.fsdecode(source)
    return str(getattr(source, "name", "") or f"<{type(source).__name__}>")


def _check_single_frame(image: "Image") -> None:
    """The pages of a TIFF file are slices or channels, unless they are smaller previews."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return
    first, frames = image.size, getattr(image, "n_frames", 1)
    for frame in range(1, frames):
        image.seek(frame)
        if image.width >= first[0] and image.height >= first[1]:
            raise ValueError(
                f"it is a stack of {frames} pages: save each page as a file, or "
                "volumes as arrays in an .npz file"
            )
    image.seek(0)


def _has_deep_color(image: "Image") -> bool:
    """Whether the file has 16 bits for each of several channels."""
    tiles = str(getattr(image, "tile", ""))
    is_deep = re.search(r"'(RGB[AX]?|LA);16[BLN]'|'ppm'.*'RGB', 65535", tiles)
    return image.mode in ("RGB", "RGBA") and bool(is_deep)


def _deep_color(image: Any) -> NDArray[Any]:
    """The upright values (H, W, C). Pillow keeps one byte of each, so it decodes them twice."""
    import PIL.Image
    from PIL import ImageOps

    def decoded(layout: str) -> NDArray[np.uint16]:
        second: Any = PIL.Image.open(image.fp, formats=[image.format])
        for place, tile in enumerate(second.tile):
            parts = (*tile[:3], layout if isinstance(tile[3], str) else (layout, *tile[3][1:]))
            second.tile[place] = tile._make(parts) if hasattr(tile, "_make") else parts
        second.load()
        return np.asarray(ImageOps.exif_transpose(second), np.uint16)

    _, _, offset, arguments = image.tile[0]
    if image.format == "PPM":
        image.fp.seek(offset)
        raw = image.fp.read(6 * image.height * image.width)
        return np.frombuffer(raw, ">u2").reshape(image.height, image.width, 3)
    layout = arguments if isinstance(arguments, str) else arguments[0]
    if layout.startswith("LA"):  # Its four bytes come whole as four channels.
        stored = decoded("RGBA")
        return (stored[..., ::2] << 8 | stored[..., 1::2])[..., [0, 0, 0, 1]]
    if getattr(image, "tag_v2", {}).get(_TIFF_PLANES, 1) != 1:
        raise ValueError("it has 16-bit color in separate planes: save it as PNG")
    is_big_endian = layout[-1] == "B" or (layout[-1] == "N" and sys.byteorder == "big")
    return decoded(layout) << 8 | decoded(layout[:-1] + ("L" if is_big_endian else "B"))


def _in_eight_bits(values: NDArray[Any], white: float | None, clear: Any, name: str) -> "Image":
    """Scale values (H, W, C) of more than 8 bits, which Pillow's own conversion would clip.

    `clear` is the color that stands for transparent, if any does.
    """
    import PIL.Image

    is_float, color, alpha = values.dtype.kind == "f", values[..., :3], values[..., 3:]
    full = white or (1 if is_float else _WHITE)
    low, greatest = color.min(), color.max()
    high = greatest
    if not is_float and high <= _WHITE and (hot := round(_HOT_FRACTION * color[..., 0].size)):
        high = np.partition(color.max(axis=2), -1 - hot, axis=None)[-1 - hot]
    if not 0 <= low <= high <= full:
        raise ValueError(
            f"its values, {low:g} to {high:g}, are not within 0 to {full:g}: {_ADVICE}"
        )
    high = high or greatest  # A few spots on black are all that there is to see.
    if white is None and not is_float and 0 < high < _DARK_FRACTION * full:
        raise UnknownWhite(
            f"{name} holds only {low} to {high} of 0 to {full}, and would be read as nearly black: "
            f"{_ADVICE}, or {full} if it is that dark"
        )
    # Opaque is written as white is, or as the file's greatest value.
    opaque = full if alpha.max(initial=0) <= full else _WHITE
    if full == _WHITE and values.shape[2] > 1:
        pixels = (values >> 8).astype(np.uint8)  # as Pillow does
    else:
        scales = np.array([255 / full] * 3 + [255 / opaque], np.float32)[: values.shape[2]]
        pixels = np.rint(values.astype(np.float32) * scales).clip(0, 255).astype(np.uint8)
    if clear is not None:
        pixels[(values == clear).all(axis=2)] = 255
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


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
    # Pillow widens either filter when it shrinks, so that every pixel counts.
    method = PIL.Image.Resampling[preprocessing.get("interpolation", "bilinear").upper()]
    if fraction := preprocessing.get("crop_fraction"):
        image = image.resize(size, method, _central_box(image.size, size, fraction))
    elif image.size != size:
        if preprocessing["resize"] == "crop":
            image = ImageOps.fit(image, size, method)
        elif preprocessing["resize"] == "stretch":
            image = image.resize(size, method)
        else:
            scale = min(width / image.width, height / image.height)
            across, down = (max(1, round(side * scale)) for side in image.size)
            inner = image.resize((across, down), method)
            image = PIL.Image.new(mode, size, "white")
            image.paste(inner, ((width - across) // 2, (height - down) // 2))
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _central_box(
    whole: tuple[int, int], size: tuple[int, int], fraction: float
) -> tuple[float, float, float, float]:
    """What is left of an image that is scaled to cover `size` / `fraction`, and cropped to `size`.

    The scaled image and the crop are rounded to whole pixels, as timm's and torchvision's are.
    """
    scale = max(Fraction(int(side / fraction), own) for side, own in zip(size, whole, strict=True))
    edges = []
    for side, own in zip(size, whole, strict=True):
        scaled = int(own * scale)
        start = round((scaled - side) / 2)
        edges.append((start * own / scaled, (start + side) * own / scaled))
    (left, right), (top, bottom) = edges
    return left, top, right, bottom
