"""Batches of uint8 pixels, `[B, side, side, 3]`: from memory for small images, else streamed from disk.

An image's crop is a function of the numbers drawn for it, whatever its batch, process or worker.
"""

import hashlib
import multiprocessing
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from masking_fast._base.errors import InputError
from masking_fast.data.crops import central_square, random_part
from masking_fast.data.dataset import Split
from masking_fast.data.features import Features
from masking_fast.data.images import decode, fingerprint

T = TypeVar("T")
SMALL_SIDE = 64
MEMORY_LIMIT = 4 << 30
GPU_SHARE = 0.25  # Of a GPU's free memory: a larger split stays on the host.
COPIED_NUMBERS = 1 << 24
CACHED_BYTES = 256 << 10
MOST_WORKERS = 16
IMAGES_PER_WORKER = 256  # With fewer, starting the process costs more than it saves.
MOST_FAULTS = 10  # The search for unreadable images ends at this many.
AREA, ASPECT, TOP, LEFT, MIRROR = range(5)  # The columns of an image's draws.


def draw_epoch(
    count: int, seed: int, epoch: int, flip: bool, alternate: bool = False, view: int = 0
) -> tuple[Tensor, np.ndarray]:
    """An epoch's order, and for each image `[5]`: four numbers for its crop, and a mirror flag.

    Each `view` has numbers of its own. With `alternate`, an image is mirrored in every second epoch.
    """
    rng = np.random.default_rng([seed, epoch, view])
    order, draws = rng.permutation(count), rng.random((count, 5), dtype=np.float32)
    if alternate:
        draws[:, MIRROR] = (np.random.default_rng([seed, 0, view]).integers(2, size=count) + epoch) % 2
    draws[:, MIRROR] = flip & (draws[:, MIRROR] < 0.5)
    return torch.from_numpy(order), draws


class Pipeline(ABC):
    """The images of one split, at one size. Each of `batches` holds rows of the split."""

    @abstractmethod
    def plain(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """The images, resized and cropped to their central squares."""

    @abstractmethod
    def augmented(self, batches: Sequence[Tensor], draws: np.ndarray) -> Iterator[Tensor]:
        """The images, cropped and mirrored as the `draws` of `draw_epoch` say."""


def open_pipeline(
    split: Split, side: int, workers: int, progress: Progress, device: torch.device
) -> Pipeline:
    """Small images are decoded now and kept. They and saved features stay on a GPU `device`, if they fit."""
    if isinstance(split.images, Features):
        split.images.require_finite()
        fits = _has_space(device, 4 * len(split) * split.images.width)
        return Resident(split.images, device) if fits else Mapped(split.images)
    if side > SMALL_SIDE or len(split) * side * side * 3 > MEMORY_LIMIT:
        return Streamed(split, side, workers, pinned=device.type == "cuda")
    reach = round(side / 16)
    padded = np.empty((len(split), side + 2 * reach, side + 2 * reach, 3), np.uint8)
    for rows, squares in _scan(
        split, range(len(split)), partial(central_square, side=side), workers, progress
    ):
        padded[rows] = np.pad(squares, [(0, 0), (reach, reach), (reach, reach), (0, 0)], mode="edge")
    return InMemory(torch.from_numpy(padded).to(device if _has_space(device, padded.nbytes) else "cpu"), side)


def digest_samples(split: Split, workers: int, progress: Progress) -> str:
    """A hash of every byte of every sample. Nothing is decoded, so it takes a small part of an epoch."""
    if isinstance(split.images[0], str):
        scan = _scan(split, range(len(split)), fingerprint, workers, progress)
        prints: Iterable[bytes] = (own for _, part in scan for own in part)
    else:
        prints = map(fingerprint, split.images)
    digest = hashlib.sha256()
    for own in prints:
        digest.update(own)
    return digest.hexdigest()


def _has_space(device: torch.device, size: int) -> bool:
    return device.type == "cuda" and size < GPU_SHARE * torch.cuda.mem_get_info(device)[0]


def _moved(batches: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """In one copy, so that no step waits for its rows."""
    return torch.cat(list(batches)).to(device).split(list(map(len, batches))) if batches else ()


@dataclass
class Mapped(Pipeline):
    """Saved features, as float32 `[B, D]` in place of pixels. Nothing augments them."""

    features: Features

    def plain(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return self.features.batches(batches)

    def augmented(self, batches: Sequence[Tensor], draws: np.ndarray) -> Iterator[Tensor]:
        return self.features.batches(batches)


class Resident(Pipeline):
    """The same, from a copy on `device`."""

    def __init__(self, features: Features, device: torch.device) -> None:
        self.table = torch.empty(len(features), features.width, device=device)
        parts = torch.arange(len(features)).split(max(1, COPIED_NUMBERS // features.width))
        for rows, part in zip(parts, features.batches(parts), strict=True):
            self.table[rows] = part.to(device)

    def plain(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return (self.table[rows] for rows in _moved(batches, self.table.device))

    def augmented(self, batches: Sequence[Tensor], draws: np.ndarray) -> Iterator[Tensor]:
        return self.plain(batches)


class InMemory(Pipeline):
    """Decoded once, and cropped on the device that holds `padded`: one gather of pixels makes a batch.

    A crop shifts the image by up to a sixteenth of its side, repeating the edge.
    """

    def __init__(self, padded: Tensor, side: int) -> None:
        self.pixels, self.side, self.pitch = padded.view(-1, 3), side, padded.shape[1]
        self.shifts = self.pitch - side + 1
        steps = torch.arange(side, device=padded.device)
        square = steps[:, None] * self.pitch + steps
        self.offsets = torch.stack([square, square.flip(1)])  # From a crop's corner: as it is, and mirrored.

    def plain(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        centre = self.shifts // 2 * (self.pitch + 1)
        for rows in _moved(batches, self.pixels.device):
            yield self._crops(rows * self.pitch**2 + centre, self.offsets[0])

    def augmented(self, batches: Sequence[Tensor], draws: np.ndarray) -> Iterator[Tensor]:
        top, left = (draws[:, [TOP, LEFT]].T * np.float64(self.shifts)).astype(np.int64)
        corners = torch.from_numpy((np.arange(len(draws)) * self.pitch + top) * self.pitch + left)
        mirrored = torch.from_numpy(draws[:, MIRROR]).long()
        corners, mirrored = corners.to(self.pixels.device), mirrored.to(self.pixels.device)
        for rows in _moved(batches, self.pixels.device):
            yield self._crops(corners[rows], self.offsets[mirrored[rows]])

    def _crops(self, corners: Tensor, offsets: Tensor) -> Tensor:
        index = corners[:, None, None] + offsets
        return self.pixels.index_select(0, index.flatten()).view(*index.shape, 3)


@dataclass
class Streamed(Pipeline):
    """Decoded for every batch, by worker processes. A crop is a random part, resized.

    With `pinned`, a thread puts the coming batches in pinned memory, from which a GPU copies while it works.
    """

    split: Split
    side: int
    workers: int
    pinned: bool = False

    def plain(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return self._stream(self._squares, batches)

    def augmented(self, batches: Sequence[Tensor], draws: np.ndarray) -> Iterator[Tensor]:
        return self._stream(partial(self._parts, draws), batches)

    def check(self, rows: range, progress: Progress) -> None:
        """Decode these images once, so that a broken one is named before training."""
        for _ in _scan(self.split, rows, _corner, self.workers, progress):
            pass

    def _stream(self, load: Callable[[list[int]], np.ndarray], batches: Sequence[Tensor]) -> Iterator[Tensor]:
        loaded = in_workers(load, [rows.numpy() for rows in batches], self.workers, self.pinned)
        return map(torch.as_tensor, loaded)

    def _squares(self, rows: list[int]) -> np.ndarray:
        return np.stack([self.split.read(row, partial(central_square, side=self.side)) for row in rows])

    def _parts(self, draws: np.ndarray, rows: list[int]) -> np.ndarray:
        crops = [partial(random_part, side=self.side, draws=own) for own in draws[rows, :MIRROR].tolist()]
        return _mirror(np.stack(list(map(self.split.read, rows, crops))), draws[rows])


def default_workers(processes_here: int) -> int:
    """A training process's share of this machine's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(MOST_WORKERS, max(1, cores // processes_here))


def _mirror(pixels: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """In place, a few images at a time: torch flips channels-last bytes fast while they are in cache."""
    chosen, images = np.flatnonzero(draws[:, MIRROR]), max(1, CACHED_BYTES // pixels[0].nbytes)
    for start in range(0, len(chosen), images):
        rows = chosen[start : start + images]
        pixels[rows] = torch.from_numpy(pixels[rows]).permute(0, 3, 1, 2).flip(3).permute(0, 2, 3, 1).numpy()
    return pixels


def _corner(source: Any) -> np.ndarray:
    return decode(source, at_least=1)[0, 0]


def _scan(
    split: Split, rows: range, reader: Callable[[Any], T], workers: int, progress: Progress
) -> Iterator[tuple[range, list[T]]]:
    """Read each image once. Several faults are named together, as a scan of a million images is slow."""
    parts = [rows[start : start + IMAGES_PER_WORKER] for start in range(0, len(rows), IMAGES_PER_WORKER)]
    task = progress.add_task("reading images", total=len(rows))
    faults: list[str] = []
    for part, items in zip(parts, in_workers(partial(_attempt, split, reader), parts, workers), strict=True):
        faults += [item for item in items if isinstance(item, str)]
        if len(faults) >= MOST_FAULTS:
            raise InputError("; ".join([*faults[:MOST_FAULTS], "and perhaps more"]))
        if not faults:
            yield part, items
        progress.advance(task, len(part))
    if faults:
        raise InputError("; ".join(faults))
    progress.remove_task(task)


def _attempt(split: Split, reader: Callable[[Any], T], rows: list[int]) -> list[T | str]:
    items: list[T | str] = []
    for row in rows:
        try:
            items.append(split.read(row, reader))
        except InputError as error:
            items.append(str(error))
    return items


def in_workers(
    load: Callable[[list[int]], Any], batches: Sequence[Any], workers: int, pinned: bool = False
) -> Iterator[Any]:
    """`load` of each batch of rows, in order."""
    workers = min(workers, sum(map(len, batches)) // IMAGES_PER_WORKER)
    # Arrays travel by pipe. Tensors would use /dev/shm, of which containers have little.
    loader = DataLoader(
        _Jobs(load, batches),
        None,
        num_workers=workers,
        collate_fn=_pinnable if pinned else _unchanged,
        pin_memory=pinned,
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


@dataclass
class _Pinnable:
    """An array that `DataLoader` knows how to pin."""

    array: np.ndarray

    def pin_memory(self) -> Tensor:
        return torch.from_numpy(self.array).pin_memory()


def _pinnable(item: object) -> object:
    return _Pinnable(item) if isinstance(item, np.ndarray) else item


def _unchanged(item: object) -> object:
    return item
