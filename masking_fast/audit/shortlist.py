"""The few likeliest classes of each sample, which is all that an audit keeps of a model's outputs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from masking_fast._base import chunks
from masking_fast._base.errors import InputError
from masking_fast.data.arrays import as_array

LENGTH = 10
_CHUNK = 2**20  # numbers, which stay in cache
_SUM_TOLERANCE = 0.02
_WHOLES = (100, 255, 1000, 65535)  # Probabilities come on these scales too.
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


def shortlist(outputs: Any, labels: Tensor, axis: int = 1) -> Shortlist:
    """`outputs` is logits or probabilities with the classes on `axis`, as anything whose slices are arrays
    or tensors. `labels` is flat. Samples whose label is negative are left out."""
    each, parts = len(labels) // outputs.shape[0], []
    whole = None  # what a row sums to, or 0 for logits
    for batch in chunks.split(outputs.shape[0], max(_CHUNK // (outputs.shape[axis] * each), 1)):
        rows, part = torch.arange(batch.start * each, batch.stop * each), _as_floats(outputs[batch])
        part = part.movedim(axis, -1).reshape(len(rows), -1)
        if not (kept := labels[rows] >= 0).all():
            rows, part = rows[kept], part[kept]
        if not len(rows):
            continue
        least, most = part.aminmax()
        if not (least.isfinite() and most.isfinite()):
            if len(odd := rows[~part.amax(1).isfinite()]):
                raise InputError(f"the outputs are not finite in row {int(odd[0])}")
            part.clamp_(min=torch.finfo(part.dtype).min)  # -inf rules a class out.
        if whole is None:
            whole, rounded = _scale(part, outputs) if least >= -_ROUNDING else (0, False)
        if whole:
            if len(odd := rows[~_sums_to(part, whole, rounded) | (part.amin(1) < -_ROUNDING)]):
                raise InputError(
                    f"the outputs look like probabilities, but row {int(odd[0])} is no distribution"
                )
            (part.div_(part.sum(1, keepdim=True)) if rounded else part).clamp_(min=1e-30).log_()
        parts.append(Shortlist.of_logits(part, labels[rows]))
    return Shortlist.join(parts)


def _as_floats(part: Any) -> Tensor:
    """A float32 copy."""
    if isinstance(part, Tensor):
        return part.detach().to_dense().to("cpu", torch.float32, copy=True)
    if (array := as_array("the outputs", part)).dtype.kind in "OSU":
        raise InputError("the outputs must be one dense tensor or NumPy array of numbers")
    return torch.from_numpy(np.array(array, np.float32, order="C"))


def _scale(part: Tensor, outputs: Any) -> tuple[int, bool]:
    """Of outputs that are not negative: what each row sums to, or 0 for logits; and if it was rounded."""
    if part.max() <= 1 + _SUM_TOLERANCE:
        return 1, False
    rounded = bool((part == part.round()).all())
    for whole in _WHOLES:
        if part.min() < whole / 100 and _sums_to(part, whole, rounded).all():
            return whole, rounded
    if "uint" in str(getattr(outputs, "dtype", "")):
        raise InputError(
            "the outputs are unsigned, but no probabilities on a known scale: pass them as floats"
        )
    return 0, False


def _sums_to(part: Tensor, whole: int, rounded: bool) -> Tensor:
    lost = min(part.shape[1], whole / 2) if rounded else 0  # Each cell may have lost up to 1.
    return (part.sum(1) - whole).abs() <= _SUM_TOLERANCE * whole + lost
