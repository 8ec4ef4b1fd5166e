"""How to train: the user's settings, with every gap filled from the data and the model.

With no model named, images of up to 64 pixels get `fast-cnn` on a CPU and `wide-cnn` on a GPU. Larger images
and `--pretrained` get `resnet18`.

    model                 optimiser                    peak rate          weight decay
    fast-cnn, wide-cnn    Muon, momentum 0.6           0.12               3e-3, on a head of ten classes
    small-cnn, tiny-cnn   SGD, Nesterov momentum 0.9   0.1                5e-4
    paper-cnn             SGD, the `steps` schedule    0.1                5e-4
    timm                  AdamW                        1e-3               0.05
    timm, pretrained      AdamW                        3e-4               0.05
    linear                AdamW                        0.15 / row length  0

SGD's rates are for 128 images a step, and scale with the step up to 512. Muon's rate is for 512, and scales
with the step's square root up to 2,048. Batches hold 128 images up to 64 pixels and 32 above, and four times
as many with Muon. The image size is the data's median shorter side, up to the model's own size. A pretrained
model, or one built for one size, gets its own.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import nn, optim

from masking_fast._base.errors import InputError
from masking_fast.data.clothing1m import CLOTHING1M
from masking_fast.data.dataset import Dataset
from masking_fast.data.features import Features
from masking_fast.data.pipeline import SMALL_SIDE
from masking_fast.train import hardware, ranks
from masking_fast.train.models import LINEAR, PRETRAINED_BN_EPS, ModelCard, input_config
from masking_fast.train.muon import Muon
from masking_fast.train.networks import FAST_CNN, NETWORKS, PAPER_CNN, WHITENED, WIDE_CNN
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
MUON_BATCH, MUON_RATE = 512, 0.12
MUON_HEAD_FACTOR, MUON_BIAS_FACTOR = 2.7, 220
MUON_CLASSES, MUON_MOST_SCALING = 10, 10  # The head's recipe is for ten classes, and scales up to a hundred.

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
        architecture = self.model.rpartition("/")[2].partition(".")[0]
        bn_eps = PRETRAINED_BN_EPS.get(architecture) if self.pretrained else None
        return ModelCard(
            self.model, classes, self.image_size, list(config.mean), list(config.std), bn_eps=bn_eps
        )

    @property
    def alternates_flips(self) -> bool:
        """Whether an image is mirrored in every second epoch, and not at random."""
        return self.model in WHITENED

    def build_optimizers(self, model: nn.Module) -> list[optim.Optimizer]:
        """Biases and normalisation gains do not decay."""
        if self.optimizer == "muon":
            return self._muon(model)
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
            return [optim.SGD(groups, self.learning_rate, momentum=self.momentum, nesterov=self.momentum > 0)]
        return [optim.AdamW(groups, self.learning_rate, betas=(self.momentum, 0.999))]

    def _muon(self, model: nn.Module) -> list[optim.Optimizer]:
        """Muon is for the filters. SGD serves the head and BatchNorm's biases."""
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        biases, head, filters = ([each for each in trained if each.ndim == ndim] for ndim in (1, 2, 4))
        # Each of many classes gets less of the gradient. With a ten-class rate and decay its logit stays too
        # small, most of all under a correction for noise, whose gradient is weaker still.
        many = min(max(len(head[0]) / MUON_CLASSES, 1), MUON_MOST_SCALING)
        head_rate = MUON_HEAD_FACTOR * self.learning_rate * math.sqrt(many)
        groups = [
            {"params": head, "lr": head_rate, "weight_decay": self.weight_decay / many},
            {
                "params": biases,
                "lr": MUON_BIAS_FACTOR * self.learning_rate,
                "weight_decay": self.weight_decay * MUON_HEAD_FACTOR / MUON_BIAS_FACTOR,
            },
        ]
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        return [
            Muon(filters, self.learning_rate, self.momentum, dtype),
            optim.SGD(groups, momentum=0.85, nesterov=True),
        ]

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
    world = ranks.world()
    small_model = FAST_CNN if world.device.type == "cpu" else WIDE_CNN
    model = settings.model or (small_model if side <= SMALL_SIDE and not pretrained else LARGE_IMAGE_MODEL)
    config = input_config(model)
    if settings.image_size is None and features is None:
        side = config.side if pretrained or config.fixed_size else min(side, config.side)

    # AdamW trains transformers and convolutional networks alike.
    optimizer = settings.optimizer or (
        "muon" if model in WHITENED else "sgd" if model in NETWORKS else "adamw"
    )
    if optimizer == "muon" and model not in WHITENED:
        raise InputError(f"--optimizer muon is for {' and '.join(WHITENED)}: give {model} sgd or adamw")

    # Small data gets smaller batches, or the run would be over in a handful of steps.
    passes = settings.accumulate * world.num_processes
    largest_batch = FEATURE_BATCH if features else 128 if side <= SMALL_SIDE else 32
    if optimizer == "muon":
        largest_batch *= MUON_BATCH // 128
    batch_size = max(8, min(largest_batch, len(dataset.train) // (FEWEST_STEPS_PER_EPOCH * passes)))
    batch_size = settings.batch_size or batch_size

    step_size, momentum = batch_size * passes, 0.9
    if optimizer == "muon":
        rate, decay, momentum = round(MUON_RATE * min(2, math.sqrt(step_size / MUON_BATCH)), 3), 3e-3, 0.6
    elif optimizer == "sgd":
        rate, decay = (0.01 if pretrained else 0.1) * min(4, step_size / 128), 5e-4
        momentum = 0.0 if model == PAPER_CNN else momentum
    else:
        rate, decay = 3e-4 if pretrained else 1e-3, 0.05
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
        step_size=step_size,
    )
