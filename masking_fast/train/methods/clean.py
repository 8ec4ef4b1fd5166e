"""The ceiling: cross-entropy on the labels as they were before `--noise`."""

from torch import Tensor

from masking_fast.train.methods.noisy import Noisy


class Clean(Noisy):
    def labels(self) -> Tensor:
        return self.task.dataset.train.labels


METHOD = Clean
