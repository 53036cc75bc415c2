"""How an image file becomes a sample: the one path for training and for prediction."""

import contextlib
import functools
import io
import os
import stat
import warnings
from collections.abc import Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .framing import MAX_PIXELS

if TYPE_CHECKING:
    from PIL.Image import Image

# Data of up to 14 bits stays below this share of a 16-bit file's white.
_DARK_SHARE = 0.25

Source: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes] | Image"


class Doubt(NamedTuple):
    """A reason to think that a picture was misread. Of one kind, the greatest is reported."""

    kind: str
    size: float
    message: str


class UnreadableImage(ValueError):
    """An image file is damaged, too large, or not an image."""


def read_image(
    path: Source, preprocessing: Mapping[str, Any], *, doubts: list[Doubt] | None = None
) -> NDArray[np.uint8]:
    """The picture as a uint8 sample (C, H, W): upright, in true colours, on white, and resized.

    `path` may also be a file's bytes, a binary file object or a PIL image. `preprocessing` is that
    of a data set or of an artifact. What would be warned of joins `doubts`, if that is a list.
    """
    import PIL.Image
    from PIL import ImageOps

    if "shape" not in (preprocessing or {}):
        raise ValueError(
            "the model was not trained on image files or uint8 pictures, so its preprocessing does "
            'not say how to read one: give {"shape": [C, H, W], "resize": "crop"}'
        )
    name, found = _name(path), list[Doubt]()
    opened = contextlib.nullcontext(path) if isinstance(path, PIL.Image.Image) else open_image(path)
    with opened as image:
        try:
            if image.format == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
                message = f"{name} is a stack or a volume of {pages} pages: only the first is read"
                found.append(Doubt("pages", pages, message))
            has_16_bits = image.format != "BMP" and ";16" in str(getattr(image, "tile", ""))
            if image is path:
                image = image.copy()  # the caller's own stays as it is
            # A JPEG decodes several times faster at a reduced size; twice the target keeps detail.
            image.draft(None, (2 * max(preprocessing["shape"][1:]),) * 2)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            eight_bits = _in_eight_bits(image, has_16_bits, preprocessing.get("white"), name, found)
            sample = _as_sample(_on_white(eight_bits), preprocessing)
        except Exception as error:  # decoders raise all kinds on damaged files
            raise UnreadableImage(f"cannot read the image {name}: {error}") from error
    if doubts is None:
        warn_of(summarised(found))
    else:
        doubts += found
    return sample


def summarised(doubts: Sequence[Doubt]) -> list[str]:
    """One message for each kind of doubt."""
    messages = []
    for kind in sorted({doubt.kind for doubt in doubts}):
        alike = [doubt for doubt in doubts if doubt.kind == kind]
        others = f" ({len(alike):,} pictures are like it)" * (len(alike) > 1)
        messages.append(max(alike).message + others)
    return messages


def warn_of(messages: Sequence[str]) -> None:
    """Give each message as a warning."""
    for message in messages:
        warnings.warn(message, stacklevel=3)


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


def _in_eight_bits(
    image: "Image", has_16_bits: bool, white: float | None, name: str, doubts: list[Doubt]
) -> "Image":
    """Scale pictures of more than 8 bits, which Pillow's own conversion would clip."""
    import PIL.Image

    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
    elif has_16_bits and image.mode == "RGB":
        values = np.asarray(image) * np.uint16(257)  # Pillow keeps only the upper byte of colour
    else:
        return image
    full = white or (1 if image.mode == "F" else 65535)
    low, high = values.min(), values.max()
    advice = "white, or --white, sets the value of white, such as 255, 1023 or 4095"
    if not 0 <= low <= high <= full:
        raise ValueError(f"its values, {low:g} to {high:g}, are not within 0 to {full:g}: {advice}")
    if white is None and image.mode != "F" and 0 < high < _DARK_SHARE * full:
        message = f"{name} holds only {low} to {high} of 0 to {full}, so it is read dark: {advice}"
        doubts.append(Doubt("dark", float(high), message))
    pixels = np.rint(values.astype(np.float32) * (255 / full)).astype(np.uint8)
    if "transparency" in image.info:
        clear = np.asarray(image) == image.info["transparency"]
        pixels[clear.all(axis=2) if clear.ndim == 3 else clear] = 255
    return PIL.Image.fromarray(pixels)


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
