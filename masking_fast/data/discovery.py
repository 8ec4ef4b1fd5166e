"""A data folder of any layout: each split is class folders, a list, saved features, or Clothing1M's lists."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from masking_fast._base.errors import InputError
from masking_fast.data import clothing1m
from masking_fast.data.arrays import SUFFIXES
from masking_fast.data.dataset import Dataset, Split
from masking_fast.data.features import read_features
from masking_fast.data.paths import locate
from masking_fast.data.walk import entries, folder_classes, read_class_folders, subfolders
from masking_fast.io.classes import loose_key, number_labels, read_classes, refuse_header, shared_classes
from masking_fast.io.tables import Rows, read_table

# The names of each split's folder or list, in order of preference. Letter case is ignored.
SPLIT_NAMES = {
    "train": ("noisy_train", "train", "training"),
    "clean": ("clean_train",),
    "validation": ("clean_val", "val", "valid", "validation"),
    "test": ("clean_test", "test", "testing"),
}
ENDINGS = (".txt", ".csv", ".tsv", "_list.txt", "")  # A list says more than a folder of the same name.
CLASS_FILES = ("classes.txt", "category_names_eng.txt")
LIST_FOLDER = "annotations"


def read_folder(root: Path, spare_train: Rows | None = None) -> Dataset:
    """List the images under `root`, and open none. `spare_train` serves if it has no training split."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder" if root.exists() else f"the folder {root} does not exist")
    top = _unwrap(root)
    files, notes = _contents(top), list[str]()
    if _candidates(files, "train", SUFFIXES):
        return _read_features(files)
    released = clothing1m.read_release(files)
    parts = _read_splits(files, notes, skip=released) | released
    if spare_train is not None:
        parts.setdefault("train", (spare_train, spare_train))
    _validation_for_test(parts, notes)
    for role in ("train", "test"):
        if role not in parts:
            raise InputError(
                f"{top} has no {role} split: it needs a folder named {role} with one folder of images per "
                f"class, a list named {role}.txt, or Clothing1M's {clothing1m.RELEASE[role][0]}"
            )

    classes = _classes(files, parts["train"][1], parts["test"][1], bool(released))
    splits = {role: _split(*part, classes, root, top) for role, part in parts.items()}
    if (class_file := _class_file(files)) and any(_by_number(rows) for _, rows in parts.values()):
        refuse_header(class_file, classes, max(int(split.labels.max()) for split in splits.values()))
    if parts["train"][0].file.stem.lower() == "noisy_train" and clothing1m.are_numbered(classes):
        classes = clothing1m.CATEGORIES
    name = clothing1m.CLOTHING1M if clothing1m.category_numbers(classes) else None
    return Dataset(classes, **splits, name=name, notes=notes)


def _candidates(files: dict[str, Path], role: str, endings: Sequence[str]) -> list[Path]:
    return [files[name + end] for name in SPLIT_NAMES[role] for end in endings if name + end in files]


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


def _by_number(rows: Rows) -> bool:
    return bool(rows.lines) and loose_key(rows.labels[0]).isdecimal()


def _read_features(files: dict[str, Path]) -> Dataset:
    notes: list[str] = []
    parts = {role: read_features(path, files) for role, path in _choose(files, SUFFIXES, notes).items()}
    _validation_for_test(parts, notes)
    samples, first = sum(len(labels) for _, labels in parts.values()), parts["train"][0]
    if "test" not in parts:
        raise InputError(f"{first.file} needs a test{first.file.suffix} beside it")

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
    largest = max(int(labels.max()) for _, labels in parts.values())
    classes = classes or [str(number) for number in range(1 + largest)]
    if class_file is not None:
        refuse_header(class_file, classes, largest)
    if len(classes) < 2:
        raise InputError(f"{first.file} needs at least 2 classes, and has {len(classes)}")
    splits = {
        role: Split([f"{features.file.stem}/{row}" for row in range(len(labels))], features, labels)
        for role, (features, labels) in parts.items()
    }
    return Dataset(classes, **splits, name=None, notes=notes)


def _unwrap(root: Path) -> Path:
    """Step into the lone folder that unpacking an archive leaves around the splits."""
    names = {
        name + ending for names in SPLIT_NAMES.values() for name in names for ending in ENDINGS + SUFFIXES
    }
    names |= {keys for keys, _ in clothing1m.RELEASE.values()}
    inner = list(subfolders(root).values())
    wrapped = len(inner) == 1 and not names & _contents(root).keys() and names & _contents(inner[0]).keys()
    return inner[0] if wrapped else root


def _contents(top: Path) -> dict[str, Path]:
    """What is in `top` or in its folder of lists, by name in lower case."""
    listed = [path for name, path in subfolders(top).items() if name.lower() == LIST_FOLDER]
    found: dict[str, Path] = {}
    for entry in (entry for folder in (top, *listed) for entry in entries(folder)):
        name, path = entry.name.lower(), Path(entry.path)
        first = found.setdefault(name, path)
        if (
            first != path
            and first.parent == path.parent
            and any(name in names for names in SPLIT_NAMES.values())
        ):
            raise InputError(f"{first} and {path} name the same split: rename one")
    return found


def _read_splits(
    files: dict[str, Path], notes: list[str], skip: Collection[str]
) -> dict[str, tuple[Rows, Rows]]:
    parts, skipped = {}, list[str]()
    for role, path in _choose(files, ENDINGS, notes, skip).items():
        rows = read_class_folders(path, skipped) if path.is_dir() else read_table(path)
        parts[role] = rows, rows
    if skipped:
        notes.append(f"skipped {len(skipped)} file(s) that are not images of a class, such as {skipped[0]}")
    return parts


def _class_file(files: dict[str, Path]) -> Path | None:
    return next((files[name] for name in CLASS_FILES if name in files), None)


def _classes(files: dict[str, Path], train: Rows, test: Rows, released: bool) -> list[str]:
    class_file = _class_file(files)
    if not train.lines and not test.lines:
        source, classes = train.file, folder_classes(train.file, test.file)
    elif class_file is not None:
        source, classes = class_file, read_classes(class_file)
    elif released:
        return clothing1m.CATEGORIES
    elif not train.lines or not test.lines:
        folders = test if train.lines else train
        source, classes = folders.file, list(dict.fromkeys(folders.labels))
    else:
        source, classes = train.file, shared_classes(train, test)
    if len(classes) < 2:
        raise InputError(f"{source} needs at least 2 classes, and has {len(classes)}")
    return classes


def _split(images: Rows, labelled: Rows, classes: list[str], root: Path, top: Path) -> Split:
    """`images` says where each image is, and the same row of `labelled` gives its label."""
    names, labels = locate(images, root, top), number_labels(labelled, classes)
    prefix = os.path.join(root, "")
    paths = [name if os.path.isabs(name) else prefix + name for name in names]
    split = Split(names, paths, labels, list_file=str(images.file), lines=images.lines)
    if len(set(names)) == len(names):
        return split
    return split.select(list(images.first_rows(names, labels.tolist()).values()))
