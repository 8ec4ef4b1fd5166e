"""What the loop asks of a training method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn, optim

from masking_fast import backends
from masking_fast.data.dataset import Dataset, Split
from masking_fast.loss import MaskingLoss
from masking_fast.mask import Mask
from masking_fast.train.checked import Checked
from masking_fast.train.device_model import Classifier
from masking_fast.transition import Transition


@dataclass(frozen=True)
class Task:
    """The problem that every method is set: the data, its training split after any noise, and the mask."""

    dataset: Dataset
    given: Split
    noise: Transition | None
    mask_name: str | None
    mask: Mask | None
    start: Transition | None = None  # of an earlier run, to go on from
    checked: Checked | None = None  # only for a method that `takes_checked`

    def require_mask(self) -> Mask:
        if self.mask is None:
            raise ValueError("this method needs a mask, and none was named or learned")
        return self.mask


def target_and_checked(labels: Tensor) -> tuple[Tensor, Tensor | None]:
    """A batch's labels, as the losses take them."""
    return (labels, None) if labels.dim() == 1 else (labels[:, 0], labels[:, 1])


class Method(nn.Module, ABC):
    """Turns a batch of logits into a loss.

    The loop moves it to the device, averages its gradients over the processes, and checkpoints it.
    """

    uses_mask: ClassVar[bool] = False
    learns_mask_up_to: ClassVar[int] = 0
    """With no more classes than this, it needs no mask to be named or proposed."""
    takes_checked: ClassVar[bool] = False
    """Whether its `labels` may be `[B, 2]`, with checked labels. See `target_and_checked`."""
    predicts_labels: ClassVar[bool] = False
    """Whether its classifier predicts the given label, and not the true class."""
    default_estimate: ClassVar[str | None] = None
    """If set, the method starts from a `noisy` run's weights and its estimate of the transition."""
    views: ClassVar[int] = 1
    """How many crops of each image its `loss` is given."""
    capturable: ClassVar[bool] = False
    """Whether a GPU may replay `loss` as a graph: it makes no host sync, and keeps its state in tensors."""
    epochs: int
    """Those of the run. It is set before `prepare`."""

    def __init_subclass__(cls) -> None:
        """A class with a loss of its own does not inherit what its parent says of another loss."""
        own = vars(cls).keys()
        if own & {"forward", "loss"}:
            for name in {"fusable", "capturable", "takes_checked"} - own:
                setattr(cls, name, vars(Method)[name])

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    @abstractmethod
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The batch's mean loss."""

    def loss(self, classifier: Classifier, views: Sequence[Tensor], labels: Tensor, done: Any) -> Tensor:
        """The same from pixels, for a method that needs more than logits.

        `done` is the share of the run that is over: a float, or for a `capturable` method maybe a 0-d tensor.
        """
        if (last := classifier.fused) is None or (criterion := self.fusable) is None:
            return self(classifier(views[0]), labels)
        inputs = classifier.inputs(views[0])
        with classifier.mixed_precision():
            head = last.features(inputs).float(), last.layer.weight, last.layer.bias
            return criterion.fused(*head, *target_and_checked(labels))

    @abstractmethod
    def transition(self) -> Transition:
        """How the method now believes that labels flip."""

    def learned_mask(self) -> Mask | None:
        """The mask that it has learned, if it was given none."""
        return None

    @property
    def fusable(self) -> MaskingLoss | None:
        """A criterion that does what `forward` does, and so may be fused with the classifier's head."""
        return None

    def split(self) -> Split:
        """The images and labels to train on."""
        return self.task.given

    def start_from(self, estimate: Tensor) -> None:
        """Receives the noisy run's `[C, C]` log-probabilities before the first step."""

    def prepare(self, classifier: Classifier) -> None:
        """Receives the classifier before the first step, and before a checkpoint is loaded."""

    def optimizers(self, steps: int) -> list[optim.Optimizer]:
        """For its own parameters, in a run of `steps`. The loop steps and schedules them."""
        return []

    def after_step(self, done: float) -> None:
        """Called when the share `done` of the run is over. Random draws here agree in every process."""

    def backend(self, logits: Tensor) -> str:
        """What computes the loss of such logits."""
        return backends.choose(logits)
