"""Any image, decoded to upright 8-bit RGB."""

import hashlib
import io
import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from masking_fast._base.errors import InputError, is_out_of_memory

try:
    import simplejpeg
except ImportError:  # It has no wheel for every Python, and Pillow gives the same pixels.
    simplejpeg = None

ImageSource = str | np.ndarray
"""The path of an image file, or uint8 pixels."""
WHITES = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)


class Scaled(str):
    """The path of an image whose grey, if deeper than 8 bits, runs from black to white over `levels`."""

    levels: Sequence[float]


def scaled(paths: Sequence[str], levels: Sequence[float] | None) -> Sequence[str]:
    if levels is None:
        return paths
    marked = [Scaled(path) for path in paths]
    for path in marked:
        path.levels = levels
    return marked


def grey_levels(paths: Sequence[str]) -> list[float] | None:
    """One black and one white for a data set's 16-bit and float images, from a sample of up to 2,000.

    White is the brightest value, rounded up to 1, 255, 1,023, 4,095, 16,383 or 65,535 if one of those is
    near.
    """
    deep = [path for path in paths if path.lower().endswith((".png", ".tif", ".tiff", ".pgm", ".jp2"))]
    ranges = []
    for path in deep[:: max(1, len(deep) // 1000)]:
        with (
            suppress(Exception),
            Image.open(io.BytesIO(content(path))) as image,
        ):  # The scan names a broken one.
            if image.mode.startswith(("I", "F")):
                pixels = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
                ranges.append((float(pixels.min()), float(pixels.max())))
    if not ranges:
        return None
    black, white = min(0.0, *(low for low, _ in ranges)), max(high for _, high in ranges)
    return [black, float(next((top for top in (1, *WHITES) if top / 4 < white <= top), white or 1))]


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


def fingerprint(source: ImageSource) -> bytes:
    return hashlib.sha256(content(source)).digest()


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
            image.load()
            with suppress(Exception):  # A flawed EXIF tag raises many types, and spoils no pixel.
                ImageOps.exif_transpose(image, in_place=True)
            return np.array(_to_rgb(image, getattr(source, "levels", None)))
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read the image {source}: it is broken, or in an unknown format") from error
    except Exception as error:  # Pillow's decoders raise many types on a damaged file.
        if is_out_of_memory(error):  # The file must not be skipped as broken.
            raise
        raise InputError(f"cannot read the image {source}: {error}") from error


def _is_plain_jpeg(image: Image.Image) -> bool:
    with suppress(Exception):
        plain = image.format == "JPEG" and image.mode == "RGB"
        return plain and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return False


def _to_rgb(image: Image.Image, levels: Sequence[float] | None = None) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep grey.
        pixels = np.nan_to_num(np.asarray(image, np.float64))
        black, white = levels or (0, _own_white(image.mode, pixels.max()))
        pixels = (pixels.clip(black, white) - black) * 255 / (white - black)
        image = Image.fromarray(pixels.round().astype(np.uint8))
    if image.has_transparency_data:
        # Dropping alpha would turn black ink on a clear background into a black square.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _own_white(mode: str, brightest: float) -> int:
    """For a model that has no `grey_levels`. The 32-bit modes state no range, so it is inferred."""
    if mode.startswith("I;16") or brightest > WHITES[0]:
        return WHITES[-1]
    return 1 if mode == "F" and brightest <= 1 else WHITES[0]
