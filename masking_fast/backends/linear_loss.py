"""A classifier head and its loss, a chunk of rows at a time, on any back end's kernels for the loss.

A reduced loss has one number for its `grad_output`. So the forward pass can take each chunk's gradients
while it has the logits, and the backward pass only scales them: three matrix products, as unfused. Each
row's loss has an grad_output of its own, and there the backward pass makes the logits again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from masking_fast._base import chunks
from masking_fast.backends import jobs, reference, rule
from masking_fast.backends.gpu.readiness import widest_tiled
from masking_fast.backends.jobs import REDUCTIONS, Gradients, Head

MOST_TILED_SOURCES = 32  # of any label: one block puts right all those of a common class
TILED_BYTES_PER_LOGIT = 1
_ALIGNMENT = 64  # of each part of `saved`, which products write to
_FLOAT16_ROOM = 2.0**15


def is_tiled(call: Head) -> bool:
    """Whether Triton's kernels take this head whole, as triton/head.py describes, and not in chunks."""
    features, sources = call.features, call.layout.widest_column
    width, hard = features.shape[1], call.target.dim() == 1 and call.smoothing == 0
    small = 33 * sources + 12 * width <= TILED_BYTES_PER_LOGIT * call.layout.classes  # what a row keeps
    narrow = width <= widest_tiled(features.device, features.element_size())
    return hard and small and narrow and sources <= MOST_TILED_SOURCES


def products_of(kernels: Any) -> chunks.Products:
    return kernels if hasattr(kernels, "head_logits") else chunks.TORCH


class Chunked:
    """The job `Head`, as jobs.py describes a back end. It needs at least one row."""

    def __init__(self, kernels: Any) -> None:
        self.kernels, self.products = kernels, products_of(kernels)

    def saved_size(self, call: Head) -> int:
        return _ALIGNMENT + (sum(map(_padded, _sizes(call, call.foreseen()))) if call.reduction else 0)

    def head_forward(self, call: Head) -> tuple[Tensor, Tensor]:
        """`saved` opens with what the gradients that follow it are to be multiplied by."""
        saved = self._empty(call, self.saved_size(call))
        wanted = call.foreseen() if call.reduction else [False] * 7
        for size, piece in _pieces(call, saved[_ALIGNMENT:], wanted):
            piece[size:] = 0
        boost = _boost(call) if any(wanted) else saved.new_ones(())
        losses = self._sweep(call, boost.expand(len(call.features)), _parts(call, saved[_ALIGNMENT:], wanted))
        mass = _mass(call).to(losses.dtype) if call.reduction == REDUCTIONS["mean"] else saved.new_ones(())
        saved[:_ALIGNMENT] = (1 / (boost * mass)).where(mass != 0, 0)
        return losses.sum() / mass if call.reduction else losses, saved

    def head_backward(
        self, call: Head, saved: Tensor, grad_output: Tensor, wanted: Sequence[bool]
    ) -> Gradients:
        inputs: Any = call[:7]
        if call.reduction:
            jobs.check_saved(saved, self.saved_size(call), grad_output.dtype)
            *sums, evidence = _parts(call, saved[_ALIGNMENT:], call.foreseen())
            scale = grad_output * saved[0]
        else:
            room = self._empty(call, sum(map(_padded, _sizes(call, wanted))))
            *sums, evidence = parts = _parts(call, room, wanted)
            self._sweep(call, grad_output, parts)
            scale = grad_output.new_ones(())
        gradients: Gradients = [
            torch.mul(total, scale, out=self.kernels.empty_like(x)) if want and total is not None else None
            for total, x, want in zip(sums, inputs, wanted, strict=True)
        ]
        return gradients if evidence is None else [*gradients, evidence.to(torch.float32, copy=True)]

    @torch.no_grad()
    def _sweep(self, call: Head, grad_output: Tensor, parts: Gradients) -> Tensor:
        """Each row's loss. Fills those of `parts` that are not None."""
        features, head_weight, head_bias = call.features, call.head_weight.contiguous(), call.head_bias
        first = chunks.split(len(features), chunks.most_rows(head_weight, call.layout.nnz))[0]
        wanted = [any(part is not None for part in parts[:3]), *(part is not None for part in parts[3:7])]
        like = features[first, :1].expand(-1, len(head_weight))
        room, slopes = (self.kernels.empty_like(like) if want else None for want in (True, wanted[0]))
        losses = grad_output.new_empty(len(features))
        per_row = [True, call.theta.dim() == 2, False, False, False]
        for rows, logits in chunks.logits(features, head_weight, head_bias, room, self.products):
            chunk = call.rows(logits, rows)._replace(reduction=REDUCTIONS["none"])
            losses[rows], saved = self.kernels.elbo_forward(chunk)
            if not any(wanted):
                continue
            out = None if slopes is None else slopes[: len(logits)]
            in_logits, *others = self.kernels.elbo_backward(chunk, saved, grad_output[rows], wanted, out)
            if in_logits is not None:
                chunks.pull_back(in_logits, rows, features, head_weight, parts[:3], self.products)
            for total, part, own in zip(parts[3:], others, per_row, strict=False):
                if total is not None:
                    (total[rows].copy_ if own else total.add_ if rows.start else total.copy_)(part)
        return losses

    def _empty(self, call: Head, size: int) -> Tensor:
        return self.kernels.empty_like(reference.widen(call.features.new_empty(1)).expand(size))


def _sizes(call: Head, wanted: Sequence[bool]) -> list[int]:
    """Of the gradient in each input, and of the evidence."""
    inputs: Any = call[:7]
    evidence = call.layout.nnz + rule.TOTALS if call.learner is not None and any(wanted) else 0
    return [*(x.numel() if want else 0 for x, want in zip(inputs, wanted, strict=True)), evidence]


def _padded(size: int) -> int:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _pieces(call: Head, room: Tensor, wanted: Sequence[bool]) -> list[tuple[int, Tensor]]:
    sizes = _sizes(call, wanted)
    return list(zip(sizes, room.split([*map(_padded, sizes)]), strict=True))


def _parts(call: Head, room: Tensor, wanted: Sequence[bool]) -> Gradients:
    flat = [piece[:size] for size, piece in _pieces(call, room, wanted)]
    inputs: Any = call[:7]
    gradients = [
        part.view(x.shape) if want else None for part, x, want in zip(flat, inputs, wanted, strict=False)
    ]
    return [*gradients, flat[-1] if len(flat[-1]) else None]


def _mass(call: Head) -> Tensor:
    """The denominator of the mean."""
    live, label = reference.live_labels(call.target, call.ignore_index)
    return live.sum() if label is None or call.weight is None else (call.weight[label] * live).sum()


def _boost(call: Head) -> Tensor:
    """The grad_output to assume. A loss scaler's comes later, so float16 takes the most that is safe."""
    features, target, weight = call.features.detach(), call.target.detach(), call.weight
    if features.dtype != torch.float16:
        return reference.widen(features.new_ones(()))
    least, most = call.head_weight.detach().aminmax()
    of_weight = features.abs().sum(0, dtype=torch.float32).max().clamp(min=len(features))
    bound = torch.maximum(of_weight, 2 * torch.maximum(-least, most).float())
    if weight is not None:
        bound = bound * weight.detach().abs().max()
    if target.dim() == 2:
        bound = bound * torch.linalg.vector_norm(target, 1, 1, dtype=torch.float32).max().clamp(min=1)
    return (_FLOAT16_ROOM / bound).clamp(max=_FLOAT16_ROOM)
