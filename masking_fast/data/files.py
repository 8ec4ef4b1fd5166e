"""Writing a file so that it is either whole or absent."""

import os
from pathlib import Path

from masking_fast.data.errors import InputError


def write_whole(path: Path, content: bytes | memoryview) -> None:
    """Write aside, flush to the disk and then rename, so that a kill or a full disk leaves what was there."""
    aside = path.with_name(f".{path.name}.partial")
    try:
        with aside.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        aside.replace(path)
    except OSError as error:
        aside.unlink(missing_ok=True)
        raise InputError(f"cannot write {path}: {error.strerror}") from error
