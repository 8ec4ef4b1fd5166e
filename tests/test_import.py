"""Importing is lazy, the ops need torch and numpy only, and nothing starts CUDA."""

import json
import subprocess
import sys

import pytest

import masking_fast as mf

PROBE = """
import json, sys
import masking_fast as mf
after_import = list(sys.modules)

import torch
with_torch = set(sys.modules)
cuda_starts = []
torch.cuda._lazy_init = lambda: cuda_starts.append(True)
logits = torch.zeros(4, 10, requires_grad=True)
mf.MaskingLoss(mf.Mask.tridiagonal(10))(logits, torch.arange(4)).backward()
cuda = bool(cuda_starts) or torch.cuda.is_initialized()
print(json.dumps({"import": after_import, "step": list(set(sys.modules) - with_torch), "cuda": cuda}))
"""
EXTRAS = {"accelerate", "matplotlib", "rich", "safetensors", "sklearn", "timm", "torchvision", "typer"}


@pytest.fixture(scope="module")
def loaded():
    return json.loads(subprocess.check_output([sys.executable, "-c", PROBE], text=True))


def test_importing_loads_nothing_heavy(loaded):
    assert not (EXTRAS | {"torch", "numpy"}) & set(loaded["import"])


def test_an_eager_step_loads_no_extra_and_no_compiler(loaded):
    assert not (EXTRAS | {"triton", "torch._dynamo"}) & set(loaded["step"])


def test_no_cuda_context_is_started(loaded):
    assert not loaded["cuda"]


def test_every_public_name_resolves():
    assert (
        {"Mask", "MaskingLoss", "masked_elbo", "masking_loss", "backend"} <= set(mf.__all__) <= set(dir(mf))
    )
    assert all(getattr(mf, name) is not None for name in mf.__all__)
    with pytest.raises(AttributeError, match="no_such_name"):
        mf.no_such_name  # noqa: B018
