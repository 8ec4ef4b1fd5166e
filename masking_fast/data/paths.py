"""From the paths in a list to one name for each image: its path from the data's folder."""

import os
import posixpath
import unicodedata
from functools import cache
from pathlib import Path

from masking_fast.data.walk import subfolders
from masking_fast.io.lists import IMAGE_SUFFIXES, Rows

PROBES = 16


def locate(rows: Rows, root: Path, top: Path) -> list[str]:
    """Lists count from `root`, from the folder `top` that holds the splits, or from a folder in it that is
    its only one, is `images`, or is named as the list is. Copies of Clothing1M drop `images/`.

    What finds most of a sample is taken.
    """
    if not rows.lines:
        prefix = _prefix(rows.file, root)
        return [prefix + path for path in rows.paths]
    inner = list(subfolders(top).values()) if top.is_dir() else []
    names = "images", rows.file.stem, f"{rows.file.stem}_images"
    bases = [root, top, *(top / name for name in names), *(inner if len(inner) == 1 else ())]
    choices = [(_prefix(base, root), dropped) for dropped in ("", "images/") for base in bases]
    probes, on_disk = rows.paths[:: max(1, len(rows.paths) // PROBES)], _Spellings(root)
    bare = not all(path.lower().endswith(IMAGE_SUFFIXES) for path in probes)

    def name_of(path: str, prefix: str, dropped: str) -> str:
        name = from_root(path, root) if is_absolute(path) else _tidy(prefix + path.removeprefix(dropped))
        return on_disk(name) if bare or not name.isascii() else name

    choice = max(choices, key=lambda choice: sum(os.path.isfile(root / name_of(p, *choice)) for p in probes))
    return [name_of(path, *choice) for path in rows.paths]


class _Spellings:
    """A path as the disk spells it: macOS stores accents in another way, and ids leave out the suffix."""

    def __init__(self, root: Path) -> None:
        self.root, self.listing = root, cache(self._listing)

    def __call__(self, path: str) -> str:
        if os.path.lexists(os.path.join(self.root, path)):
            return path
        folder, slash, name = path.rpartition("/")
        folder = self(folder) + slash if folder else slash
        return folder + self.listing(folder).get(unicodedata.normalize("NFC", name), name)

    def _listing(self, folder: str) -> dict[str, str]:
        place = os.path.join(self.root, folder)
        names = sorted(os.listdir(place)) if os.path.isdir(place) else []
        stems = [(os.path.splitext(name)[0], name) for name in names if name.lower().endswith(IMAGE_SUFFIXES)]
        return {
            unicodedata.normalize("NFC", key): name for key, name in [*stems, *zip(names, names, strict=True)]
        }


def is_absolute(path: str) -> bool:
    """Of a path with forward slashes. It is asked of millions, for which `os.path.isabs` is slow."""
    return path[:1] == "/" or (path[1:3] == ":/" and os.name == "nt")


def _prefix(base: Path, root: Path) -> str:
    return "" if base == root else base.relative_to(root).as_posix() + "/"


def from_root(path: str, root: Path) -> str:
    """`path` is absolute. Outside `root` it stays so."""
    path = _tidy(path)
    return path.removeprefix(os.path.abspath(root).replace(os.sep, "/") + "/")


def _tidy(path: str) -> str:
    return posixpath.normpath(path) if "./" in path or "//" in path else path
