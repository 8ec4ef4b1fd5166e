"""The system's own limits on this process, for a while."""

import resource
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def _limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def full_disk(size):
    """No file can grow past this many bytes."""
    return _limited(resource.RLIMIT_FSIZE, size)


def spare_memory(size):
    """No more than this many further bytes can be allocated."""
    if not (pages := Path("/proc/self/statm")).exists():
        pytest.skip("needs Linux")
    return _limited(resource.RLIMIT_AS, int(pages.read_text().split()[0]) * resource.getpagesize() + size)
