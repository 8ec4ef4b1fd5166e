"""Which GPU back end serves each size of row, and with which tile. The entries are in table.csv."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

PATH = Path(__file__).with_name("table.csv")
ANY_GPU = "any"


class Tile(NamedTuple):
    """A block of `height` rows with `lanes` threads on each, which load `depth` 16-byte vectors at a time.

    All three are powers of two. A block has 32 to 512 threads. In the CUDA kernels it holds
    those vectors in shared memory, so they may take 32 KiB at most.
    """

    lanes: int
    height: int
    depth: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "Tile":
        return cls(*map(int, text.split("x")))


class Entry(NamedTuple):
    """For logits of `bytes` each, in rows of up to `classes`. Of two such entries, the first is preferred."""

    gpu: str  # a compute capability, such as "sm_90", or ANY_GPU for those with no entries of their own
    bytes: int
    classes: int
    backend: str
    tile: Tile


Table = tuple[Entry, ...]


def read(path: Path = PATH) -> Table:
    with path.open(encoding="utf-8", newline="") as file:
        _, *lines = csv.reader(file)
    return tuple(
        Entry(gpu, int(size), int(classes), backend, Tile.parse(tile))
        for gpu, size, classes, backend, tile in lines
    )


def write(table: Iterable[Entry], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Entry._fields, *table])


def entries(table: Table, gpu: str, itemsize: int) -> list[Entry]:
    """Those that apply, in order of preference: the first that is long enough for a row serves it."""
    found = [entry for entry in table if entry.bytes == itemsize and entry.gpu in (gpu, ANY_GPU)]
    return sorted(found, key=lambda entry: (entry.gpu == ANY_GPU, entry.classes))


def find(table: Table, gpu: str, itemsize: int, classes: int, backend: str) -> Entry:
    fitting = (entry for entry in entries(table, gpu, itemsize) if classes <= entry.classes)
    return next(entry for entry in fitting if entry.backend == backend)
