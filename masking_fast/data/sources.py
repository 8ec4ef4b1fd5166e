"""From the command's `DATA` and `--labels` to a data set that trains on no held-out image."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from masking_fast._base.errors import InputError
from masking_fast.data import cifar
from masking_fast.data.dataset import Dataset, Split
from masking_fast.data.discovery import read_folder
from masking_fast.data.features import Features
from masking_fast.data.images import fingerprint, grey_levels, scaled
from masking_fast.data.paths import locate
from masking_fast.io.classes import number_labels
from masking_fast.io.lists import Columns, Rows, as_listed, read_list

DISTINCT_VALUES = 32  # Two samples may share a row of features with fewer, such as counts or one-hot codes.


def read_dataset(
    data: str,
    labels: str | None = None,
    train_limit: int | None = None,
    columns: Columns | None = None,
    trained: Collection[str] = (),
    cleaned: bool = True,
) -> Dataset:
    """`data` is a folder or a table or, if there is none of that name, `cifar10` or `cifar100`.

    `trained` names samples that the model has seen, which are not held out. Unless `cleaned`, copies of
    held-out samples stay.
    """
    root, columns = Path(data), columns or Columns()
    either = columns._replace(required=False)  # The names may be those of the data's table, or of `labels`.
    table = None if labels is None else read_list(Path(labels), either)
    own = either if table is not None and columns.are_in(table.header) else columns
    dataset = _read_cifar(data) or read_folder(root, table, own, trained)
    if table is not None:
        dataset = _relabel(dataset, table, root.parent if root.is_file() else root)
    dataset = _without_held_out(dataset)
    if not cleaned:
        dataset = replace(dataset, uncleaned=dataset)
    elif isinstance(dataset.train.images[0], str):
        dataset = replace(_on_one_scale(_without_copies(dataset)), uncleaned=dataset)
    elif isinstance(dataset.train.images, Features):
        dataset = replace(_without_copied_rows(dataset), uncleaned=dataset)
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
    row_in_data = {as_listed(name): row for row, name in enumerate(train.names)}
    names, labels = locate(table, root, root), number_labels(table, dataset.classes).tolist()
    first, chosen = table.first_rows(names, labels), {}
    for name, row in first.items():
        if name in row_in_data:
            chosen[row_in_data[name]] = labels[row]
        elif name not in held_out:
            raise table.error(
                row, f"{name} is missing from the training images, whose paths are like {train.names[0]}"
            )
    if not chosen:
        raise InputError(f"{table.file} lists only validation and test images")
    notes, test = list(dict.fromkeys([*dataset.notes, *table.notes])), dataset.test
    if table.splits and table.file != Path(train.list_file):
        notes.append(f"the splits are the data's own, whatever {table.file} says of them")
    if len(chosen) < len(train):
        notes.append(
            f"left out {len(train) - len(chosen):,} training image(s) that {table.file} does not list"
        )
    if dataset.parted:  # The table's labels are as good for the part that is held out.
        own = zip(map(as_listed, test.names), test.labels.tolist(), strict=True)
        test = test.relabelled(
            torch.tensor([labels[first[name]] if name in first else old for name, old in own])
        )
    elif ignored := len(first) - len(chosen):
        notes.append(f"ignored {ignored:,} label(s) of validation or test images in {table.file}")
    rows = sorted(chosen)
    train = train.select(rows).relabelled(torch.tensor([chosen[row] for row in rows]))
    if lost := sorted({*dataset.train.labels.tolist()} - {*train.labels.tolist()}):
        notes.append(
            f"{table.file} leaves {len(lost):,} class(es) with no training image, "
            f"such as {dataset.classes[lost[0]]!r}"
        )
    return replace(dataset, train=train, test=test, notes=notes)


def _held_out(dataset: Dataset) -> set[str]:
    return {as_listed(name) for split in (dataset.test, dataset.validation) if split for name in split.names}


def _without_held_out(dataset: Dataset) -> Dataset:
    real = cache(os.path.realpath)

    def identities(split: Split) -> Sequence[str]:
        """A file is the same through any link to its folder."""
        if not isinstance(split.images[0], str):
            return split.names
        parts = (str(path).rpartition(os.sep) for path in split.images)
        return [real(folder + separator) + os.sep + name for folder, separator, name in parts]

    held_out = {name for split in (dataset.test, dataset.validation) if split for name in identities(split)}
    return _leaving_out(
        dataset, lambda split: map(held_out.__contains__, identities(split)), "validation or test image(s)"
    )


def _without_copies(dataset: Dataset) -> Dataset:
    """Only the files that have the size of a held-out image are read."""

    def size(path: Any) -> int:
        try:
            return os.stat(path).st_size  # That of a pipe or a device is 0.
        except (OSError, ValueError):  # The scan of the images names it.
            return 0

    def digest(path: Any, size: int) -> Any:
        try:
            file = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))  # A third of the time of `open`.
        except OSError:
            return path
        try:
            return hashlib.sha256(os.read(file, size)).digest()
        finally:
            os.close(file)

    paths = [path for split in (dataset.test, dataset.validation) if split for path in split.images]
    held_out = {path: length for path in paths if (length := size(path))}
    sizes, digests = {*held_out.values()}, {digest(path, length) for path, length in held_out.items()}

    def copies(split: Split) -> Iterable[bool]:
        for path in split.images if sizes else ():
            yield (length := size(path)) in sizes and digest(path, length) in digests

    return _leaving_out(dataset, copies, "copy(s) of validation or test images")


def _without_copied_rows(dataset: Dataset) -> Dataset:
    held_out = {
        fingerprint(row) for split in (dataset.test, dataset.validation) if split for row in split.images
    }

    def copies(split: Split) -> Iterable[bool]:
        return (fingerprint(row) in held_out and len({*row}) >= DISTINCT_VALUES for row in split.images)

    return _leaving_out(dataset, copies, "copy(s) of validation or test rows")


def _leaving_out(dataset: Dataset, find: Callable[[Split], Iterable[bool]], what: str) -> Dataset:
    notes = list(dataset.notes)

    def trainable(split: Split) -> Split:
        if not any(found := list(find(split))):
            return split
        if all(found):
            raise InputError(
                f"every sample in {split.list_file} is a validation or test sample too: remove those splits, "
                "and a part is held out"
            )
        example = split.names[found.index(True)]
        notes.append(f"left out {sum(found):,} {what} from {split.list_file}, such as {example}")
        return split.select([row for row, held in enumerate(found) if not held])

    train, clean = trainable(dataset.train), dataset.clean and trainable(dataset.clean)
    return replace(dataset, train=train, clean=clean, notes=notes)


def _on_one_scale(dataset: Dataset) -> Dataset:
    paths: Any = dataset.train.images
    if (levels := grey_levels(paths)) is None:
        return dataset
    splits = {
        role: split for role in ("train", "test", "validation", "clean") if (split := getattr(dataset, role))
    }
    splits = {role: replace(split, images=scaled(split.images, levels)) for role, split in splits.items()}
    note = f"grey of more than 8 bits runs from black at {levels[0]:g} to white at {levels[1]:g}"
    return replace(dataset, **splits, grey_levels=levels, notes=[*dataset.notes, note])
