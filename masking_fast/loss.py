"""The drop-in loss."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from masking_fast import checks, value_checks
from masking_fast.backends import reference
from masking_fast.backends.jobs import Elbo
from masking_fast.estimator import Estimator
from masking_fast.mask import Mask
from masking_fast.transition import Transition


class MaskingLoss(Estimator):
    """Cross-entropy for noisy labels: the loss of the given labels under a transition that it learns.

    It has no parameters. Like BatchNorm it keeps its state in buffers, and in `train()` mode it improves
    them in each backward pass. Score clean validation data with plain cross-entropy.

    Args:
        mask: the flips that are held possible.
        transition: a start value, as a `Transition` or a `[C, C]` matrix whose rows are true classes.
        learn: if false, the transition stays as given, and no leak is added to it.
        support: a wider set of cells to store, so that data can overrule the mask.
        process_group, sync: where torch.distributed is set up, the ranks of this group learn together.
        structure_weight: the weight of the structure term in the value returned. It changes no gradient.
        weight, ignore_index, reduction, label_smoothing: as in `nn.CrossEntropyLoss`.
    """

    weight: Tensor | None

    def __init__(
        self,
        mask: Mask,
        *,
        transition: Transition | Any | None = None,
        learn: bool = True,
        support: Mask | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        sync: bool = True,
        structure_weight: float = 0.0,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(mask, support, transition, learn, process_group, sync)
        self.structure_weight, self.ignore_index = structure_weight, ignore_index
        self.reduction, self.label_smoothing = reduction, label_smoothing
        self._settings()
        self.alpha = min(0.05, 1 / (4 * mask.layout().widest_row))
        self.beta = self.alpha / 10
        if weight is not None:
            checks.class_weights(weight, mask.num_classes, checks.floats("weight", weight))

        self.register_buffer("weight", weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        device = checks.floats("logits", input).device
        layout, allowed = checks.support_of(self._mask, self._support, device)
        rows, weight = checks.logit_rows(input, layout.classes), self._buffers["weight"]
        target = checks.target_rows(target, input, device)
        if weight is not None:
            weight = checks.class_weights(weight.to(device), layout.classes, input)
        theta, leak, learner, state = self._arguments(rows, target, weight, layout.nnz)
        call = Elbo(
            rows,
            target,
            theta,
            leak.double() if input.dtype == torch.float64 else leak,
            weight,
            layout,
            allowed,
            self.alpha,
            self.beta,
            *self._settings(),
            1.0,
            learner,
        )
        return checks.like_rows(self._run(call, state), input)

    def posterior(self, logits: Tensor, target: Tensor) -> Tensor:
        """`P(true class | input, given label)`, in the shape of `logits`."""
        device = checks.floats("logits", logits).device
        layout = self.support.layout(device)
        rows, label = checks.logit_rows(logits, layout.classes), checks.target_rows(target, logits, device)
        if label.is_floating_point():
            raise ValueError(f"target must hold class numbers for a posterior, got {target.dtype}")
        label = value_checks.labels(label, layout.classes, self.ignore_index)
        theta, leak = self._read(device)
        return checks.like_logits(
            reference.posterior(rows, label, theta, leak, layout, self.ignore_index), logits
        )

    def _settings(self) -> tuple[float, int, float, int]:
        """Checked at each use, since they may be set at any time."""
        return (
            checks.structure_weight(self.structure_weight),
            checks.ignore_index(self.ignore_index),
            checks.fraction("label_smoothing", self.label_smoothing),
            checks.reduction(self.reduction),
        )
