"""F-correction (Patrini et al., CVPR 2017): the transition is a `noisy` run's estimate, and stays fixed."""

import torch
from torch import Tensor, nn

from masking_fast.data.structures import named_mask
from masking_fast.functional import masking_loss
from masking_fast.train.method import Method, Task
from masking_fast.train.theta import transition_of
from masking_fast.transition import Transition


class FCorrection(Method):
    default_estimate = "anchor"
    capturable = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.support = named_mask("full", task.dataset.classes)
        self.theta = nn.Parameter(torch.zeros(self.support.nnz), requires_grad=False)

    def start_from(self, estimate: Tensor) -> None:
        self.theta.detach().copy_(estimate.flatten())

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return masking_loss(logits, labels, self.theta, self.support, structure_weight=0.0)

    def transition(self) -> Transition:
        return transition_of(self.theta, self.support)


METHOD = FCorrection
