"""`masked_elbo` with its structure term. Adam learns the transition.

The support is wider than the mask. The diagonal has a head start, which fades over the first 30% of the run.
"""

import math

import torch
from torch import Tensor, nn, optim

from masking_fast.functional import masked_elbo
from masking_fast.loss import tempering
from masking_fast.sparse.layout import locate
from masking_fast.train.method import Method, Task
from masking_fast.train.theta import transition_of, widen
from masking_fast.transition import Transition

TRAVEL = 10.0  # Adam's peak rate times the steps.
DIAGONAL, OFF_MASK = 2.0, 1e-3  # The start of a cell, against 1 for a flip on the mask.
HEAD_START, HEAD_START_SHARE = 5.0, 0.3


class MaskingElbo(Method):
    uses_mask = True
    capturable = True
    lead: Tensor
    stays: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.mask = task.require_mask()
        self.support, self.leak = widen(self.mask)
        self.alpha, self.beta = tempering(self.mask)
        true, given = self.support.indices()
        start = torch.full((self.support.nnz,), OFF_MASK)
        start[locate(self.mask.layout(), self.support.layout())[0]] = 1
        start[true == given] = DIAGONAL
        self.theta = nn.Parameter(start.log())
        self.register_buffer("stays", (true == given).float(), persistent=False)
        self.register_buffer("lead", torch.tensor(math.log(HEAD_START)))

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        theta = self.theta + self.lead * self.stays
        options = {"support": self.support, "leak": self.leak, "alpha": self.alpha, "beta": self.beta}
        return -masked_elbo(logits, labels, theta, self.mask, **options).mean()  # type: ignore[arg-type]

    def optimizers(self, steps: int) -> list[optim.Optimizer]:
        return [optim.Adam([self.theta], TRAVEL / steps)]

    def after_step(self, done: float) -> None:
        self.lead.fill_(math.log(HEAD_START) * max(0, 1 - done / HEAD_START_SHARE))

    def transition(self) -> Transition:
        return transition_of(self.theta, self.support, self.leak)


METHOD = MaskingElbo
