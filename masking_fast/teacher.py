"""A copy of a model whose weights are an average of that model's recent ones."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

FADE = 20  # The average reaches back over about a twentieth of the training so far.


class Teacher(nn.Module):
    """It takes no gradient and no dropout.

    Its BatchNorm layers use the batch's statistics when the model's do. So it reads nothing that differs
    between ranks. Every other buffer is the model's own.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise ValueError(f"model must be an nn.Module, got {type(model).__name__}")
        model = _unwrapped(model)
        if any(weight.element_size() < 4 for weight in _weights(model).values()):
            raise ValueError("16-bit weights cannot hold an average: keep them in float32, and use autocast")
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.followed = [model]  # The list hides it from torch.
        self.progress = 0.0

    @torch.no_grad()
    def forward(self, inputs: Tensor, progress: float) -> Tensor:
        """Catches up with the model, for which the share `progress` of training is over, and gives logits."""
        [model] = self.followed
        if self.progress == 0:  # By now the model may hold more than its copy, such as this very module.
            self.model.load_state_dict(model.state_dict(), strict=False)
        elif progress > self.progress:
            weights, named = _weights(self.model), _weights(model)
            share = 1 - (self.progress / progress) ** FADE
            torch._foreach_lerp_(list(weights.values()), [named[name] for name in weights], share)
        self.progress, layers = progress, dict(model.named_modules())
        for name, own in self.model.named_modules():
            if own.training != (mode := layers[name].training and isinstance(own, _BatchNorm)):
                own.training = mode
            for key, buffer in () if mode else own.named_buffers(recurse=False):
                buffer.copy_(layers[name].get_buffer(key))
        return self._logits(inputs)

    @torch.no_grad()
    def rehearse(self, inputs: Tensor) -> Tensor:
        """Logits from the copy as it stands, to find at once what would fail later."""
        self.model.eval()
        return self._logits(inputs)

    def follows(self, logits: Tensor) -> bool:
        """Whether they were computed from any weight of the followed model."""
        weights, seen = set(self.followed[0].parameters()), {None}
        pending: list[Any] = [logits.grad_fn]
        while pending:
            if (node := pending.pop()) not in seen:
                if getattr(node, "variable", None) in weights:
                    return True
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return False

    def _logits(self, inputs: Tensor) -> Tensor:
        if not isinstance(logits := self.model(inputs), Tensor):
            raise ValueError(
                f"model must give logits, not a {type(logits).__name__}; wrap it in one that does"
            )
        return logits.float()

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.progress, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.progress = state.item()


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.is_floating_point()}


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile and DistributedDataParallel."""
    inner = model.module if isinstance(model, DistributedDataParallel) else getattr(model, "_orig_mod", None)
    return model if inner is None else _unwrapped(inner)
