"""Any image, decoded to upright 8-bit RGB."""

import io
import os
import stat
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from masking_fast._base.errors import InputError

try:
    import simplejpeg
except ImportError:  # It has no wheel for every Python, and Pillow gives the same pixels.
    simplejpeg = None

ImageSource = str | np.ndarray
"""The path of an image file, or uint8 pixels."""


def content(source: ImageSource) -> bytes:
    """The image as it is stored."""
    if isinstance(source, np.ndarray):
        return source.tobytes()
    try:
        if not stat.S_ISREG(os.stat(source).st_mode):  # Reading a pipe or a device may never end.
            raise ValueError("it is not a file")
        return Path(source).read_bytes()
    except (OSError, ValueError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise InputError(f"cannot read the image {source}: {cause}") from error


def thumbnail(source: ImageSource, side: int = 160) -> bytes | None:
    """A JPEG that fits in a square, if the image can be read."""
    try:
        image, stored = Image.fromarray(decode(source, at_least=side)), io.BytesIO()
    except InputError:
        return None
    image.thumbnail((side, side))
    image.save(stored, "JPEG", quality=85)
    return stored.getvalue()


def decode(source: ImageSource, at_least: int | None = None, rough: bool = False) -> np.ndarray:
    """`[H, W, 3]`. A large JPEG may come reduced to `at_least` pixels a side, which is much faster.

    With `rough`, a JPEG's half-resolution colour may be repeated and not interpolated, which saves a tenth.
    """
    if isinstance(source, np.ndarray):
        return np.array(_to_rgb(Image.fromarray(source)))
    stored = content(source)
    try:
        with Image.open(io.BytesIO(stored)) as image:
            if at_least:
                image.draft(None, (at_least, at_least))
            if simplejpeg and _is_plain_jpeg(image):
                # The same pixels, without Pillow's copies. Pillow alone judges a file with a flaw.
                with suppress(ValueError):
                    return simplejpeg.decode_jpeg(
                        stored, min_width=image.width, min_height=image.height, fastupsample=rough
                    )
            ImageOps.exif_transpose(image, in_place=True)
            return np.array(_to_rgb(image))
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read the image {source}: it is broken, or in an unknown format") from error
    except Exception as error:  # Pillow's decoders raise many types on a damaged file.
        raise InputError(f"cannot read the image {source}: {error}") from error


def _is_plain_jpeg(image: Image.Image) -> bool:
    return (
        image.format == "JPEG"
        and image.mode == "RGB"
        and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    )


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        # Dropping alpha would turn black ink on a clear background into a black square.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale deep greyscale, which Pillow would clip. 32-bit modes state no range, so it is inferred."""
    pixels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode.startswith("I;16") or pixels.max() > 255:
        pixels /= 257
    elif image.mode == "F" and pixels.max() <= 1:
        pixels *= 255
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
