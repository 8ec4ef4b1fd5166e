"""Mean teacher (Tarvainen and Valpola, NeurIPS 2017): agree with an averaged model that sees another crop."""

import math
from collections.abc import Sequence

from torch import Tensor

from masking_fast.teacher import Teacher
from masking_fast.train.classifier import Classifier
from masking_fast.train.methods.noisy import Noisy

WEIGHT = 4.0  # Of the squared distance between the two predictions.
RAMP = 0.5  # The share of the run in which that weight grows.


class MeanTeacher(Noisy):
    views = 2

    def prepare(self, classifier: Classifier) -> None:
        self.teacher = Teacher(classifier.model)

    def loss(self, classifier: Classifier, views: Sequence[Tensor], labels: Tensor, done: float) -> Tensor:
        logits = classifier(views[0])
        with classifier.mixed_precision():
            taught = self.teacher(classifier.inputs(views[1]), done)
        distance = (logits.softmax(1) - taught.softmax(1)).square().sum(1).mean()
        return self(logits, labels) + WEIGHT * math.exp(-5 * max(0, 1 - done / RAMP) ** 2) * distance


METHOD = MeanTeacher
