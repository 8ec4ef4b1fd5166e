"""Writing files so that they are either whole or absent."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from masking_fast._base.errors import InputError

Content = bytes | memoryview | Iterator[bytes]


def write_whole(path: Path, content: Content, writer: str = "") -> None:
    write_together([(path, content)], writer)


def write_together(files: Iterable[tuple[Path, Content]], writer: str = "") -> None:
    """Write all aside, flush them and then rename, so that a kill or a full disk leaves what was there.

    Where no lock keeps writers apart, each gives a `writer` of its own.
    """
    asides: dict[Path, Path] = {}
    try:
        for path, content in files:
            real = Path(os.path.realpath(path))  # A link is written through, and not replaced.
            asides[path] = real.with_name(f".{writer or real.name}.partial")
            with asides[path].open("wb") as file:
                file.writelines(content if isinstance(content, Iterator) else [content])
                file.flush()
                os.fsync(file.fileno())
        for path, aside in asides.items():
            aside.replace(os.path.realpath(path))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        for aside in asides.values():
            with suppress(OSError):
                aside.unlink()
