"""The CUDA extension as it was built: it fits a card, does not spill, and moves rows 16 bytes at a time."""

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

from masking_fast.backends.gpu.kernels import Kernels

SPEC = find_spec("masking_fast._cuda")
WANTED = shutil.which("nvcc") and os.environ.get("MASKING_FAST_CUDA") != "0"
pytestmark = pytest.mark.skipif(not (SPEC or WANTED), reason="the CUDA kernels need nvcc")

SHARED_BYTES = 48 * 1024  # what any card gives a block without being asked
PRINTF_BYTES = 16  # an assert's values go by the stack
MOST_THREADS = {"update": 1024}  # in a block; 512 for the rest
# Each dtype as a template argument, and how many of it a vector holds.
DTYPES = {"float32": ("If", 4), "bfloat16": ("I13__nv_bfloat16", 8), "float16": ("I6__half", 8)}
PLAIN, SPANNING = "Lb0", "Lb1"


@pytest.fixture(scope="module")
def library():
    assert SPEC, "nvcc is here, but the CUDA kernels were not built: reinstall masking-fast"
    return Path(SPEC.origin)


read = cache(sass.kernels)


@pytest.fixture(params=["sm_80", "sm_90"])
def kernels(request, library):
    chosen = "MASKING_FAST_CUDA_ARCHS" in os.environ or torch.cuda.is_available()
    if chosen and request.param not in sass.architectures(library):
        pytest.skip("built for other cards only")
    return read(library, request.param)


def name_of(kernel):
    return re.search(r"\d([a-z][a-z_]+)_kernel", kernel.name)[1]


def row_loops(kernels, name, arguments):
    """The innermost loops that load 16 bytes at a time, shortest first."""
    (kernel,) = (kernel for kernel in kernels if f"{name}_kernel{arguments}" in kernel.name)
    wide = [loop for loop in kernel.loops() if sass.count(loop, "LDG", "128")]
    return [loop for loop in wide if not any(set(other) < set(loop) for other in wide)]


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
    methods = {name for name in vars(Kernels) if not name.startswith("_")}
    assert set(map(name_of, kernels)) == {"normalise", *methods}
    for kernel in kernels:
        assert kernel.registers * MOST_THREADS.get(name_of(kernel), 512) <= 2**16, kernel.name
        assert kernel.shared <= SHARED_BYTES, kernel.name
        assert kernel.stack <= PRINTF_BYTES, kernel.name
        assert kernel.local == sass.count(kernel.instructions, "LDL") == 0, kernel.name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "variant"), [("hard_forward", PLAIN), ("dense_forward", "")])
def test_the_forward_loop_is_four_wide_loads_and_little_else(kernels, name, variant, dtype):
    argument, size = DTYPES[dtype]
    (loop,) = row_loops(kernels, name, argument + variant)
    assert sass.count(loop, "LDG") == sass.count(loop, "LDG", "128") == 4
    assert sass.count(loop, "MUFU") == 4 * size + 1
    assert not sum(sass.count(loop, slow) for slow in ("STG", "BAR", "SHFL"))
    assert len(loop) <= 8.5 * 4 * size


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_column_that_spans_the_row_is_summed_in_the_same_loop(kernels, dtype):
    argument, size = DTYPES[dtype]
    (loop,) = row_loops(kernels, "hard_forward", argument + SPANNING)
    assert sass.count(loop, "LDG", "128") == 4
    assert sass.count(loop, "MUFU") == 2 * 4 * size + 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_backward_loops_load_and_store_wide_at_any_alignment(kernels, dtype):
    argument, size = DTYPES[dtype]
    loops = row_loops(kernels, "hard_backward", argument)
    # Two that straddle, with two loads for each store, and the stream.
    assert [(sass.count(loop, "LDG"), sass.count(loop, "STG")) for loop in loops] == [(2, 1), (4, 2), (4, 4)]
    for loop in loops:
        assert sass.count(loop, "LDG", "128") == sass.count(loop, "LDG")
        assert sass.count(loop, "STG", "128") == sass.count(loop, "STG")
        assert sass.count(loop, "MUFU") == size * sass.count(loop, "STG")
        assert not sass.count(loop, "BAR") + sass.count(loop, "SHFL")
    assert len(loops[-1]) <= 8.5 * 4 * size


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backward", ["Lb0", "Lb1"])
def test_the_sigmoid_loads_and_stores_wide(kernels, dtype, backward):
    (loop,) = row_loops(kernels, "sigmoid", DTYPES[dtype][0] + backward)
    assert sass.count(loop, "LDG", "128") == sass.count(loop, "LDG")
    assert sass.count(loop, "STG", "128") == sass.count(loop, "STG") == 1
