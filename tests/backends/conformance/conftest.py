"""Every test in this folder runs once on each back end of `kit.backends.BACKENDS`."""

from functools import partial

import pytest
import torch
from kit import problems

from masking_fast.backends.gpu import passes


@pytest.fixture(autouse=True)
def poisoned_buffers(backend, request, monkeypatch):
    """Fresh tensors start as NaN, so a cell that no kernel wrote cannot pass for a zero.

    That takes torch's deterministic mode. The GPU back ends are told of it only where a test is marked
    `repeatable`, so that the others cover what runs by default.
    """
    if not request.node.get_closest_marker("repeatable"):
        monkeypatch.setattr(passes, "must_repeat", lambda: False)
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # The public setter imports the compiler.
    yield
    torch._C._set_deterministic_algorithms(before)


@pytest.fixture
def draw(backend):
    return partial(problems.draw, device=backend.device)


@pytest.fixture(params=problems.DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture(params=["hard", "soft"])
def soft(request):
    return request.param == "soft"
