"""`MaskingLoss`, which learns the transition during the run."""

from torch import Tensor

from masking_fast.loss import MaskingLoss
from masking_fast.mask import Mask
from masking_fast.ops.estimator import MOST_CLASSES_WITHOUT_MASK
from masking_fast.train.method import Method, Task, target_and_checked
from masking_fast.transition import Transition


class Masking(Method):
    uses_mask = True
    learns_mask_up_to = MOST_CLASSES_WITHOUT_MASK
    capturable = True
    takes_checked = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.criterion = self.build_criterion(task)

    @staticmethod
    def build_criterion(task: Task) -> MaskingLoss:
        return MaskingLoss(task.mask or task.dataset.classes, transition=task.start)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.criterion(logits, *target_and_checked(labels))

    @property
    def fusable(self) -> MaskingLoss:
        return self.criterion

    def transition(self) -> Transition:
        return self.criterion.transition()

    def learned_mask(self) -> Mask | None:
        return self.criterion.learned_mask() if self.task.mask is None else None


METHOD = Masking
