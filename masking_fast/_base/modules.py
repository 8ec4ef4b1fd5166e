"""For modules whose running statistics must survive `.to(bfloat16)` and `to_empty`."""

from collections.abc import Callable

import torch
from torch import Tensor


def keeping_values(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For `nn.Module._apply`: moves a tensor wherever `convert` would, with its dtype and any values."""

    def move(tensor: Tensor) -> Tensor:
        moved = convert(tensor)
        if moved.dtype != tensor.dtype:
            moved = torch.empty_like(moved, dtype=tensor.dtype)
        return moved if moved is tensor or tensor.is_meta else moved.copy_(tensor)

    return move
