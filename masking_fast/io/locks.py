"""One command at a time in a folder of results."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from masking_fast._base.errors import InputError


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Make the folder and lock it. A killed process holds no lock."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is using {folder}: choose another --out") from None
    except OSError as error:
        cause = "it is a file" if os.path.isfile(folder) else error.strerror
        raise InputError(f"cannot write to --out {folder}: {cause}") from error
    try:
        yield
    finally:
        lock.release()
