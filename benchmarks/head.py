"""The contestants of a head and its loss. Each step gives the gradients of the features, θ and the head."""

from functools import partial

import torch
import torch.nn.functional as F

import masking_fast as mf
from benchmarks import cases, peers
from benchmarks.inputs import ALPHA, BETA, LEAK, STRUCTURE_WEIGHT


def forward_of(name, case, inputs):
    """A function of the features, the target, θ, the head's weight and its bias; and the θ that it takes."""
    mask, reduction = inputs.mask, "none" if case.op == "head-none" else "mean"
    options = {"leak": LEAK, "alpha": ALPHA, "beta": BETA, "structure_weight": STRUCTURE_WEIGHT}
    options["reduction"] = reduction
    if name == cases.OURS:
        return lambda x, y, theta, *head: mf.linear_masking_loss(
            x, *head, y, theta, mask, **options
        ), inputs.theta
    if name == cases.MODULE:
        module = mf.LinearMaskingLoss(case.width, mask, reduction=reduction, device="meta")
        module.linear.weight, module.linear.bias = inputs.head
        return lambda x, y, *_: module(x, y), None

    if name == cases.UNFUSED:
        loss, theta = partial(mf.masking_loss, mask=mask, **options), inputs.theta
    elif name == cases.DENSE:
        tables = peers.Tables(mask, inputs.logits.device)
        loss, theta = (
            partial(peers.dense_loss, tables=tables),
            tables.pad(inputs.theta.detach()).requires_grad_(),
        )
    else:
        loss, theta = lambda logits, y, _: F.cross_entropy(logits, y, reduction=reduction), None

    def forward(x, y, theta, *head):
        return loss(F.linear(x, *head), y, theta)

    compiles = name == cases.COMPILED_CROSS_ENTROPY
    return torch.compile(forward, fullgraph=True, dynamic=False) if compiles else forward, theta
