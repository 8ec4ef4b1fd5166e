"""S-adaptation (Goldberger and Ben-Reuven, ICLR 2017): Adam trains a `noisy` run's estimate further.

It has no mask.
"""

from torch import optim

from masking_fast.train.method import Task
from masking_fast.train.methods.f_correction import FCorrection

TRAVEL = 10.0  # Adam's peak rate times the steps: twice how far a logit can move, in a run of any length.


class SAdaptation(FCorrection):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.theta.requires_grad_()

    def optimizers(self, steps: int) -> list[optim.Optimizer]:
        return [optim.Adam([self.theta], TRAVEL / steps)]


METHOD = SAdaptation
