"""A run's checked labels: those of `--checked`, and the `clean_train` split."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from masking_fast.data.dataset import Dataset, Split
from masking_fast.io.answers import UNCHECKED, read_checked
from masking_fast.train.settings import Settings


@dataclass(frozen=True)
class Checked:
    """`split` is the training split, and then the clean samples that it lacks. `labels` is `[N, 2]`: each
    one's given label and its checked class, either of which may be `UNCHECKED`. `unused` counts the file's
    samples that are not trained on."""

    split: Split
    labels: Tensor
    unused: int

    @property
    def true(self) -> Tensor:
        return self.labels[:, 1]

    def digest(self) -> str:
        return hashlib.sha256(self.labels.numpy().tobytes()).hexdigest()

    def summary(self) -> str:
        given, known = self.labels[:, 0], self.true != UNCHECKED
        corrected = known & (given != UNCHECKED) & (given != self.true)
        unused = f"; {self.unused:,} more are of samples that are held out or left out" * bool(self.unused)
        return f"{known.sum():,} checked labels, of which {corrected.sum():,} correct a given one{unused}"


def checked_labels(dataset: Dataset, given: Split, settings: Settings) -> Checked | None:
    """Where the file and the clean split disagree, the file holds."""
    clean = dataset.clean if settings.clean_train else None
    if clean is None and settings.checked is None:
        return None
    split, labels, true, unused = given, given.labels, torch.full_like(given.labels, UNCHECKED), 0
    if clean is not None:
        known = {*given.names}
        split = given.followed_by(
            clean.select([n for n, name in enumerate(clean.names) if name not in known])
        )
        labels = torch.cat([labels, _labels_in(dataset.clean_given, split)[len(given) :]])
        true = _labels_in(clean, split)
    if settings.checked is not None:
        others = dataset.names() - {*split.names}
        listed = read_checked(Path(settings.checked), [*split.names, *others], dataset.classes)
        own, rest = listed.split([len(split), len(others)])
        true, unused = own.where(own != UNCHECKED, true), int((rest != UNCHECKED).sum())
    return Checked(split, torch.stack([labels, true], 1), unused)


def _labels_in(source: Split | None, split: Split) -> Tensor:
    """For each sample of `split`, the label that `source` gives it."""
    label_of = {} if source is None else dict(zip(source.names, source.labels.tolist(), strict=True))
    return torch.tensor([label_of.get(name, UNCHECKED) for name in split.names])
