"""The `_extra_state` of a loss that learns: what its state was saved with, one byte in each number.

It holds the format version, the count of passes, and hashes of the mask, the support and the class names.
The numbers are floats, so that they survive any average of states. Every 16-bit float holds a byte exactly.
"""

import hashlib
import json
from typing import NamedTuple

import torch
from torch import Tensor

from masking_fast.mask import Mask

FORMAT_VERSION = 2
_HASH = 16  # bytes


class Stamp(NamedTuple):
    version: int
    cells: bytes  # a hash of the mask and the support
    names: bytes  # a hash of the class names, or zeros
    passes: int  # the backward passes that it has learned from; version 1 does not say

    @classmethod
    def of(cls, mask: Mask, support: Mask, passes: int = 0) -> "Stamp":
        cells = hashlib.sha256(mask.digest() + support.digest()).digest()
        names = hashlib.sha256(json.dumps(mask.classes).encode()).digest() if mask.classes else bytes(_HASH)
        return cls(FORMAT_VERSION, cells[:_HASH], names[:_HASH], passes)

    @classmethod
    def read(cls, saved: Tensor) -> "Stamp":
        version, *rest = map(round, saved[: 1 + 2 * _HASH].tolist())
        if version not in (1, FORMAT_VERSION):
            raise ValueError(
                f"this loss's state has format version {version}, and this release reads up to version "
                f"{FORMAT_VERSION}; upgrade masking-fast"
            )
        passes = sum(digit * 256**place for place, digit in enumerate(saved[1 + 2 * _HASH :].tolist()))
        return cls(version, bytes(rest[:_HASH]), bytes(rest[_HASH:]), max(round(passes), 0))

    def tensor(self) -> Tensor:
        content = [self.version, *self.cells, *self.names, *self.passes.to_bytes(8, "little")]
        return torch.tensor(content, dtype=torch.float32, device="cpu")

    def support_among(self, mask: Mask, *supports: Mask) -> Mask:
        """The one that the state was saved with. It raises if none was, or if the classes differ."""
        for support in supports:
            if (ours := Stamp.of(mask, support)).cells == self.cells:
                if ours.names != self.names and any(ours.names) and any(self.names):
                    raise ValueError(
                        "this loss's state was saved with a mask of other class names, or another order"
                    )
                return support
        raise ValueError(f"this loss's state was saved with another mask or support than {mask}")
