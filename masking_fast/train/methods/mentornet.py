"""MentorNet's predefined curriculum (Jiang et al., ICML 2018): samples with a large loss count less.

weight = clip(1 − (loss − threshold) / SLOPE, 0, 1), where the threshold follows a percentile of the losses

The paper has one threshold, and noise that treats all classes alike. Under other noise some labels have a
high loss even when right, and one threshold would drop their whole class. So each label has its own.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import reduce
from torch import Tensor

from masking_fast.train.device_model import Classifier
from masking_fast.train.method import Task
from masking_fast.train.methods.noisy import Noisy

PERCENTILE, SLOPE = 0.7, 1.0
RATE = 0.2  # A threshold moves by this times the excess share of its label's losses that lie above it.
BURN_IN = 0.2  # The share of the run in which all samples count alike.


class MentorNet(Noisy):
    capturable = True
    threshold: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        classes = len(task.dataset.classes)
        self.register_buffer("threshold", torch.full((classes,), float(classes)).log())

    def loss(self, classifier: Classifier, views: Sequence[Tensor], labels: Tensor, done: Any) -> Tensor:
        losses = F.cross_entropy(classifier(views[0]), labels, reduction="none")
        excess = losses.detach() - self.threshold[labels]
        votes = torch.stack([(excess > 0).float() - (1 - PERCENTILE), torch.ones_like(excess)])
        above, count = reduce(votes.new_zeros(2, len(self.threshold)).index_add(1, labels, votes), "sum")
        self.threshold += RATE * above / count.clamp(min=1)
        weights = 1 - (excess / SLOPE).clamp(0, 1) * (done >= BURN_IN)
        return (losses * weights).sum() / weights.sum().clamp(min=1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (key := f"{prefix}threshold") in state_dict:  # Version 0.1 saved one threshold for all labels.
            state_dict[key] = state_dict[key].expand_as(self.threshold)
        super()._load_from_state_dict(state_dict, prefix, *args)


METHOD = MentorNet
