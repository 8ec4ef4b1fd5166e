"""A user's text file, which is UTF-8, or UTF-16 that says so by its byte-order mark."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from pathlib import Path

from masking_fast._base.errors import InputError

LARGEST_FILE = 4 << 30
LONGEST_PROBLEM = 600  # characters of a message, which may quote a line of any length


def read_lines(file: Path) -> Iterator[tuple[int, str]]:
    """Each line's number and its text, with its ending, read as it is asked for."""
    if not file.is_file():
        raise InputError(f"{file} is not a file" if file.exists() else f"the file {file} does not exist")
    if file.stat().st_size > LARGEST_FILE:
        raise InputError(f"{file} is larger than the limit of {LARGEST_FILE >> 30} GiB")
    with file.open("rb") as stored:  # Excel's "Unicode Text" and Windows PowerShell's `>` write UTF-16.
        wide = stored.read(2) in (BOM_UTF16_LE, BOM_UTF16_BE)
    # Bad bytes come as lone surrogates or in UTF-16 as U+FFFD, so that the error can name their line.
    encoding, errors = ("utf-16", "replace") if wide else ("utf-8-sig", "surrogateescape")
    with file.open(encoding=encoding, errors=errors, newline="") as lines:
        for number, line in enumerate(lines, start=1):
            if "\0" in line or not (line.isascii() or _is_text(line, wide)):
                raise line_error(file, number, "this is not UTF-8 text: save the file as UTF-8")
            yield number, line


def _is_text(line: str, wide: bool) -> bool:
    return "\ufffd" not in line if wide else line.encode(errors="ignore").decode() == line


def line_error(file: Path, line: int, problem: str) -> InputError:
    if len(problem) > LONGEST_PROBLEM:
        problem = f"{problem[: LONGEST_PROBLEM // 2]} ... {problem[-LONGEST_PROBLEM // 2 :]}"
    return InputError(f"{file}, line {line}: {problem}")
