"""The drop-in loss."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from masking_fast._base import chunks
from masking_fast._base.torch_private import in_backward, lasting, plain_autograd
from masking_fast.backends import choice, reference
from masking_fast.backends.jobs import MEAN, Elbo, LossOptions, is_dense
from masking_fast.mask import Classes, Mask
from masking_fast.ops import checks, dispatch, fusion, planes, step, trusted
from masking_fast.ops.estimator import Estimator
from masking_fast.ops.learners import Learner
from masking_fast.ops.posterior import Joint, KeptJoint
from masking_fast.sparse.layout import diagonal
from masking_fast.transition import Transition

MOST_STEPS = 64  # shapes of batch for which a module keeps a planned step


def tempering(mask: Mask) -> tuple[float, float]:
    """The paper's α and β, lowered where the mask's rows are too wide for all their cells to exceed α."""
    alpha = min(0.05, 1 / (4 * mask.layout().widest_row))
    return alpha, alpha / 10


def _is_eager(tensor: Tensor) -> bool:
    return not is_compiling() and dispatch.is_plain(tensor)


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
            cross_entropy = partial(self._head_cross_entropy, operands)
            logits_of = partial(fusion.logits_of, operands) if all(map(_is_eager, operands[:2])) else None
            most = 0 if chunks.is_emulated(operands[1]) else chunks.most_rows(operands[1])
            return self._with_checked(target, checked, unchecked, cross_entropy, logits_of, most)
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
        cross_entropy: trusted.CrossEntropy,
        logits_of: Callable[[Tensor], Tensor] | None = None,
        most_picked: float = math.inf,
    ) -> Tensor:
        """`loss_of` the unchecked rows' labels, joined with the checked rows' cross-entropy.

        `logits_of` takes the numbers of up to `most_picked` rows. On the CPU it replaces `cross_entropy`.
        """
        (_, ignore_index, _, reduction), classes = self._settings(), self._mask.num_classes
        rows = trusted.split(target, checked, classes, ignore_index, most_picked if logits_of else None)
        loss = loss_of(rows.rest)
        if logits_of is None or rows.picked is None:
            losses, mass, rest_weight, weight = self._of_all_rows(rows, cross_entropy, loss)
        elif rows.labels.size:
            losses, mass, rest_weight, weight = self._of_picked(rows, logits_of(rows.picked), loss)
        else:
            return loss * self._weights(rows, lambda: None, loss)[0]
        total: Any = 1
        if reduction == MEAN:
            weighted = self._buffers["weight"] is not None
            rest_mass = self._masses(rows.rest, loss).sum() if weighted else rows.unchecked
            if isinstance(rest_mass, Tensor) or not rest_mass:  # A mean of no rows is NaN.
                loss = loss.where(torch.as_tensor(rest_mass > 0, device=loss.device), 0)
            rest_weight, total = rest_weight * rest_mass, rest_mass + mass
        if isinstance(mass, Tensor):
            return (loss * rest_weight + losses * weight) / total
        return (loss * (rest_weight / total)).add(losses, alpha=weight / total)

    def _of_all_rows(
        self, rows: trusted.Rows, cross_entropy: trusted.CrossEntropy, loss: Tensor
    ) -> tuple[Tensor, Any, Any, Any]:
        """The checked rows' losses, in the shape of `loss`; their mass; and the first two `_weights`."""

        def at_labels() -> Tensor:
            with torch.no_grad():
                return -torch.stack([cross_entropy(labels, None) for labels in rows.labels.unbind()])

        rest_weight, weight, temperature = self._weights(rows, at_labels, loss)
        losses = cross_entropy(rows.labels[0], temperature) * (masses := self._masses(rows.labels[0], loss))
        return losses.view(loss.shape) if loss.dim() else losses.sum(), masses.sum(), rest_weight, weight

    def _of_picked(self, rows: trusted.Rows, logits: Tensor, loss: Tensor) -> tuple[Tensor, Any, Any, Any]:
        """The same, from the checked rows' logits alone."""
        true, log_p = torch.from_numpy(rows.labels[0]), reference.widen(logits).log_softmax(1)
        at_labels = partial(trusted.at_labels, log_p, rows.labels)
        rest_weight, weight, temperature = self._weights(rows, at_labels, loss)
        if temperature is not None:
            log_p = (log_p / temperature).log_softmax(1)
        if not loss.dim() and self._buffers["weight"] is None:
            return F.nll_loss(log_p, true, reduction="sum"), true.numel(), rest_weight, weight
        losses = F.nll_loss(log_p, true, reduction="none") * (masses := self._masses(true, loss))
        summed = losses.new_zeros(loss.shape).put(rows.picked, losses) if loss.dim() else losses.sum()
        return summed, masses.sum(), rest_weight, weight

    def _masses(self, labels: Tensor, loss: Tensor) -> Tensor:
        weight = None if self.weight is None else self.weight.to(loss)
        return reference.masses(*reference.live_labels(labels.flatten(), self.ignore_index), weight)

    def _weights(self, rows: trusted.Rows, at_labels: Callable[[], Any], loss: Tensor) -> tuple[Any, ...]:
        """An unchecked row's and a checked one's, and the temperature. The batch is counted first."""
        if not (self.training and self.learn):
            return 1, trusted.WEIGHT[0] if self.training else 1, None
        batch = rows.labels, at_labels(), rows.unchecked, self._settings()[1], loss.requires_grad
        if rows.picked is None:
            rest_weight, weight, temperature = trusted.weigh(self._handle, *batch).unbind()
        else:
            rest_weight, weight, temperature = map(float, self._weigh_checked(rows.picked.device, *batch))
            # Activation checkpointing must repeat the same ops, though the temperature may have moved.
            if temperature == 1 and plain_autograd():
                return rest_weight, weight, None
        # The gradient is then softmax(logits / temperature) − one-hot.
        return rest_weight, weight * temperature, temperature

    def _cross_entropy_job(self, logits: Tensor, labels: Tensor) -> Elbo:
        options = LossOptions(diagonal(self._mask.num_classes, logits.device), ignore_index=self.ignore_index)
        return Elbo(logits, labels, reference.widen(logits.new_zeros(logits.shape[1])), None, None, options)

    def _head_cross_entropy(
        self, operands: fusion.Operands, labels: Tensor, temperature: Tensor | None
    ) -> Tensor:
        operands = fusion.tempered(operands, temperature)
        job = self._cross_entropy_job(fusion.phantom(operands[0], self._mask.num_classes), labels)
        return fusion.run(operands, job, labels.shape)

    def _joint(self, logits: Tensor, target: Tensor) -> Joint:
        """For batches such as this one."""
        if target.is_floating_point():
            raise ValueError(f"target must hold class numbers for a posterior, got {target.dtype}")
        buffers: Any = self._buffers
        columns, leak = buffers["columns"], buffers["leak"]
        eager = not is_compiling() and plain_autograd() and type(logits) is type(target) is Tensor
        readable = columns.is_cpu and columns.dtype == torch.float32 and not columns.requires_grad
        keeps = eager and readable and target.is_cpu
        if keeps and (kept := self._snapshots.joint) and kept.holds(columns, leak, self.ignore_index):
            return kept
        self._mend(device := target.device)
        parts = self.columns.to(device), self.leak.to(device), self._support.layout(device), self.ignore_index
        if not keeps:
            return Joint(*parts)
        kept = self._snapshots.joint = KeptJoint(*parts)
        return kept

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
            return self._with_checked(target, checked, unchecked, *self._for_checked(input))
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
        return dispatch.run(
            self._cross_entropy_job(rows if temperature is None else rows / temperature, labels)
        )

    def _for_checked(self, logits: Tensor) -> tuple[trusted.CrossEntropy, Callable[[Tensor], Tensor] | None]:
        """`cross_entropy` and `logits_of` for `_with_checked`."""

        def logits_of(rows: Tensor) -> Tensor:
            return checks.logit_rows(logits, self._mask.num_classes).index_select(0, rows)

        return partial(self._cross_entropy, logits), logits_of if _is_eager(logits) else None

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
        target = checks.target_rows(target, logits, logits.device)
        return checks.like_logits(self._joint(rows, target).posterior(rows, target), logits)
