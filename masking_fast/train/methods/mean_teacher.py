"""Mean teacher (Tarvainen and Valpola, NeurIPS 2017): agree with an averaged model that sees another crop.

The averaged model has no dropout. The trained model is the one that is scored and saved.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from masking_fast.teacher import Teacher
from masking_fast.train.device_model import Classifier
from masking_fast.train.methods.noisy import Noisy

WEIGHT = 4.0  # Of the squared distance between the two predictions.
RAMP = 0.5  # The share of the run in which that weight grows.


class MeanTeacher(Noisy):
    views = 2
    capturable = True

    def prepare(self, classifier: Classifier) -> None:
        self.teacher = Teacher(classifier.model)

    def loss(self, classifier: Classifier, views: Sequence[Tensor], labels: Tensor, done: Any) -> Tensor:
        logits = classifier(views[0])
        with classifier.mixed_precision():
            taught = self.teacher(classifier.inputs(views[1]), done)
        distance = (logits.softmax(1) - taught.softmax(1)).square().sum(1).mean()
        left = torch.as_tensor(1 - done / RAMP).clamp(min=0)
        return self(logits, labels) + WEIGHT * (-5 * left**2).exp() * distance


METHOD = MeanTeacher
