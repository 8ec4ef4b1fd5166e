"""The built-in classifiers for small images. Each takes the number of classes, and images of any size."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FAST_CNN, WIDE_CNN = "fast-cnn", "wide-cnn"
TINY_CNN, SMALL_CNN, PAPER_CNN = "tiny-cnn", "small-cnn", "paper-cnn"
WHITENED = FAST_CNN, WIDE_CNN


def fast_cnn(classes: int) -> nn.Module:
    """As much accuracy as a CPU can have for 20 million multiplications an image."""
    return _whitened(
        classes, 2, [(32, False), (64, True), (64, False), (128, True), (128, False), (192, False)]
    )


def wide_cnn(classes: int) -> nn.Module:
    """The same design with six times the arithmetic, for a GPU."""
    return _whitened(
        classes, 1, [(64, True), (64, False), (256, True), (256, False), (256, True), (256, False)]
    )


def _whitened(classes: int, stride: int, layers: list[tuple[int, bool]]) -> nn.Module:
    """After "94% on CIFAR-10 in 3.29 Seconds on a Single GPU" (Jordan, 2024).

    Each of `layers` is a convolution's width, and whether pooling follows it.

    The rates in recipe.py are scaled from that paper's, and have not been tuned. Unlike there, training uses
    no label smoothing, which would read as label noise, and testing uses no augmentation.
    """
    blocks, inputs = [], Whitening.WIDTH
    for width, pool in layers:
        convolution, norm = (
            nn.Conv2d(inputs, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width, momentum=0.4),
        )
        nn.init.dirac_(convolution.weight[:inputs])  # It starts by passing its input on.
        norm.weight.requires_grad_(False)
        blocks.append(nn.Sequential(convolution, _Halve() if pool else nn.Identity(), norm, nn.SiLU()))
        inputs = width
    head = nn.Linear(inputs, classes, bias=False)
    nn.init.normal_(head.weight, std=1 / (_Peak.SCALE * inputs))
    return nn.Sequential(Whitening(stride), nn.SiLU(), *blocks, _Peak(), head)


class Whitening(nn.Module):
    """Each 2×2 patch as twelve uncorrelated components of equal variance, and their negatives.

    A patch's principal components are close to its cosine transform over colour, height and width. So only
    their variances depend on the data, and BatchNorm finds those.
    """

    WIDTH = 24
    NOISE = 5e-4  # A component with less variance than this is not scaled up in full.
    filters: Tensor

    def __init__(self, stride: int) -> None:
        super().__init__()
        basis = torch.einsum("ac,bh,dw->abdchw", _cosines(3), _cosines(2), _cosines(2)).flatten(0, 2)
        self.register_buffer("filters", torch.cat([basis, -basis]))
        self.norm = nn.BatchNorm2d(self.WIDTH, self.NOISE, momentum=0.4, affine=False)
        self.stride = stride

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-1] == 1:
            input = input.expand(-1, -1, 2, 2)
        return self.norm(F.conv2d(input, self.filters, stride=self.stride))


def _cosines(size: int) -> Tensor:
    """The orthonormal basis of the discrete cosine transform, in rows."""
    steps = torch.arange(size)
    return F.normalize(torch.cos(torch.pi * steps[:, None] * (steps + 0.5) / size))


class _Halve(nn.Module):
    """Max pooling, unless one pixel is left."""

    def forward(self, input: Tensor) -> Tensor:
        return input if input.shape[-1] == 1 else F.max_pool2d(input, 2)


class _Peak(nn.Module):
    """Each channel's largest value, scaled down so that the usual learning rates suit the head."""

    SCALE = 1 / 8

    def forward(self, input: Tensor) -> Tensor:
        return F.max_pool2d(input, input.shape[2:]).flatten(1) * self.SCALE


def small_cnn(classes: int) -> nn.Module:
    """Four convolutions and a linear head. Pooling first makes BatchNorm cheap."""
    blocks = _block(3, 32, pool=True), _block(32, 64, pool=True), _block(64, 128, pool=True), _block(128, 256)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, classes))


def tiny_cnn(classes: int) -> nn.Module:
    """Three strided convolutions. Its head reads a 4×4 map, which learns in fewer steps than a pooled one."""
    blocks = _block(3, 16, stride=2), _block(16, 32, stride=2), _block(32, 64, stride=2)
    return nn.Sequential(*blocks, _Map(4), nn.Flatten(), nn.Linear(64 * 4 * 4, classes))


def paper_cnn(classes: int) -> nn.Module:
    """The layers of the paper's classifier, which is that of TensorFlow's CIFAR-10 tutorial."""
    pool, norm = nn.MaxPool2d(3, 2, padding=1), nn.LocalResponseNorm(9, alpha=1e-3)
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 5, padding=2), nn.ReLU(), pool, norm),
        *(nn.Conv2d(64, 64, 5, padding=2), nn.ReLU(), norm, pool),
        *(_Map(6), nn.Flatten()),
        *(nn.Linear(64 * 6 * 6, 384), nn.ReLU(), nn.Linear(384, 192), nn.ReLU(), nn.Linear(192, classes)),
    )


class _Map(nn.Module):
    """`nn.AdaptiveAvgPool2d` for square maps, as two products. MPS lacks that op for uneven windows."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, input: Tensor) -> Tensor:
        if (size := input.shape[-1]) == self.side:
            return input
        # In units of 1 / (size · side): a window takes each pixel that it overlaps.
        pixel = torch.arange(size, device=input.device) * self.side
        window = torch.arange(self.side, device=input.device)[:, None] * size
        inside = (pixel + self.side > window) & (pixel < window + size)
        means = (inside / inside.sum(1, keepdim=True)).to(input.dtype)
        return means @ input @ means.T


def _block(inputs: int, outputs: int, pool: bool = False, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    FAST_CNN: fast_cnn,
    WIDE_CNN: wide_cnn,
    TINY_CNN: tiny_cnn,
    SMALL_CNN: small_cnn,
    PAPER_CNN: paper_cnn,
}
