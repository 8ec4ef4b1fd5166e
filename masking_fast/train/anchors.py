"""The transition as a model trained on the noisy labels sees it (Patrini et al., CVPR 2017).

Row y is the model's prediction for an anchor: an image that it finds surely of class y.
"""

import torch
from torch import Tensor

from masking_fast.data.pipeline import Pipeline
from masking_fast.train import ranks
from masking_fast.train.device_model import Classifier

SURER_SHARE = 0.3  # Of a class's share of the images: the 97th percentile at 10 classes, the 99.7th at 100.


def estimate_transition(classifier: Classifier, images: Pipeline, count: int, estimate: str) -> Tensor:
    """`[C, C]` log-probabilities. Of `count` images, `anchor` takes the surest, `percentile` a lesser."""
    classes = len(classifier.card.classes)
    rank = 1 if estimate == "anchor" else max(1, round(SURER_SHARE * count / classes))

    def own_surest() -> tuple[Tensor, Tensor]:
        kept = [(torch.empty(0, classes), torch.empty(0, classes, dtype=torch.long))]
        for rows, logits in classifier.predictions(images, ranks.own_rows(count)):
            kept.append((logits.log_softmax(1), rows[:, None].expand_as(logits)))
            if (len(kept) - 1) * classifier.batch_size >= rank:  # So memory does not grow with N×C.
                kept = [_surest(kept, rank)]
        return _surest(kept, rank)

    anchors = _surest(ranks.on_each(own_surest), rank)[1][-1].tolist()
    return ranks.on_main(
        lambda: torch.cat([logits.log_softmax(1) for _, logits in classifier.predictions(images, anchors)])
    )


def _surest(parts: list[tuple[Tensor, Tensor]], rank: int) -> tuple[Tensor, Tensor]:
    """For each class, the `rank` highest scores in descending order, and their rows."""
    scores, rows = (torch.cat(column) for column in zip(*parts, strict=True))
    best = scores.topk(min(rank, len(scores)), dim=0)
    return best.values, rows.gather(0, best.indices)
