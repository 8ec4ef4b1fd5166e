"""Square crops of one image, of any size."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from masking_fast.data.images import ImageSource, decode

SMALLEST_AREA = 0.5  # As a share of the image's.
WIDEST_ASPECT = 4 / 3


def central_square(source: ImageSource, side: int) -> np.ndarray:
    """The largest central square, resized."""
    pixels = decode(source, side)
    shorter = min(pixels.shape[:2])
    return _resized(pixels, (shorter, shorter), (0.5, 0.5), side)


def random_part(source: ImageSource, side: int, draws: Sequence[float]) -> np.ndarray:
    """A part of the image, resized. Four numbers in [0, 1) choose its area, aspect, top and left."""
    share = SMALLEST_AREA + (1 - SMALLEST_AREA) * draws[0]
    aspect = WIDEST_ASPECT ** (2 * draws[1] - 1)
    pixels = decode(source, math.ceil(side / math.sqrt(share)), rough=True)
    height, width = pixels.shape[:2]
    # A part that would not fit shrinks, and keeps its aspect.
    part_height = min(math.sqrt(share * height * width / aspect), height, width / aspect)
    size = max(1, round(part_height)), max(1, round(part_height * aspect))
    return _resized(pixels, size, draws[2:], side)


def _resized(pixels: np.ndarray, size: tuple[int, int], place: Sequence[float], side: int) -> np.ndarray:
    top, left = (
        round(at * (whole - part)) for at, whole, part in zip(place, pixels.shape, size, strict=False)
    )
    part = pixels[top : top + size[0], left : left + size[1]]
    if size == (side, side):
        return part
    # On channels-last bytes, torch's vectorised resize is several times faster than Pillow's.
    image = torch.from_numpy(np.ascontiguousarray(part))[None].permute(0, 3, 1, 2)
    return F.interpolate(image, (side, side), mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()
