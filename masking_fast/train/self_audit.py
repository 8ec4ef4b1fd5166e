"""An audit of the labels that a run has trained on, by its own classifier."""

from dataclasses import replace

import torch
from torch import Tensor

from masking_fast.audit.findings import Findings, examine
from masking_fast.audit.shortlist import Shortlist
from masking_fast.data.pipeline import Pipeline
from masking_fast.mask import Mask
from masking_fast.train import ranks
from masking_fast.train.classifier import Classifier
from masking_fast.train.method import Method
from masking_fast.transition import Transition


def shortlist_of(classifier: Classifier, images: Pipeline, labels: Tensor) -> Shortlist:
    """Each process scores its own rows, and all get the whole."""

    def own() -> list[tuple[Tensor, Shortlist]]:
        batches = classifier.predictions(images, ranks.own_rows(len(labels)))
        return [(rows, Shortlist.of_logits(logits, labels[rows])) for rows, logits in batches]

    rows, parts = zip(*(batch for batches in ranks.on_each(own) for batch in batches), strict=True)
    return Shortlist.join(parts).in_order(torch.cat(rows))


def audit_run(classifier: Classifier, images: Pipeline, method: Method, transition: Transition) -> Findings:
    """It advises dropping no flip, as one that the classifier has memorised would seem never to happen."""
    listed, identity = (
        shortlist_of(classifier, images, method.split().labels),
        Mask.identity(classifier.card.classes),
    )
    mask = method.task.mask or method.learned_mask()
    found = examine(listed, identity, mask, method.predicts_labels, seen=True)
    return replace(found, advice=replace(found.advice, drop=torch.zeros_like(found.advice.drop)))
