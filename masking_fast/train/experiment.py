"""One method on one data set, from settings to a result."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import torch
from accelerate.utils import set_seed
from rich.progress import Progress
from torch import Tensor, nn

from masking_fast.data.dataset import Dataset
from masking_fast.data.pipeline import open_pipeline
from masking_fast.train.hardware import start_accelerator
from masking_fast.train.loop import Epoch, Loop
from masking_fast.train.method import Task
from masking_fast.train.methods import method_class
from masking_fast.train.models import ModelCard
from masking_fast.train.recipe import choose_recipe
from masking_fast.train.settings import Settings
from masking_fast.transition import Transition

METRICS_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """A finished run. `labels` are those that it trained on."""

    task: Task
    labels: Tensor
    model: nn.Module
    card: ModelCard
    transition: Transition
    metrics: dict[str, Any]


class Experiment:
    """Making one checks the settings against the data and builds the model; `run` does the slow work."""

    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        self.settings = settings
        self.accelerator = start_accelerator()
        self.task = Task.from_settings(dataset, settings)
        set_seed(settings.seed)
        self.method = method_class(settings.method)(self.task)
        self.recipe = choose_recipe(dataset, settings)
        self.card = self.recipe.card(dataset.classes)
        set_seed(settings.seed)  # Every method starts from the same weights, whatever it has drawn.
        self.model = self.card.build(settings.pretrained)

    def labels_changed(self) -> float:
        """The share of the labels trained on that differ from the data's own."""
        return (self.method.labels() != self.task.dataset.train.labels).double().mean().item()

    def run(self, progress: Progress, log_epochs: bool = True) -> Result:
        start = time.perf_counter()
        dataset, side = self.task.dataset, self.recipe.image_size
        train, test = (open_pipeline(split.images, side, progress) for split in (dataset.train, dataset.test))
        loop = Loop(self.model, self.method, self.card, self.recipe, self.settings, self.accelerator)
        history = []
        for epoch in loop.run(train, test, progress):
            history.append(epoch)
            if log_epochs:
                progress.console.print(
                    f"epoch {epoch.epoch}/{self.settings.epochs}: loss {epoch.train_loss:.3f}, "
                    f"test accuracy {epoch.test_accuracy:.1%}"
                )
        model = self.accelerator.unwrap_model(loop.model, keep_fp32_wrapper=False)
        transition = self.method.transition()
        metrics = self._metrics(history, transition, time.perf_counter() - start)
        return Result(self.task, loop.labels, model, self.card, transition, metrics)

    def _metrics(self, history: list[Epoch], transition: Transition, seconds: float) -> dict[str, Any]:
        dataset, device, precision = (
            self.task.dataset,
            self.accelerator.device,
            self.accelerator.mixed_precision,
        )
        mask, noise = self.settings.mask or self.settings.noise, self.task.noise
        return {
            "format_version": METRICS_FORMAT_VERSION,
            "method": self.settings.method,
            "test_accuracy": history[-1].test_accuracy,
            "epochs": len(history),
            "train_size": len(dataset.train),
            "test_size": len(dataset.test),
            "labels_changed": self.labels_changed(),
            "leak": transition.leak,
            "transition_error": None if noise is None else transition.distance(noise),
            "backend": self.method.backend(torch.zeros(1, len(dataset.classes), device=device)),
            "device": str(device),
            "precision": "fp32" if precision == "no" else precision,
            "seconds": round(seconds, 1),
            "settings": {
                "data": dataset.source,
                **asdict(self.settings),
                "mask": mask,
                **asdict(self.recipe),
            },
            "classes": dataset.classes,
            "history": [asdict(epoch) for epoch in history],
        }
