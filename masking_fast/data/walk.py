"""Folders as a person sees them, and splits that are stored as `SPLIT/CLASS/IMAGE`."""

import os
import unicodedata
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from masking_fast._base.errors import InputError
from masking_fast.io.classes import in_order
from masking_fast.io.lists import IMAGE_SUFFIXES, Rows

SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What is visible in the folder, in an order that is the same on every system."""
    with os.scandir(folder) as found:
        visible = [e for e in found if not e.name.startswith(".") and e.name.lower() not in SYSTEM_NAMES]
    return sorted(visible, key=lambda entry: entry.name)


def subfolders(folder: Path) -> dict[str, Path]:
    """By name. macOS and Linux store accents differently, so names are normalised."""
    return {unicodedata.normalize("NFC", e.name): Path(e.path) for e in entries(folder) if e.is_dir()}


def folder_classes(train: Path, test: Path) -> list[str]:
    """The class folders, which both splits must have."""
    in_train, in_test = subfolders(train).keys(), subfolders(test).keys()
    if in_train != in_test:
        sides = {train: in_train - in_test, test: in_test - in_train}
        details = "; ".join(f"only {folder} has {_some(names)}" for folder, names in sides.items() if names)
        raise InputError(f"the classes differ between the splits: {details}")
    return in_order(in_train)


def holds_images(folder: Path) -> bool:
    """Judged by its first files."""
    return any(path.lower().endswith(IMAGE_SUFFIXES) for path in islice(files_below(str(folder)), 1000))


def read_class_folders(
    folder: Path, skipped: list[str], class_folders: dict[str, Path] | None = None
) -> Rows:
    """The images of each class, at any depth, with paths from `folder`. Other files go to `skipped`."""
    class_folders = class_folders or subfolders(folder)
    skipped.extend(entry.path for entry in entries(folder) if not entry.is_dir())
    rows, start = Rows(folder, [], [], []), len(os.path.join(folder, ""))
    for name in in_order(class_folders):
        images: list[str] = []
        for path in files_below(str(class_folders[name])):
            (images if path.lower().endswith(IMAGE_SUFFIXES) else skipped).append(path)
        if not images:
            raise InputError(f"the class {name!r} is empty: {class_folders[name]} holds no images")
        rows.paths += [path[start:].replace(os.sep, "/") for path in images]
        rows.labels += [name] * len(images)
    return rows


def _some(names: Collection[str], most: int = 5) -> str:
    listed = ", ".join(map(repr, sorted(names)[:most]))
    return listed if len(names) <= most else f"{listed} and {len(names) - most} more"


def files_below(folder: str, seen: set[str] | None = None) -> Iterator[str]:
    """Every file below `folder`. Links are followed, and `seen` ends their cycles."""
    real, seen = os.path.realpath(folder), seen or set()
    if real in seen:
        return
    seen.add(real)
    for entry in entries(folder):
        if entry.is_dir():
            yield from files_below(entry.path, seen)
        else:
            yield entry.path
