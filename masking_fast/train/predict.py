"""`masking-fast predict`: a finished run's classes for images or saved features, a batch at a time."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress

from masking_fast._base import chunks
from masking_fast._base.errors import InputError
from masking_fast.data import arrays
from masking_fast.data.crops import central_square
from masking_fast.data.images import scaled
from masking_fast.data.pipeline import SMALL_SIDE, default_workers, in_workers
from masking_fast.data.walk import files_below
from masking_fast.io.atomic import write_whole
from masking_fast.io.lists import IMAGE_SUFFIXES
from masking_fast.io.tables import table_bytes
from masking_fast.train import hardware, ranks
from masking_fast.train.device_model import Classifier
from masking_fast.train.models import LINEAR, ModelCard
from masking_fast.train.terminal import open_console, progress_bar
from masking_fast.train.weights import load_run

HEADER = "sample,predicted,probability"

Batch = tuple[list[str], np.ndarray, list[str]]  # names, their inputs, and why other samples have none


def run_prediction(
    run: Path, paths: list[Path], out: Path | None, top_k: int, batch_size: int | None, workers: int | None
) -> None:
    """The table goes to `out` or standard output, and all else to standard error."""
    if out is not None and out.exists():
        if not out.is_file():
            raise InputError(f"{out} is not a file: name one with --out, or leave that out to print")
        with out.open("rb") as earlier:
            if earlier.read(len(HEADER)) not in (b"", HEADER.encode()):
                raise InputError(f"{out} holds something other than predictions: choose another --out")
    (model, card), console = load_run(run), open_console(stderr=True)
    of_features, top_k = card.model == LINEAR, min(top_k, len(card.classes))
    files, skipped = _find(paths, of_features)
    batch_size = batch_size or (1024 if of_features else 128 if card.image_size <= SMALL_SIDE else 32)
    classifier = Classifier(model, card, hardware.default_precision(ranks.world().device), batch_size).eval()
    classifier.fuse_head()
    predicted = failed = 0

    def table(progress: Progress) -> Iterator[bytes]:
        nonlocal predicted, failed
        if of_features:
            total, batches = _features(files, card, classifier.batch_size)
        else:
            total, batches = len(files), _images(files, card, classifier.batch_size, workers)
        bar = progress.add_task("predicting", total=total)
        yield table_bytes(
            HEADER + "".join(f",predicted_{k},probability_{k}" for k in range(2, top_k + 1)), ()
        )
        for names, inputs, faults in batches:
            for fault in faults:
                console.print(fault)
            if names:
                yield _rows(classifier, names, inputs, top_k)
            predicted, failed = predicted + len(names), failed + len(faults)
            progress.advance(bar, len(names) + len(faults))
        if not predicted:
            raise InputError("nothing could be read")

    with progress_bar(console, shown=out is not None or not sys.stdout.isatty()) as progress:
        if out is None:
            sys.stdout.buffer.writelines(table(progress))
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            write_whole(out, table(progress), writer=f"{out.name}.{os.getpid()}")
    told = [
        f"predicted {predicted:,} sample(s)",
        failed and f"{failed:,} could not be read, as listed above",
        skipped and f"skipped {len(skipped):,} other file(s), such as {skipped[0]}",
        out and f"saved in {out}",
    ]
    console.print("; ".join(str(part) for part in told if part))


def _find(paths: list[Path], of_features: bool) -> tuple[list[str], list[str]]:
    """The files to read, and those in folders that are of another kind."""
    files, skipped, suffixes = list[str](), list[str](), arrays.SUFFIXES if of_features else IMAGE_SUFFIXES
    kind = "saved features" if of_features else "images"
    for path in paths:
        if path.suffix.lower() in (IMAGE_SUFFIXES if of_features else arrays.SUFFIXES) and not path.is_dir():
            raise InputError(f"this run was trained on {kind}, so it cannot read {path}")
        for file in files_below(str(path)) if path.is_dir() else ():
            wanted = file.lower().endswith(suffixes) and not file.lower().endswith("labels.npy")
            (files if wanted else skipped).append(file)
        files += [] if path.is_dir() else [str(path)]
    if not files:
        raise InputError(f"there are no {kind} in {', '.join(map(str, paths))}")
    return list(dict.fromkeys(files)), skipped


def _images(files: list[str], card: ModelCard, batch_size: int, workers: int | None) -> Iterator[Batch]:
    batches = [range(len(files))[top : top + batch_size] for top in range(0, len(files), batch_size)]
    load = partial(_decoded, files, card.image_size, card.grey_levels)
    return in_workers(load, batches, default_workers(1) if workers is None else workers)


def _decoded(files: list[str], side: int, levels: list[float] | None, rows: list[int]) -> Batch:
    names, squares, faults = [], [], []
    for file in scaled([files[row] for row in rows], levels):
        try:
            squares.append(central_square(file, side))
            names.append(str(file))
        except InputError as error:
            faults.append(str(error))
    return names, np.array(squares, np.uint8), faults


def _features(files: list[str], card: ModelCard, batch_size: int) -> tuple[int, Iterator[Batch]]:
    tables, faults = {}, []
    for file in map(Path, files):
        try:
            table = arrays.FloatTable(arrays.open_array(file, ["features"]), file)
            if table.shape[1] != card.image_size:
                raise InputError(f"{file} has {table.shape[1]} features, and the run {card.image_size}")
            tables[file] = table
        except InputError as error:
            faults.append(str(error))

    def batches() -> Iterator[Batch]:
        yield [], np.empty(0), faults
        for file, table in tables.items():
            for part in chunks.split(table.shape[0], batch_size):
                rows, inputs, stem = np.arange(part.start, part.stop), table[part], file.with_suffix("")
                finite = np.isfinite(inputs).all(1)
                odd = [f"{file} has a value that is not finite in row {row}" for row in rows[~finite]]
                yield [f"{stem}/{row}" for row in rows[finite].tolist()], inputs[finite], odd

    return len(faults) + sum(table.shape[0] for table in tables.values()), batches()


@torch.no_grad()
def _rows(classifier: Classifier, names: list[str], inputs: np.ndarray, top_k: int) -> bytes:
    chances, numbers = chunks.top_k(classifier(torch.from_numpy(inputs)).softmax(1), top_k)
    if not chances.isfinite().all():
        raise FloatingPointError(f"the model's outputs are not finite for {names[0]} or a sample near it")
    columns: list[list] = [names]
    for own, chance in zip(
        numbers.T.tolist(), chances.T.cpu().double().round(decimals=6).tolist(), strict=True
    ):
        columns += [classifier.card.classes[number] for number in own], chance
    return table_bytes("", zip(*columns, strict=True))
