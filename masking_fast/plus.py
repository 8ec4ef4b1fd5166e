"""MASKING with a teacher: the model learns each sample's posterior, as an average of itself sees it.

posterior ∝ teacher(other view) · P(label | class) · balance
target    = sureness · posterior + AGREEMENT · ramp · teacher(other view)
loss      = (1 − ramp) · MaskingLoss + ramp · cross-entropy(target)
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from masking_fast._base.scalars import fraction
from masking_fast.audit.advice import Advice
from masking_fast.audit.flips import Counts
from masking_fast.loss import MaskingLoss
from masking_fast.mask import Classes, Mask
from masking_fast.teacher import Teacher
from masking_fast.transition import Transition

START, RAMP = 0.25, 0.5  # As shares of the training: when the teacher begins, and how long it takes over for.
AGREEMENT, BALANCE = 0.7, 2
MEMORY, MEMORY_PER_CLASS = 5000, 100  # The samples over which the balance is struck.
MOST_FULL_CLASSES = 100  # Up to here every flip is stored, so that data can overrule a mask.
TINY = 1e-30


class MaskingPlus(nn.Module):
    """The loss of `masking-plus`. It holds an averaged copy of the model, and nothing for each sample.

    Args:
        model: what is trained. It takes one batch and gives `[B, C]` logits.
        mask: the flips that are held possible. With the classes' number or names instead, any flip is.
        transition, ignore_index, process_group, sync: as in `MaskingLoss`.
    """

    totals: Tensor

    def __init__(
        self,
        model: nn.Module,
        mask: Mask | Classes,
        *,
        transition: Transition | Any | None = None,
        ignore_index: int = -100,
        process_group: "dist.ProcessGroup | None" = None,
        sync: bool = True,
    ) -> None:
        super().__init__()
        mask = mask if isinstance(mask, Mask) else Mask.full(mask)
        count = mask.num_classes
        support = Mask.full(mask.classes or count) if count <= MOST_FULL_CLASSES else None
        self.criterion = MaskingLoss(
            mask,
            transition=transition,
            support=support,
            ignore_index=ignore_index,
            process_group=process_group,
            sync=sync,
        )
        self.teacher = Teacher(model)
        self.register_buffer("totals", torch.zeros(2, count))
        self._rehearsed = self._copied = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_rehearsed": False, "_copied": True})

    def forward(
        self, logits: Tensor, target: Tensor, other_view: Tensor | None = None, progress: float | None = None
    ) -> Tensor:
        """The mean loss of the given labels, as `MaskingLoss` gives it, with the gradient of the recipe.

        `other_view` is the same samples, augmented anew. `progress` is the share of training that is over.
        Only training needs them.
        """
        loss = self.criterion(logits, target)
        if logits.dim() != 2 or target.is_floating_point():
            raise ValueError("MaskingPlus takes [B, C] logits, and a class number for each row")
        if not (self.training and loss.requires_grad):
            return loss
        progress = fraction("progress", progress)
        ramp = min((progress - START) / RAMP, 1)
        if ramp <= 0:
            if not self._rehearsed:
                self._ask_teacher(logits, other_view, None)
            return loss
        possible = logits != -torch.inf
        taught = self._ask_teacher(logits, other_view, progress).where(possible, -torch.inf)
        live = (target != self.criterion.ignore_index)[:, None] & taught.amax(1, keepdim=True).isfinite()
        taught = taught.where(live, 0)
        posterior = self._balanced_posterior(taught, target, live)
        sureness = posterior.amax(1, keepdim=True) * live
        wanted = sureness * posterior / sureness.sum() + AGREEMENT * ramp * taught.softmax(1) / live.sum()
        taught_loss = -(wanted.where(live, 0) * logits.float().log_softmax(1).where(possible, 0)).sum()
        mixed = (1 - ramp) * loss + ramp * taught_loss
        return loss.detach() + (mixed - mixed.detach())

    def transition(self) -> Transition:
        """The transition as learned so far."""
        return self.criterion.transition()

    def learned_mask(self) -> Mask:
        """The flips that are common in that transition, for a person to review."""
        support = self.criterion.support
        true, given = support.indices()
        samples = true.bincount(self.criterion.odds.cpu().double())  # The odds are counts of sure samples.
        counts = Counts(true, given, self.transition().values.double(), samples)
        return Advice.of(counts, Mask.identity(support.classes or support.num_classes), by_a_model=True).mask

    def _ask_teacher(self, logits: Tensor, other_view: Tensor | None, progress: float | None) -> Tensor:
        """With no `progress`, only to see that it can answer."""
        if other_view is None:
            raise ValueError("other_view must be given in training: the same samples, augmented anew")
        if self._copied and not self.teacher.follows(logits):
            raise ValueError(
                "this MaskingPlus was copied or pickled apart from its model, so it follows another; "
                "make a new one for the model, and load its state_dict"
            )
        if self.totals.device != logits.device:
            self.to(logits.device)
        taught = self.teacher.rehearse(other_view) if progress is None else self.teacher(other_view, progress)
        if taught.shape != logits.shape:
            raise ValueError(f"other_view gives logits of {list(taught.shape)}, not {list(logits.shape)}")
        self._rehearsed, self._copied = True, False
        return taught

    def _balanced_posterior(self, taught: Tensor, target: Tensor, live: Tensor) -> Tensor:
        """A model that teaches itself starves its weak classes. So a class is raised if the posteriors of
        recent samples gave it less than their labels alone did, and lowered if more."""
        by_label = self.criterion.posterior(torch.zeros_like(taught), target).clamp(min=TINY)
        joint = taught + by_label.log()
        seen = (torch.stack([by_label, joint.softmax(1)]) * live).sum(1)
        self.criterion._sum_over_ranks(seen)
        memory = max(MEMORY, MEMORY_PER_CLASS * taught.shape[1])
        self.totals.mul_((seen[0].sum() / -memory).exp()).add_(seen)
        due, got = self.totals.log1p()
        return (joint + BALANCE * (due - got)).softmax(1)
