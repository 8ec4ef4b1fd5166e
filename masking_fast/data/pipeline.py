"""Batches of uint8 pixels, `[B, side, side, 3]`: from memory for small images, else streamed from disk.

An epoch is a function of `(seed, epoch)` alone, whatever the method or the number of workers.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from rich.progress import Progress
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from masking_fast.data.dataset import ImageSource
from masking_fast.data.errors import InputError
from masking_fast.data.images import open_image

SMALL_SIDE = 64
MEMORY_LIMIT = 4 << 30
MOST_WORKERS = 8
IMAGES_PER_WORKER = 256  # With fewer, starting the process costs more than it saves.
SMALLEST_CROP = 0.5  # As a share of the image's area.

Batch = tuple[Tensor, Tensor]
"""Sample indices, and their pixels."""


def split_batches(order: Tensor, batch_size: int) -> list[Tensor]:
    """Cut `order` into batches. A last batch of one joins the one before, as BatchNorm cannot train on it."""
    batches = list(order.split(batch_size))
    if len(batches) > 1 and len(batches[-1]) == 1:
        batches[-2:] = [torch.cat(batches[-2:])]
    return batches


class Pipeline(ABC):
    """The images of one split, at one size."""

    def __init__(self, images: Sequence[ImageSource], side: int) -> None:
        self.images = images
        self.side = side

    def plain(self, batch_size: int) -> Iterator[Batch]:
        """Every image in order, resized and cropped to its central square."""
        batches = split_batches(torch.arange(len(self.images)), batch_size)
        return zip(batches, self._plain(batches), strict=True)

    def augmented(self, batch_size: int, *, seed: int, epoch: int, flip: bool) -> Iterator[Batch]:
        """Every image once, shuffled, cropped at random and, with `flip`, mirrored half of the time."""
        rng = np.random.default_rng([seed, epoch])
        batches = split_batches(torch.from_numpy(rng.permutation(len(self.images))), batch_size)
        seeds = rng.integers(2**32, size=len(batches)).tolist()
        mirrored = torch.from_numpy(rng.random(len(self.images)) < 0.5)
        for indices, pixels in zip(batches, self._cropped(batches, seeds), strict=True):
            if flip:
                pixels[mirrored[indices]] = pixels[mirrored[indices]].flip(2)
            yield indices, pixels

    @abstractmethod
    def _plain(self, batches: list[Tensor]) -> Iterator[Tensor]:
        """The central squares of each batch."""

    @abstractmethod
    def _cropped(self, batches: list[Tensor], seeds: list[int]) -> Iterator[Tensor]:
        """Random crops of each batch, drawn from its seed, in a tensor that the caller may write to."""


def open_pipeline(images: Sequence[ImageSource], side: int, progress: Progress) -> Pipeline:
    """Choose the pipeline. Both decode every image now, so that a broken one is named before training."""
    if side <= SMALL_SIDE and len(images) * side * side * 3 <= MEMORY_LIMIT:
        return InMemory(images, side, _decode_all(images, side, progress))
    _decode_all(images, 1, progress)
    return Streamed(images, side)


class InMemory(Pipeline):
    """Decoded once. A crop shifts the image by up to a sixteenth of its side, repeating the edge."""

    def __init__(self, images: Sequence[ImageSource], side: int, pixels: Tensor) -> None:
        super().__init__(images, side)
        self.pixels = pixels

    def _plain(self, batches: list[Tensor]) -> Iterator[Tensor]:
        return (self.pixels[indices] for indices in batches)

    def _cropped(self, batches: list[Tensor], seeds: list[int]) -> Iterator[Tensor]:
        side, reach = self.side, round(self.side / 16)
        for indices, seed in zip(batches, seeds, strict=True):
            generator = torch.Generator().manual_seed(seed)
            shifts = torch.randint(-reach, reach + 1, (2, len(indices), 1), generator=generator)
            rows, columns = (torch.arange(side) + shifts).clamp(0, side - 1)
            # One gather picks the batch and shifts each image by its own amount.
            yield self.pixels[indices[:, None, None], rows[:, :, None], columns[:, None, :]]


class Streamed(Pipeline):
    """Decoded for every batch, by worker processes. A crop is a random part, resized."""

    def _plain(self, batches: list[Tensor]) -> Iterator[Tensor]:
        return _Decoder(self.images, self.side, batches).run()

    def _cropped(self, batches: list[Tensor], seeds: list[int]) -> Iterator[Tensor]:
        return _Decoder(self.images, self.side, batches, seeds).run()


def _decode_all(images: Sequence[ImageSource], side: int, progress: Progress) -> Tensor:
    pixels = torch.empty(len(images), side, side, 3, dtype=torch.uint8)
    task = progress.add_task("reading images", total=len(images))
    for indices, batch in Streamed(images, side).plain(IMAGES_PER_WORKER):
        pixels[indices] = batch
        progress.advance(task, len(indices))
    progress.remove_task(task)
    return pixels


@dataclass
class _Decoder(Dataset):
    """Item i is the whole of batch i: random crops if there are `seeds`, else central squares."""

    images: Sequence[ImageSource]
    side: int
    batches: list[Tensor]
    seeds: list[int] | None = None

    def __post_init__(self) -> None:
        self.crop = None
        if self.seeds is not None:
            from torchvision.transforms import (
                RandomResizedCrop,
            )  # Slow to import, and small images need none.

            self.crop = RandomResizedCrop(self.side, scale=(SMALLEST_CROP, 1))

    def run(self) -> Iterator[Tensor]:
        workers = min(_cores(), MOST_WORKERS, len(self.images) // IMAGES_PER_WORKER)
        # Arrays travel by pipe. Tensors would use /dev/shm, of which containers have little.
        loader = DataLoader(
            self, batch_size=None, num_workers=workers, collate_fn=_unchanged, generator=torch.Generator()
        )
        for pixels in loader:
            if isinstance(pixels, InputError):
                raise pixels
            yield torch.from_numpy(pixels)

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> np.ndarray | InputError:
        try:
            with torch.random.fork_rng(devices=[]):
                if self.seeds is not None:
                    torch.default_generator.manual_seed(self.seeds[index])
                return np.stack([self._square(self.images[i]) for i in self.batches[index].tolist()])
        except InputError as error:
            return error  # Raised in a worker, it would come back with a traceback in its message.

    def _square(self, source: ImageSource) -> np.ndarray:
        if self.crop is not None:
            return np.asarray(self.crop(open_image(source, round(self.side / SMALLEST_CROP**0.5))))
        image = open_image(source, self.side)
        return np.asarray(ImageOps.fit(image, (self.side, self.side), Image.Resampling.BILINEAR))


def _unchanged(item: object) -> object:
    return item


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
