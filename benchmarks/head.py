"""The contestants of a head and its loss. Each step gives the gradients of the features and the head."""

import torch
import torch.nn.functional as F

import masking_fast as mf
from benchmarks import cases, ours

CHUNKS = {
    cases.CHUNKED: {},
    cases.CHUNKED_COMPACT: {"batch_chunk_size": 512, "chunking_method": None, "acc_policy": "compact"},
}


def forward_of(name, case, inputs):
    """A function of the features, the target, θ, the head's weight and its bias; and the θ that it takes."""
    mask, reduction = inputs.mask, "none" if case.op == "head-none" else "mean"
    options = ours.WITH_STRUCTURE | {"reduction": reduction}
    if name == cases.MODULE:
        criterion = ours.aged(mf.MaskingLoss(mask, reduction=reduction), inputs.logits.device)
        return lambda x, y, _, *head: criterion.fused(x, *head, y), None
    if name == cases.OURS:
        return lambda x, y, theta, *head: mf.linear_masking_loss(
            x, *head, y, theta, mask, **options
        ), inputs.theta
    if name == cases.UNFUSED:
        return lambda x, y, theta, *head: mf.masking_loss(
            F.linear(x, *head), y, theta, mask, **options
        ), inputs.theta
    if name in CHUNKS:
        keywords = {"reduction": reduction, "options": torch.nn.LinearCrossEntropyOptions(**CHUNKS[name])}
        return lambda x, y, _, weight, bias: F.linear_cross_entropy(
            x, weight, y, linear_bias=bias, **keywords
        ), None
    return lambda x, y, _, *head: F.cross_entropy(F.linear(x, *head), y, reduction=reduction), None
