"""Problems for the fused head, small enough for any back end and yet of several chunks."""

import torch
import torch.nn.functional as F

import masking_fast as mf
from kit import problems
from masking_fast._base import chunks
from masking_fast.backends import linear_loss

OPERANDS = ("features", "head_weight", "head_bias")


def shrink_chunks(monkeypatch, rows=4):
    monkeypatch.setattr(chunks, "most_rows", lambda *_: rows)
    monkeypatch.setattr(chunks, "least_rows", lambda *_: rows)
    monkeypatch.setattr(linear_loss, "TILED_BYTES_PER_LOGIT", 10**6)


def draw(mask, batch, width=5, *, bias=True, **options):
    """Arguments for `linear_masking_loss`. Its logits are exact in every dtype."""
    problem = problems.draw(mask, batch, **options)
    like, generator = problem.pop("logits"), torch.Generator().manual_seed(batch)

    def quarters(*shape):
        return (torch.randint(-4, 5, shape, generator=generator) / 4).to(like)

    tensors = (
        quarters(batch, width),
        quarters(mask.num_classes, width),
        quarters(mask.num_classes) if bias else None,
    )
    return dict(zip(OPERANDS, tensors, strict=True)) | problem


def unfused(features, head_weight, head_bias, **arguments):
    return mf.masking_loss(F.linear(features, head_weight, head_bias), **arguments)


def twins(mask, width=5, **options):
    """A fused module, and a head and a loss of their own that start out the same."""
    torch.manual_seed(0)
    fused = mf.LinearMaskingLoss(width, mask, **options)
    with torch.no_grad():
        fused.linear.weight.mul_(6)  # sure enough to vote
    return fused, fused.to_linear(), mf.MaskingLoss(mask, **options)
