"""Hands a classifier's last layer to the loss, where it pays not to make all of a batch's logits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from masking_fast._base import chunks


def head_to_fuse(model: nn.Module, example: Tensor, batch_size: int, nnz: int) -> nn.Linear | None:
    """The layer whose output is the model's, if a batch is more than one chunk.

    From now on that layer passes its input through in training mode.
    """
    head = next((layer for layer in reversed(list(model.modules())) if type(layer) is nn.Linear), None)
    if head is None or batch_size <= chunks.most_rows(head.weight, nnz) or not _is_last(head, model, example):
        return None
    head.forward = lambda input: input if head.training else F.linear(input, head.weight, head.bias)  # type: ignore[method-assign]
    return head


@torch.no_grad()
def _is_last(head: nn.Linear, model: nn.Module, example: Tensor) -> bool:
    """Some models pool their logits, scale them, or average two heads."""
    marks = torch.arange(head.out_features, dtype=example.dtype, device=example.device)[None]
    shapes = []

    def mark(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        shapes.append(output.shape)
        return marks.clone().expand_as(output)

    with head.register_forward_hook(mark):
        output = model.eval()(example)
    return shapes == [marks.shape] and torch.equal(output, marks)
