"""The error for input that the user can mend."""

from collections.abc import Collection
from difflib import get_close_matches


class InputError(ValueError):
    """Bad data or settings. The message names the cause, and the command prints it with no traceback."""


USER_ERRORS = (InputError, FloatingPointError, OSError)
"""What the user can mend: bad input, a run that diverged, a full disk. Anything else is a bug."""


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    """Raise unless `name` is one of `known`, with the choices or, where they are many, the nearest."""
    if name in known:
        return
    if len(known) <= 12:
        raise InputError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
    nearest = get_close_matches(name, known)
    raise InputError(
        f"unknown {kind} {name!r}" + (f": did you mean {', '.join(nearest)}?" if nearest else "")
    )
