"""An audit of the labels that a run has trained on."""

from dataclasses import replace

import torch
from torch import Tensor

from masking_fast.audit.advice import Advice
from masking_fast.audit.findings import Findings, examine
from masking_fast.audit.shortlist import Shortlist
from masking_fast.data.pipeline import Pipeline
from masking_fast.mask import Mask
from masking_fast.train import ranks
from masking_fast.train.device_model import Classifier
from masking_fast.train.method import Method, Task


def shortlist_of(classifier: Classifier, images: Pipeline, labels: Tensor) -> Shortlist:
    """Each process scores its own rows, and all get the whole."""

    def own() -> list[tuple[Tensor, Shortlist]]:
        batches = classifier.predictions(images, ranks.own_rows(len(labels)))
        return [(rows, Shortlist.of_logits(logits, labels[rows])) for rows, logits in batches]

    rows, parts = zip(*(batch for batches in ranks.on_each(own) for batch in batches), strict=True)
    return Shortlist.join(parts).in_order(torch.cat(rows))


def audit_in_sample(classifier: Classifier, images: Pipeline, method: Method) -> Findings:
    """It advises dropping no flip, as one that the classifier has memorised would seem never to happen."""
    listed, task = shortlist_of(classifier, images, method.split().labels), method.task
    identity, mask = Mask.identity(task.dataset.classes), task.mask or method.learned_mask()
    found = examine(listed, identity, mask, method.predicts_labels, seen=True, checked=_checked(task))
    return replace(found, advice=replace(found.advice, drop=torch.zeros_like(found.advice.drop)))


def audit_out_of_sample(listed: Shortlist, task: Task, mask: Mask | None = None) -> Findings:
    """From cross-entropy models. Only the advice depends on the mask, so a run agrees with its proposal."""
    identity = Mask.identity(task.dataset.classes)
    found = examine(listed, identity, None, of_labels=True, checked=_checked(task))
    by_a_model = not found.wrong_share.sampled
    return replace(found, advice=Advice.of(found.counts, mask or identity, by_a_model))


def _checked(task: Task) -> Tensor | None:
    return None if task.checked is None else task.checked.true[: len(task.given)]
