"""The built-in classifiers for small images. Each takes the number of classes, and images of any size."""

from collections.abc import Callable

from torch import Tensor, nn

TINY_CNN, SMALL_CNN, PAPER_CNN = "tiny-cnn", "small-cnn", "paper-cnn"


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


class _Map(nn.AdaptiveAvgPool2d):
    """Pools to one size, at no cost where the input has it already."""

    def forward(self, input: Tensor) -> Tensor:
        return input if input.shape[-1] == self.output_size else super().forward(input)


def _block(inputs: int, outputs: int, pool: bool = False, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    TINY_CNN: tiny_cnn,
    SMALL_CNN: small_cnn,
    PAPER_CNN: paper_cnn,
}
