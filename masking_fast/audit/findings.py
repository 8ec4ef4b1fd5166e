"""The audit itself."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from masking_fast._base.errors import InputError, require_known
from masking_fast.audit.advice import Advice
from masking_fast.audit.flips import Counts, Voters
from masking_fast.audit.shortlist import Shortlist, shortlist
from masking_fast.audit.undo import emission, undo
from masking_fast.data.arrays import PADDING, as_array, class_numbers
from masking_fast.mask import Classes, Mask
from masking_fast.transition import Transition

CROSS_ENTROPY, MASKING = "cross-entropy", "masking"
ROUNDS = 3  # Undoing a transition sharpens the votes for the next.


@dataclass(frozen=True)
class Findings:
    """`given`, `suggested` and `score` have an item for each sample, in the order of the outputs.

    `score` is the chance that the given label is wrong, and `suggested` the likeliest other class.
    Labels of several axes count as flattened. Padding has a score of 0, and -100 for both classes.
    """

    transition: Transition
    advice: Advice
    given: Tensor
    suggested: Tensor
    score: Tensor

    @property
    def suspects(self) -> Tensor:
        """Every sample's row, likeliest error first. Padding is left out."""
        rows = self.score.argsort(descending=True, stable=True)
        return rows[self.given[rows] != PADDING]


def audit_labels(
    outputs: Any,
    labels: Any,
    mask: Mask | None = None,
    *,
    trained_with: str = CROSS_ENTROPY,
    classes: Classes | None = None,
) -> Findings:
    """Finds how labels flip, which flips a mask should allow, and which labels are wrong.

    Args:
        outputs: `[N, C]` logits or probabilities, best from a model that has not trained on these samples.
            An array may be memory-mapped: it is read once, a few rows at a time.
            With labels of several axes, they are `[B, C, …]` or `[B, …, C]`.
        labels: the `[N]` given labels, as class numbers or names. -100 marks padding.
        mask: the flips that are held possible. With none, the advice proposes one.
        trained_with: `"masking"` if the model predicts the true class, and not the given label.
        classes: their names, unless the mask has them.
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
    if labels.dtype.kind in "OU" and labels.ndim == 1:
        labels = _numbered(labels.tolist(), blank.classes or (mask or blank).classes)
    given = class_numbers("labels", labels, math.prod(outputs.shape) // width, width, padded=True)
    if not (kept := given != PADDING).any():
        raise InputError("every label is padding")
    found = examine(
        shortlist(outputs, given, axis), blank, mask and mask | blank, trained_with == CROSS_ENTROPY
    )
    score = found.score.new_zeros(len(given)).masked_scatter(kept, found.score)
    return replace(found, given=given, suggested=given.masked_scatter(kept, found.suggested), score=score)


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
    outputs: Shortlist, identity: Mask, mask: Mask | None, of_labels: bool, known: Transition | None = None
) -> Findings:
    """`of_labels`: the model predicts the given label. If it does not, its transition may be `known`."""
    count, given, beliefs = identity.num_classes, outputs.classes[0], outputs
    for _ in range(ROUNDS if of_labels else 1):
        voters = Voters.of(beliefs, count)
        counts = Counts.of_votes(voters.true, given[voters.sample], voters.votes, count)
        evidence = counts.topped_up(voters, outputs) if of_labels else counts
        transition = known or evidence.transition(mask, identity.classes or count)
        if of_labels:
            beliefs = undo(outputs, transition)
    advice = Advice.of(counts, mask or identity, by_a_model=True)
    return Findings(transition, advice, given.clone(), *_suspicions(beliefs, transition))


def _suspicions(beliefs: Shortlist, transition: Transition) -> tuple[Tensor, Tensor]:
    """By Bayes' rule: each sample's likeliest other class, and the chance that its label is wrong."""
    classes, chances = beliefs
    joint = chances.double() * emission(transition)(classes, classes[:1]).clamp(min=1e-30)
    unlisted = (1 - chances.sum(0)).clamp(min=0) * transition.leak / transition.support.num_classes
    wrong = joint[1:].sum(0) + unlisted
    suggested = classes[1:].gather(0, joint[1:].argmax(0, keepdim=True))[0]
    return suggested, torch.sigmoid(wrong.log() - joint[0].log())
