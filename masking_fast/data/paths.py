"""From the paths in a list to one name for each image: its path from the data's folder."""

import os
import posixpath
from pathlib import Path

from masking_fast.io.tables import Rows

PROBES = 16


def locate(rows: Rows, root: Path, top: Path) -> list[str]:
    """Lists count from `root`, from the folder `top` that holds the splits, from its `images`, or from a
    folder named as the list is. Copies of Clothing1M drop `images/`. What finds most of a sample is taken."""
    bases = [rows.file] if not rows.lines else [root, top, top / "images", top / rows.file.stem]
    choices = [(base, dropped) for dropped in ("", "images/") for base in bases]
    probes = rows.paths[:: max(1, len(rows.paths) // PROBES)]

    def found(choice: tuple[Path, str]) -> int:
        return sum(os.path.isfile(choice[0] / path.removeprefix(choice[1])) for path in probes)

    base, dropped = max(choices, key=found)
    prefix = "" if base == root else base.relative_to(root).as_posix() + "/"
    return [
        from_root(path, root) if os.path.isabs(path) else _tidy(prefix + path.removeprefix(dropped))
        for path in rows.paths
    ]


def from_root(path: str, root: Path) -> str:
    """`path` is absolute. Outside `root` it stays so."""
    path = _tidy(path)
    return path.removeprefix(os.path.abspath(root).replace(os.sep, "/") + "/")


def _tidy(path: str) -> str:
    return posixpath.normpath(path) if "./" in path or "//" in path else path
