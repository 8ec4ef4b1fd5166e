"""The classifiers: a built-in network, or any timm model. timm is imported only when one is named."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from masking_fast._base.errors import InputError, require_known
from masking_fast.train.networks import NETWORKS

LINEAR = "linear"  # A head alone, for saved features. Its `image_size` is their width.
PRETRAINED_BN_EPS = {"fbnetc_100": 1e-3}  # timm builds it with this epsilon only when it loads its weights.


@dataclass(frozen=True)
class InputConfig:
    """The input that an architecture was designed for. With `fixed_size` it is built for one size."""

    side: int
    fixed_size: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]


@cache
def input_config(model: str) -> InputConfig:
    if model == LINEAR:
        return InputConfig(side=0, fixed_size=False, mean=(), std=())
    if model in NETWORKS:
        return InputConfig(side=64, fixed_size=False, mean=(0.5,) * 3, std=(0.25,) * 3)
    import timm

    if ":" not in model:  # Else it is a place, such as hf-hub:timm/resnet18.a1_in1k.
        require_known("model", model.partition(".")[0], [*NETWORKS, *timm.list_models()])
    with _explained(f"cannot find the model {model!r}"):
        if ":" in model:
            config: Any = timm.create_model(model).pretrained_cfg
        else:
            config = (timm.get_pretrained_cfg(model) or timm.models.PretrainedCfg()).to_dict()
    return InputConfig(
        config["input_size"][-1], config["fixed_input_size"], tuple(config["mean"]), tuple(config["std"])
    )


@dataclass(frozen=True)
class ModelCard:
    """All that is needed to rebuild a classifier and to feed it."""

    model: str
    classes: list[str]
    image_size: int
    mean: list[float]
    std: list[float]
    bn_eps: float | None = None  # BatchNorm's epsilon, if it is not the architecture's usual one.
    grey_levels: list[float] | None = None  # Black and white in 16-bit and float images.

    def build(self, pretrained: bool = False) -> nn.Module:
        """A new classifier, which has been seen to accept images of this size."""
        if self.model == LINEAR:  # From zeros, it does not matter how large the features are.
            head = nn.Linear(self.image_size, len(self.classes))
            nn.init.zeros_(head.weight)
            return head
        if self.model in NETWORKS:
            if pretrained:
                raise InputError(
                    f"{self.model} has no pretrained weights: name a timm model, such as resnet18"
                )
            return NETWORKS[self.model](len(self.classes))
        import timm

        config = input_config(self.model)
        options: dict[str, Any] = {"img_size": self.image_size} if config.fixed_size else {}
        if self.bn_eps is not None:
            options["bn_eps"] = self.bn_eps
        action = "load pretrained" if pretrained else "build"
        with _explained(f"cannot {action} {self.model} for --image-size {self.image_size}"):
            model = timm.create_model(
                self.model, pretrained=pretrained, num_classes=len(self.classes), **options
            )
        refusal = f"{self.model}, made for {config.side} pixels, cannot take --image-size {self.image_size}"
        with _explained(refusal), torch.no_grad():
            model.eval()(self.example())
        return model.train()

    def example(self) -> Tensor:
        """A batch of one input."""
        side = self.image_size
        return torch.zeros((1, side) if self.model == LINEAR else (1, 3, side, side))

    def normalise(self, pixels: Tensor) -> Tensor:
        """The model's input, `[B, 3, H, W]` and channels-last in memory, from uint8 `[B, H, W, 3]`."""
        if self.model == LINEAR:
            return pixels
        return normalise(pixels, self.moments().to(pixels.device))

    def moments(self) -> Tensor:
        """`[2, 3]`: each channel's mean and standard deviation, in pixel values."""
        return 255 * torch.tensor([self.mean, self.std])


def normalise(pixels: Tensor, moments: Tensor) -> Tensor:
    # Repeated along a row of pixels, the constants make an inner loop long enough to vectorise.
    mean, std = moments.repeat(1, pixels.shape[2])
    return pixels.flatten(2).float().sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    """timm and the model hub refuse a name, a size or a download with many types of error."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{problem}: {error}") from error
