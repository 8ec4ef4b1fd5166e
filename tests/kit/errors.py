from contextlib import contextmanager

import pytest


@contextmanager
def raises_naming(error, *words):
    """Like `pytest.raises`, for a message that holds all of `words` in any order."""
    with pytest.raises(error) as caught:
        yield
    missing = [word for word in words if word not in str(caught.value)]
    assert not missing, f"{str(caught.value)!r} does not name {missing}"
