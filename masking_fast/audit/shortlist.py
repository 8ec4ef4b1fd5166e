"""The few likeliest classes of each sample, which is all that an audit keeps of a model's outputs."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from masking_fast._base import chunks
from masking_fast._base.errors import InputError
from masking_fast.data.arrays import as_array

LENGTH = 10
_CHUNK = 2**21  # numbers, which stay in cache
_SUM_TOLERANCE = 0.02
_WHOLES = (100, 255, 1000, 65535)  # Probabilities come on these scales too.
_ROUNDING = 1e-6  # how far below 0 it can leave a probability, as in 1 - p - q
_LEAST_LOG, _LEAST_CHANCE = -80.0, 3e-20  # These keep exponentials and products clear of slow subnormals.
_VECTOR = 32  # Rows of a multiple of this many floats are reduced fastest.


class Shortlist(NamedTuple):
    """`[LENGTH, N]` each. A sample's given label comes first, and then its likeliest other classes."""

    classes: Tensor
    probabilities: Tensor

    @classmethod
    def of_logits(cls, logits: Tensor, labels: Tensor) -> "Shortlist":
        """Overwrites `logits`."""
        weights = logits.sub_(logits.amax(1, keepdim=True)).clamp_(min=_LEAST_LOG).exp_()
        return cls.of_weights(weights, weights.sum(1), labels)

    @classmethod
    def of_weights(cls, weights: Tensor, total: Tensor, labels: Tensor) -> "Shortlist":
        """From float32 probabilities on any scale, and each row's sum."""
        likeliest = _largest(weights, min(LENGTH, weights.shape[1]))
        passed = (likeliest[:, :-1] == labels[:, None]).cumsum(1) > 0
        classes = torch.cat([labels[:, None], likeliest[:, 1:].where(passed, likeliest[:, :-1])], 1)
        return cls(classes.T, (weights.gather(1, classes) / total[:, None]).clamp_(min=_LEAST_CHANCE).T)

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
        if whole is None:
            _require_finite(part, rows)
            whole, rounded = _scale(part, outputs) if part.min() >= -_ROUNDING else (0, False)
        if not whole:
            _require_finite(part, rows)
            parts.append(Shortlist.of_logits(part.clone(), labels[rows]))
            continue
        total = part.sum(1)
        if len(odd := rows[~_near(total, whole, rounded * part.shape[1]) | (part.amin(1) < -_ROUNDING)]):
            _require_finite(part, rows)
            raise InputError(f"the outputs look like probabilities, but row {int(odd[0])} is no distribution")
        parts.append(Shortlist.of_weights(part, total, labels[rows]))
    return Shortlist.join(parts)


def _largest(weights: Tensor, k: int) -> Tensor:
    """The columns of `weights.topk(k, 1)`, several times as fast. No weight may be negative.

    Fold a row into a table: its k largest lie in the k columns with the largest maxima.
    """
    classes = weights.shape[1]
    width = (math.isqrt(classes * k) // _VECTOR + 1) * _VECTOR
    if classes < 2 * width:
        return _by_sorting(weights, k)
    end = classes // width * width
    maxima = weights[:, :end].unflatten(1, (-1, width)).amax(1)
    maxima[:, : classes - end].clamp_(min=weights[:, end:])
    columns = (_by_sorting(maxima, k)[:, None] + torch.arange(0, classes, width)[:, None]).flatten(1)
    past_the_end = columns[:, -k:] >= classes
    columns[:, -k:].masked_fill_(past_the_end, 0)
    candidates = weights.gather(1, columns)
    candidates[:, -k:].masked_fill_(past_the_end, -torch.inf)
    return columns.gather(1, _by_sorting(candidates, k))


def _by_sorting(weights: Tensor, k: int) -> Tensor:
    """NumPy sorts integers with SIMD. Positive floats sort as their bits do, and the last bits can carry the
    column, which at worst exchanges weights that agree to three or four digits."""
    width = weights.shape[1]
    bits = (1 << width.bit_length()) - 1
    keys = (weights.view(torch.int32) | bits).sub_(torch.arange(width, dtype=torch.int32))
    keys.numpy().sort()
    return (~keys[:, -k:].flip(1) & bits).long()


def _require_finite(part: Tensor, rows: Tensor) -> None:
    """-inf may rule a class out, but not all of them."""
    if len(odd := rows[~part.amax(1).isfinite()]):
        raise InputError(f"the outputs are not finite in row {int(odd[0])}")


def _as_floats(part: Any) -> Tensor:
    """As float32. It may be the caller's own memory, so it must not be written."""
    if isinstance(part, Tensor):
        return part.detach().to_dense().to("cpu", torch.float32).contiguous()
    if (array := as_array("the outputs", part)).dtype.kind in "OSU":
        raise InputError("the outputs must be one dense tensor or NumPy array of numbers")
    return torch.from_numpy(np.require(array, np.float32, ["C", "A", "W"]))


def _scale(part: Tensor, outputs: Any) -> tuple[int, bool]:
    """Of outputs that are not negative: what each row sums to, or 0 for logits; and if it was rounded."""
    if part.max() <= 1 + _SUM_TOLERANCE:
        return 1, False
    rounded = bool((part == part.round()).all())
    for whole in _WHOLES:
        if part.min() < whole / 100 and _near(part.sum(1), whole, rounded * part.shape[1]).all():
            return whole, rounded
    if "uint" in str(getattr(outputs, "dtype", "")):
        raise InputError(
            "the outputs are unsigned, but no probabilities on a known scale: pass them as floats"
        )
    return 0, False


def _near(total: Tensor, whole: int, rounded_cells: int) -> Tensor:
    """Each rounded cell may have lost up to 1."""
    return (total - whole).abs() <= _SUM_TOLERANCE * whole + min(rounded_cells, whole / 2)
