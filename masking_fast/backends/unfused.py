"""A learning loss's hard targets where no kernel serves, as in float64 or on Apple's GPUs: one softmax.

Its leak bounds each likelihood below, so all is in linear space. With p the softmax and j the label:

    A = sum over y of s[y, j] p[y],   P = (1 - leak) A + leak / C
    d loss / d z[y] = (1 - leak) / P * (A p[y] - s[y, j] p[y])
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from masking_fast.backends import reference, rule, value_checks
from masking_fast.backends.jobs import MEAN, VOTE_SIZE, Elbo, Gradients, Votes, Wanted, is_dense

KEPT_CELLS = 2**14  # Up to so many, a table of every label's sources is kept for a batch of any size.
LARGEST_IN_FLOAT32 = 64  # of logits that may be rounded as they are, for a vote within 1e-5


def suits(job: Elbo) -> bool:
    return job.options.votes and not is_dense(job)


def _in_float32(rows: Tensor) -> Tensor:
    """Contiguous, and with the same softmax: large logits would lose their differences."""
    rounded = rows.float()
    if rows.numel() and not all(abs(end.item()) <= LARGEST_IN_FLOAT32 for end in rounded.aminmax()):
        rounded = rows.sub(rows.amax(1, True)).float()
    return rounded.contiguous()


class _Terms(NamedTuple):
    """Each is `[B, 1]`, unless it says otherwise."""

    softmax: Tensor  # [B, C]
    source: Tensor | None  # [B, k]: each label's sources y, or None if all classes are
    joint: Tensor  # s[y, j] p[y] for each of those
    emitted: Tensor  # A
    likelihood: Tensor  # P
    live: Any  # [B]; this and the next are None if each row is known to have a mass of 1
    mass: Any  # [B]
    leak: Any  # [], or on the CPU a float


class Passes:
    """As `jobs.ElboPasses` describes. With a guess, `grad_logits` holds p until the backward pass. On the CPU
    it holds the gradient for a `grad_output` of 1, as it costs nothing there to ask whether that came.

    Given `kernels`, those check the labels and take the votes, which are float32 whatever the logits are.
    That spares a small batch most of its calls to torch.
    """

    def __init__(self, job: Elbo, saved_size: int, kernels: Any = None) -> None:
        self.options, self.weight, self.columns = job.options, job.weight, job.theta
        self.leak: Any = job.leak  # A normalised job has one.
        self.voters, self.voter_stride, self.saved_size = job.voters, job.voter_stride, saved_size
        self.dtype = torch.promote_types(job.logits.dtype, torch.float32)
        self.holds_softmax = job.logits.dtype == self.dtype and job.logits.dim() == 2
        self.scales_last = job.logits.is_cpu and bool(job.options.reduction)
        self.uniform = job.logits.new_full((), 1 / job.options.layout.classes, dtype=self.dtype)
        self.voting: Any = None
        self.kept: Any = None
        if kernels is not None:
            logits, layout = job.logits.new_empty(job.logits.shape, dtype=torch.float32), job.options.layout
            self.voting = kernels.elbo(job._replace(logits=logits, weight=None))
            if layout.classes * layout.widest_column <= max(KEPT_CELLS, logits.numel() // 4):
                tables = self._columns(torch.arange(layout.classes, device=logits.device))
                self.kept = bytearray(self.columns.numpy().tobytes()), *tables

    def forward(
        self, logits: Tensor, target: Tensor, guess: Tensor | None = None, buffer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        options, (rows, labels) = self.options, reference.as_rows(logits, target)
        if holds := guess is not None and self.holds_softmax:
            softmax = buffer = torch.softmax(rows, 1, out=buffer)
        else:
            softmax = rows.softmax(1, self.dtype)
        if self.voting is None:
            labels = value_checks.labels(labels, options.layout.classes, options.ignore_index)
            saved = self._votes(rows, labels, terms := self._terms(softmax, labels))
        else:
            _, saved, _ = self.voting.forward(_in_float32(rows), labels.contiguous().resolve_neg())
            terms = self._terms(softmax, labels)
        if terms.mass is None:
            loss = terms.likelihood.log().sum().mul_(-self._factor(terms))
        else:
            loss = reference.reduced(
                -terms.mass * terms.likelihood[:, 0].log(), terms.live, terms.mass, options
            )
        if holds and self.scales_last:
            self._gradient(terms)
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
        if evidence is not None and self.voting is not None:
            self.voting.backward(logits, target, saved, grad_output, (), evidence=evidence)
        elif evidence is not None:
            rule.count(Votes.read(saved, self.voters), self.options.layout, evidence)
        if not wanted:
            return {}
        rows, labels = reference.as_rows(logits, target)
        gradient = grad_logits if guess is not None and self.holds_softmax else None
        if gradient is None or not self.scales_last:
            terms = self._terms(rows.softmax(1, self.dtype) if gradient is None else gradient, labels)
            gradient = self._gradient(terms, None if self.scales_last else grad_output)
        if self.scales_last and (factor := grad_output.item()) != 1:
            gradient.mul_(factor)
            if not math.isfinite(factor):
                gradient.masked_fill_(~self._live(labels)[0][:, None], 0)
        if logits.dim() > 2:
            gradient = gradient.view(*target.shape, rows.shape[1]).movedim(-1, 1)
        return {"logits": gradient if gradient.dtype == logits.dtype else gradient.to(logits.dtype)}

    def _terms(self, softmax: Tensor, labels: Tensor) -> _Terms:
        label, live, mass, plain = labels, None, None, self.scales_last and self.weight is None
        if not (plain and labels.numel() and self.options.ignore_index not in labels.tolist()):
            live, label = self._live(labels)
            mass = reference.masses(live, label, self.weight).to(self.dtype)
        source, joint = self._columns(label)
        joint.mul_(softmax if source is None else softmax.gather(1, source))
        emitted, leak = joint.sum(1, True), self.leak.item() if softmax.is_cpu else self.leak.to(self.dtype)
        return _Terms(softmax, source, joint, emitted, emitted.lerp(self.uniform, leak), live, mass, leak)

    def _live(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        return reference.live_labels(labels, self.options.ignore_index)  # type: ignore[return-value]

    def _columns(self, label: Tensor) -> tuple[Tensor | None, Tensor]:
        """Each label's sources y, or None if all classes are, and s[y, j] for each."""
        if self.kept is not None and self.kept[0] == self.columns.numpy().data:  # Nothing has written to it.
            _, sources, columns = self.kept
            return None if sources is None else sources.index_select(0, label), columns.index_select(0, label)
        layout = self.options.layout
        if layout.nnz == layout.classes**2:
            return None, self.columns.view(layout.classes, -1).index_select(0, label).to(self.dtype)
        place, present = reference.column_places(label, layout)
        return layout.cells().source[place].long(), (self.columns[place] * present).to(self.dtype)

    def _factor(self, terms: _Terms) -> Any:
        """Of each row's −ln P in the result."""
        mass, mean = terms.mass, self.options.reduction == MEAN
        if mass is None:
            return self.options.sign / (terms.emitted.numel() if mean else 1)
        return self.options.sign * (mass / mass.sum() if mean else mass)[:, None]

    def _gradient(self, terms: _Terms, grad_output: Tensor | None = None) -> Tensor:
        """It takes the place of the softmax."""
        scale = terms.likelihood.reciprocal().mul_(self._factor(terms) * (1 - terms.leak))
        if grad_output is not None:
            scale *= grad_output.reshape(-1, 1)
        gradient = terms.softmax.mul_(scale * terms.emitted)
        if terms.source is None:
            gradient.addcmul_(terms.joint, scale, value=-1)
        else:
            gradient.scatter_add_(1, terms.source, terms.joint.mul_(-scale))
        # Asking saves a pass, but would wait for a GPU.
        if terms.mass is not None and not (gradient.is_cpu and terms.live.all()):
            gradient.masked_fill_(~terms.live[:, None], 0)
        return gradient

    def _votes(self, rows: Tensor, labels: Tensor, terms: _Terms) -> Tensor:
        voters = slice(None, None, self.voter_stride)
        top, likelihood = rows[voters].argmax(1), terms.likelihood[voters, 0]
        probability = terms.softmax[voters].gather(1, top[:, None])[:, 0]
        leaked, (live, label) = self.leak / rows.shape[1] / likelihood, self._live(labels[voters])
        votes = reference.kept_votes(label, top, probability, leaked, live, likelihood > 0)
        saved = rows.new_zeros(self.saved_size, dtype=torch.float32)
        saved[: VOTE_SIZE * self.voters] = votes.packed()
        return saved
