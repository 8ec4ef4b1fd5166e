"""A strong augmentation of a batch, on its device and with no host sync."""

import torch
import torch.nn.functional as F
from torch import Tensor

# The most of each at full strength. Lengths are shares of half the side, and factors are logarithms.
TURN, SHEAR, ZOOM, STRETCH, SHIFT = 0.45, 0.2, 0.25, 0.1, 0.2
BRIGHTNESS, CONTRAST, SATURATION = 0.5, 0.6, 1.0
HOLE = 0.5


def distort(pixels: Tensor, strength: float | Tensor) -> Tensor:
    """Warps and recolours each image of `[B, side, side, 3]` at random, and cuts a hole in it.

    The result is float32, from 0 to 255. `strength` is from 0, which gives the input, to 1.
    """
    draws = torch.rand(11, len(pixels), 1, 1, device=pixels.device) * 2 - 1
    turn, shear, zoom, stretch, right, down, brightness, contrast, saturation = draws[:9] * strength
    hole_x, hole_y = draws[9:]
    side = pixels.shape[1]
    x = torch.linspace(1 / side - 1, 1 - 1 / side, side, device=pixels.device)
    y = x[:, None]

    cos, sin = (TURN * turn).cos(), (TURN * turn).sin()
    width, height = (ZOOM * zoom + STRETCH * stretch).exp(), (ZOOM * zoom - STRETCH * stretch).exp()
    from_x = width * cos * x + (width * (SHEAR * shear - sin) * y + SHIFT * right)
    from_y = height * sin * x + (height * cos * y + SHIFT * down)
    grid = torch.stack([from_x, from_y], -1)
    images = F.grid_sample(pixels.permute(0, 3, 1, 2).float(), grid, "bilinear", "reflection", False)

    grey = images.mean(1, keepdim=True)
    mean = grey.mean((2, 3), keepdim=True)
    images = grey.lerp(images, 1 + SATURATION * saturation[:, None])
    images = (
        mean.lerp(images, (CONTRAST * contrast[:, None]).exp()) * (BRIGHTNESS * brightness[:, None]).exp()
    )
    hole = torch.maximum((x - hole_x).abs(), (y - hole_y).abs()) < HOLE * strength
    return torch.where(hole[:, None], mean, images).clamp_(0, 255).permute(0, 2, 3, 1)
