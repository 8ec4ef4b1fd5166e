"""How to train: the user's settings, with every gap filled from the data and the model."""

import math
from collections import defaultdict
from dataclasses import dataclass

from torch import nn, optim

from masking_fast.data.dataset import Dataset
from masking_fast.data.images import typical_side
from masking_fast.data.pipeline import SMALL_SIDE
from masking_fast.train.models import SMALL_CNN, ModelCard, input_config
from masking_fast.train.settings import Settings

LARGE_IMAGE_MODEL = "resnet18"
WARM_UP = 0.15  # As a share of all steps.
FEWEST_STEPS_PER_EPOCH = 32


@dataclass(frozen=True)
class Recipe:
    model: str
    image_size: int
    batch_size: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    head_rate_factor: int

    def card(self, classes: list[str]) -> ModelCard:
        config = input_config(self.model)
        return ModelCard(self.model, classes, self.image_size, list(config.mean), list(config.std))

    def build_optimizer(self, model: nn.Module) -> optim.Optimizer:
        """Biases and normalisation gains do not decay."""
        head: set[nn.Parameter] = set()
        if self.head_rate_factor != 1:
            parts = model.get_classifier()  # type: ignore[operator]  # Distilled models have two heads.
            head = set(nn.ModuleList(parts if isinstance(parts, tuple) else [parts]).parameters())
        kinds = defaultdict(list)
        for parameter in model.parameters():
            rate = self.learning_rate * (self.head_rate_factor if parameter in head else 1)
            kinds[rate, self.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
        groups = [
            {"params": kind, "lr": rate, "weight_decay": decay} for (rate, decay), kind in kinds.items()
        ]
        if self.optimizer == "sgd":
            return optim.SGD(groups, self.learning_rate, momentum=0.9, nesterov=True)
        return optim.AdamW(groups, self.learning_rate)


def build_schedule(optimizer: optim.Optimizer, steps: int) -> optim.lr_scheduler.LRScheduler:
    """A straight line up to the peak rate, and another down to zero."""
    peak = math.ceil(WARM_UP * steps)
    return optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / peak, (steps - step) / (steps - peak + 1))
    )


def choose_recipe(dataset: Dataset, settings: Settings) -> Recipe:
    side = settings.image_size or typical_side(dataset.train.images)
    model = settings.model
    if model is None:
        model = SMALL_CNN if side <= SMALL_SIDE and not settings.pretrained else LARGE_IMAGE_MODEL

    config = input_config(model)
    if settings.image_size is None:
        side = config.side if settings.pretrained or config.fixed_size else min(side, config.side)

    # Small data gets smaller batches, or the run would be over in a handful of steps.
    largest_batch = 128 if side <= SMALL_SIDE else 32
    batch_size = max(8, min(largest_batch, len(dataset.train) // FEWEST_STEPS_PER_EPOCH))
    batch_size = settings.batch_size or batch_size

    if model == SMALL_CNN:
        optimizer, rate, decay = "sgd", 0.1 * min(1, batch_size / 128), 5e-4
    else:  # AdamW trains transformers and convolutional networks alike.
        optimizer, rate, decay = "adamw", 3e-4 if settings.pretrained else 1e-3, 0.05
    head_rate_factor = 10 if settings.pretrained else 1  # A new head has far more to learn than its backbone.
    return Recipe(model, side, batch_size, optimizer, settings.learning_rate or rate, decay, head_rate_factor)
