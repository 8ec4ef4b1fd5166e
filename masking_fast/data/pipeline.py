"""Batches of uint8 pixels, `[B, side, side, 3]`: from memory for small images, else streamed from disk.

An image's crop is a function of the numbers drawn for it, whatever its batch, process or worker.
"""

import multiprocessing
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from rich.progress import Progress
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from masking_fast._base.errors import InputError
from masking_fast.data.crops import central_square, random_part
from masking_fast.data.dataset import Split
from masking_fast.data.features import Features
from masking_fast.data.images import decode

SMALL_SIDE = 64
MEMORY_LIMIT = 4 << 30
CACHED_BYTES = 256 << 10
MOST_WORKERS = 16
IMAGES_PER_WORKER = 256  # With fewer, starting the process costs more than it saves.
MOST_FAULTS = 10  # The search for unreadable images ends at this many.


def draw_epoch(count: int, seed: int, epoch: int, flip: bool, view: int = 0) -> tuple[Tensor, np.ndarray]:
    """An epoch's order, and for each image `[5]`: four numbers for its crop, and a mirror flag.

    Each `view` has numbers of its own.
    """
    rng = np.random.default_rng([seed, epoch, view])
    order, draws = rng.permutation(count), rng.random((count, 5), dtype=np.float32)
    draws[:, 4] = flip & (draws[:, 4] < 0.5)
    return torch.from_numpy(order), draws


class Pipeline(ABC):
    """The images of one split, at one size. Each of `batches` holds rows of the split."""

    @abstractmethod
    def plain(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """The images, resized and cropped to their central squares."""

    @abstractmethod
    def augmented(self, batches: Sequence[Tensor], draws: np.ndarray) -> Iterator[Tensor]:
        """The images, cropped and mirrored as the `draws` of `draw_epoch` say."""


def open_pipeline(split: Split, side: int, workers: int, progress: Progress) -> Pipeline:
    """Small images are decoded now and kept, if they fit."""
    if isinstance(split.images, Features):
        split.images.require_finite()
        return Mapped(split.images)
    if side > SMALL_SIDE or len(split) * side * side * 3 > MEMORY_LIMIT:
        return Streamed(split, side, workers)
    reach = round(side / 16)
    padded = np.empty((len(split), side + 2 * reach, side + 2 * reach, 3), np.uint8)
    for rows, squares in _scan(
        split, range(len(split)), partial(central_square, side=side), workers, progress
    ):
        padded[rows] = np.pad(squares, [(0, 0), (reach, reach), (reach, reach), (0, 0)], mode="edge")
    return InMemory(padded, side)


@dataclass
class Mapped(Pipeline):
    """Saved features, as float32 `[B, D]` in place of pixels. Nothing augments them."""

    features: Features

    def plain(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return self.features.batches(batches)

    def augmented(self, batches: Sequence[Tensor], draws: np.ndarray) -> Iterator[Tensor]:
        return self.features.batches(batches)


class InMemory(Pipeline):
    """Decoded once. A crop shifts the image by up to a sixteenth of its side, repeating the edge."""

    def __init__(self, padded: np.ndarray, side: int) -> None:
        # [N, top, left, side, side, 3]: every crop of every image, as a view. One gather makes a batch.
        self.crops = sliding_window_view(padded, (side, side, 3), axis=(1, 2, 3))[:, :, :, 0]

    def plain(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        centre = self.crops.shape[1] // 2
        return (torch.from_numpy(self.crops[rows.numpy(), centre, centre]) for rows in batches)

    def augmented(self, batches: Sequence[Tensor], draws: np.ndarray) -> Iterator[Tensor]:
        for rows in map(Tensor.numpy, batches):
            top, left = (draws[rows, 2:4].T * np.float64(self.crops.shape[1])).astype(int)
            yield torch.from_numpy(_mirror(self.crops[rows, top, left], draws[rows]))


@dataclass
class Streamed(Pipeline):
    """Decoded for every batch, by worker processes. A crop is a random part, resized."""

    split: Split
    side: int
    workers: int

    def plain(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return self._stream(self._squares, batches)

    def augmented(self, batches: Sequence[Tensor], draws: np.ndarray) -> Iterator[Tensor]:
        return self._stream(partial(self._parts, draws), batches)

    def check(self, rows: range, progress: Progress) -> None:
        """Decode these images once, so that a broken one is named before training."""
        for _ in _scan(self.split, rows, _corner, self.workers, progress):
            pass

    def _stream(self, load: Callable[[list[int]], np.ndarray], batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return map(torch.from_numpy, _in_workers(load, [rows.numpy() for rows in batches], self.workers))

    def _squares(self, rows: list[int]) -> np.ndarray:
        return np.stack([self.split.read(row, partial(central_square, side=self.side)) for row in rows])

    def _parts(self, draws: np.ndarray, rows: list[int]) -> np.ndarray:
        crops = [partial(random_part, side=self.side, draws=own) for own in draws[rows, :4].tolist()]
        return _mirror(np.stack(list(map(self.split.read, rows, crops))), draws[rows])


def default_workers(processes_here: int) -> int:
    """A training process's share of this machine's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(MOST_WORKERS, max(1, cores // processes_here))


def _mirror(pixels: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """In place, a few images at a time: torch flips channels-last bytes fast while they are in cache."""
    chosen, images = np.flatnonzero(draws[:, 4]), max(1, CACHED_BYTES // pixels[0].nbytes)
    for start in range(0, len(chosen), images):
        rows = chosen[start : start + images]
        pixels[rows] = torch.from_numpy(pixels[rows]).permute(0, 3, 1, 2).flip(3).permute(0, 2, 3, 1).numpy()
    return pixels


def _corner(source: Any) -> np.ndarray:
    return decode(source, at_least=1)[0, 0]


def _scan(
    split: Split, rows: range, reader: Callable[[Any], np.ndarray], workers: int, progress: Progress
) -> Iterator[tuple[range, list[np.ndarray]]]:
    """Read each image once. Several faults are named together, as a scan of a million images is slow."""
    parts = [rows[start : start + IMAGES_PER_WORKER] for start in range(0, len(rows), IMAGES_PER_WORKER)]
    task = progress.add_task("reading images", total=len(rows))
    faults: list[str] = []
    for part, items in zip(parts, _in_workers(partial(_attempt, split, reader), parts, workers), strict=True):
        faults += [item for item in items if isinstance(item, str)]
        if len(faults) >= MOST_FAULTS:
            raise InputError("; ".join([*faults[:MOST_FAULTS], "and perhaps more"]))
        if not faults:
            yield part, items
        progress.advance(task, len(part))
    if faults:
        raise InputError("; ".join(faults))
    progress.remove_task(task)


def _attempt(split: Split, reader: Callable[[Any], np.ndarray], rows: list[int]) -> list[np.ndarray | str]:
    items: list[np.ndarray | str] = []
    for row in rows:
        try:
            items.append(split.read(row, reader))
        except InputError as error:
            items.append(str(error))
    return items


def _in_workers(load: Callable[[list[int]], Any], batches: Sequence[Any], workers: int) -> Iterator[Any]:
    """`load` of each batch of rows, in order."""
    workers = min(workers, sum(map(len, batches)) // IMAGES_PER_WORKER)
    # Arrays travel by pipe. Tensors would use /dev/shm, of which containers have little.
    loader = DataLoader(
        _Jobs(load, batches),
        None,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=_end_with_parent,
        generator=torch.Generator(),
    )
    for item in loader:
        if isinstance(item, InputError):
            raise item
        yield item


def _end_with_parent(_: int) -> None:
    """A killed run's worker would wait for ever on a full pipe, and keep the other ranks' sockets open."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@dataclass
class _Jobs(Dataset):
    load: Callable[[list[int]], Any]
    batches: Sequence[Any]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Any:
        try:
            return self.load(list(self.batches[index]))
        except InputError as error:
            return error  # Raised in a worker, it would come back with a traceback in its message.


def _unchanged(item: object) -> object:
    return item
