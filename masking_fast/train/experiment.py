"""One method on one data set, from settings to a result."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from safetensors.torch import load
from torch import nn

from masking_fast import backends
from masking_fast._base.errors import InputError
from masking_fast.audit.findings import Findings
from masking_fast.data.dataset import Dataset, Split
from masking_fast.data.structures import MASKS
from masking_fast.mask import MAX_CELLS, Mask
from masking_fast.train import ranks
from masking_fast.train.anchors import estimate_transition
from masking_fast.train.checked import checked_labels
from masking_fast.train.device_model import Classifier
from masking_fast.train.folder import RunFolder
from masking_fast.train.graphs import require_capturable
from masking_fast.train.loader import Loader
from masking_fast.train.loop import Loop, Position
from masking_fast.train.methods import method_class
from masking_fast.train.models import ModelCard
from masking_fast.train.recipe import choose_recipe
from masking_fast.train.self_audit import audit_in_sample
from masking_fast.train.settings import INCIDENTAL, Settings, flag
from masking_fast.train.task import names_a_mask, set_task
from masking_fast.train.trackers import require_installed, tracked_accelerator
from masking_fast.train.warm_start import WarmStart
from masking_fast.transition import Transition

METRICS_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """A finished run. `split` is what it trained on. `seen`: so did the model that the findings are from."""

    split: Split
    model: nn.Module
    card: ModelCard
    transition: Transition
    findings: Findings
    metrics: dict[str, Any]
    learned_mask: Mask | None = None
    seen: bool = True


class Experiment:
    """Making one checks the settings against the data and builds the model; `run` does the slow work."""

    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        require_installed(settings.tracker)
        self.dataset, self.task = dataset, set_task(dataset, settings)
        self.kind, classes = method_class(settings.method), len(dataset.classes)
        if self.kind.default_estimate is None:
            for name in ("estimate", "noisy_run"):
                if getattr(settings, name) is not None:
                    raise InputError(
                        f"{settings.method} starts from no noisy run, so it takes no {flag(name)}"
                    )
        elif classes**2 > MAX_CELLS:
            raise InputError(
                f"{settings.method} starts from an estimate of every flip, so its limit is "
                f"{math.isqrt(MAX_CELLS):,} classes, and the data has {classes:,}"
            )
        if self.kind.takes_checked:
            self.task = replace(self.task, checked=checked_labels(dataset, self.task.given, settings))
        elif settings.checked is not None:
            raise InputError(f"{settings.method} takes no --checked: use masking or masking-plus")
        self.start = None if settings.init is None else WarmStart(Path(settings.init), dataset.classes)
        if self.start is not None:
            settings = self.start.fill(settings, dataset)
            self.task = replace(self.task, start=self.start.transition(self.task.mask or dataset.classes))
        if settings.cuda_graph:
            require_capturable(settings.method, self.kind.capturable)
        self.recipe = choose_recipe(dataset, settings)
        self.card = replace(self.recipe.card(dataset.classes), grey_levels=dataset.grey_levels)
        self.settings = replace(
            self.recipe.fill(settings),
            mask=self.task.mask_name if self.kind.uses_mask else None,
            flip=settings.mirrors,
            estimate=settings.estimate or self.kind.default_estimate,
        )
        self.split = self.task.given  # A method may choose another.
        if not self.lacks_mask:
            self._build_method()
        set_seed(settings.seed)  # Every method starts from the same weights, whatever it has drawn.
        self.model = self.card.build(self.recipe.pretrained and self.start is None)
        if self.start is not None:
            self.start.load_into(self.model, self.card)

    @property
    def lacks_mask(self) -> bool:
        """Whether the method needs a mask, and none is named. It then waits for `use_mask`."""
        learns_one = len(self.dataset.classes) <= self.kind.learns_mask_up_to
        return self.kind.uses_mask and self.task.mask is None and not learns_one

    @property
    def trained(self) -> Split:
        """`split`, and then any checked samples that it lacks."""
        return self.task.checked.split if self.task.checked else self.split

    def use_mask(self, mask: Mask) -> None:
        """Give the method a mask that the settings do not name."""
        self.task = replace(self.task, mask=mask, start=self.task.start and self.task.start.carried_to(mask))
        self._build_method()

    def _build_method(self) -> None:
        set_seed(self.settings.seed)
        self.method = self.kind(self.task)
        self.split = self.method.split()

    def identity(self, loader: Loader) -> dict[str, Any]:
        """All that decides the weights."""
        chosen = {name: value for name, value in asdict(self.settings).items() if name not in INCIDENTAL}
        if self.kind.uses_mask and not names_a_mask(self.dataset, self.settings):
            chosen["mask"] = "left out"
        elif self.kind.uses_mask and chosen["mask"] not in MASKS:  # A file may move, but not change.
            chosen |= {"mask": None, "mask_digest": self.task.require_mask().digest().hex()}
        held_out = filter(None, (self.dataset.test, self.dataset.validation))
        return {
            "data_digest": self.dataset.digest,
            "trained_digest": loader.digest(self.trained),
            "held_out_digests": [loader.digest(split) for split in held_out],
            "init_digest": self.start and self.start.digest,
            "checked_digest": self.task.checked and self.task.checked.digest(),
            "processes": ranks.world().num_processes,
            **chosen,
        }

    def labels_changed(self) -> float:
        """The share of the labels trained on that differ from the data's own."""
        return (self.split.labels != self.split.original_labels()).double().mean().item()

    def run(
        self,
        loader: Loader,
        folder: RunFolder | None = None,
        noisy_model: bytes | None = None,
        log: Callable[[str], None] = lambda line: None,
    ) -> Result:
        """Train from the checkpoint in `folder`, if any. `noisy_model` is a noisy run's saved model."""
        settings, recipe, model = self.settings, self.recipe, self.model
        checkpoint = folder.load_checkpoint() if folder else None
        fresh = checkpoint is None
        classifier = Classifier(model, self.card, recipe.precision, recipe.batch_size)

        held_out = {"validation_accuracy": self.dataset.validation, "test_accuracy": self.dataset.test}
        scored = {
            name: (split, loader.pipeline(split, recipe.image_size, check=fresh))
            for name, split in held_out.items()
            if split is not None
        }
        images = loader.pipeline(self.trained, recipe.image_size, check=fresh)
        if fresh and settings.estimate is not None:
            if noisy_model is None:
                raise ValueError(f"{settings.method} starts from a noisy run, and was given none")
            model.load_state_dict(load(noisy_model))
            self.method.start_from(
                estimate_transition(classifier, images, len(self.split), settings.estimate)
            )
        if self.method.fusable is not None:
            classifier.fuse_head()
        if settings.compile:
            model.compile()

        with tracked_accelerator(settings, folder.path if folder else None) as accelerator:
            loop = Loop(classifier, self.method, recipe, settings, accelerator)
            if checkpoint is not None:
                loop.load_state_dict(checkpoint)
                log(f"continuing from step {loop.position.step:,} of {loop.steps:,}")
                del checkpoint

            def score() -> dict[str, float]:
                return {name: classifier.accuracy(*data) for name, data in scored.items()}

            save = folder.save_checkpoint if folder else lambda state: None
            for epoch in loop.run(images, score, save, loader.progress):
                accuracies = ", ".join(f"{name.replace('_', ' ')} {epoch[name]:.1%}" for name in scored)
                log(f"epoch {epoch['epoch']}/{recipe.epochs}: loss {epoch['train_loss']:.3f}, {accuracies}")
        transition = self.method.transition()
        findings = audit_in_sample(classifier, images, self.method)
        metrics = self._metrics(loop.position, transition, bool(classifier.fused))
        return Result(
            self.split, model.eval(), self.card, transition, findings, metrics, self.method.learned_mask()
        )

    def _metrics(self, position: Position, transition: Transition, fused: bool) -> dict[str, Any]:
        dataset, noise, world = self.dataset, self.task.noise, ranks.world()
        logits = torch.zeros(1, len(dataset.classes), device=world.device)
        return {
            "format_version": METRICS_FORMAT_VERSION,
            "method": self.settings.method,
            "test_accuracy": position.history[-1]["test_accuracy"],
            "validation_accuracy": position.history[-1].get("validation_accuracy"),
            "epochs": len(position.history),
            "train_size": len(self.split),
            "test_size": len(dataset.test),
            "labels_changed": self.labels_changed(),
            "leak": transition.leak,
            "transition_error": None if noise is None else transition.distance(noise),
            "backend": backends.choose(logits) if fused else self.method.backend(logits),
            "fused_head": fused,
            "device": str(world.device),
            "processes": world.num_processes,
            "precision": self.recipe.precision,
            "seconds": round(position.seconds, 1),
            "settings": asdict(self.settings),
            "classes": dataset.classes,
            "history": position.history,
        }
