"""MASKING with a teacher: one run with `MaskingPlus`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from masking_fast import plus
from masking_fast.mask import Mask
from masking_fast.ops.estimator import MOST_CLASSES_WITHOUT_MASK
from masking_fast.train.device_model import Classifier
from masking_fast.train.method import Method, target_and_checked
from masking_fast.transition import Transition


class MaskingPlus(Method):
    uses_mask = True
    learns_mask_up_to = MOST_CLASSES_WITHOUT_MASK
    views = 2
    capturable = True
    takes_checked = True

    def prepare(self, classifier: Classifier) -> None:
        self.plus = plus.MaskingPlus(
            classifier.model, self.task.mask or self.task.dataset.classes, transition=self.task.start
        )

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.plus.criterion(logits, *target_and_checked(labels))

    def loss(self, classifier: Classifier, views: Sequence[Tensor], labels: Tensor, done: Any) -> Tensor:
        logits, other_view = classifier(views[0]), classifier.inputs(views[1])
        target, checked = target_and_checked(labels)
        with classifier.mixed_precision():
            return self.plus(logits, target, other_view, done, checked)

    def transition(self) -> Transition:
        return self.plus.transition()

    def learned_mask(self) -> Mask | None:
        return self.plus.learned_mask() if self.task.mask is None else None


METHOD = MaskingPlus
