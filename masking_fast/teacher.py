"""A copy of a model whose weights are an average of that model's recent ones."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

FADE = 20  # The average reaches back over about a twentieth of the training so far.


class Teacher(nn.Module):
    """It takes no gradient and no dropout.

    Its BatchNorm layers use the batch's statistics when the model's do. So it reads nothing that differs
    between ranks, and needs no collective.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise ValueError(f"model must be an nn.Module, got {type(model).__name__}")
        model = _unwrapped(model)
        if any(weight.element_size() < 4 for weight in _weights(model)):
            raise ValueError("16-bit weights cannot hold an average: keep them in float32, and use autocast")
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.followed = [model]  # The list hides it from torch.
        self.progress = 0.0

    @torch.no_grad()
    def forward(self, inputs: Tensor, progress: float) -> Tensor:
        """Catches up with the model, for which the share `progress` of training is over, and gives logits."""
        [model] = self.followed
        if self.progress == 0:
            self.model.load_state_dict(model.state_dict())
        elif progress > self.progress:
            torch._foreach_lerp_(
                _weights(self.model), _weights(model), 1 - (self.progress / progress) ** FADE
            )
        self.progress = progress
        for own, theirs in zip(self.model.modules(), model.modules(), strict=True):
            if own.training != (mode := theirs.training and isinstance(own, _BatchNorm)):
                own.training = mode
        return self.model(inputs).float()

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.progress, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.progress = state.item()


def _weights(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.is_floating_point()]


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile and DistributedDataParallel."""
    inner = model.module if isinstance(model, DistributedDataParallel) else getattr(model, "_orig_mod", None)
    return model if inner is None else _unwrapped(inner)
