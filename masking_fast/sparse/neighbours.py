"""Each class's nearest classes, in memory that grows with C and not with its square."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from masking_fast._base import chunks


def class_vectors(embeddings: Any) -> Tensor:
    """`embeddings` as float32 rows of unit length."""
    try:
        given = (
            embeddings.detach() if isinstance(embeddings, Tensor) else torch.from_numpy(np.array(embeddings))
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"embeddings must be a matrix of numbers: {error}") from None
    if given.dim() != 2 or given.numel() == 0:
        raise ValueError(f"embeddings must have shape [C, D], got {list(given.shape)}")
    given = given.to(torch.promote_types(given.dtype, torch.float32))
    largest = given.abs().amax(1, keepdim=True)
    if len(odd := (~largest.isfinite() | (largest == 0)).nonzero()):
        raise ValueError(f"embeddings has no direction in row {int(odd[0, 0])}, which is zero or not finite")
    unit = (given / largest).float()  # so that no square overflows
    return unit.div_(unit.norm(dim=1, keepdim=True))


def nearest(unit: Tensor, k: int) -> Tensor:
    """`[C, k]`: for each row, the others with the largest cosines."""
    found = torch.empty(len(unit), k, dtype=torch.int64, device=unit.device)
    for rows, cosines in chunks.logits(unit, unit, None):
        cosines.diagonal(rows.start).fill_(-torch.inf)
        found[rows] = chunks.top_k(cosines, k)[1]
    return found
