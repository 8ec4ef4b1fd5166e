"""Transposes a batch of matrices, a tile to a block."""

import triton
import triton.language as tl


@triton.jit
def transpose_tiles(
    matrices: tl.tensor,
    out: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    block, down, across = tl.program_id(0).to(tl.int64), tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    origin = block // (down * across) * height * width
    row = (block // across % down * ROWS + tl.arange(0, ROWS))[:, None]
    column = (block % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < height) & (column < width)
    tl.store(
        out + origin + column * height + row,
        tl.load(matrices + origin + row * width + column, inside),
        inside,
    )
