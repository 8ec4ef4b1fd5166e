"""`--init`: a finished run as the start of a new one. Classes are matched by name."""

import hashlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from masking_fast._base.errors import InputError
from masking_fast.audit.outputs import TRANSITION
from masking_fast.data.dataset import Dataset
from masking_fast.data.features import Features
from masking_fast.io.classes import loose_key, number_labels
from masking_fast.io.lists import Rows, read_list
from masking_fast.io.tables import Table
from masking_fast.mask import Mask
from masking_fast.train.folder import LABELS, METRICS, MODEL, parse_json
from masking_fast.train.methods import method_class
from masking_fast.train.models import LINEAR, ModelCard
from masking_fast.train.settings import CORRECTIONS, NO_FILE, Settings, flag
from masking_fast.train.weights import load_run
from masking_fast.transition import Transition

INHERITED = ("model", "pretrained", "image_size", "optimizer", "batch_size", "flip")


def samples_trained_on(run: Path) -> set[str]:
    return set(read_list(run / LABELS).paths) if (run / LABELS).exists() else set()


def keeping_corrections(settings: Settings) -> Settings:
    """Refuses to go back to the uncorrected labels unless `NO_FILE` says so, which becomes None."""
    if settings.init is None or not (file := Path(settings.init, METRICS)).is_file():
        return settings
    earlier = parse_json(file.read_bytes(), file)["settings"]
    for name in CORRECTIONS:
        applies = name != "checked" or method_class(settings.method).takes_checked
        if applies and earlier.get(name) and getattr(settings, name) is None:
            raise InputError(
                f"the run in {settings.init} had {flag(name)} {earlier[name]}, which this run would unlearn: "
                f"name that file or another, or pass {flag(name)} {NO_FILE}"
            )
    declined: dict[str, Any] = {name: None for name in CORRECTIONS if getattr(settings, name) == NO_FILE}
    return replace(settings, **declined)


def _spelt_as(earlier: list[str], classes: list[str]) -> list[str]:
    """`Cat` for `cat` and `3.0` for `3`, where neither list has a second name that could be meant."""
    keys = [*map(loose_key, earlier)]
    new, counts = {loose_key(name): name for name in classes}, Counter([*keys, *map(loose_key, classes)])
    alike = {key for key in new.keys() & keys if counts[key] == 2}
    return [new[key] if key in alike else name for key, name in zip(keys, earlier, strict=True)]


class WarmStart:
    def __init__(self, run: Path, classes: list[str]) -> None:
        self.run, (self.model, card) = run, load_run(run)
        self.card = replace(card, classes=_spelt_as(card.classes, classes))
        self.metrics = parse_json((run / METRICS).read_bytes(), run / METRICS)
        self.digest = hashlib.sha256((run / MODEL).read_bytes()).hexdigest()

    def fill(self, settings: Settings, dataset: Dataset) -> Settings:
        """The settings, with the earlier run's model and its way to train where they name none."""
        earlier, images = self.metrics["settings"], dataset.train.images
        had = f"{self.card.image_size} features" if self.card.model == LINEAR else "images"
        if had != (has := f"{images.width} features" if isinstance(images, Features) else "images"):
            raise InputError(f"the run in {self.run} was trained on {had}, and this data has {has}")
        if settings.model not in (None, self.card.model):
            raise InputError(f"--init {self.run} has the model {self.card.model}: leave out --model")
        return replace(
            settings, **{name: earlier[name] for name in INHERITED if getattr(settings, name) is None}
        )

    def load_into(self, model: nn.Module, card: ModelCard) -> None:
        """A new class keeps the fresh row of the head that `model` has."""
        weights, fresh = self.model.state_dict(), model.state_dict()
        if card.classes != self.card.classes:
            number = {name: row for row, name in enumerate(self.card.classes)}
            new = [row for row, name in enumerate(card.classes) if name in number]
            old = [number[card.classes[row]] for row in new]
            other = replace(self.card, classes=["a"] * (3 if len(number) == 2 else 2)).build().state_dict()
            for key in [key for key in weights if weights[key].shape != other[key].shape]:  # the head's
                head = fresh[key].clone()
                head[new] = weights[key][old]
                weights[key] = head
        if [tensor.shape for tensor in weights.values()] != [tensor.shape for tensor in fresh.values()]:
            raise InputError(f"the model in {self.run} needs its own --image-size {self.card.image_size}")
        model.load_state_dict(weights)

    def transition(self, mask: Mask | list[str]) -> Transition | None:
        """The run's transition on a new mask or new classes. A run that allowed no flips has none to give."""
        file, classes = self.run / TRANSITION, self.card.classes
        table = Table(file, lambda cells, below: True, separators=",")
        try:
            lines, cells = zip(
                *table.select(*map(table.names.index, ("true", "given", "probability"))), strict=True
            )
            true, given, values = map(list, zip(*cells, strict=True))
            rows, labels = (
                number_labels(Rows(file, names, names, lines), classes) for names in (true, given)
            )
            stored = torch.tensor([*map(float, values)])[(rows * len(classes) + labels).argsort()]
            support = Mask.from_pairs(torch.stack([rows, labels], 1), classes)
            earlier = Transition(support, stored, self.metrics["leak"])
        except ValueError as error:
            raise InputError(f"{file} is not as its run wrote it: {error}") from error
        return earlier.carried_to(mask) if support.nnz > len(classes) else None

    def summary(self, classes: list[str]) -> str:
        kept = len({*classes} & {*self.card.classes})
        changes = {"new": len(classes) - kept, "dropped": len(self.card.classes) - kept}
        told = [f"{count:,} {what}" for what, count in changes.items() if count]
        return ", ".join([f"starting from the run in {self.run}, with {kept:,} of its classes", *told])
