"""Clothing1M (Xiao, Xia, Yang, Huang and Wang, CVPR 2015): its classes, mask and released lists.

The release is read as it is:

    images/0 … 9/    category_names_eng.txt
    noisy_label_kv.txt    noisy_train_key_list.txt
    clean_label_kv.txt    clean_train_key_list.txt    clean_val_key_list.txt    clean_test_key_list.txt

Copies that keep the lists in `annotations/`, drop the `images/` prefix, merge keys and labels into lists, or
use class folders are recognised too. The mask has 28 flips. Of the images that they were counted on, 10.9%
fall outside it, and the leak covers those.
"""

import re
from dataclasses import replace
from pathlib import Path

from masking_fast._base.errors import InputError
from masking_fast.io.lists import Rows, read_list, read_paths

CLOTHING1M = "clothing1m"

# Each class, in the order of the release, and the wrong labels that at least 5% of its images get. Counted
# on the 24,637 training images that have both a clean and a noisy label, and on no held-out image.
FLIPS = {
    "T-Shirt": ("Knitwear", "Hoodie", "Dress"),
    "Shirt": ("T-Shirt", "Dress"),
    "Knitwear": ("T-Shirt", "Sweater", "Dress"),
    "Chiffon": ("T-Shirt", "Shirt", "Dress"),
    "Sweater": ("T-Shirt", "Knitwear"),
    "Hoodie": ("Jacket",),
    "Windbreaker": ("Jacket", "Downcoat"),
    "Jacket": ("Shirt", "Windbreaker"),
    "Downcoat": ("Windbreaker", "Jacket", "Vest"),
    "Suit": ("Windbreaker",),
    "Shawl": (),
    "Dress": ("T-Shirt", "Knitwear"),
    "Vest": ("T-Shirt", "Dress", "Underwear"),
    "Underwear": ("Vest",),
}
CATEGORIES = list(FLIPS)

# For each split: the file of its paths, and the file of their labels, which holds other images too.
RELEASE = {
    "train": ("noisy_train_key_list.txt", "noisy_label_kv.txt"),
    "clean": ("clean_train_key_list.txt", "clean_label_kv.txt"),
    "validation": ("clean_val_key_list.txt", "clean_label_kv.txt"),
    "test": ("clean_test_key_list.txt", "clean_label_kv.txt"),
}


def category_numbers(classes: list[str]) -> list[int] | None:
    """Each class's number in the release, if these are its names in any order and spelling."""
    known = {_plain(name): number for number, name in enumerate(CATEGORIES)}
    names = [_plain(name) for name in classes]
    return [known[name] for name in names] if sorted(names) == sorted(known) else None


def are_numbered(classes: list[str]) -> bool:
    """Whether the classes are 0 to 13 in order, as copies name them: `7`, or `q0007`."""
    numbers = [re.sub(r"^\D*0*(?=\d)", "", name) for name in classes]
    return numbers == [str(number) for number in range(len(CATEGORIES))]


def flips(classes: list[str]) -> list[tuple[int, int]]:
    """The mask's pairs. Classes with other names are taken to be in the order of the release."""
    if len(classes) != len(CATEGORIES):
        raise InputError(f"it is for {len(CATEGORIES)} classes, and the data has {len(classes)}")
    numbers = category_numbers(classes)
    if numbers is None:
        known = [_plain(name) for name in CATEGORIES]
        strange = [name for name in classes if _plain(name) not in known]
        if len(strange) < len(classes) / 2:
            raise InputError(
                f"its classes are {', '.join(CATEGORIES)}, and the data's are {', '.join(classes)}"
            )
        numbers = list(range(len(classes)))
    place = {CATEGORIES[number]: place for place, number in enumerate(numbers)}
    return [(place[true], place[given]) for true, labels in FLIPS.items() for given in labels]


def read_release(files: dict[str, Path]) -> dict[str, tuple[Rows, Rows]]:
    """For each split whose key list is among `files`: its keys, and their rows of the label file."""
    tables: dict[str, tuple[Rows, dict[str, int]]] = {}
    splits = {}
    for role, (key_name, label_name) in RELEASE.items():
        if key_name not in files:
            continue
        if label_name not in files:
            raise InputError(f"{files[key_name]} needs {label_name} beside it")
        if label_name not in tables:
            table = read_list(files[label_name])
            tables[label_name] = table, table.first_rows([_key(path) for path in table.paths], table.labels)
        (table, row_of), keys = tables[label_name], read_paths(files[key_name])
        rows = [row_of.get(_key(path)) for path in keys.paths]
        if None in rows:
            row = rows.index(None)
            raise keys.error(row, f"{keys.paths[row]} has no label in {table.file}")
        splits[role] = keys, table.select(rows)  # type: ignore[arg-type]
    if "train" in splits and "clean" in splits:  # About half of the clean images have a noisy label too.
        (table, row_of), (keys, clean) = tables[RELEASE["train"][1]], splits["clean"]
        if both := {n: row_of[_key(path)] for n, path in enumerate(keys.paths) if _key(path) in row_of}:
            labelled = replace(keys, labels=clean.labels).select(list(both))
            splits["clean_given"] = labelled, table.select(list(both.values()))
    return splits


def _key(path: str) -> str:
    return path.removeprefix("images/")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
