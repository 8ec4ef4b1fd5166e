"""The classifier head and the drop-in loss as one module."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from masking_fast._base import chunks
from masking_fast._base.scalars import positive
from masking_fast.backends import reference
from masking_fast.loss import Criterion
from masking_fast.mask import Classes, Mask
from masking_fast.ops import checks, fusion


class TopK(NamedTuple):
    """`[..., k]` each, likeliest first."""

    probabilities: Tensor
    classes: Tensor


class LinearMaskingLoss(Criterion):
    """`nn.Linear(in_features, C)` and `MaskingLoss(mask)` in one module, which never holds all the logits.

    The head is `self.linear`: give its parameters to the optimiser. Other keywords are `MaskingLoss`'s.
    """

    def __init__(
        self,
        in_features: int,
        mask: Mask | Classes,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(mask, **options)
        width = positive("in_features", in_features)
        self.linear = nn.Linear(width, self._mask.num_classes, bias, device, dtype)
        self.to(self.linear.weight.device)

    def forward(self, input: Tensor, target: Tensor, checked: Tensor | None = None) -> Tensor:
        """`input` is `[..., in_features]`, and `target` class numbers `[...]` or soft targets `[..., C]`."""
        return self._fused(input, self.linear.weight, self.linear.bias, target, checked)

    def topk(self, features: Tensor, k: int = 1) -> TopK:
        """`(probabilities, classes)` of the `k` likeliest true classes, each `[..., k]`."""
        return self._likeliest(features, None, k)

    def posterior(self, features: Tensor, target: Tensor, k: int = 1) -> TopK:
        """Like `topk`, but it also takes the given label into account."""
        return self._likeliest(features, target, k)

    def to_linear(self) -> nn.Linear:
        """A copy of the head as a plain `nn.Linear`, for serving."""
        return copy.deepcopy(self.linear)

    @torch.no_grad()
    def _likeliest(self, features: Tensor, target: Tensor | None, k: int) -> TopK:
        classes = self._mask.num_classes
        operands = checks.head_operands(features, self.linear.weight, self.linear.bias, classes)
        k = checks.top_count(k, classes)
        if target is not None:
            logits = fusion.phantom(operands[0], classes)
            target = checks.target_rows(checks.head_target(target, features, classes), logits, logits.device)
            joint = self._joint(logits, target)
        like = reference.widen(operands[0].new_empty(1)).expand(len(operands[0]), k)
        found = TopK(like.new_empty(like.shape), like.new_empty(like.shape, dtype=torch.int64))
        for rows, logits in chunks.logits(*operands, products=fusion.products(operands[1])):
            scores = reference.widen(logits) if target is None else joint(logits, target[rows])
            values, found.classes[rows] = chunks.top_k(scores, k)
            total = scores.sub_(values[:, :1]).exp_().sum(1, keepdim=True)
            found.probabilities[rows] = (values - values[:, :1]).exp() / total
        return TopK(*(part.view(*features.shape[:-1], k) for part in found))
