"""A learning loss's hard targets where no kernel serves, as in float64 or on Apple's GPUs: one softmax.

Its leak bounds each likelihood below, so all is in linear space. With p the softmax and j the label:

    A = sum over y of s[y, j] p[y],   P = (1 - leak) A + leak / C
    d loss / d z[y] = (1 - leak) / P * (A p[y] - s[y, j] p[y])
"""

from typing import Any

import torch
from torch import Tensor

from masking_fast.backends import reference, rule, value_checks
from masking_fast.backends.jobs import MEAN, VOTE_SIZE, Elbo, Gradients, Votes, Wanted, is_dense


def suits(job: Elbo) -> bool:
    return job.options.votes and not is_dense(job)


class Passes:
    """As `jobs.ElboPasses` describes. With a guess, `grad_logits` holds p until the backward pass."""

    def __init__(self, job: Elbo, saved_size: int) -> None:
        self.options, self.weight, self.columns = job.options, job.weight, job.theta
        self.leak: Any = job.leak  # A normalised job has one.
        self.voters, self.voter_stride, self.saved_size = job.voters, job.voter_stride, saved_size
        self.dtype = torch.promote_types(job.logits.dtype, torch.float32)
        self.holds_softmax = job.logits.dtype == self.dtype and job.logits.dim() == 2

    def forward(
        self, logits: Tensor, target: Tensor, guess: Tensor | None = None, buffer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        options, classes = self.options, self.options.layout.classes
        rows, labels = reference.as_rows(logits, value_checks.labels(target, classes, options.ignore_index))
        live, label = self._live(labels)
        if guess is not None and self.holds_softmax:
            softmax = buffer = torch.softmax(rows, 1, out=buffer)
        else:
            softmax = rows.softmax(1, self.dtype)
        likelihood = self._with_leak(self._joint(softmax, label)[1].sum(1))

        saved, voters = (
            logits.new_zeros(self.saved_size, dtype=torch.float32),
            slice(None, None, self.voter_stride),
        )
        top, theirs = rows[voters].argmax(1), likelihood[voters]
        probability, leaked = softmax[voters].gather(1, top[:, None])[:, 0], self.leak / classes / theirs
        votes = reference.kept_votes(label[voters], top, probability, leaked, live[voters], theirs > 0)
        saved[: VOTE_SIZE * self.voters] = votes.packed()

        mass = reference.masses(live, label, self.weight).to(self.dtype)
        loss = reference.reduced(-mass * likelihood.log(), live, mass, options)
        return loss if options.reduction else loss.view(target.shape), saved, buffer

    def backward(
        self,
        logits: Tensor,
        target: Tensor,
        saved: Tensor,
        grad_output: Tensor,
        wanted: Wanted,
        grad_logits: Tensor | None = None,
        guess: Tensor | None = None,
        evidence: Tensor | None = None,
    ) -> Gradients:
        if evidence is not None:
            rule.count(Votes.read(saved, self.voters), self.options.layout, evidence)
        if not wanted:
            return {}
        rows, labels = reference.as_rows(logits, target)
        live, label = self._live(labels)
        held = grad_logits if guess is not None and self.holds_softmax else None
        softmax = rows.softmax(1, self.dtype) if held is None else held
        source, joint = self._joint(softmax, label)
        emitted = joint.sum(1, keepdim=True)
        mass = reference.masses(live, label, self.weight).to(self.dtype)
        scale = grad_output.flatten() * (mass / mass.sum() if self.options.reduction == MEAN else mass)
        scale = (
            scale[:, None] * (self.options.sign * (1 - self.leak.to(self.dtype))) / self._with_leak(emitted)
        )
        gradient = softmax.mul_(scale * emitted)
        joint *= -scale
        gradient = gradient.add_(joint) if source is None else gradient.scatter_add_(1, source, joint)
        if not (logits.is_cpu and live.all()):  # Asking saves a pass, but would wait for a GPU.
            gradient.masked_fill_(~live[:, None], 0)
        if logits.dim() > 2:
            gradient = gradient.view(*target.shape, rows.shape[1]).movedim(-1, 1)
        return {"logits": gradient.to(logits.dtype)}

    def _live(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        return reference.live_labels(labels, self.options.ignore_index)  # type: ignore[return-value]

    def _joint(self, softmax: Tensor, label: Tensor) -> tuple[Tensor | None, Tensor]:
        """Each label's sources y, or None if all classes are, and s[y, j] p[y] for each."""
        layout = self.options.layout
        if layout.nnz == layout.classes**2:
            return None, softmax * self.columns.view(layout.classes, -1).index_select(0, label)
        place, present = reference.column_places(label, layout)
        source = layout.cells().source[place].long()
        return source, softmax.gather(1, source) * (self.columns[place] * present)

    def _with_leak(self, emitted: Tensor) -> Tensor:
        return emitted.lerp(emitted.new_full((), 1 / self.options.layout.classes), self.leak.to(self.dtype))
