"""Muon (Jordan et al., 2024) for convolutions before BatchNorm. `torch.optim.Muon` takes only matrices."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn, optim

# Three rounds of x ← a·x + b·(x xᵀ) x + c·(x xᵀ)² x take all but the smallest singular values to about 1.
ROUNDS, A, B, C = 3, 3.4445, -4.7750, 2.0315


class Muon(optim.Optimizer):
    """Nesterov momentum, orthogonalised in `dtype`.

    BatchNorm cancels the filters' length, so they are held at a mean square length of 1. `lr` is then about
    the angle that they turn by in a step, and they need no weight decay.
    """

    def __init__(
        self, filters: Iterable[nn.Parameter], lr: float, momentum: float, dtype: torch.dtype
    ) -> None:
        super().__init__(filters, {"lr": lr, "momentum": momentum})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                buffer, momentum = state["momentum_buffer"], group["momentum"]
                torch.add(weight.grad, buffer, alpha=momentum, out=buffer)
                ahead = weight.grad.add(buffer, alpha=momentum).movedim(1, -1)  # Channels-last needs no copy.
                update = orthogonalised(ahead.flatten(1), self.dtype).view(ahead.shape).movedim(-1, 1)
                weight.div_(weight.norm() / len(weight) ** 0.5).sub_(update, alpha=group["lr"])


def orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """By Newton–Schulz iteration: the same singular vectors, with singular values near 1."""
    x = (matrix / matrix.norm().clamp(min=1e-30)).to(dtype)
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)
    return x
