"""From the command's `DATA` and `--labels` to a data set that trains on no held-out image."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from masking_fast._base.errors import InputError
from masking_fast.data import cifar
from masking_fast.data.dataset import Dataset, Split
from masking_fast.data.discovery import read_folder
from masking_fast.data.paths import locate
from masking_fast.io.classes import number_labels
from masking_fast.io.tables import Rows, read_table


def read_dataset(data: str, labels: str | None = None, train_limit: int | None = None) -> Dataset:
    """`data` is a folder or, if there is none of that name, `cifar10` or `cifar100`."""
    root, table = Path(data), None if labels is None else read_table(Path(labels))
    dataset = _read_cifar(data) or read_folder(root, table)
    if table is not None:
        dataset = _relabel(dataset, table, root)
    dataset = _without_held_out(dataset)
    return dataset if train_limit is None else dataset.limited(train_limit)


def _read_cifar(data: str) -> Dataset | None:
    root = Path(data)
    if data in cifar.FOLDERS and not root.is_dir():
        return cifar.read_cifar(data, cifar.download_folder(), download=True)
    named = [name for name, folder in cifar.FOLDERS.items() if root.name == folder]
    inside = [name for name, folder in cifar.FOLDERS.items() if (root / folder).is_dir()]
    if len(inside) > 1:
        raise InputError(f"{root} holds both CIFARs: name one, such as {root / cifar.FOLDERS[inside[0]]}")
    if named or inside:
        return cifar.read_cifar([*named, *inside][0], root.parent if named else root, download=False)
    return None


def _relabel(dataset: Dataset, table: Rows, root: Path) -> Dataset:
    """Train on the table's images and labels, in the data's order."""
    train, held_out = dataset.train, _held_out(dataset)
    row_in_data = {name: row for row, name in enumerate(train.names)}
    names, labels = locate(table, root, root), number_labels(table, dataset.classes).tolist()
    chosen = {}
    for name, row in table.first_rows(names, labels).items():
        if name in row_in_data:
            chosen[row_in_data[name]] = labels[row]
        elif name not in held_out:
            raise table.error(
                row, f"{name} is missing from the training images, whose paths are like {train.names[0]}"
            )
    if not chosen:
        raise InputError(f"{table.file} lists only validation and test images")
    notes = list(dataset.notes)
    if len(chosen) < len(train):
        notes.append(
            f"left out {len(train) - len(chosen):,} training image(s) that {table.file} does not list"
        )
    if ignored := len(set(names)) - len(chosen):
        notes.append(f"ignored {ignored:,} label(s) of validation or test images in {table.file}")
    rows = sorted(chosen)
    train = train.select(rows).relabelled(torch.tensor([chosen[row] for row in rows]))
    return replace(dataset, train=train, notes=notes)


def _held_out(dataset: Dataset) -> set[str]:
    return {*dataset.test.names, *(dataset.validation.names if dataset.validation else ())}


def _without_held_out(dataset: Dataset) -> Dataset:
    notes, real = list(dataset.notes), cache(os.path.realpath)

    def identities(split: Split) -> Sequence[str]:
        """A file is the same through any link to its folder."""
        if not isinstance(split.images[0], str):
            return split.names
        parts = (str(path).rpartition(os.sep) for path in split.images)
        return [real(folder + separator) + os.sep + name for folder, separator, name in parts]

    held_out = {name for split in (dataset.test, dataset.validation) if split for name in identities(split)}

    def trainable(split: Split) -> Split:
        if held_out.isdisjoint(names := identities(split)):
            return split
        kept = split.select([row for row, name in enumerate(names) if name not in held_out])
        if not kept:
            raise InputError(f"every image in {split.list_file} is a validation or test image too")
        notes.append(
            f"left out {len(split) - len(kept):,} validation or test image(s) that {split.list_file} lists"
        )
        return kept

    train, clean = trainable(dataset.train), dataset.clean and trainable(dataset.clean)
    return replace(dataset, train=train, clean=clean, notes=notes)
