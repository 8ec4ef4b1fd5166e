"""`MaskingLoss`, fixed at the transition that `--noise` drew the labels from."""

from masking_fast._base.errors import InputError
from masking_fast.loss import MaskingLoss
from masking_fast.train.method import Task
from masking_fast.train.methods.masking import Masking


class Oracle(Masking):
    uses_mask = False
    takes_checked = False

    @staticmethod
    def build_criterion(task: Task) -> MaskingLoss:
        if task.noise is None:
            raise InputError("the oracle method is given the true transition, so it needs a --noise")
        return MaskingLoss(task.noise.support, transition=task.noise, learn=False)


METHOD = Oracle
