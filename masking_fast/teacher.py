"""A copy of a model whose weights are an average of that model's recent ones."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

FADE = 20  # The average reaches back over about this fraction (one in twenty) of the training so far.


class Teacher(nn.Module):
    """It takes no gradient and no dropout.

    Its BatchNorm layers use the batch's statistics when the model's do. So it reads nothing that differs
    between ranks, and needs no collective.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(_unwrapped(model)).requires_grad_(False)
        self.progress = 0.0

    @torch.no_grad()
    def forward(self, model: nn.Module, inputs: Tensor, progress: float) -> Tensor:
        """Catches up with `model`, for which the share `progress` of training is over, and gives logits."""
        model = _unwrapped(model)
        if progress > self.progress:
            rate = 1 - (self.progress / progress) ** FADE
            torch._foreach_lerp_(list(self.model.parameters()), list(model.parameters()), rate)
            self.progress = progress
        for own, theirs in zip(self.model.modules(), model.modules(), strict=True):
            if own.training != (mode := theirs.training and isinstance(own, _BatchNorm)):
                own.training = mode
        return self.model(inputs).float()

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.progress, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.progress = state.item()


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile and DistributedDataParallel."""
    while True:
        inner = (
            model.module if isinstance(model, DistributedDataParallel) else getattr(model, "_orig_mod", None)
        )
        if inner is None:
            return model
        model = inner
