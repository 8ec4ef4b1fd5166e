"""The class-folder layout: `train/CLASS/IMAGE` and `test/CLASS/IMAGE`."""

import os
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from masking_fast.data.dataset import Dataset, Split
from masking_fast.data.errors import InputError

# In order of preference; letter case is ignored.
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")

# HEIC is listed though Pillow cannot read it, so that such photos are reported, not left out.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}


def read_class_folders(root: Path) -> Dataset:
    """List the images under `root` and check the layout. No image is opened."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder" if root.exists() else f"the folder {root} does not exist")
    top = _unwrap(root)
    train, test = _find_split(top, TRAIN_NAMES), _find_split(top, TEST_NAMES)
    classes = _shared_classes(train, test)

    skipped: list[str] = []
    splits = [_read_split(root, folder, classes, skipped) for folder in (train, test)]
    notes = []
    if not test.name.lower().startswith("test"):
        notes.append(f"{test} serves as the test split")
    if skipped:
        notes.append(f"skipped {len(skipped)} file(s) that are not images of a class, such as {skipped[0]}")
    return Dataset(str(root.resolve()), classes, splits[0], splits[1], notes)


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a person sees in the folder, in an order that is the same on every system."""
    with os.scandir(folder) as entries:
        visible = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in SYSTEM_NAMES]
    return sorted(visible, key=lambda entry: entry.name)


def _subfolders(folder: Path) -> dict[str, Path]:
    """By name. macOS and Linux store accents differently, so names are normalised."""
    return {unicodedata.normalize("NFC", e.name): Path(e.path) for e in _entries(folder) if e.is_dir()}


def _unwrap(root: Path) -> Path:
    """Step into the lone folder that unpacking an archive leaves around the splits."""
    inner = list(_subfolders(root).values())
    if len(inner) == 1 and any(name.lower() in TRAIN_NAMES for name in _subfolders(inner[0])):
        return inner[0]
    return root


def _find_split(top: Path, names: tuple[str, ...]) -> Path:
    folders = _subfolders(top)
    for wanted in names:
        matches = [path for name, path in folders.items() if name.lower() == wanted]
        if len(matches) > 1:
            raise InputError(f"both {matches[0]} and {matches[1]} could be the {names[0]} split: rename one")
        if matches:
            return matches[0]
    raise InputError(
        f"{top} has no {names[0]} split: it needs a folder named {' or '.join(names)}, "
        "with one folder of images per class"
    )


def _shared_classes(train: Path, test: Path) -> list[str]:
    """The class names, sorted as text or, if all are whole numbers, as numbers."""
    in_train, in_test = _subfolders(train).keys(), _subfolders(test).keys()
    if len(in_train) < 2:
        raise InputError(f"{train} needs at least 2 class folders, and has {len(in_train)}")
    if in_train != in_test:
        sides = {train: in_train - in_test, test: in_test - in_train}
        details = "; ".join(f"only {folder} has {_some(names)}" for folder, names in sides.items() if names)
        raise InputError(f"the classes differ between the splits: {details}")
    classes = sorted(in_train)
    return sorted(classes, key=int) if all(name.isdecimal() for name in classes) else classes


def _some(names: Collection[str], most: int = 5) -> str:
    listed = ", ".join(map(repr, sorted(names)[:most]))
    return listed if len(names) <= most else f"{listed} and {len(names) - most} more"


def _read_split(root: Path, folder: Path, classes: list[str], skipped: list[str]) -> Split:
    """The images of each class, at any depth. Other files are added to `skipped`."""
    skipped.extend(entry.path for entry in _entries(folder) if not entry.is_dir())
    class_folders = _subfolders(folder)
    paths: list[str] = []
    labels: list[int] = []
    for label, name in enumerate(classes):
        images: list[str] = []
        for path in _files(str(class_folders[name]), seen=set()):
            (images if path.lower().endswith(IMAGE_SUFFIXES) else skipped).append(path)
        if not images:
            raise InputError(f"the class {name!r} is empty: {class_folders[name]} holds no images")
        paths += images
        labels += [label] * len(images)
    prefix = folder.relative_to(root).as_posix()
    start = len(str(folder))
    return Split([prefix + path[start:].replace(os.sep, "/") for path in paths], paths, torch.tensor(labels))


def _files(folder: str, seen: set[str]) -> Iterator[str]:
    """Every file below `folder`. Links are followed, and `seen` ends their cycles."""
    real = os.path.realpath(folder)
    if real in seen:
        return
    seen.add(real)
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry.path, seen)
        else:
            yield entry.path
