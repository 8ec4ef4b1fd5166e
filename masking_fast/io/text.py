"""A user's text file."""

import math
from pathlib import Path

from masking_fast._base.errors import InputError

LARGEST_FILE = 4 << 30
# In order of preference. The library's own ranking, by how natural a text looks, often garbles UTF-8.
ENCODINGS = ["utf_16", "utf_8", "cp1252"]


def read_text(file: Path) -> str:
    """UTF-8, UTF-16 or Windows-1252, with any line ending read as a newline."""
    from charset_normalizer import from_bytes  # Here, so that the ops load nothing but torch and numpy.

    if not file.is_file():
        raise InputError(f"{file} is not a file" if file.exists() else f"the file {file} does not exist")
    if file.stat().st_size > LARGEST_FILE:
        raise InputError(f"{file} is larger than the limit of {LARGEST_FILE >> 30} GiB")
    fits = from_bytes(
        file.read_bytes(), threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
    )
    decoded = min(fits, key=lambda fit: ENCODINGS.index(fit.encoding), default=None)
    if decoded is None or "\0" in (text := str(decoded)):
        raise InputError(f"{file} is not a text file: save it as UTF-8 text")
    # Files that were joined keep their byte-order marks.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
