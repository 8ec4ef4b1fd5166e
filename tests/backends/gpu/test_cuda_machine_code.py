"""The CUDA extension as it was built: it fits each GPU, does not spill, and moves rows 16 bytes at a time."""

import os
import re
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from backends.gpu import sass

SPEC = find_spec("masking_fast._cuda")
WANTED = shutil.which("nvcc") and os.environ.get("MASKING_FAST_CUDA") != "0"
pytestmark = pytest.mark.skipif(not (SPEC or WANTED), reason="the CUDA kernels need nvcc")

SHARED_BYTES = 48 * 1024  # what any GPU gives a block without being asked
SLOT_BYTES = dict.fromkeys(["hard", "survey", "dense_forward"], 32 * 1024)  # at most, for a tile's rows
PRINTF_BYTES = 16  # an assert's values go by the stack
KERNELS = {"normalise", "survey", "hard", "by_label", "by_class", "dense_forward", "dense_backward"}
KERNELS |= {"theta_gradient", "structure", "sigmoid", "transpose"}
# Each dtype as a template argument, and how many of it a vector holds.
DTYPES = {"float32": ("If", 4), "bfloat16": ("I13__nv_bfloat16", 8), "float16": ("I6__half", 8)}
PLAIN, SPANNING = "EELb0ELi1", "EELb1ELi1"


@pytest.fixture(scope="module")
def library():
    assert SPEC, "nvcc is here, but the CUDA kernels were not built: reinstall masking-fast"
    return Path(SPEC.origin)


read = cache(sass.kernels)


@pytest.fixture(params=["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
def kernels(request, library):
    chosen = "MASKING_FAST_CUDA_ARCHS" in os.environ or torch.cuda.is_available()
    if chosen and request.param not in sass.architectures(library):
        pytest.skip("built for other GPUs only")
    return read(library, request.param)


def name_of(kernel):
    return re.search(r"\d([a-z][a-z_]+)_kernel", kernel.name)[1]


def loops_with(kernels, name, *instruction):
    """A kernel's innermost loops that hold the instruction, shortest first."""
    (kernel,) = (kernel for kernel in kernels if re.search(name, kernel.name))
    found = [loop for loop in kernel.loops() if sass.count(loop, *instruction)]
    return [loop for loop in found if not any(set(other) < set(loop) for other in found)]


def hard(dtype, variant):
    return f"hard_kernel.*Stretch{DTYPES[dtype][0]}{variant}"


def exponentials(loop):
    return sass.count(loop, "MUFU", "EX2")


def test_the_newest_architecture_is_also_kept_as_ptx(library):
    newest = max(sass.architectures(library), key=lambda name: int(name.removeprefix("sm_")))
    assert sass.architectures(library, ptx=True) == {newest}


def test_it_needs_no_library_of_torch_or_cuda_and_exports_no_runtime(library):
    dynamic = subprocess.check_output(["readelf", "--dynamic", "--dyn-syms", "--wide", library], text=True)
    assert "PyInit__cuda" in dynamic
    assert not re.findall(r"lib(?:torch|c10|cuda)\S*|\bcuda[A-Z]\w+", dynamic)


def test_a_launch_that_fails_raises(library, monkeypatch):
    from masking_fast.backends import cuda, jobs

    monkeypatch.setattr(cuda, "_queue", lambda tensor: (10**6, 0))  # no such device
    with pytest.raises(RuntimeError, match=r"masking-fast could not .*: .*(driver|device)"):
        cuda.sigmoid(jobs.Sigmoid(torch.zeros(4), 0.05, 0.005), None, torch.zeros(4))


def test_every_kernel_fits_and_none_spills(kernels):
    assert set(map(name_of, kernels)) == KERNELS
    for kernel in kernels:
        assert kernel.registers * 512 <= 2**16, kernel.name
        assert kernel.shared + SLOT_BYTES.get(name_of(kernel), 0) <= SHARED_BYTES, kernel.name
        assert kernel.stack <= PRINTF_BYTES, kernel.name
        assert kernel.local == sass.count(kernel.instructions, "LDL") == 0, kernel.name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", [PLAIN, SPANNING])
def test_a_row_goes_to_shared_memory_16_bytes_at_a_time(kernels, request, dtype, variant):
    way = "STS" if "sm_75" in request.node.name else "LDGSTS"  # Before sm_80 it passes through registers.
    loops = loops_with(kernels, hard(dtype, variant), way, "128")
    assert loops
    for loop in loops:
        assert sass.count(loop, way) == sass.count(loop, way, "128")
        assert sass.count(loop, "LDG") == sass.count(loop, "LDG", "128")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_sum_takes_one_exponential_for_each_logit_and_little_else(kernels, dtype):
    size = DTYPES[dtype][1]
    loops = loops_with(kernels, hard(dtype, PLAIN), "LDS", "128")
    (loop,) = (loop for loop in loops if exponentials(loop) and not sass.count(loop, "STG"))
    assert exponentials(loop) == size * sass.count(loop, "LDS", "128")
    assert not sum(sass.count(loop, slow) for slow in ("LDG", "BAR", "SHFL"))
    assert len(loop) <= 8.5 * exponentials(loop)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_column_that_spans_the_row_is_summed_in_the_same_loop(kernels, dtype):
    loops = loops_with(kernels, hard(dtype, SPANNING), "LDS", "128")
    (loop,) = (loop for loop in loops if exponentials(loop) and not sass.count(loop, "STG"))
    assert 4 * sass.count(loop, "LDG", "128") == DTYPES[dtype][1] * sass.count(loop, "LDS", "128")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient_is_stored_wide_at_any_alignment_and_reads_no_aligned_row_again(kernels, request, dtype):
    rounds_in_software = dtype == "bfloat16" and "sm_75" in request.node.name
    loops = [loop for loop in loops_with(kernels, hard(dtype, PLAIN), "STG", "128") if exponentials(loop)]
    # One from shared memory, and two that straddle, with two loads for each store.
    assert sorted(sass.count(loop, "LDG") / sass.count(loop, "STG") for loop in loops) == [0, 2, 2]
    for loop in loops:
        assert sass.count(loop, "LDG", "128") == sass.count(loop, "LDG")
        assert sass.count(loop, "STG", "128") == sass.count(loop, "STG")
        assert exponentials(loop) == DTYPES[dtype][1] * sass.count(loop, "STG")
        assert not sass.count(loop, "BAR") + sass.count(loop, "SHFL")
        assert sass.count(loop, "LDG") or len(loop) <= (20 if rounds_in_software else 8.5) * exponentials(
            loop
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backward", ["Lb0", "Lb1"])
def test_the_sigmoid_loads_and_stores_wide(kernels, dtype, backward):
    (loop,) = loops_with(kernels, f"sigmoid_kernel{DTYPES[dtype][0]}{backward}", "LDG", "128")
    assert sass.count(loop, "LDG", "128") == sass.count(loop, "LDG")
    assert sass.count(loop, "STG", "128") == sass.count(loop, "STG") == 1
