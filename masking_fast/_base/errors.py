"""The error for input that the user can mend."""

import re
from bisect import bisect
from collections.abc import Collection
from difflib import get_close_matches

_MOST_COMPARED = 10_000
# As the system, torch's allocators and CUDA's libraries say it, and a loader whose worker was killed for it.
_OUT_OF_MEMORY = re.compile(
    "out of memory|(can't|Cannot) allocate memory|not enough memory|ALLOC_FAILED|bad_alloc|by signal: Killed"
)


class InputError(ValueError):
    """Bad data or settings. The message names the cause, and the command prints it with no traceback."""


USER_ERRORS = (InputError, FloatingPointError, OSError)
"""What the user can mend: bad input, a run that diverged, a full disk. Anything else is a bug."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where a reader has taken it for a fault of its file, and raised an `InputError` from it."""
    if isinstance(error, InputError):
        return is_out_of_memory(error.__cause__)
    said = isinstance(error, RuntimeError | OSError) and _OUT_OF_MEMORY.search(str(error))
    return isinstance(error, MemoryError) or bool(said)


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    """Raise unless `name` is one of `known`, with the choices or, where they are many, the nearest."""
    if name in known:
        return
    if len(known) <= 12:
        raise InputError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
    nearest = nearest_names(name, known, 3)
    raise InputError(
        f"unknown {kind} {name!r}" + (f": did you mean {', '.join(nearest)}?" if nearest else "")
    )


def nearest_names(name: str, known: Collection[str], count: int) -> list[str]:
    """Comparing is slow, so of very many names only the neighbours in the alphabet are compared."""
    names = sorted(known)
    first = max(min(bisect(names, name) - _MOST_COMPARED // 2, len(names) - _MOST_COMPARED), 0)
    return get_close_matches(name, names[first : first + _MOST_COMPARED], count)
