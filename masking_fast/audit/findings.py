"""The audit: from a model's outputs and the given labels to `Findings`.

1. One pass keeps each sample's given label and its nine likeliest other classes (shortlist.py), so memory
   grows with N, and not with N·C.
2. Row y of the transition is the histogram of the labels of the samples that are most surely y (flips.py).
3. A model trained with cross-entropy predicts the given label, q = p @ T. undo.py recovers p, which
   sharpens step 2. The two steps take turns until the transition settles.
4. A sample's score is 1 − P(true class = label | input, label).
5. If some checked rows form a random sample (sampling.py), they calibrate the scores (calibration.py) and
   measure the share of wrong labels (share.py).
"""

import math
import numbers
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from masking_fast._base.errors import InputError, require_known
from masking_fast.audit import sampling, share
from masking_fast.audit.advice import Advice
from masking_fast.audit.calibration import Calibration, calibrate, shifted_to
from masking_fast.audit.flips import Counts, Voters
from masking_fast.audit.shortlist import Shortlist, shortlist
from masking_fast.audit.undo import emission, undo
from masking_fast.data.arrays import PADDING, as_array, class_numbers
from masking_fast.mask import Classes, Mask
from masking_fast.transition import Transition

CROSS_ENTROPY, MASKING = "cross-entropy", "masking"
# Undoing a transition sharpens the votes for the next, until it moves by less than this total variation.
MOST_ROUNDS, SETTLED = 3, 0.005


@dataclass(frozen=True)
class Findings:
    """What `audit_labels` returns. Samples count in the order of the flattened labels.

    Attributes:
        score: for each sample, the chance that its label is wrong. It is 0 or 1 once checked, and 0 for
            padding.
        given, suggested, checked: for each sample, its label, the likeliest other class and the verified
            class, or -100.
        transition, advice, wrong_share: a `Transition`, an `Advice` and a `WrongShare`.
        sample: the checked rows that count as a random sample.
        counts: the rate of every flip that was seen.
        disagreement: the share of labels that are not the model's likeliest class.
    """

    transition: Transition
    advice: Advice
    given: Tensor
    suggested: Tensor
    score: Tensor
    wrong_share: share.WrongShare
    checked: Tensor
    sample: Tensor
    counts: Counts
    disagreement: float
    _own_score: Tensor = field(repr=False)  # before any check, and without the padding

    @property
    def suspects(self) -> Tensor:
        """Every sample's row, likeliest error first. Padding is left out."""
        rows = self.score.argsort(descending=True, stable=True)
        return rows[self.given[rows] != PADDING]

    def to_check(self, n: int = share.ROWS_TO_CHECK) -> Tensor:
        """The next `n` rows for a person to check: a random sample that favours doubtful and rare labels.

        Check them in order, and record the right labels too.
        """
        if not isinstance(n, numbers.Integral) or n < 0:
            raise InputError(f"n must be a whole number from 0, got {n!r}")
        (rows,) = (self.given != PADDING).nonzero().T
        rows = rows[sampling.priority(sampling.worth_of(self._own_score, self.given[rows])).argsort()]
        return rows[self.checked[rows] == PADDING][:n]


def audit_labels(
    outputs: Any,
    labels: Any,
    mask: Mask | None = None,
    *,
    trained_with: str = CROSS_ENTROPY,
    classes: Classes | None = None,
    checked: Any = None,
) -> Findings:
    """Finds which labels are wrong, how labels flip, and which flips a mask should allow.

    Args:
        outputs: logits or probabilities, which may be percentages or sum to 255. They are `[N, C]`, or for
            tokens and pixels `[B, C, …]` or `[B, …, C]`. A logit of `-inf` rules its class out. A
            memory-mapped array is read once, a few rows at a time.
        labels: the given labels, as class numbers or names. -100 marks padding.
        mask: the flips that you expect. With none, the advice proposes a mask.
        trained_with: `"masking"` if the model predicts the true class, and not the given label.
        classes: the class names, unless the mask has them.
        checked: like `labels`, the true class where a person has verified it, and `None`, NaN or -100
            elsewhere. The outputs must come from a model that has not trained on these answers.
    """
    require_known("trained_with", trained_with, (CROSS_ENTROPY, MASKING))
    if not hasattr(outputs, "shape") or hasattr(outputs, "to_numpy"):
        outputs = as_array("the outputs", outputs)
    labels = as_array("labels", labels)
    axis = class_axis(tuple(outputs.shape), labels.shape)
    width = outputs.shape[axis]
    if mask is not None and not isinstance(mask, Mask):
        raise InputError(f"mask must be a Mask, got {type(mask).__name__}")
    blank = Mask.identity(width if classes is None else classes)
    for name, other in (("classes", blank), ("the mask", mask or blank)):
        if other.num_classes != width:
            raise InputError(f"the outputs have {width:,} classes, and {name} {other.num_classes:,}")
    if len(outputs.shape) > 2:
        labels = labels.ravel()
    names, count = blank.classes or (mask or blank).classes, math.prod(outputs.shape) // width
    if labels.dtype.kind in "OU" and labels.ndim == 1:
        labels = _numbered(labels.tolist(), names)
    given = class_numbers("labels", labels, count, width, padded=True)
    if not (kept := given != PADDING).any():
        raise InputError("every label is padding")
    true = None if checked is None else checked_numbers(checked, count, width, names)[kept]
    listed = shortlist(outputs, given, axis)
    found = examine(listed, blank, mask and mask | blank, trained_with == CROSS_ENTROPY, checked=true)
    return replace(
        found,
        given=given,
        suggested=given.masked_scatter(kept, found.suggested),
        score=found.score.new_zeros(count).masked_scatter(kept, found.score),
        checked=given.masked_scatter(kept, found.checked),
        sample=kept.nonzero()[found.sample, 0],
    )


def checked_numbers(checked: Any, count: int, classes: int, names: list[str] | None) -> Tensor:
    """Class numbers, with -100 for None, NaN, pandas' NA, a blank and a masked item."""
    if np.ma.isMaskedArray(checked):
        checked = checked.tolist()
    # As objects, since NumPy would turn a NaN among names into text.
    array = as_array("checked", np.array(checked, object) if isinstance(checked, list | tuple) else checked)
    if array.dtype.kind in "OU":
        filled = [PADDING if is_blank(label) else label for label in array.ravel().tolist()]
        array = as_array("checked", _numbered(filled, names))
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), PADDING, array)
    return class_numbers("checked", array.ravel(), count, classes, padded=True)


def is_blank(label: Any) -> bool:
    return not label if isinstance(label, str) else str(label) in ("None", "nan", "<NA>")


def class_axis(outputs: tuple[int, ...], labels: tuple[int, ...]) -> int:
    """Of outputs and labels of these shapes: axis 1, as in `F.cross_entropy`, or the last."""
    fits = [axis for axis in {1, len(outputs) - 1} if outputs[:axis] + outputs[axis + 1 :] == labels]
    axes = [1] if len(outputs) == 2 else fits if len(outputs) > 2 else []
    if len(axes) > 1:
        raise InputError(f"either axis of {list(outputs)} may hold the classes: pass the outputs as [N, C]")
    if not axes or 0 in outputs or outputs[axes[0]] < 2:
        raise InputError(
            f"the outputs must have shape [N, C], [B, C, …] or [B, …, C] with at least 2 classes, got "
            f"{list(outputs)} for labels of {list(labels)}"
        )
    return axes[0]


def _numbered(labels: list[Any], names: list[str] | None) -> list[Any]:
    number_of = {name: number for number, name in enumerate(names or ())}
    if strays := [label for label in labels if isinstance(label, str) and label not in number_of]:
        cause = (
            "is not among the classes"
            if names
            else "is no class number: pass classes, in the order of the outputs, with such labels"
        )
        raise InputError(f"the label {strays[0]!r} {cause}")
    return [number_of.get(label, label) if isinstance(label, str) else label for label in labels]


def examine(
    outputs: Shortlist,
    identity: Mask,
    mask: Mask | None,
    of_labels: bool,
    *,
    checked: Tensor | None = None,
    seen: bool = False,
) -> Findings:
    """`of_labels`: the model predicts the given label. `seen`: it has trained on the checked rows."""
    count, given, beliefs = identity.num_classes, outputs.classes[0].clone(), outputs
    undone = None
    for _ in range(MOST_ROUNDS):
        voters = Voters.of(beliefs, count)
        counts = Counts.of_votes(voters.true, given[voters.sample], voters.votes, count)
        evidence = counts.topped_up(voters, outputs) if of_labels else counts
        transition = evidence.transition(mask, identity.classes or count)
        if not of_labels or (undone is not None and transition.distance(undone) < SETTLED):
            break
        beliefs, undone = undo(outputs, transition), transition
    suggested, own_score, of_suggested = _suspicions(beliefs, transition)

    checked = torch.full_like(given, PADDING) if checked is None else checked
    is_checked, score, rows = checked != PADDING, own_score, given[:0]
    is_wrong = is_checked & (checked != given)
    against = outputs.probabilities[1] > 2 * outputs.probabilities[0]  # Flat outputs show nothing.
    wrong_share = share.from_outputs(score, of_suggested * against, is_checked, is_wrong)
    if (sample := sampling.find_sample(is_checked, is_wrong, score, given, seen)) is not None:
        answered = is_checked[sample.rows]
        rows = sample.rows[answered]
        if seen:  # The scores of the checked rows give their answers away.
            flat = is_wrong[rows].double().mean()
            predicted = Calibration(flat.expand(len(given)), flat.expand(len(rows)))
        else:
            predicted = calibrate(score, given, suggested, rows, is_wrong[rows])
        wrong_share = share.from_sample(sample, predicted, is_checked, is_wrong)
        score = shifted_to(score if seen else predicted.score, is_checked, is_wrong, wrong_share.estimate)
        counts = Counts.of_checked(
            given, suggested, score, rows, checked[rows], sample.chance[answered], count
        )
        transition = counts.transition(mask, identity.classes or count)
    advice = Advice.of(counts, mask or identity, by_a_model=sample is None)
    suggested, score = checked.where(is_wrong, suggested), is_wrong.double().where(is_checked, score)
    disagreement = float((outputs.probabilities[1] > outputs.probabilities[0]).double().mean())
    return Findings(
        transition,
        advice,
        given,
        suggested,
        score,
        wrong_share,
        checked,
        rows,
        counts,
        disagreement,
        own_score,
    )


def _suspicions(beliefs: Shortlist, transition: Transition) -> tuple[Tensor, Tensor, Tensor]:
    """By Bayes' rule: each sample's likeliest other class, the chance that its label is wrong, and the
    chance that this class is right."""
    classes, chances = beliefs
    joint = chances.double() * emission(transition)(classes, classes[:1]).clamp(min=1e-30)
    unlisted = (1 - chances.sum(0)).clamp(min=0) * transition.leak / transition.support.num_classes
    wrong, (best, place) = joint[1:].sum(0) + unlisted, joint[1:].max(0, keepdim=True)
    score = torch.sigmoid(wrong.log() - joint[0].log())
    return classes[1:].gather(0, place)[0], score, score * best[0] / wrong
