"""The drop-in loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from masking_fast._base.torch_private import in_backward, lasting, plain_autograd
from masking_fast.backends import choice, reference, value_checks
from masking_fast.backends.jobs import MEAN, Elbo, LossOptions, is_dense
from masking_fast.mask import Classes, Mask
from masking_fast.ops import checks, dispatch, fusion, planes, step
from masking_fast.ops.estimator import Estimator
from masking_fast.ops.learners import Learner
from masking_fast.ops.posterior import Joint
from masking_fast.ops.trusted import WEIGHT, CrossEntropy, vetted, weigh
from masking_fast.sparse.layout import diagonal
from masking_fast.transition import Transition

MOST_STEPS = 64  # shapes of batch for which a module keeps a planned step


def tempering(mask: Mask) -> tuple[float, float]:
    """The paper's α and β, lowered where the mask's rows are too wide for all their cells to exceed α."""
    alpha = min(0.05, 1 / (4 * mask.layout().widest_row))
    return alpha, alpha / 10


class Criterion(Estimator):
    """What the losses that learn share: the arguments of `MaskingLoss`, and the way from them to a job."""

    def __init__(
        self,
        mask: Mask | Classes,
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
        super().__init__(mask, support, transition, learn, process_group, sync, weight)
        self.structure_weight, self.ignore_index = structure_weight, ignore_index
        self.reduction, self.label_smoothing = reduction, label_smoothing
        self._settings()
        self.alpha, self.beta = tempering(self._mask)

    def _job(self, logits: Tensor, target: Tensor, differentiable: bool) -> tuple[Elbo, Learner | None]:
        """The job without its structure term, and this module if it is to learn from it."""
        device, (_, ignore_index, smoothing, reduction) = (
            checks.floats("logits", logits).device,
            self._settings(),
        )
        layout = self._support.layout(device)
        if not planes.suit_kernels(logits, target, layout.classes) or smoothing:
            target = checks.target_rows(planes.classes_last(target), logits, device)
            logits = checks.logit_rows(planes.classes_last(logits), layout.classes)
        learns = self.learn and self.training and differentiable and torch.is_grad_enabled()
        columns, leak, learns = self._transition_for(logits, learns)
        if (weight := self._buffers["weight"]) is not None:
            if weight.device != device and not (weight.requires_grad or is_compiling()):
                with lasting():
                    weight = self._buffers["weight"] = weight.to(device)
            weight = checks.class_weights(weight.to(device), layout.classes, logits)
        options = LossOptions(
            layout,
            ignore_index=ignore_index,
            smoothing=smoothing,
            reduction=reduction,
            normalised=True,
            votes=learns,
        )
        job = Elbo(logits, target, columns, leak, weight, options)
        # A fixed transition may have no leak, and then every label's likelihood needs logarithms.
        return job.with_theta() if is_dense(job) and not self.learn else job, self if learns else None

    def _with_structure(self, loss: Tensor, job: Elbo) -> Tensor:
        if not self.structure_weight:
            return loss
        layout, allowed = checks.support_of(self._mask, self._support, loss.device)
        s, options = job.with_theta().theta.exp(), LossOptions(layout, allowed, self.alpha, self.beta)
        live, label = reference.live_labels(job.target, job.options.ignore_index)
        mass = reference.masses(live.flatten(), None if label is None else label.flatten(), job.weight)
        factor = (
            1 if job.options.reduction == MEAN else mass.sum() if loss.dim() == 0 else mass.view(loss.shape)
        )
        return loss + factor * self.structure_weight * reference.structure_term(s, options)

    def _fused(
        self,
        features: Tensor,
        head_weight: Tensor,
        head_bias: Tensor | None,
        target: Tensor,
        checked: Tensor | None = None,
    ) -> Tensor:
        operands = checks.head_operands(features, head_weight, head_bias, self._mask.num_classes)
        if checked is not None:
            unchecked = partial(self._fused, features, head_weight, head_bias)
            return self._with_checked(target, checked, unchecked, partial(self._head_cross_entropy, operands))
        job, learner = self._head_loss(operands, features, target)
        return self._with_structure(fusion.run(operands, job, features.shape[:-1], learner), job)

    def _head_loss(
        self, operands: fusion.Operands, features: Tensor, target: Tensor
    ) -> tuple[Elbo, Learner | None]:
        """`_job` for logits that are yet to be made."""
        classes, trained = self._mask.num_classes, any(x is not None and x.requires_grad for x in operands)
        logits = fusion.phantom(operands[0], classes)
        return self._job(logits, checks.head_target(target, features, classes), trained)

    def _with_checked(
        self,
        target: Tensor,
        checked: Tensor,
        loss_of: Callable[[Tensor], Tensor],
        cross_entropy: CrossEntropy,
    ) -> Tensor:
        """`loss_of` the unchecked rows' labels, joined with the checked rows' cross-entropy."""
        _, ignore_index, _, _ = self._settings()
        checked = vetted(checked, target, self._mask.num_classes, ignore_index)
        known, target = checked != ignore_index, target.long()
        loss = loss_of(rest := target.masked_fill(known, ignore_index))
        true, given = checked.flatten(), target.masked_fill(~known, ignore_index).flatten()
        weights: Any = 1, WEIGHT[0] if self.training else 1, None
        if self.training and self.learn:
            with torch.no_grad():
                losses = torch.stack([cross_entropy(true, None), cross_entropy(given, None)])
            labels = (x.masked_fill(x == ignore_index, -1) for x in (target.flatten(), true))
            weights = weigh(self._handle, *labels, losses, loss.requires_grad).unbind()
        rest_weight, checked_weight, temperature = weights
        if temperature is not None:  # The gradient is then softmax(logits / temperature) − one-hot.
            checked_weight = checked_weight * temperature
        rest_mass, checked_mass = (
            reference.masses(*reference.live_labels(x, ignore_index), self.weight)
            for x in (rest.flatten(), true)
        )
        losses = cross_entropy(true, temperature) * checked_mass * checked_weight
        if self.reduction == "none":
            return loss * rest_weight + losses.view(loss.shape)
        if self.reduction == "sum":
            return loss * rest_weight + losses.sum()
        total = rest_mass.sum()
        summed = loss.where(total > 0, 0) * (total * rest_weight) + losses.sum()
        return summed / (total + checked_mass.sum())

    def _cross_entropy_job(self, logits: Tensor, labels: Tensor) -> Elbo:
        options = LossOptions(diagonal(self._mask.num_classes, logits.device), ignore_index=self.ignore_index)
        return Elbo(logits, labels, reference.widen(logits.new_zeros(logits.shape[1])), None, None, options)

    def _head_cross_entropy(
        self, operands: fusion.Operands, labels: Tensor, temperature: Tensor | None
    ) -> Tensor:
        operands = fusion.tempered(operands, temperature)
        job = self._cross_entropy_job(fusion.phantom(operands[0], self._mask.num_classes), labels)
        return fusion.run(operands, job, labels.shape)

    def _joint(self, target: Tensor) -> Callable[[Tensor, slice], Tensor]:
        """From the logits of some of the target's rows, scores whose softmax is the posterior."""
        if target.is_floating_point():
            raise ValueError(f"target must hold class numbers for a posterior, got {target.dtype}")
        self._mend(target.device)
        layout, columns, leak = self._support.layout(target.device), self.columns, self.leak
        label = value_checks.labels(target, layout.classes, self.ignore_index)
        joint = Joint(columns.to(target.device), leak.to(target.device), layout, self.ignore_index)
        return lambda logits, rows: joint(logits, label[rows])

    def _settings(self) -> tuple[float, int, float, int]:
        """Checked at each use, since they may be set at any time."""
        read = checks.targets_read(self.ignore_index, self.label_smoothing, self.reduction)
        return checks.structure_weight(self.structure_weight), *read


class MaskingLoss(Criterion):
    """Cross-entropy for noisy labels. It learns how often each label flips, and corrects for that.

    It has no parameters. Its state is in float32 buffers, which follow the logits to their device. In
    `train()` mode it learns once from each forward pass, during `backward()`. Loss scaling, class weights,
    and ignored or non-finite rows do not affect what it learns. Loading the state of another mask is refused.

    Args:
        mask: a `Mask` of the flips that you expect. With no mask, give the number or the names of the
            classes.
        transition: the start value, as a `Transition` or a `[C, C]` matrix whose rows are true classes.
        learn: if false, the transition stays as given, with no added leak. This is F-correction.
        support: the flips that are stored and can be learned. By default that is all of them up to 100
            classes. With more classes, or a fixed `transition`, it is the mask. `support=mask` forbids every
            other flip.
        process_group, sync: the ranks that learn together, by default all. With `sync=False` each learns
            alone.
        structure_weight: the weight of the structure term in the returned value. It changes no gradient.
        weight, ignore_index, reduction, label_smoothing: as in `nn.CrossEntropyLoss`.
    """

    def forward(self, input: Tensor, target: Tensor, checked: Tensor | None = None) -> Tensor:
        """The loss of the given labels, with the shapes of `nn.CrossEntropyLoss`.

        `checked` holds the true class where a person has verified it, and `ignore_index` elsewhere.
        """
        if checked is not None:
            unchecked = partial(MaskingLoss.forward, self, input)
            return self._with_checked(target, checked, unchecked, partial(self._cross_entropy, input))
        key = None
        if not is_compiling() and type(input) is Tensor and type(target) is Tensor and plain_autograd():
            key = self._signature(input, target)
            if (planned := self._steps.get(key)) is not None:
                return step.apply(input, target, planned)
        job, learner = self._job(input, target, checks.floats("logits", input).requires_grad)
        as_given = job.logits is input and job.target is target and job.weight is self._buffers["weight"]
        lasts = key and as_given and job.options.normalised and not (self.structure_weight or in_backward())
        if lasts and (planned := dispatch.as_step(job, learner)):
            if len(self._steps) >= MOST_STEPS:
                self._steps.clear()
            self._steps[self._signature(input, target)] = planned
            return step.apply(input, target, planned)
        return checks.like_rows(self._with_structure(dispatch.run(job, learner), job), input)

    def _cross_entropy(self, logits: Tensor, labels: Tensor, temperature: Tensor | None) -> Tensor:
        rows = checks.logit_rows(logits, self._mask.num_classes)
        if is_compiling() or not (rows.is_cpu and dispatch.is_plain(rows)):
            rows = rows if temperature is None else rows / temperature
            return dispatch.run(self._cross_entropy_job(rows, labels))
        # Few rows are checked, and here picking them out waits for no GPU and breaks no graph.
        (picked,) = (labels != self.ignore_index).nonzero(as_tuple=True)
        rows = reference.widen(rows.index_select(0, picked))
        rows = rows if temperature is None else rows / temperature
        losses = F.cross_entropy(
            rows, labels.index_select(0, picked), ignore_index=self.ignore_index, reduction="none"
        )
        return losses.new_zeros(len(labels)).index_copy(0, picked, losses)

    def _signature(self, logits: Tensor, target: Tensor) -> tuple[Any, ...] | None:
        """All that a planned step depends on, but for this module's settings."""
        buffers: Any = self._buffers
        weight = buffers["weight"]
        try:
            return (
                logits.shape,
                logits.stride(),
                logits.dtype,
                logits.device,
                logits.is_neg(),
                target.shape,
                target.stride(),
                target.dtype,
                target.device,
                target.is_neg(),
                logits.requires_grad and torch.is_grad_enabled(),
                target.requires_grad,
                choice.forced,
                buffers["columns"].data_ptr(),
                buffers["leak"].data_ptr(),
                weight is None or (weight.data_ptr(), weight.requires_grad),
            )
        except RuntimeError:  # A sparse or nested tensor has no strides. `_job` will refuse it.
            return None

    def fused(
        self,
        features: Tensor,
        head_weight: Tensor,
        head_bias: Tensor | None,
        target: Tensor,
        checked: Tensor | None = None,
    ) -> Tensor:
        """The loss of `F.linear(features, head_weight, head_bias)`, for a head that lives in your model."""
        return self._fused(features, head_weight, head_bias, target, checked)

    def posterior(self, logits: Tensor, target: Tensor) -> Tensor:
        """`P(true class | input, given label)`, in the shape of `logits`."""
        rows = checks.logit_rows(checks.floats("logits", logits), self._mask.num_classes)
        joint = self._joint(checks.target_rows(target, logits, logits.device))
        return checks.like_logits(joint(rows, slice(None)).softmax(1), logits)
