"""MASKING with a teacher: the model learns each sample's posterior, as an average of itself sees it.

posterior ∝ teacher(other view) · P(label | class)
sharp     ∝ teacher(other view) ^ SHARPNESS / class share ^ RARITY
target    ∝ sureness · posterior + AGREEMENT · ramp · sharp, mixed with a share of the given label
loss      = (1 − ramp) · MaskingLoss + ramp · cross-entropy(target)

Where few labels are doubted, the teacher's own mistakes are most of that doubt. So there nothing is
sharpened, and the given label has a larger share.

The reasons for the parts:

- The teacher sees another view, since a model that judges its own view confirms its own mistakes.
- The posterior favours the flips that really happen. It is not sharpened: a weak teacher would grow ever
  surer of its own mistakes, until no label could correct it.
- Sureness is the posterior's largest value. Where teacher and label disagree, neither is trusted much.
- The sharp term slows memorising, as a doubted sample is learned like an unlabelled one. Sharpening favours
  common classes, and dividing by a power of each class's recent share keeps it from starving the rare ones.
- The given label's share keeps a class that the teacher has all but lost.

A step makes one small collective beyond MaskingLoss's, and the teacher's own if it has SyncBatchNorm.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from masking_fast._base.modules import keeping_values
from masking_fast._base.scalars import fraction
from masking_fast.functional import masking_loss
from masking_fast.loss import MaskingLoss
from masking_fast.mask import Classes, Mask
from masking_fast.ops import checks
from masking_fast.teacher import Teacher
from masking_fast.transition import Transition

START, RAMP = 0.25, 0.5  # As shares of the training: when the teacher begins, and how long it takes over for.
SHARPNESS, RARITY, AGREEMENT = 2, 0.35, 0.5
FEW_DOUBTED, MANY_DOUBTED = 0.12, 0.22
LABEL_SHARE, LEAST_LABEL_SHARE = 0.15, 0.05  # of the target, with few labels doubted and with many
MEMORY, MEMORY_PER_CLASS = 5000, 100  # The number of recent samples over which class shares are counted.
LEAST_KEPT = 0.9  # Of those counts in a step, so that a batch of many pixels does not replace them.
TINY = 1e-30


class MaskingPlus(nn.Module):
    """`MaskingLoss` with a teacher, which keeps a long run from memorising its wrong labels.

    The teacher is a moving average of the model's weights. `state_dict()` includes it. A copy or a pickle of
    this module works only if it is made together with the model.

    Args:
        model: the model in training. It returns logits, or an output with the field `logits`. It may be
            compiled, in DDP or 16-bit. It is deep-copied, so run any lazy layers first, and call
            `fully_shard` afterwards.
        mask, transition, weight, ignore_index, reduction, label_smoothing, process_group, sync: as in
            `MaskingLoss`.
    """

    totals: Tensor  # [C]: each class's recent posteriors, summed

    def __init__(
        self,
        model: nn.Module,
        mask: Mask | Classes,
        *,
        transition: Transition | Any | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        process_group: "dist.ProcessGroup | None" = None,
        sync: bool = True,
    ) -> None:
        super().__init__()
        self.criterion = MaskingLoss(
            mask,
            transition=transition,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            process_group=process_group,
            sync=sync,
        )
        self.teacher = Teacher(model)
        self.register_buffer("totals", torch.zeros(self.criterion.mask.num_classes, dtype=torch.float32))
        self._rehearsed = self._copied = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_rehearsed": False, "_copied": True})
        self.totals = _migrated(self.totals)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(saved := state_dict.get(f"{prefix}totals"), Tensor):
            state_dict[f"{prefix}totals"] = _migrated(saved)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MaskingPlus":
        return super()._apply(keeping_values(fn), recurse)

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        other_view: Any = None,
        progress: float | Tensor | None = None,
        checked: Tensor | None = None,
    ) -> Tensor:
        """Returns the value of `MaskingLoss`, with the gradient of the teacher's targets.

        In `eval()` mode it is plain `MaskingLoss`, and needs only the first two arguments.

        Args:
            logits, target, checked: as in `MaskingLoss`.
            other_view: the same samples for the teacher, under a mild augmentation or none. Give the model's
                one argument, or a mapping of its keyword arguments, such as a tokenizer's batch. Logits of
                `[B, T, C]` are flattened or transposed to match yours. For anything else, give a function
                from the teacher to its logits. Tokens and pixels must line up in the two views.
            progress: the share of training that is over, from 0 to 1. For a CUDA graph, pass a 0-d tensor on
                the GPU.
        """
        if checked is not None:
            unchecked = partial(MaskingPlus.forward, self, logits, other_view=other_view, progress=progress)
            criterion = self.criterion
            return criterion._with_checked(target, checked, unchecked, *criterion._for_checked(logits))
        loss = self.criterion(logits, target)
        if not (self.training and loss.requires_grad):
            return loss
        if not isinstance(progress, Tensor) or progress.is_cpu or progress.dim():
            share = fraction("progress", progress)
            progress = progress if isinstance(progress, Tensor) else share
        if not self._rehearsed:
            self._rehearse(logits, other_view)
        if isinstance(progress, Tensor):
            ramp: Any = ((progress - START) / RAMP).clamp(0, 1)
        elif (ramp := min((progress - START) / RAMP, 1)) <= 0:
            return loss
        if self.totals.device != logits.device:
            self.to(logits.device)
        taught = _laid_out_as(logits, self.teacher(other_view, progress * (ramp > 0)))
        rows, taught = (checks.logit_rows(x, len(self.totals)) for x in (logits, taught))
        taught_loss = self._taught_loss(rows, checks.target_rows(target, logits, logits.device), taught, ramp)
        mixed = (1 - ramp) * loss + ramp * checks.like_rows(taught_loss, logits)
        return loss.detach() + (mixed - mixed.detach())

    def transition(self) -> Transition:
        """The transition as learned so far."""
        return self.criterion.transition()

    def learned_mask(self) -> Mask:
        """The flips that the data has shown to be common, as a `Mask` for a person to review."""
        return self.criterion.learned_mask()

    def _rehearse(self, logits: Tensor, other_view: Any) -> None:
        """Raises at the first step what would otherwise be raised when the teacher begins."""
        if self._copied and not self.teacher.follows(logits):
            raise ValueError(
                "this MaskingPlus was copied or pickled apart from its model, so it follows another; "
                "make a new one for the model, and load its state_dict"
            )
        if self.teacher.is_meta() or self.totals.is_meta:
            self.to_empty(device=logits.device)
        self.to(logits.device)
        if not self.teacher.progress:  # Nothing is counted yet, and a loader may have left any values.
            self.totals.zero_()
        _laid_out_as(logits, self.teacher.rehearse(other_view))
        self._rehearsed, self._copied = True, False

    def _taught_loss(self, logits: Tensor, target: Tensor, taught: Tensor, ramp: Any) -> Tensor:
        """Cross-entropy against the teacher's targets, weighted, smoothed and reduced as the criterion is."""
        criterion, soft, possible = self.criterion, target.is_floating_point(), logits != -torch.inf
        weight = None if criterion.weight is None else criterion.weight.to(taught)
        if weight is not None:  # Class weights tilt what a model predicts. Left in, the tilt would compound.
            taught = taught - weight.where(weight > 0, 1).log()
        taught = taught.where(possible, -torch.inf)
        labelled = target.sum(1) > 0 if soft else target != criterion.ignore_index
        live = (labelled & taught.amax(1).isfinite())[:, None]
        wanted = self._targets(taught.where(live, 0), target.detach(), live, ramp)
        if smoothing := criterion.label_smoothing:
            wanted = wanted.lerp(wanted.mean(1, keepdim=True), smoothing)
        count = len(target) if soft else live.sum()
        if weight is not None:
            wanted = wanted * weight
            count = count if soft else (weight[target.where(labelled, 0)] * live[:, 0]).sum()
        log_p = logits.float().where(live, 0).log_softmax(1).where(possible, 0)
        losses = -(wanted * log_p).sum(1)
        if criterion.reduction == "none":
            return losses
        return losses.sum() if criterion.reduction == "sum" else losses.sum() / (count + TINY)

    def _targets(self, taught: Tensor, target: Tensor, live: Tensor, ramp: Any) -> Tensor:
        """`[rows, C]`, and zero in the rows that are not live."""
        sharp = (SHARPNESS * taught - RARITY * self.totals.log1p()).softmax(1)
        posterior = self._posterior(taught, target)
        seen = (posterior * live).sum(0) * (ramp > 0)
        self.criterion._sum_over_ranks(seen)
        memory = max(MEMORY, MEMORY_PER_CLASS * taught.shape[1])
        self.totals.mul_((seen.sum() / -memory).exp().clamp(min=LEAST_KEPT)).add_(seen)
        sureness = posterior.amax(1, keepdim=True) * live
        sureness = sureness * live.sum() / (sureness.sum() + TINY)

        classes = torch.arange(taught.shape[1], device=taught.device)
        given = live * (target if target.is_floating_point() else target[:, None] == classes).float()
        doubted = (given - posterior).clamp(min=0).sum() / (live.sum() + TINY)
        noisy = ((doubted - FEW_DOUBTED) / (MANY_DOUBTED - FEW_DOUBTED)).clamp(0, 1)
        agreed = live * taught.softmax(1).lerp(sharp, noisy)
        wanted = (sureness * posterior + AGREEMENT * ramp * agreed) / (1 + AGREEMENT * ramp)
        return wanted.lerp(given, LABEL_SHARE + (LEAST_LABEL_SHARE - LABEL_SHARE) * noisy)

    def _posterior(self, logits: Tensor, target: Tensor) -> Tensor:
        """For a soft target, the mixture of its labels' posteriors: the loss's gradient is softmax − that."""
        if not target.is_floating_point():
            return self.criterion.posterior(logits, target)
        theta, leak = self.criterion._read(logits.device)
        leaf, shares = logits.detach().requires_grad_(), F.normalize(target.float(), p=1)
        options: dict[str, Any] = {"leak": leak, "structure_weight": 0.0, "reduction": "sum"}
        loss = masking_loss(leaf, shares, theta, self.criterion.support, **options)
        return (logits.softmax(1) - torch.autograd.grad(loss, leaf)[0]).clamp(min=0)


def _migrated(totals: Tensor) -> Tensor:
    """State version 1 had a second row of totals."""
    return totals[0].clone() if totals.dim() == 2 else totals


def _laid_out_as(logits: Tensor, taught: Tensor) -> Tensor:
    """The teacher's `[B, T, C]`, flattened or transposed if the caller did that to the model's."""
    if taught.dim() == 3:
        # Where T equals C, only the strides tell whether the logits were transposed.
        transposed = logits.shape != taught.shape or logits.stride(1) == 1 != taught.stride(1)
        moved = taught.flatten(0, 1) if logits.dim() == 2 else taught.mT
        taught = moved if transposed and moved.shape == logits.shape else taught
    if taught.shape != logits.shape:
        raise ValueError(
            f"other_view gives logits of {list(taught.shape)}, not {list(logits.shape)}; if the model's were "
            "reshaped, pass a function that does the same, such as lambda model: model(x)[:, 0]"
        )
    return taught
