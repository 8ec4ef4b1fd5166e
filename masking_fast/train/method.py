"""What the loop asks of a training method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor, nn

from masking_fast import backends
from masking_fast.data.dataset import Dataset
from masking_fast.data.errors import InputError
from masking_fast.data.masks import named_mask
from masking_fast.data.noise import corrupt, named_noise
from masking_fast.mask import Mask
from masking_fast.train.settings import Settings
from masking_fast.transition import Transition


@dataclass(frozen=True)
class Task:
    """The problem that every method is set: the data, its labels after any noise, and the mask."""

    dataset: Dataset
    given_labels: Tensor
    noise: Transition | None
    mask: Mask | None

    @classmethod
    def from_settings(cls, dataset: Dataset, settings: Settings) -> "Task":
        labels, noise, mask = dataset.train.labels, None, None
        if settings.noise is not None:
            noise = named_noise(settings.noise, dataset.classes)
            labels, mask = corrupt(labels, noise, settings.seed), noise.support
        if settings.mask is not None:
            mask = named_mask(settings.mask, dataset.classes)
        return cls(dataset, labels, noise, mask)

    def require_mask(self) -> Mask:
        if self.mask is None:
            raise InputError("this method needs to know which flips are possible: name a --mask or a --noise")
        return self.mask


class Method(nn.Module, ABC):
    """Turns a batch of logits into a loss. The loop moves it to the device and trains only the classifier."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    @abstractmethod
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The batch's mean loss."""

    @abstractmethod
    def transition(self) -> Transition:
        """How the method now believes that labels flip."""

    def labels(self) -> Tensor:
        """The label to train on, for each training image."""
        return self.task.given_labels

    def after_step(self) -> None:
        """Called after each step of the classifier, for a method to step optimisers of its own."""

    def backend(self, logits: Tensor) -> str:
        """What computes the loss of such logits."""
        return backends.choose(logits)
