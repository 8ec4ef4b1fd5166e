"""Plain cross-entropy on the given labels."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from masking_fast.loss import MaskingLoss
from masking_fast.mask import Mask
from masking_fast.train.method import Method
from masking_fast.transition import Transition


class Noisy(Method):
    predicts_labels = True
    capturable = True

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)

    @cached_property
    def fusable(self) -> MaskingLoss:
        return MaskingLoss(Mask.identity(len(self.task.dataset.classes)), learn=False)

    def transition(self) -> Transition:
        classes = self.task.dataset.classes
        return Transition(Mask.identity(classes), torch.ones(len(classes)))

    def backend(self, logits: Tensor) -> str:
        return "torch"


METHOD = Noisy
