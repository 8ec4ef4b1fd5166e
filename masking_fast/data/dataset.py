"""What every layout is read into."""

import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_low
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from masking_fast._base.errors import InputError
from masking_fast.data.features import Features
from masking_fast.data.images import ImageSource, content, decode

T = TypeVar("T")
HELD_OUT_SHARES, ENOUGH_HELD_OUT = (0.1, 0.2), 1000


@dataclass(frozen=True, eq=False)
class Split:
    """Images, or `Features`, and their `[N]` class indices. `names` identify the samples in a run's files.

    `original` holds the data's own labels, where others have replaced them.
    `list_file` is the list, folder or array that they come from. For a list, `lines` holds their lines.
    """

    names: Sequence[str]
    images: Sequence[ImageSource]
    labels: Tensor
    original: Tensor | None = None
    list_file: str = ""
    lines: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.names)

    def original_labels(self) -> Tensor:
        return self.labels if self.original is None else self.original

    def relabelled(self, labels: Tensor) -> "Split":
        return replace(self, labels=labels, original=self.original_labels())

    def select(self, rows: Sequence[int]) -> "Split":
        index, images = torch.tensor(rows, dtype=torch.long), self.images
        return replace(
            self,
            names=[self.names[row] for row in rows],
            images=images.select(index) if isinstance(images, Features) else [images[row] for row in rows],
            labels=self.labels[index],
            original=None if self.original is None else self.original[index],
            lines=[self.lines[row] for row in rows] if self.lines else (),
        )

    def followed_by(self, other: "Split") -> "Split":
        if not len(other):
            return self
        ours, theirs = self.images, other.images
        images = ours.followed_by(theirs) if isinstance(ours, Features) else [*ours, *theirs]  # type: ignore[arg-type]
        return Split([*self.names, *other.names], images, torch.cat([self.labels, other.labels]))

    def among(self, earlier: Collection[str]) -> set[str]:
        """The samples that have one of these names, or had one before they moved to another folder."""
        gone = {name.rpartition("/")[2] for name in {*earlier}.difference(self.names)} if earlier else ()
        return {name for name in self.names if name in earlier or (gone and name.rpartition("/")[2] in gone)}

    def parted(self, trained: Collection[str] = ()) -> tuple["Split", "Split"]:
        """The samples to train on, and a share of each class to hold out.

        A hash of each file's own name decides, so a new class or a moved file changes little else. Samples
        that an earlier run has `trained` on are never held out.

        The share is a fifth up to 5,000 samples, and falls to a tenth from 10,000. A class of fewer than
        three samples is only trained on.
        """
        least, most = HELD_OUT_SHARES
        share, labels = min(max(ENOUGH_HELD_OUT / len(self), least), most), self.labels.numpy()
        own_names = (name.rpartition("/")[2].encode(errors="replace") for name in self.names)
        hashes = [int.from_bytes(hashlib.sha256(name).digest()[:7], "big") for name in own_names]
        seen = np.array([name in trained for name in self.names])
        order = np.lexsort(np.array([hashes, seen, labels]))
        sizes, unseen = np.bincount(labels), np.bincount(labels, ~seen)
        wanted = np.maximum((share * sizes).round(), sizes > 2)
        place = np.arange(len(self)) - (sizes.cumsum() - sizes)[labels[order]]
        held = place < np.minimum(wanted, unseen)[labels[order]]
        if seen.any() and not held.any():
            raise InputError(
                f"the run of --init has trained on the samples of {self.list_file}, by their names, so none "
                "can be held out: add a test split"
            )
        if not held.any():
            raise InputError(f"{self.list_file} has too few samples of each class to hold any out")
        return self.select(np.sort(order[~held]).tolist()), self.select(np.sort(order[held]).tolist())

    def read(self, row: int, reader: Callable[[ImageSource], T]) -> T:
        """What `reader` makes of one image. If it cannot, the error names the line that listed the image."""
        try:
            return reader(self.images[row])
        except InputError as error:
            if not self.lines:
                raise
            raise InputError(f"{self.list_file}, line {self.lines[row]}: {error}") from error

    def sample(self, reader: Callable[[ImageSource], T], count: int = 32) -> list[T]:
        """What `reader` makes of about `count` evenly spaced images."""
        return [self.read(row, reader) for row in range(0, len(self), max(1, len(self) // count))]

    def typical_side(self) -> int:
        """The median shorter side of a sample of the images."""
        return median_low(self.sample(lambda source: min(decode(source).shape[:2])))


@dataclass(frozen=True, eq=False)
class Dataset:
    """Splits over the same classes. `notes` tell the user of choices made while reading them.

    `clean` is a second training split with trusted labels, and `clean_given` those of its samples that also
    have a noisy label, with that label. `beyond_limit` names the samples that `limited` left out.
    `name` marks data that has a recipe of its own.
    `parted` says that `test` was taken from the training data. `grey_levels` scale 16-bit and float images.
    `uncleaned` still has any copies of held-out samples, as the runs of release 0.1 had.
    """

    classes: list[str]
    train: Split
    test: Split
    validation: Split | None = None
    clean: Split | None = None
    name: str | None = None
    notes: Sequence[str] = ()
    parted: bool = False
    grey_levels: list[float] | None = None
    uncleaned: "Dataset | None" = None
    clean_given: Split | None = None
    beyond_limit: Collection[str] = ()

    def names(self) -> set[str]:
        """Those of every sample, also the ones that are left out."""
        splits = filter(None, (self.train, self.test, self.validation, self.clean))
        whole = self.uncleaned.names() if self.uncleaned else ()
        return {*self.beyond_limit, *whole, *(name for split in splits for name in split.names)}

    def limited(self, count: int) -> "Dataset":
        """With at most `count` images in each training split: always the same ones, drawn at random."""

        def sample(split: Split) -> Split:
            return split.select(np.sort(np.random.default_rng(0).permutation(len(split))[:count]).tolist())

        train, clean = sample(self.train), self.clean and sample(self.clean)
        uncleaned = self.uncleaned and self.uncleaned.limited(count)
        limited = replace(self, train=train, clean=clean, uncleaned=uncleaned)
        return replace(limited, beyond_limit=self.names() - limited.names())

    @cached_property
    def digest(self) -> str:
        """A hash of the classes, names, labels and some pixels. Moving the data leaves it alone."""
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for split in filter(None, (self.train, self.test, self.validation, self.clean)):
            digest.update(json.dumps(list(split.names)).encode())
            digest.update(torch.stack([split.labels, split.original_labels()]).numpy().tobytes())
        for image in self.train.sample(content):
            digest.update(image)
        return digest.hexdigest()
