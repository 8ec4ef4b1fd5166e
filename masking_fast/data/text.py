"""A user's text file."""

from pathlib import Path

from charset_normalizer import from_bytes

from masking_fast.data.errors import InputError

LARGEST_FILE = 4 << 30


def read_text(file: Path) -> str:
    """UTF-8, UTF-16 or Windows-1252, with any line ending read as a newline."""
    if not file.is_file():
        raise InputError(f"{file} is not a file" if file.exists() else f"the file {file} does not exist")
    if file.stat().st_size > LARGEST_FILE:
        raise InputError(f"{file} is larger than the limit of {LARGEST_FILE >> 30} GiB")
    decoded = from_bytes(file.read_bytes(), threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise InputError(f"{file} is not a text file: save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")
