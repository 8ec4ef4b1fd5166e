"""Importing is lazy, the ops need torch and numpy only, and nothing starts CUDA or a second thread pool."""

import json
import subprocess
import sys

import pytest
import torch

import masking_fast as mf

PROBE = """
import importlib, json, os, re, sys
import masking_fast as mf
after_import = list(sys.modules)

import torch
with_torch = set(sys.modules)
importlib.reload(mf)  # as a program would that imports torch first, and loads before it uses any name
loaded = repr(torch.load(sys.argv[1], weights_only=True))
cuda_starts = []
torch.cuda._lazy_init = lambda: cuda_starts.append(True)
logits = torch.zeros(4, 10, requires_grad=True)
mf.MaskingLoss(mf.Mask.tridiagonal(10))(logits, torch.arange(4)).backward()
cuda = bool(cuda_starts) or torch.cuda.is_initialized()
found = {"import": after_import, "step": list(set(sys.modules) - with_torch), "cuda": cuda, "mask": loaded}

if sys.platform == "linux":
    torch.set_num_threads(2)
    logits = torch.zeros(256, 1000).exp()
    before = os.listdir("/proc/self/task")
    with mf.backend("cpu"):
        mf.MaskingLoss(mf.Mask.identity(1000))(logits, torch.arange(256))
    found["new threads"] = list(set(os.listdir("/proc/self/task")) - set(before))
    found["runtimes"] = list(set(re.findall(r"\\S*/lib[gi]?omp\\S*", open("/proc/self/maps").read())))
print(json.dumps(found))
"""
EXTRAS = {"accelerate", "matplotlib", "rich", "safetensors", "sklearn", "timm", "torchvision", "typer"}
EXTRAS |= {"transformers"}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    torch.save(mf.Mask.full(3), file := tmp_path_factory.mktemp("mask") / "mask.pt")
    return json.loads(subprocess.check_output([sys.executable, "-c", PROBE, file], text=True))


def test_importing_is_enough_to_load_a_mask_with_weights_only(loaded):
    assert loaded["mask"] == repr(mf.Mask.full(3))


def test_importing_loads_nothing_heavy(loaded):
    assert not (EXTRAS | {"torch", "numpy"}) & set(loaded["import"])


def test_an_eager_step_loads_no_extra_and_no_compiler(loaded):
    assert not (EXTRAS | {"triton", "torch._dynamo"}) & set(loaded["step"])


def test_an_eager_step_loads_nothing_that_reads_or_writes_files(loaded):
    assert not {"filelock", "jinja2"} & set(loaded["step"])


def test_no_cuda_context_is_started(loaded):
    assert not loaded["cuda"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_kernels_run_on_torchs_own_threads(loaded):
    assert len(loaded["runtimes"]) == 1
    assert loaded["new threads"] == []


def test_every_public_name_resolves():
    assert (
        {"Mask", "MaskingLoss", "masked_elbo", "masking_loss", "backend"} <= set(mf.__all__) <= set(dir(mf))
    )
    assert all(getattr(mf, name) is not None for name in mf.__all__)
    with pytest.raises(AttributeError, match="no_such_name"):
        mf.no_such_name  # noqa: B018
