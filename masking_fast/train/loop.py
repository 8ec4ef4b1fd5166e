"""The one training loop, which every method runs in.

A step's images, crops, learning rate and random draws are functions of the seed and the step's number.
So the weights, the optimisers and that number are all that a checkpoint needs.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from rich.progress import Progress
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from masking_fast.data.pipeline import Pipeline, draw_epoch
from masking_fast.train.batches import Pass, plan_steps
from masking_fast.train.device_model import Classifier
from masking_fast.train.graphs import Graphed
from masking_fast.train.method import Method
from masking_fast.train.recipe import Recipe
from masking_fast.train.settings import Settings

CHECK_EVERY = 20  # Steps between looks at the loss and the clock. Each makes the host wait for a GPU.
BATCH_NORM_MEMORY = 100  # In a run of fewer steps, BatchNorm's running statistics lag behind the weights.

Views = tuple[Tensor, ...]
"""The pixels of one batch, in each of the crops that the method asks for."""


@dataclass
class Position:
    """How far a run has come. `loss_sum` covers the present epoch, and `history` those that are over."""

    step: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)


class Objective(nn.Module):
    """The classifier and the method as one module, so that one all-reduce serves the gradients of both."""

    def __init__(self, classifier: Classifier, method: Method) -> None:
        super().__init__()
        method.prepare(classifier)
        self.classifier, self.method = classifier, method.to(classifier.device)

    def forward(self, views: Sequence[Tensor], labels: Tensor, done: float | Tensor) -> Tensor:
        return self.method.loss(self.classifier, views, labels, done)


class Loop:
    """Trains `classifier` with `method`."""

    def __init__(
        self,
        classifier: Classifier,
        method: Method,
        recipe: Recipe,
        settings: Settings,
        accelerator: Accelerator,
    ) -> None:
        self.recipe, self.settings, self.accelerator = recipe, settings, accelerator
        method.epochs = recipe.epochs
        self.objective = Objective(classifier, method)
        self.replica = accelerator.prepare_model(self.objective)
        self.labels = method.task.checked.labels if method.task.checked else method.split().labels
        self.steps_per_epoch = len(self._plan(torch.arange(len(self.labels))))
        self.steps = recipe.epochs * self.steps_per_epoch
        self.optimizers = [*recipe.build_optimizers(classifier.model), *method.optimizers(self.steps)]
        self.peak_rates = [group["lr"] for group in self._groups()]
        self.scaler = torch.amp.GradScaler(classifier.device.type, enabled=recipe.precision == "fp16")
        self.graphed = None
        if settings.cuda_graph:
            self.graphed = Graphed(self._backprop, self.objective.parameters(), recipe.batch_size)
        self.position = Position()
        self.clock = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": asdict(self.position),
            "objective": self.objective.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = Position(**state["position"])
        self.objective.load_state_dict(state["objective"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.scaler.load_state_dict(state["scaler"])

    def run(
        self,
        images: Pipeline,
        score: Callable[[], dict[str, float]],
        save: Callable[[dict[str, Any]], None],
        progress: Progress,
    ) -> Iterator[dict[str, float]]:
        """Train on, and yield each epoch's figures. Those of `score` decide nothing."""
        position = self.position
        bar = progress.add_task(self.settings.method, total=self.steps, completed=position.step)
        for epoch in range(len(position.history) + 1, self.recipe.epochs + 1):
            progress.update(bar, description=f"{self.settings.method}, epoch {epoch}/{self.recipe.epochs}")
            try:
                for _ in self._train_epoch(images, epoch, save):
                    progress.advance(bar)
                figures = {"epoch": epoch, "train_loss": position.loss_sum / len(self.labels), **score()}
                position.history.append(figures)
                position.loss_sum = 0.0
                self._checkpoint(save)
            except FloatingPointError as error:
                raise FloatingPointError(
                    f"training diverged, with {error} in epoch {epoch}: "
                    f"try a --learning-rate below {self.recipe.learning_rate:g}"
                ) from None
            self.accelerator.log(figures, step=position.step)
            yield figures
        progress.remove_task(bar)
        self.graphed = None  # Frees the graph's memory now: it refers back to this loop.

    def _train_epoch(
        self, images: Pipeline, epoch: int, save: Callable[[dict[str, Any]], None]
    ) -> Iterator[None]:
        drawn = (
            len(self.labels),
            self.settings.seed,
            epoch,
            self.settings.mirrors,
            self.recipe.alternates_flips,
        )
        orders, draws = zip(
            *(draw_epoch(*drawn, view=view) for view in range(self.objective.method.views)), strict=True
        )
        plan = self._plan(orders[0])
        batches = [[rows for rows, _ in passes] for passes in plan]
        first = self.position.step - (epoch - 1) * self.steps_per_epoch
        pixels = zip(*(images.augmented(list(chain(*batches[first:])), own) for own in draws), strict=True)
        self.objective.train()
        losses: list[Tensor] = []
        for step, passes in enumerate(plan[first:], start=first + 1):
            losses += self._step(passes, pixels)
            if step % CHECK_EVERY == 0 or step == len(plan):
                if self._check(losses):
                    self._checkpoint(save)
                losses = []
            yield
        if epoch == self.recipe.epochs and self.steps < BATCH_NORM_MEMORY:
            self._seed(0)
            update_bn(images.augmented(list(chain(*batches)), draws[0]), self.objective.classifier)

    def _step(self, passes: list[Pass], pixels: Iterator[Views]) -> list[Tensor]:
        """One update. Returns, for each pass, its loss summed over its images."""
        factor = self.recipe.rate_factor(self.position.step, self.steps, self.steps_per_epoch)
        for group, peak in zip(self._groups(), self.peak_rates, strict=True):
            group["lr"] = peak * factor
        self._seed(1 + self.accelerator.process_index)
        losses, device, done = [], self.accelerator.device, self.position.step / self.steps
        for number, (rows, weight) in enumerate(passes, start=1):
            views = [view.to(device, non_blocking=True) for view in next(pixels)]
            labels = self.labels[rows].to(device, non_blocking=True)
            with nullcontext() if number == len(passes) else self.accelerator.no_sync(self.replica):
                if self.graphed:
                    loss = self.graphed(views, labels, done)
                else:
                    loss = self._backprop(views, labels, done, weight)
            losses.append(loss * len(rows))
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self._seed(0)
        self.position.step += 1
        self.objective.method.after_step(self.position.step / self.steps)
        return losses

    def _backprop(
        self, views: Sequence[Tensor], labels: Tensor, done: float | Tensor, weight: float = 1
    ) -> Tensor:
        loss = self.replica(views, labels, done)
        self.scaler.scale(loss * weight).backward()
        return loss.detach()

    def _check(self, losses: list[Tensor]) -> bool:
        """Count these losses in, over all processes. Returns whether any process finds a checkpoint due."""
        own = torch.stack(losses).sum()
        due = time.monotonic() - self.clock >= self.settings.checkpoint_every
        total, votes = self.accelerator.reduce(torch.stack([own, own.new_tensor(due)]), "sum").tolist()
        if not math.isfinite(total):
            raise FloatingPointError("non-finite loss")
        self.position.loss_sum += total
        taken = (self.position.step - 1) % self.steps_per_epoch + 1
        seen = len(self.labels) if taken == self.steps_per_epoch else taken * self.recipe.step_size
        figures = {"running_loss": self.position.loss_sum / seen, "learning_rate": self._groups()[0]["lr"]}
        self.accelerator.log(figures, step=self.position.step)
        return votes > 0

    def _checkpoint(self, save: Callable[[dict[str, Any]], None]) -> None:
        # The loss was that of the weights before the last update, which may itself have ruined them.
        tensors = chain(self.objective.parameters(), self.objective.buffers())
        faults = torch.stack(
            [tensor.isnan().any() for tensor in tensors]
            + [tensor.isinf().any() for tensor in self.objective.parameters()]
        ).sum()
        if self.accelerator.reduce(faults, "sum"):
            raise FloatingPointError("non-finite weights")
        self.position.seconds += time.monotonic() - self.clock
        self.clock = time.monotonic()
        save(self.state_dict())

    def _plan(self, order: Tensor) -> list[list[Pass]]:
        rank, processes = self.accelerator.process_index, self.accelerator.num_processes
        return plan_steps(order, self.recipe.batch_size, self.settings.accumulate, rank, processes)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _seed(self, stream: int) -> None:
        seed = int(
            np.random.SeedSequence([self.settings.seed, self.position.step, stream]).generate_state(1)[0]
        )
        device = self.accelerator.device
        torch.default_generator.manual_seed(seed)  # torch.manual_seed walks the stack, which is slow.
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
