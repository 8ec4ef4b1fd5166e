"""The drop-in loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from masking_fast.backends import value_checks
from masking_fast.backends.jobs import Elbo
from masking_fast.backends.rule import State
from masking_fast.mask import Mask
from masking_fast.ops import checks, fusion, planes
from masking_fast.ops.estimator import Estimator
from masking_fast.ops.posterior import Joint
from masking_fast.sparse.layout import lasting
from masking_fast.transition import Transition


def tempering(mask: Mask) -> tuple[float, float]:
    """The paper's α and β, lowered where the mask's rows are too wide for all their cells to exceed α."""
    alpha = min(0.05, 1 / (4 * mask.layout().widest_row))
    return alpha, alpha / 10


class Criterion(Estimator):
    """What the losses that learn share: the arguments of `MaskingLoss`, and the way from them to a job."""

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
        self.alpha, self.beta = tempering(mask)
        if weight is not None:
            checks.class_weights(weight, mask.num_classes, checks.floats("weight", weight))

        self.register_buffer("weight", weight)

    def _job(self, input: Tensor, target: Tensor, trained: bool | None = None) -> tuple[Elbo, State | None]:
        device = checks.floats("logits", input).device
        layout, allowed = checks.support_of(self._mask, self._support, device)
        rows, weight = checks.logit_rows(planes.classes_last(input), layout.classes), self._buffers["weight"]
        target = checks.target_rows(planes.classes_last(target), input, device)
        if weight is not None:
            if weight.device != device and not (weight.requires_grad or torch.compiler.is_compiling()):
                with lasting():
                    weight = self._buffers["weight"] = weight.to(device)
            weight = checks.class_weights(weight.to(device), layout.classes, input)
        theta, leak, learner, state = self._arguments(rows, target, weight, layout.nnz, trained)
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
        return call, state

    def _fused(
        self, features: Tensor, head_weight: Tensor, head_bias: Tensor | None, target: Tensor
    ) -> Tensor:
        classes = self._mask.num_classes
        operands = checks.head_operands(features, head_weight, head_bias, classes)
        trained = any(x is not None and x.requires_grad for x in operands)
        call, _ = self._job(
            fusion.phantom(operands[0], classes), checks.head_target(target, features, classes), trained
        )
        return fusion.run(operands, call, features.shape[:-1])

    def _joint(self, target: Tensor) -> Callable[[Tensor, slice], Tensor]:
        """From the logits of some of the target's rows, scores whose softmax is the posterior."""
        if target.is_floating_point():
            raise ValueError(f"target must hold class numbers for a posterior, got {target.dtype}")
        layout, odds, leak = self._support.layout(target.device), self.odds, self.leak
        label = value_checks.labels(target, layout.classes, self.ignore_index)
        joint = Joint(odds.to(target.device), leak.to(target.device), layout, self.ignore_index)
        return lambda logits, rows: joint(logits, label[rows])

    def _settings(self) -> tuple[float, int, float, int]:
        """Checked at each use, since they may be set at any time."""
        read = checks.targets_read(self.ignore_index, self.label_smoothing, self.reduction)
        return checks.structure_weight(self.structure_weight), *read


class MaskingLoss(Criterion):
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

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return checks.like_rows(self._run(*self._job(input, target)), input)

    def fused(
        self, features: Tensor, head_weight: Tensor, head_bias: Tensor | None, target: Tensor
    ) -> Tensor:
        """The loss of `F.linear(features, head_weight, head_bias)`, for a head that lives in your model."""
        return self._fused(features, head_weight, head_bias, target)

    def posterior(self, logits: Tensor, target: Tensor) -> Tensor:
        """`P(true class | input, given label)`, in the shape of `logits`."""
        rows = checks.logit_rows(checks.floats("logits", logits), self._mask.num_classes)
        joint = self._joint(checks.target_rows(target, logits, logits.device))
        return checks.like_logits(joint(rows, slice(None)).softmax(1), logits)
