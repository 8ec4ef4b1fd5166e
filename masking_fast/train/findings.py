"""An audit of the labels that a run has trained on, by its own classifier."""

import torch

from masking_fast.audit.findings import Findings, examine
from masking_fast.audit.shortlist import Shortlist
from masking_fast.data.pipeline import Pipeline
from masking_fast.mask import Mask
from masking_fast.train import ranks
from masking_fast.train.classifier import Classifier
from masking_fast.train.method import Method
from masking_fast.transition import Transition


def audit_run(classifier: Classifier, images: Pipeline, method: Method, transition: Transition) -> Findings:
    """Each process scores its own rows."""
    labels = method.split().labels

    def own() -> list[tuple[torch.Tensor, Shortlist]]:
        batches = classifier.predictions(images, ranks.own_rows(len(labels)))
        return [(rows, Shortlist.of_logits(logits, labels[rows])) for rows, logits in batches]

    rows, parts = zip(*(batch for batches in ranks.on_each(own) for batch in batches), strict=True)
    order = torch.cat(rows).argsort()
    listed = Shortlist(*(column[:, order] for column in Shortlist.join(parts)))
    identity, mask = Mask.identity(classifier.card.classes), method.task.mask
    return examine(
        listed, identity, mask, method.predicts_labels, None if method.predicts_labels else transition
    )
