"""The model's formulas on dense C×C matrices, sharing no code with the library."""

import math

import torch
import torch.nn.functional as F


def transition(transition_logits, support):
    cells = support.to_dense()
    dense = transition_logits.new_full((*transition_logits.shape[:-1], *cells.shape), -math.inf)
    dense[..., cells] = transition_logits
    return dense.softmax(-1)


def tempered_sigmoid(s, alpha=0.05, beta=0.005):
    return 1 / (1 + torch.exp(-(s - alpha) / beta))


def transition_structure(transition_logits, support, alpha=0.05, beta=0.005):
    return tempered_sigmoid(transition(transition_logits, support)[..., support.to_dense()], alpha, beta)


def structure_term(transition_logits, mask, support, alpha, beta):
    u = (transition(transition_logits, support) - alpha) / beta
    cross_entropy = -torch.where(mask.to_dense(), F.logsigmoid(u), F.logsigmoid(-u))
    return cross_entropy[..., support.to_dense()].sum(-1) / mask.num_classes


def transition_product(logits, transition_logits, mask, *, leak=0.0):
    flips = (1 - leak) * transition(transition_logits, mask) + leak / mask.num_classes
    return (logits.softmax(1)[:, :, None] * flips).sum(1).log()


def masking_loss(
    logits,
    target,
    transition_logits,
    mask,
    *,
    support=None,
    leak=0.0,
    alpha=0.05,
    beta=0.005,
    structure_weight=1e-3,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
):
    support = mask if support is None else support
    classes = mask.num_classes
    weight = logits.new_ones(classes) if weight is None else weight
    if target.is_floating_point():
        kept = count = logits.new_ones(len(logits))
    else:
        kept = target != ignore_index
        target = F.one_hot(target * kept, classes).to(logits)
        count = kept * (target @ weight)
    target = (1 - label_smoothing) * target + label_smoothing / classes
    log_p = transition_product(logits, transition_logits, support, leak=leak)
    structure = structure_term(transition_logits, mask, support, alpha, beta)
    rows = -(weight * target * log_p).sum(1) * kept + count * structure_weight * structure
    return {"none": rows, "sum": rows.sum(), "mean": rows.sum() / count.sum()}[reduction]


def masked_elbo(logits, target, transition_logits, mask, **options):
    return -masking_loss(logits, target, transition_logits, mask, reduction="none", **options)


def cross_entropy(logits, target, transition_logits, mask, structure_weight, **options):
    """`F.cross_entropy` under the signature of `masking_loss`."""
    return F.cross_entropy(logits, target, **options)
