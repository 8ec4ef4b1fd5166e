"""Any image, decoded to upright 8-bit RGB."""

from collections.abc import Sequence
from statistics import median_low

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from masking_fast.data.dataset import ImageSource
from masking_fast.data.errors import InputError


def open_image(source: ImageSource, at_least: int | None = None) -> Image.Image:
    """Decode `source`. A large JPEG may come reduced to `at_least` pixels a side, which is much faster."""
    if isinstance(source, np.ndarray):
        return _to_rgb(Image.fromarray(source))
    try:
        with Image.open(source) as image:
            if at_least:
                image.draft(None, (at_least, at_least))
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read the image {source}: it is broken, or in an unknown format") from error
    except Exception as error:  # Pillow's decoders raise many types on a damaged file.
        raise InputError(f"cannot read the image {source}: {error}") from error


def typical_side(images: Sequence[ImageSource], sample: int = 32) -> int:
    """The median shorter side of about `sample` evenly spaced images."""
    return median_low(min(open_image(image).size) for image in images[:: max(1, len(images) // sample)])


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
