"""Runs a loss on logits that are yet to be made: fused with the head, unless they fit in one chunk."""

from collections.abc import Sequence

from torch import Tensor

from masking_fast._base import chunks
from masking_fast.backends import KERNELS, choose
from masking_fast.backends.jobs import Elbo, Head
from masking_fast.backends.linear_loss import products_of
from masking_fast.ops import dispatch

Operands = tuple[Tensor, Tensor, Tensor | None]  # as checks.head_operands returns them


def phantom(features: Tensor, classes: int) -> Tensor:
    """Stands for the logits wherever only their shape, dtype and device count. It takes no memory."""
    return features.detach()[:, :1].expand(-1, classes)


def products(head_weight: Tensor) -> chunks.Products:
    """The fastest for this head."""
    return products_of(KERNELS[choose(head_weight.T)])


def run(operands: Operands, loss: Elbo, row_shape: Sequence[int]) -> Tensor:
    call = Head.of(operands, loss)
    if dispatch.tiles(call):
        fused = len(call.features) > chunks.least_rows(call.head_weight)
    else:
        fused = len(call.features) > chunks.most_rows(call.head_weight, call.layout.nnz)
    result = dispatch.run(call if fused else call.unfused())
    return result if call.reduction else result.reshape(row_shape)
