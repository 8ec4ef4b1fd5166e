"""How to train: the user's settings, with every gap filled from the data and the model."""

import math
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from torch import nn, optim

from masking_fast._base.errors import InputError
from masking_fast.data.clothing1m import CLOTHING1M
from masking_fast.data.dataset import Dataset
from masking_fast.data.features import Features
from masking_fast.data.pipeline import SMALL_SIDE
from masking_fast.train import hardware, ranks
from masking_fast.train.models import LINEAR, ModelCard, input_config
from masking_fast.train.networks import NETWORKS, PAPER_CNN, SMALL_CNN
from masking_fast.train.settings import Settings

LARGE_IMAGE_MODEL = "resnet18"
EPOCHS = 10
WARM_UP = 0.15  # As a share of all steps.
EPOCHS_PER_DROP = 50
FEWEST_STEPS_PER_EPOCH = 32
HEAD_RATE_FACTOR = 10  # A new head has far more to learn than a pretrained backbone.
FEATURE_BATCH = 1024  # The optimiser touches all of a head in each step, which costs as much as many rows.
FEATURE_RATE = 0.15  # AdamW's rate for a head alone, times the length of a feature vector.
MOST_BIAS_RATE = 0.02  # Short features need a high rate, and their bias does not.

# What data that is known by name trains with, when no model is named.
OWN_RECIPES = {
    CLOTHING1M: Settings(
        model="resnet50.tv_in1k", pretrained=True, epochs=5, optimizer="sgd", weight_decay=1e-3
    )
}


@dataclass(frozen=True)
class Recipe:
    """Each field but `step_size`, the number of images in one update, is the setting of the same name."""

    model: str
    pretrained: bool
    image_size: int
    epochs: int
    batch_size: int
    optimizer: str
    learning_rate: float
    momentum: float
    weight_decay: float
    schedule: str
    precision: str
    step_size: int

    def fill(self, settings: Settings) -> Settings:
        left_out = ("step_size", "image_size") if self.model == LINEAR else ("step_size",)
        return replace(
            settings, **{name: value for name, value in vars(self).items() if name not in left_out}
        )

    def card(self, classes: list[str]) -> ModelCard:
        config = input_config(self.model)
        return ModelCard(self.model, classes, self.image_size, list(config.mean), list(config.std))

    def build_optimizer(self, model: nn.Module) -> optim.Optimizer:
        """Biases and normalisation gains do not decay."""
        head: set[nn.Parameter] = set()
        if self.pretrained:
            parts = model.get_classifier()  # type: ignore[operator]  # Distilled models have two heads.
            head = set(nn.ModuleList(parts if isinstance(parts, tuple) else [parts]).parameters())
        kinds = defaultdict(list)
        for parameter in model.parameters():
            rate = self.learning_rate * (HEAD_RATE_FACTOR if parameter in head else 1)
            if self.model == LINEAR and parameter.ndim == 1:
                rate = min(rate, MOST_BIAS_RATE)
            kinds[rate, self.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
        groups = [
            {"params": kind, "lr": rate, "weight_decay": decay} for (rate, decay), kind in kinds.items()
        ]
        if self.optimizer == "sgd":
            return optim.SGD(groups, self.learning_rate, momentum=self.momentum, nesterov=self.momentum > 0)
        return optim.AdamW(groups, self.learning_rate, betas=(self.momentum, 0.999))

    def rate_factor(self, step: int, steps: int, steps_per_epoch: int) -> float:
        """`linear` goes straight up to the peak rate, then down to zero. `steps` is the paper's."""
        if self.schedule == "steps":
            return 0.1 ** (step // (EPOCHS_PER_DROP * steps_per_epoch))
        peak = math.ceil(WARM_UP * steps)
        return min((step + 1) / peak, (steps - step) / (steps - peak + 1))


def _for_features(features: Features, settings: Settings) -> Settings:
    if (
        settings.model not in (None, LINEAR)
        or settings.pretrained
        or settings.image_size not in (None, features.width)
    ):
        raise InputError(
            "saved features train a head alone, so they take no --model, --pretrained or --image-size"
        )
    lengths = np.linalg.norm(features[:: max(len(features) // 256, 1)].astype(float), axis=1)
    length = float(np.median(lengths[np.isfinite(lengths) & (lengths > 0)].tolist() or [1.0]))
    rate = FEATURE_RATE / length if settings.optimizer != "sgd" else 100 / length**2
    own = {"learning_rate": float(f"{rate:.2g}"), "weight_decay": 0.0}
    gaps: dict[str, Any] = {name: value for name, value in own.items() if getattr(settings, name) is None}
    return replace(settings, model=LINEAR, **gaps)


def choose_recipe(dataset: Dataset, settings: Settings) -> Recipe:
    features = dataset.train.images if isinstance(dataset.train.images, Features) else None
    if features is not None:
        settings = _for_features(features, settings)
    elif settings.model == LINEAR:
        raise InputError(f"--model {LINEAR} is for saved features, and this data is images")
    if settings.model is None and dataset.name in OWN_RECIPES:
        own = OWN_RECIPES[dataset.name]
        gaps = (field.name for field in fields(own) if getattr(settings, field.name) is None)
        settings = replace(settings, **{name: getattr(own, name) for name in gaps})
    pretrained = bool(settings.pretrained)
    side = features.width if features else settings.image_size or dataset.train.typical_side()
    model = settings.model or (SMALL_CNN if side <= SMALL_SIDE and not pretrained else LARGE_IMAGE_MODEL)
    config = input_config(model)
    if settings.image_size is None and features is None:
        side = config.side if pretrained or config.fixed_size else min(side, config.side)

    # Small data gets smaller batches, or the run would be over in a handful of steps.
    world = ranks.world()
    passes = settings.accumulate * world.num_processes
    largest_batch = FEATURE_BATCH if features else 128 if side <= SMALL_SIDE else 32
    batch_size = max(8, min(largest_batch, len(dataset.train) // (FEWEST_STEPS_PER_EPOCH * passes)))
    batch_size = settings.batch_size or batch_size

    # AdamW trains transformers and convolutional networks alike.
    optimizer = settings.optimizer or ("sgd" if model in NETWORKS else "adamw")
    if optimizer == "sgd":
        rate, decay = (0.01 if pretrained else 0.1) * min(4, batch_size * passes / 128), 5e-4
    else:
        rate, decay = 3e-4 if pretrained else 1e-3, 0.05
    momentum = 0.0 if (model, optimizer) == (PAPER_CNN, "sgd") else 0.9
    return Recipe(
        model=model,
        pretrained=pretrained,
        image_size=side,
        epochs=settings.epochs or EPOCHS,
        batch_size=batch_size,
        optimizer=optimizer,
        learning_rate=settings.learning_rate or rate,
        momentum=momentum if settings.momentum is None else settings.momentum,
        weight_decay=decay if settings.weight_decay is None else settings.weight_decay,
        schedule=settings.schedule or ("steps" if model == PAPER_CNN else "linear"),
        precision=settings.precision or hardware.default_precision(world.device),
        step_size=batch_size * passes,
    )
