"""MentorNet's predefined curriculum (Jiang et al., ICML 2018): samples with a large loss count less.

weight = clip(1 − (loss − threshold) / SLOPE, 0, 1), where the threshold follows a percentile of the losses
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from accelerate.utils import reduce
from torch import Tensor

from masking_fast.train.classifier import Classifier
from masking_fast.train.method import Task
from masking_fast.train.methods.noisy import Noisy

PERCENTILE, SLOPE, DECAY = 0.75, 1.0, 0.95
BURN_IN = 0.2  # The share of the run in which all samples count alike.


class MentorNet(Noisy):
    threshold: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.register_buffer("threshold", torch.tensor(float(len(task.dataset.classes))).log())

    def loss(self, classifier: Classifier, views: Sequence[Tensor], labels: Tensor, done: float) -> Tensor:
        losses = F.cross_entropy(classifier(views[0]), labels, reduction="none")
        seen = losses.detach()
        self.threshold.lerp_(reduce(seen.sort().values[int(PERCENTILE * len(seen))], "mean"), 1 - DECAY)
        if done < BURN_IN:
            return losses.mean()
        return (losses * (1 - (seen - self.threshold) / SLOPE).clamp(0, 1)).mean()


METHOD = MentorNet
