"""Data of any layout: class folders, lists, saved features or Clothing1M's lists, in splits or not."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from masking_fast._base.errors import InputError
from masking_fast.data import clothing1m
from masking_fast.data.arrays import SUFFIXES
from masking_fast.data.dataset import Dataset, Split
from masking_fast.data.features import read_features
from masking_fast.data.paths import is_absolute, locate
from masking_fast.data.walk import entries, folder_classes, holds_images, read_class_folders, subfolders
from masking_fast.io.classes import listed_classes, loose_key, number_labels, read_classes, unused_classes
from masking_fast.io.lists import IMAGE_SUFFIXES, Columns, Rows, read_list

# The names of each split's folder or list, in order of preference. Letter case is ignored.
SPLIT_NAMES = {
    "train": ("noisy_train", "train", "training"),
    "clean": ("clean_train", "clean_training"),
    "validation": ("clean_val", "clean_valid", "clean_validation", "val", "valid", "validation"),
    "test": ("clean_test", "clean_testing", "test", "testing"),
}
ROLES = {name: role for role, names in SPLIT_NAMES.items() for name in names}
TABLES = (".csv", ".tsv")
ENDINGS = (".txt", *TABLES, "_list.txt", "")  # A list says more than a folder of the same name.
CLASS_FILES = ("classes.txt", "category_names_eng.txt")
LIST_FOLDER = "annotations"

Parts = dict[str, tuple[Rows, Rows]]  # For each split: where its images are, and the same rows' labels.


def read_folder(
    root: Path, spare_train: Rows | None = None, columns: Columns | None = None, trained: Collection[str] = ()
) -> Dataset:
    """List the images of a folder or a table, and open none. `spare_train` serves if nothing else does."""
    if not root.exists():
        raise InputError(f"{root} does not exist")
    columns, notes, skipped = columns or Columns(), list[str](), list[str]()
    if lone_table := root.is_file():
        if root.suffix.lower() in (*SUFFIXES, *IMAGE_SUFFIXES):
            raise InputError(
                f"{root} is not a table: name a folder of class folders, or one with train.npy and "
                "train_labels.npy or train.safetensors"
            )
        table, root = read_list(root, columns), root.parent
        top, files, released, parts = root, _contents(root), {}, {"train": (table, table)}
    else:
        files = _contents(top := _unwrap(root))
        if _candidates(files, "train", SUFFIXES):
            return _read_features(files, trained)
        released = clothing1m.read_release(files)
        parts = dict(released)
        for role, path in _choose(files, ENDINGS, notes, skip=released).items():
            own = columns if role == "train" else columns._replace(required=False)
            rows = read_class_folders(path, skipped) if path.is_dir() else read_list(path, own)
            parts[role] = rows, rows
        if "train" not in parts:
            rows = _unsplit(top, files, parts, spare_train, columns, skipped)
            parts["train"] = rows, rows
    if columns.required and not columns.are_in((rows := parts["train"][1]).header):
        names = " and ".join(repr(name) for name in (columns.sample, columns.label) if name)
        raise InputError(f"the labels come from {rows.file}, which has no column {names}")
    notes += [note for _, rows in parts.values() for note in rows.notes]
    if skipped:
        notes.append(f"skipped {len(skipped):,} file(s) that are not images of a class, such as {skipped[0]}")
    _split_by_column(parts, notes)
    _validation_for_test(parts, notes)

    classes = _classes(files, [parts[role][1] for role in ("train", "test") if role in parts], bool(released))
    splits = {role: _split(*part, classes, root, top) for role, part in parts.items()}
    if (class_file := _class_file(files)) and (listed := [rows for _, rows in parts.values() if rows.lines]):
        by_number = any(loose_key(rows.labels[0]).isdecimal() for rows in listed)
        notes += unused_classes(
            class_file, classes, torch.cat([s.labels for s in splits.values()]), by_number
        )
    if not lone_table and not is_absolute(splits["train"].names[0]):
        notes += _unused_folders(root, top, splits)
    if parts["train"][0].file.stem.lower() == "noisy_train" and clothing1m.are_numbered(classes):
        classes = clothing1m.CATEGORIES
    name = clothing1m.CLOTHING1M if clothing1m.category_numbers(classes) else None
    return _dataset(classes, splits, name, notes, trained)


def _dataset(
    classes: list[str], splits: dict[str, Split], name: str | None, notes: list[str], trained: Collection[str]
) -> Dataset:
    """With no test split, a part of the training split becomes one."""
    if parted := "test" not in splits:
        whole = splits["train"]
        splits["train"], splits["test"] = whole.parted(whole.among(trained))
        notes.append(
            f"there is no test split, so {len(splits['test']):,} of the {len(whole):,} samples are held "
            "out, by class and the same at every run"
        )
        if untested := sorted({*whole.labels.tolist()} - {*splits["test"].labels.tolist()}):
            which = " that the run of --init has not trained on" * bool(trained)
            notes.append(
                f"{len(untested):,} class(es) have too few samples{which} to test, such as "
                f"{classes[untested[0]]!r}"
            )
    given: dict[str, Any] = splits
    return Dataset(classes, **given, name=name, notes=notes, parted=parted)


def _unsplit(
    top: Path, files: dict[str, Path], parts: Parts, spare: Rows | None, columns: Columns, skipped: list[str]
) -> Rows:
    """The training samples of a folder that names no training split: its one table, or its class folders."""
    folders = {name: path for name, path in subfolders(top).items() if holds_images(path)}
    roles = {ROLES.get(word) for name in folders for word in re.split(r"[\W\d_]+", name.lower())}
    are_classes = len(folders) > 1 and not parts and not ("train" in roles and roles & {"test", "validation"})
    if spare is not None and parts:
        return spare
    used = [rows.file.resolve() for rows in (spare, *(rows for rows, _ in parts.values())) if rows]
    tables = [path for name, path in files.items() if name.endswith(TABLES) and path.resolve() not in used]
    named = [path for path in tables if path.stem.lower() == "labels"]
    if named or (len(tables) == 1 and (not are_classes or (columns.required and columns.keys()))):
        return read_list((named or tables)[0], columns)  # Also under `spare`, so the same part is held out.
    if spare is not None and not (
        are_classes and {*map(loose_key, spare.labels)} & {*map(loose_key, folders)}
    ):
        return spare
    if not are_classes:
        raise InputError(
            f"{top} has no train split: it needs a folder of images for each class, a folder named train "
            "that holds such folders, one table of path,label, or features in train.npy"
        )
    if strays := [
        path for name, path in folders.items() if ROLES.get(name.lower()) in ("test", "validation")
    ]:
        raise InputError(
            f"{strays[0]} may be a class or a split: move it out, or the classes into a folder train"
        )
    return read_class_folders(top, skipped, folders)


def _split_by_column(parts: Parts, notes: list[str]) -> None:
    """Follow a column such as `split` in the training table."""
    table, rows_of = parts["train"][1], dict[str, list[int]]()
    for row, name in enumerate(table.splits):
        if (role := ROLES.get(name.lower())) is None:
            raise table.error(
                row, f"the split {name!r} is not train, val or test: mend it, or rename its column"
            )
        rows_of.setdefault(role, []).append(row)
    if rows_of and "train" not in rows_of:
        raise InputError(f"{table.file} has no row of the split train")
    for role, rows in rows_of.items():
        if role == "train" or role not in parts:
            parts[role] = (table.select(rows),) * 2
        else:
            notes.append(f"the {role} split is what {parts[role][0].file} holds, whatever is in {table.file}")


def _unused_folders(root: Path, top: Path, splits: dict[str, Split]) -> list[str]:
    start = 0 if top == root else len(top.name) + 1
    used = {name[start:].partition("/")[0] for split in splits.values() for name in split.names}
    unused = [path for path in subfolders(top).values() if path.name not in used and holds_images(path)]
    return (
        [f"the images in {', '.join(map(str, unused[:5]))} are in no split, and are not used"]
        if unused
        else []
    )


def _candidates(files: dict[str, Path], role: str, endings: Sequence[str]) -> list[Path]:
    """A folder with no folders in it is no split. It may be a class, or hold the images of a list."""
    found = [files[name + end] for name in SPLIT_NAMES[role] for end in endings if name + end in files]
    return [path for path in found if not path.is_dir() or subfolders(path)]


def _choose(
    files: dict[str, Path], endings: Sequence[str], notes: list[str], skip: Collection[str] = ()
) -> dict[str, Path]:
    """The file or folder of each split. Whatever else could have been it gets a note."""
    chosen = {}
    for role in SPLIT_NAMES:
        if role not in skip and (found := _candidates(files, role, endings)):
            chosen[role] = found[0]
            if others := [path for path in found + _candidates(files, role, ENDINGS) if path != found[0]]:
                notes.append(f"the {role} split is what {found[0]} holds, whatever is in {others[0]}")
    return chosen


def _validation_for_test(parts: dict[str, Any], notes: list[str]) -> None:
    if "test" not in parts and "validation" in parts:
        parts["test"] = parts.pop("validation")
        notes.append(f"{parts['test'][0].file} serves as the test split")


def _read_features(files: dict[str, Path], trained: Collection[str]) -> Dataset:
    notes: list[str] = []
    parts = {role: read_features(path, files) for role, path in _choose(files, SUFFIXES, notes).items()}
    _validation_for_test(parts, notes)
    samples, first = sum(len(labels) for _, labels in parts.values()), parts["train"][0]
    if "test" not in parts and "test_labels.npy" in files:
        raise InputError(f"{files['test_labels.npy']} needs a test.npy beside it")

    class_file = _class_file(files)
    classes = None if class_file is None else read_classes(class_file)
    for features, labels in parts.values():
        if features.width != first.width:
            raise InputError(f"{features.file} has {features.width} features, and {first.file} {first.width}")
        if (top := int(labels.max())) >= (samples if classes is None else len(classes)):
            cause = (
                f"{class_file} names fewer classes"
                if classes
                else "there are fewer samples: name the classes in a classes.txt"
            )
            raise InputError(
                f"row {int(labels.argmax())} of {features.file} has the label {top}, but {cause}"
            )
    every_label = torch.cat([labels for _, labels in parts.values()])
    classes = classes or [str(number) for number in range(1 + int(every_label.max()))]
    if class_file is not None:
        notes += unused_classes(class_file, classes, every_label, by_number=True)
    if len(classes) < 2:
        raise InputError(f"{first.file} needs at least 2 classes, and has {len(classes)}")
    splits = {
        role: Split([f"{x.file.stem}/{row}" for row in range(len(labels))], x, labels, list_file=str(x.file))
        for role, (x, labels) in parts.items()
    }
    return _dataset(classes, splits, None, notes, trained)


def _unwrap(root: Path) -> Path:
    """Step into the lone folder that unpacking an archive leaves around the data."""
    names = {name + ending for name in ROLES for ending in ENDINGS + SUFFIXES}
    names |= {keys for keys, _ in clothing1m.RELEASE.values()}
    inner, here = list(subfolders(root).values()), _contents(root)
    if len(inner) != 1 or names & here.keys():
        return root
    has_table = any(name.endswith(TABLES) for name in here)
    return inner[0] if not has_table or names & _contents(inner[0]).keys() else root


def _contents(top: Path) -> dict[str, Path]:
    """What is in `top` or in its folder of lists, by name in lower case."""
    listed = [path for name, path in subfolders(top).items() if name.lower() == LIST_FOLDER]
    found: dict[str, Path] = {}
    for entry in (entry for folder in (top, *listed) for entry in entries(folder)):
        name, path = entry.name.lower(), Path(entry.path)
        first = found.setdefault(name, path)
        if first != path and first.parent == path.parent and name in ROLES:
            raise InputError(f"{first} and {path} name the same split: rename one")
    return found


def _class_file(files: dict[str, Path]) -> Path | None:
    return next((files[name] for name in CLASS_FILES if name in files), None)


def _classes(files: dict[str, Path], lists: list[Rows], released: bool) -> list[str]:
    """From the training split and any test split."""
    class_file, folders = _class_file(files), [rows for rows in lists if not rows.lines]
    if len(folders) == 2:
        source, classes = lists[0].file, folder_classes(*(rows.file for rows in folders))
    elif class_file is not None and len(folders) < len(lists):
        source, classes = class_file, read_classes(class_file)
    elif released:
        return clothing1m.CATEGORIES
    elif folders:
        source, classes = folders[0].file, list(dict.fromkeys(folders[0].labels))
    else:  # A table that its own column has split may have a class in one split only.
        own = len({rows.file for rows in lists}) == 1
        labels = [label for rows in lists for label in rows.labels] if own else []
        whole = replace(lists[0], labels=labels, lines=[line for rows in lists for line in rows.lines])
        source, classes = lists[0].file, listed_classes(*([whole] if own else lists))
    if len(classes) < 2:
        raise InputError(f"{source} needs at least 2 classes, and has {len(classes)}")
    return classes


def _split(images: Rows, labelled: Rows, classes: list[str], root: Path, top: Path) -> Split:
    """`images` says where each image is, and the same row of `labelled` gives its label."""
    names, labels = locate(images, root, top), number_labels(labelled, classes)
    prefix = os.path.join(root, "")
    paths = [name if is_absolute(name) else prefix + name for name in names]
    if images.lines and not os.path.exists(paths[0]) and os.path.exists(paths[-1]):
        raise images.error(0, f"cannot read the image {paths[0]}: it is missing")
    split = Split(names, paths, labels, list_file=str(images.file), lines=images.lines)
    if len(set(names)) == len(names):
        return split
    return split.select(list(images.first_rows(names, labels.tolist()).values()))
