"""The one training loop, which every method runs in."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from rich.progress import Progress, TaskID
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from masking_fast.data.pipeline import Batch, Pipeline, split_batches
from masking_fast.train.hardware import memory_format
from masking_fast.train.method import Method
from masking_fast.train.models import ModelCard
from masking_fast.train.recipe import Recipe, build_schedule
from masking_fast.train.settings import Settings

CHECK_EVERY = 20  # Steps between looks at the loss, each of which makes the host wait for a GPU.
BATCH_NORM_MEMORY = 100  # In a run of fewer steps, BatchNorm's running statistics lag behind the weights.


@dataclass(frozen=True)
class Epoch:
    """One epoch's figures. `train_loss` is the mean loss of the labels trained on."""

    epoch: int
    train_loss: float
    test_accuracy: float


class Loop:
    """Trains `model` with `method`. The test split is scored after each epoch, and decides nothing."""

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        card: ModelCard,
        recipe: Recipe,
        settings: Settings,
        accelerator: Accelerator,
    ) -> None:
        self.card, self.recipe, self.settings, self.accelerator = card, recipe, settings, accelerator
        self.method = method.to(accelerator.device)
        self.labels = method.labels()
        self.memory_format = memory_format(accelerator)
        self.steps = settings.epochs * len(split_batches(self.labels, recipe.batch_size))

        model.to(accelerator.device, memory_format=self.memory_format)  # type: ignore[call-overload]
        optimizer = recipe.build_optimizer(model)
        schedule = build_schedule(optimizer, self.steps)
        self.model, self.optimizer, self.schedule = accelerator.prepare(model, optimizer, schedule)

    def run(self, train: Pipeline, test: Pipeline, progress: Progress) -> Iterator[Epoch]:
        """Train, yielding after each epoch."""
        bar = progress.add_task(self.settings.method, total=self.steps)
        for epoch in range(1, self.settings.epochs + 1):
            loss = self._train_epoch(train, epoch, progress, bar)
            if epoch == self.settings.epochs and self.steps < BATCH_NORM_MEMORY:
                update_bn((self._inputs(pixels) for _, pixels in self._batches(train, epoch)), self.model)
            yield Epoch(epoch, loss, self._accuracy(test, epoch))
        progress.remove_task(bar)

    def _train_epoch(self, train: Pipeline, epoch: int, progress: Progress, bar: TaskID) -> float:
        self.model.train()
        device = self.accelerator.device
        total, seen = torch.zeros((), device=device), 0
        for step, (indices, pixels) in enumerate(self._batches(train, epoch)):
            loss = self.method(self.model(self._inputs(pixels)), self.labels[indices].to(device))
            self.optimizer.zero_grad()
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.schedule.step()
            self.method.after_step()

            total += loss.detach() * len(indices)
            seen += len(indices)
            progress.advance(bar)
            if step % CHECK_EVERY == 0:
                self._require_finite(total, "loss", epoch)
                label = f"{self.settings.method}, epoch {epoch}/{self.settings.epochs}"
                progress.update(bar, description=f"{label}, loss {total.item() / seen:.3f}")
        self._require_finite(total, "loss", epoch)
        return total.item() / seen

    @torch.no_grad()
    def _accuracy(self, test: Pipeline, epoch: int) -> float:
        self.model.eval()
        labels = self.method.task.dataset.test.labels
        correct = 0
        for indices, pixels in test.plain(self.recipe.batch_size):
            logits = self.model(self._inputs(pixels))
            self._require_finite(logits, "test predictions", epoch)
            correct += int((logits.argmax(1).cpu() == labels[indices]).sum())
        return correct / len(labels)

    def _batches(self, train: Pipeline, epoch: int) -> Iterator[Batch]:
        settings = self.settings
        return train.augmented(self.recipe.batch_size, seed=settings.seed, epoch=epoch, flip=settings.flip)

    def _inputs(self, pixels: Tensor) -> Tensor:
        inputs = self.card.normalise(pixels.to(self.accelerator.device))
        return inputs.contiguous(memory_format=self.memory_format)

    def _require_finite(self, values: Tensor, what: str, epoch: int) -> None:
        if not values.isfinite().all():
            raise FloatingPointError(
                f"training diverged, with non-finite {what} in epoch {epoch}: "
                f"try a --learning-rate below {self.recipe.learning_rate:g}"
            )
