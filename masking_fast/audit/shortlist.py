"""The few likeliest classes of each sample, which is all that an audit keeps of a model's outputs."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from masking_fast._base import chunks
from masking_fast._base.errors import InputError

LENGTH = 10
_CHUNK = 2**20  # numbers, which stay in cache
_SUM_TOLERANCE = 0.02
_ROUNDING = 1e-6  # how far below 0 it can leave a probability, as in 1 - p - q
_LEAST_LOG = -45.0  # which keeps products of probabilities clear of slow, subnormal floats


class Shortlist(NamedTuple):
    """`[LENGTH, N]` each. A sample's given label comes first, and then its likeliest other classes."""

    classes: Tensor
    probabilities: Tensor

    @classmethod
    def of_logits(cls, logits: Tensor, labels: Tensor) -> "Shortlist":
        """Overwrites `logits`."""
        given = logits.gather(1, labels[:, None])
        others, classes = chunks.top_k(
            logits.scatter_(1, labels[:, None], -torch.inf), min(LENGTH, logits.shape[1]) - 1
        )
        shift = torch.maximum(given, others[:, :1])
        total = logits.sub_(shift).clamp_(min=_LEAST_LOG).exp_().sum(1, keepdim=True) + (given - shift).exp()
        probabilities = (torch.cat([given, others], 1) - shift).clamp(min=_LEAST_LOG).exp() / total
        return cls(torch.cat([labels[:, None], classes], 1).T, probabilities.T)

    def in_order(self, rows: Tensor) -> "Shortlist":
        """`rows` says which sample each of the present ones is."""
        order = rows.argsort()
        return Shortlist(self.classes[:, order], self.probabilities[:, order])

    @classmethod
    def join(cls, parts: Iterable["Shortlist"]) -> "Shortlist":
        return cls(*(torch.cat(column, 1) for column in zip(*parts, strict=True)))


def shortlist(outputs: Any, labels: Tensor) -> Shortlist:
    """`outputs` is `[N, C]` logits or probabilities, as anything whose slices are arrays or tensors."""
    return Shortlist.join(Shortlist.of_logits(logits, labels[rows]) for rows, logits in _as_logits(outputs))


def _as_logits(outputs: Any) -> Iterator[tuple[slice, Tensor]]:
    count, classes = outputs.shape
    whole = None  # what a row sums to, or 0 for logits
    for rows in chunks.split(count, max(_CHUNK // classes, 1)):
        part = outputs[rows]
        if isinstance(part, Tensor):
            part = part.detach().to("cpu", torch.float32, copy=True)
        else:
            part = torch.from_numpy(np.array(part, np.float32, order="C"))
        least, most = part.aminmax()
        if not (least.isfinite() and most.isfinite()):
            if len(odd := (~part.amax(1).isfinite()).nonzero()):
                raise InputError(f"the outputs are not finite in row {rows.start + int(odd[0])}")
            part.clamp_(min=torch.finfo(part.dtype).min)  # -inf rules a class out.
        if whole is None:
            whole = _whole(part) if least >= -_ROUNDING else 0
        if whole:
            odd = (part.sum(1) / whole - 1).abs() > _SUM_TOLERANCE
            if odd.any() or least < -_ROUNDING:
                row = rows.start + int((odd | (part.amin(1) < -_ROUNDING)).byte().argmax())
                raise InputError(f"the outputs look like probabilities, but row {row} is no distribution")
            part.clamp_(min=1e-30).log_()
        yield rows, part


def _whole(part: Tensor) -> int:
    """Of outputs that are not negative: 1 for probabilities, 100 for percentages, and 0 for logits."""
    if part.max() <= 1 + _SUM_TOLERANCE:
        return 1
    return 100 if part.min() < 1 and ((part.sum(1) / 100 - 1).abs() <= _SUM_TOLERANCE).all() else 0
