"""For modules whose running statistics must survive `.to(bfloat16)`."""

from collections.abc import Callable

from torch import Tensor


def keeping_dtype(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For `nn.Module._apply`: moves a tensor wherever `convert` would, and leaves its dtype alone."""

    def move(tensor: Tensor) -> Tensor:
        moved = convert(tensor)
        return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

    return move
