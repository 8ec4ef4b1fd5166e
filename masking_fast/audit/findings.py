"""The audit itself."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from masking_fast._base.errors import InputError, require_known
from masking_fast.audit.advice import Advice
from masking_fast.audit.flips import Counts, Voters
from masking_fast.audit.shortlist import Shortlist, shortlist
from masking_fast.audit.undo import emission, undo
from masking_fast.data.arrays import class_numbers
from masking_fast.mask import Classes, Mask
from masking_fast.transition import Transition

CROSS_ENTROPY, MASKING = "cross-entropy", "masking"
ROUNDS = 3  # Undoing a transition sharpens the votes for the next.


@dataclass(frozen=True)
class Findings:
    """`given`, `suggested` and `score` have an item for each sample, in the order of the outputs.

    `score` is the chance that the given label is wrong, and `suggested` the likeliest other class.
    """

    transition: Transition
    advice: Advice
    given: Tensor
    suggested: Tensor
    score: Tensor

    @property
    def suspects(self) -> Tensor:
        """Every sample's row, likeliest error first."""
        return self.score.argsort(descending=True, stable=True)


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
        labels: the `[N]` given labels.
        mask: the flips that are held possible. With none, the advice proposes one.
        trained_with: `"masking"` if the model predicts the true class, and not the given label.
        classes: their names, unless the mask has them.
    """
    require_known("trained_with", trained_with, (CROSS_ENTROPY, MASKING))
    outputs = (
        outputs if hasattr(outputs, "shape") and not hasattr(outputs, "to_numpy") else np.asarray(outputs)
    )
    if len(outputs.shape) != 2 or outputs.shape[0] == 0 or outputs.shape[1] < 2:
        raise InputError(
            f"the outputs must have shape [N, C] with at least 2 classes, got {list(outputs.shape)}"
        )
    count, width = outputs.shape
    if mask is not None and not isinstance(mask, Mask):
        raise InputError(f"mask must be a Mask, got {type(mask).__name__}")
    blank = Mask.identity(width if classes is None else classes)
    for name, other in (("classes", blank), ("the mask", mask or blank)):
        if other.num_classes != width:
            raise InputError(f"the outputs have {width:,} classes, and {name} {other.num_classes:,}")
    listed = shortlist(outputs, class_numbers("labels", labels, count, width))
    return examine(listed, blank, mask and mask | blank, trained_with == CROSS_ENTROPY)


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
