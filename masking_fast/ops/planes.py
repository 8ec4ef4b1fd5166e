"""`[B, C, ...]` logits, as a segmentation model gives them.

A loss module's kernels for hard targets read them as they lie. For any other job they are turned into rows.
Torch's own copy would read them a class at a time, and take longer than the loss.
"""

import math
from typing import Any

import torch
from torch import Tensor

from masking_fast.backends import KERNELS
from masking_fast.ops import dispatch

LEAST_SIDE, LEAST_SIZE = 12, 2**16  # below either, torch's copy is as quick


def suit_kernels(logits: Tensor, target: Any, classes: int) -> bool:
    """Whether they can go to the kernels for hard targets as they are."""
    if logits.dim() < 3 or type(target) is not Tensor or torch.compiler.is_compiling():
        return False
    batch, found, *pixels = logits.shape
    fits = found == classes and target.shape == (batch, *pixels) and math.prod(pixels) >= LEAST_SIDE
    labels = target.dtype == torch.int64 and target.device == logits.device and target.is_contiguous()
    return (
        fits
        and labels
        and logits.is_contiguous()
        and dispatch.eager_backend(logits, "loss of pixels") is not None
    )


def classes_last(tensor: Any) -> Any:
    """The same values and shape, with each pixel's classes side by side where a kernel is quicker at that."""
    if type(tensor) is not Tensor or tensor.dim() < 3 or torch.compiler.is_compiling():
        return tensor
    batch, classes, *pixels = tensor.shape
    large = tensor.numel() >= LEAST_SIZE and min(classes, math.prod(pixels)) >= LEAST_SIDE
    dense = tensor.layout == torch.strided and tensor.is_contiguous()
    if large and dense and (backend := dispatch.eager_backend(tensor, "transpose")):
        return _Transposed.apply(tensor.flatten(2), backend).view(batch, *pixels, classes).movedim(-1, 1)
    return tensor


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: Tensor, backend: str) -> Tensor:
        ctx.backend, out = backend, KERNELS[backend].empty_like(matrices.mT)
        KERNELS[backend].transpose(matrices, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        usable = dispatch.is_plain(grad_output) and grad_output.is_contiguous()
        return _Transposed.apply(grad_output, ctx.backend) if usable else grad_output.mT, None
