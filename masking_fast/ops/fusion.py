"""Runs a loss on logits that are yet to be made: fused with the head, unless they fit in one chunk."""

from collections.abc import Sequence

import torch
from torch import Tensor

from masking_fast._base import chunks
from masking_fast.backends import KERNELS, choose
from masking_fast.backends.jobs import Elbo, Head, inputs_of
from masking_fast.backends.linear_loss import most_rows, products_of
from masking_fast.ops import dispatch
from masking_fast.ops.learners import Learner

Operands = tuple[Tensor, Tensor, Tensor | None]  # as checks.head_operands returns them


def phantom(features: Tensor, classes: int) -> Tensor:
    """Stands for the logits wherever only their shape, dtype and device count. It takes no memory."""
    return features.detach()[:, :1].expand(-1, classes)


def tempered(operands: Operands, temperature: Tensor | None) -> Operands:
    """Those whose logits are divided by `temperature`."""
    if temperature is None:
        return operands
    features, weight, bias = operands
    return features / temperature, weight, None if bias is None else bias / temperature


def logits_of(operands: Operands, rows: Tensor) -> Tensor:
    features, weight, bias = operands
    return torch.nn.functional.linear(features.index_select(0, rows), weight, bias)


def products(head_weight: Tensor) -> chunks.Products:
    """The fastest for this head."""
    return products_of(KERNELS[choose(head_weight.T)])


def head_job(operands: Operands, loss: Elbo) -> Head:
    job = Head(*operands, loss.target, loss.theta, loss.leak, loss.weight, loss.options, "")
    trained = [name for name, x in inputs_of(job).items() if x is not None and x.requires_grad]
    return job._replace(trained=" ".join(trained)) if torch.is_grad_enabled() else job


def run(operands: Operands, loss: Elbo, row_shape: Sequence[int], learner: Learner | None = None) -> Tensor:
    job = head_job(operands, loss)
    one_chunk = chunks.least_rows(job.head_weight) if dispatch.tiles(job) else most_rows(job)
    if chunks.is_emulated(job.head_weight):
        one_chunk = min(one_chunk, chunks.MOST_EMULATED // max(job.head_weight.numel(), 1))
    result = dispatch.run(job if len(job.features) > one_chunk else job.unfused(), learner)
    return result if job.options.reduction else result.reshape(row_shape)
