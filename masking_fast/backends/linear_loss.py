"""A classifier head and its loss, a chunk of rows at a time, on any back end's kernels for the loss.

A sum or a mean has one number for its grad_output. So the forward pass can take each chunk's gradients while
it has the logits, and the backward pass only scales them: three matrix products, as unfused. With no
reduction each row has a grad_output of its own, and there the backward pass makes the logits again.

A frozen head or frozen features save one product. Chunks of b rows hold 2·b·C numbers for the logits and
their gradient, beside the head's gradient, which is summed in float32. Second derivatives, torch.func and a
class weight that takes a gradient are not served here, and make all the logits.
"""

from typing import Any

import torch
from torch import Tensor

from masking_fast._base import chunks
from masking_fast.backends import full_support, jobs, reference
from masking_fast.backends.gpu.readiness import obstacle, widest_tiled
from masking_fast.backends.gpu.self_check import TILED_HEAD
from masking_fast.backends.jobs import MEAN, NONE, SUM, VOTE_SIZE, Elbo, Gradients, Head, Wanted

OPERANDS = ("features", "head_weight", "head_bias")
MOST_TILED_SOURCES = 32  # of any label: one block corrects all those of a common class
TILED_BYTES_PER_LOGIT = 1
_ALIGNMENT = 64  # of each part of `saved`, which products write to
_FLOAT16_HEADROOM = 2.0**15


def is_tiled(job: Head) -> bool:
    """Whether Triton's kernels take this head whole, as triton/tiled_kernels.py describes, not in chunks."""
    features, layout = job.features, job.options.layout
    width, sources = features.shape[1], layout.widest_column
    small = 33 * sources + 12 * width <= TILED_BYTES_PER_LOGIT * layout.classes  # what a row keeps
    narrow = width <= widest_tiled(features.device, features.element_size())
    suits = not jobs.is_dense(job) and small and narrow and sources <= MOST_TILED_SOURCES
    return suits and obstacle("triton", features.device, TILED_HEAD) is None


def most_rows(job: Head) -> int:
    """Of a chunk."""
    return chunks.most_rows(job.head_weight, 0 if job.options.normalised else job.options.layout.nnz)


def products_of(kernels: Any) -> chunks.Products:
    return kernels if hasattr(kernels, "head_logits") else chunks.TORCH


def through_theta(kernels: Any, job: Elbo, grad_output: Tensor, wanted: Wanted) -> Gradients:
    """The gradients of a `normalised` job whose soft target takes one, which only a job with theta gives."""
    passes = kernels.elbo(job.with_theta())
    _, saved, _ = passes.forward(job.logits, job.target)
    return passes.backward(job.logits, job.target, saved, grad_output, wanted)


class Chunked:
    """The job `Head`, as jobs.py describes a back end. It needs at least one row.

    `saved` holds the votes, the factor for the gradients, and with a sum or a mean those gradients.
    """

    def __init__(self, kernels: Any) -> None:
        self.kernels, self.products = kernels, products_of(kernels)

    def saved_size(self, job: Head) -> int:
        return sum(_saved_sizes(job))

    def head_forward(self, job: Head) -> tuple[Tensor, Tensor]:
        saved, reduction = self._empty(job, self.saved_size(job)), job.options.reduction
        votes, factor, buffer = saved.split(_saved_sizes(job))
        sums = _carve(job, buffer, job.trained.split() if reduction else ())
        boost = _boost(job) if sums else saved.new_ones(())
        loss = self._sweep(job, boost, sums, votes.zero_().view(torch.float32))
        live, label = reference.live_labels(job.target, job.options.ignore_index)
        mass = reference.masses(live, label, job.weight).sum() if reduction == MEAN else saved.new_ones(())
        factor[:] = (1 / (boost * mass)).where(mass != 0, 0)
        return loss / mass if reduction else loss, saved

    def head_backward(self, job: Head, saved: Tensor, grad_output: Tensor, wanted: Wanted) -> Gradients:
        if job.options.reduction:
            jobs.check_saved(saved, self.saved_size(job), grad_output.dtype)
            _, factor, buffer = saved.split(_saved_sizes(job))
            sums, scale = _carve(job, buffer, job.trained.split(), fresh=False), grad_output * factor[0]
        else:
            sums = _carve(job, self._empty(job, sum(_sizes(job, wanted))), wanted)
            self._sweep(job._replace(options=job.options._replace(votes=False)), grad_output, sums, None)
            scale = grad_output.new_ones(())
        return {
            name: torch.mul(sums[name], scale, out=self.kernels.empty_like(getattr(job, name)))
            for name in wanted
        }

    @torch.no_grad()
    def _sweep(self, job: Head, grad_output: Tensor, sums: Gradients, votes: Tensor | None) -> Tensor:
        """Each row's loss or their sum. Fills `sums` with its gradients, and `votes` with the rows' votes."""
        features, head_weight, reduced = job.features, job.head_weight.contiguous(), job.options.reduction
        job = job._replace(options=job.options._replace(reduction=SUM if reduced else NONE))
        first = chunks.split(len(features), most_rows(job))[0]
        in_operands = [sums.get(name) for name in OPERANDS]
        others = [name for name in sums if name not in OPERANDS]
        wanted = [*["logits"] * (len(others) < len(sums)), *others]
        like = features[first, :1].expand(-1, len(head_weight))
        buffer = self.kernels.empty_like(like) if "logits" in wanted else None
        # Here grad_output is known, so the guess is always right.
        guess = (
            torch.stack([grad_output, 0 * grad_output]).float() if reduced and wanted == ["logits"] else None
        )
        losses = []
        pieces = chunks.logits(
            features, head_weight, job.head_bias, self.kernels.empty_like(like), self.products
        )
        for rows, logits in pieces:
            chunk, own = (
                job.loss(logits, rows),
                grad_output if reduced else grad_output.expand(len(features))[rows],
            )
            passes, out = (
                full_support.passes(self.kernels, chunk),
                None if buffer is None else buffer[: len(logits)],
            )
            loss, saved, out = passes.forward(logits, chunk.target, guess, out)
            losses.append(loss)
            if votes is not None and (words := VOTE_SIZE * chunk.voters):
                votes[VOTE_SIZE * rows.start :][:words] = saved[:words]
            if chunk.options.normalised and "target" in wanted:
                found = through_theta(self.kernels, chunk, own, wanted)
            else:
                found = (
                    passes.backward(logits, chunk.target, saved, own, wanted, out, guess) if wanted else {}
                )
            if "logits" in found:
                chunks.pull_back(found["logits"], rows, features, head_weight, in_operands, self.products)
            for name in others:
                total, by_row = sums[name], sums[name].dim() == 2
                (total[rows].copy_ if by_row else total.add_ if rows.start else total.copy_)(found[name])
        return torch.stack(losses).sum() if reduced else torch.cat(losses)

    def _empty(self, job: Head, size: int) -> Tensor:
        return self.kernels.empty_like(reference.widen(job.features.new_empty(1)).expand(size))


def _saved_sizes(job: Head) -> list[int]:
    gradients = sum(_sizes(job, job.trained.split())) if job.options.reduction else 0
    return [_padded(VOTE_SIZE * job.voters), _ALIGNMENT, gradients]


def _sizes(job: Head, names: Wanted) -> list[int]:
    return [_padded(getattr(job, name).numel()) for name in names]


def _padded(size: int) -> int:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _carve(job: Head, buffer: Tensor, names: Wanted, fresh: bool = True) -> Gradients:
    """A view of the buffer for the gradient in each of those inputs. A `fresh` one has its padding zeroed."""
    views = {}
    for name, piece in zip(names, buffer.split(_sizes(job, names)) if names else (), strict=True):
        like = getattr(job, name)
        views[name] = piece[: like.numel()].view(like.shape)
        if fresh:
            piece[like.numel() :] = 0
    return views


def _boost(job: Head) -> Tensor:
    """The grad_output that the forward pass assumes.

    With a `GradScaler` the real one is far larger, and backward rescales. So that float16 loses no small
    gradient meanwhile, it takes the largest that cannot overflow.
    """
    features, target, weight = job.features.detach(), job.target.detach(), job.weight
    if features.dtype != torch.float16:
        return reference.widen(features.new_ones(()))
    least, most = job.head_weight.detach().aminmax()
    of_weight = features.abs().sum(0, dtype=torch.float32).max().clamp(min=len(features))
    bound = torch.maximum(of_weight, 2 * torch.maximum(-least, most).float())
    if weight is not None:
        bound = bound * weight.detach().abs().max()
    if target.dim() == 2:
        bound = bound * torch.linalg.vector_norm(target, 1, 1, dtype=torch.float32).max().clamp(min=1)
    return (_FLOAT16_HEADROOM / bound).clamp(max=_FLOAT16_HEADROOM)
