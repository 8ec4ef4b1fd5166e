"""Tensors whose memory is not what their address says never reach the CPU kernels as they are."""

import pytest
import torch
from kit import heads
from kit.errors import raises_naming

import masking_fast as mf
from masking_fast import backends

pytestmark = pytest.mark.skipif("cpu" not in backends.KERNELS, reason="needs the CPU kernels")

MASK, GENERATOR = mf.Mask.tridiagonal(7), torch.Generator().manual_seed(0)
SHAPES = {"features": (5, 3), "head_weight": (7, 3), "head_bias": (7,), "transition_logits": (MASK.nnz,)}
INPUTS = {name: torch.randn(shape, generator=GENERATOR) for name, shape in SHAPES.items()} | {
    "target": torch.arange(5),
    "leak": torch.tensor(0.1),
    "weight": torch.linspace(1, 2, 7),
}


@pytest.fixture
def loss(monkeypatch):
    heads.shrink_chunks(monkeypatch, 2)
    return mf.backend("cpu")(lambda **changes: mf.linear_masking_loss(mask=MASK, **INPUTS | changes))


@pytest.mark.parametrize("name", INPUTS)
def test_a_negation_not_yet_made(loss, name):
    assert loss(**{name: torch._neg_view(-INPUTS[name])}) == loss()


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("name", ["head_bias", "transition_logits"])
def test_memory_that_was_freed(loss, name, offset):
    freed = torch.stack([INPUTS[name]] * 2)[offset]
    freed.untyped_storage().resize_(0)
    with raises_naming(ValueError, "has no memory"):
        loss(**{name: freed})
