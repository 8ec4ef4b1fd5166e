"""Every Triton kernel and tile, compiled for real cards: it fits, does not spill, and loads rows wide."""

import pytest
import torch
from backends.gpu import sass
from kit import masks
from kit.problems import DTYPES

import masking_fast as mf
from masking_fast.backends import KERNELS, rule
from masking_fast.backends.gpu import passes, table
from masking_fast.backends.jobs import Elbo, Head, Product, Sigmoid, Structure

triton = pytest.importorskip("triton")
from backends.gpu.triton_offline import compiling, machine_code  # noqa: E402

from masking_fast.backends.triton import tiled  # noqa: E402

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter compiles nothing")

META = torch.device("meta")
SHARED_BYTES = 48 * 1024  # what any card gives a block without being asked
ENTRIES = [entry for entry in table.read() if entry.backend == "triton"]
TABLED_DTYPES = {2: torch.bfloat16, 4: torch.float32}
SIZES = sorted({(entry.card, entry.bytes, min(entry.classes, 50_257)) for entry in ENTRIES})


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def launched(request, tmp_path):
    """Runs a test's launches, and then checks every kernel that they compiled."""
    with compiling(request.param) as kernels:
        yield kernels
    assert kernels
    for compiled in {id(compiled): compiled for compiled in kernels}.values():
        kernel = machine_code(compiled, tmp_path, code=False)
        assert kernel.stack == kernel.local == 0, f"{kernel.name} spills"
        assert compiled.metadata.shared <= SHARED_BYTES
        assert kernel.registers * compiled.metadata.num_warps * 32 <= 2**16
        assert compiled.metadata.enable_fp_fusion


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def loss(mask, dtype, rows=64, **changes):
    layout = mask.layout(META)
    inputs = empty(rows, layout.classes, dtype=dtype), empty(rows, dtype=torch.int64), empty(layout.nnz)
    call = Elbo(*inputs, empty(), None, layout, None, 0.05, 0.005, 1e-3, -100, 0.0, 2, 1.0, None)
    return call._replace(**changes)


def step(call, wanted=(True, False, True, True, False), state=None):
    result, saved = KERNELS["triton"].elbo_forward(call, state)
    return KERNELS["triton"].elbo_backward(call, saved, result, wanted)


def use_card(monkeypatch, card):
    monkeypatch.setattr(passes, "card_of", lambda device: card)
    monkeypatch.setitem(KERNELS, "triton", passes.Passes("triton", KERNELS["triton"].kernels, table.read()))


@pytest.mark.parametrize(("card", "itemsize", "classes"), SIZES)
def test_each_tile_of_the_table(launched, monkeypatch, card, itemsize, classes):
    use_card(monkeypatch, card)
    for dtype in [dtype for dtype in DTYPES if dtype.itemsize == itemsize]:
        step(loss(mf.Mask.tridiagonal(classes), dtype))


@pytest.mark.parametrize("classes", [10, 50_257])
def test_dense_passes_with_every_option(launched, classes):
    call = loss(mf.Mask.tridiagonal(classes), torch.bfloat16, weight=empty(classes))
    step(call._replace(target=empty(64, classes), smoothing=0.1), (True, True, True, True, False))


def test_the_product(launched):
    call = loss(mf.Mask.tridiagonal(1000), torch.float32)
    product = Product(call.logits, call.theta, None, call.layout)
    result, saved = KERNELS["triton"].product_forward(product)
    KERNELS["triton"].product_backward(product, saved, result, (True, True, False))


@pytest.mark.parametrize(("classes", "smoothing", "launches"), [(200, 0.1, 4), (50_257, 0.0, 5)])
def test_learning(launched, classes, smoothing, launches):
    mask = mf.Mask.tridiagonal(classes)
    state = rule.State._make(buffer.to(META) for buffer in rule.start(mask.layout(), None, None, True))
    call = loss(mask, torch.bfloat16, learner=empty(), smoothing=smoothing)
    KERNELS["triton"].update(state, call.layout, step(call, (True, False, False, False, False), state)[-1])
    assert len(launched) == launches


@pytest.mark.parametrize("mask", [mf.Mask.full(10), masks.one_wide_row(20_000)], ids=["narrow", "wide"])
def test_the_structure_ops(launched, mask):
    theta = empty(8, mask.nnz, dtype=torch.bfloat16)
    for name, call in [
        ("structure", Structure(theta, mask.layout(META), 0.05, 0.005)),
        ("sigmoid", Sigmoid(theta, 0.05, 0.005)),
    ]:
        result, saved = getattr(KERNELS["triton"], f"{name}_forward")(call)
        getattr(KERNELS["triton"], f"{name}_backward")(call, saved, result, (True,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [1000, 50_257])
def test_rows_are_read_and_written_sixteen_bytes_at_a_time(launched, tmp_path, classes, dtype):
    step(loss(mf.Mask.tridiagonal(classes), dtype))
    forward, backward = (machine_code(compiled, tmp_path) for compiled in launched[1:3])
    for kernel, stores in [(forward, False), (backward, True)]:
        loop = next(loop for loop in kernel.loops() if sass.count(loop, "LDG", "128"))
        assert sass.count(loop, "LDG", "128") == sass.count(loop, "LDG")
        assert sass.count(loop, "STG", "128") == sass.count(loop, "STG") == stores * sass.count(loop, "LDG")
        assert not sass.count(loop, "BAR") + sass.count(loop, "SHFL")


def test_a_view_of_padded_rows_is_read_wide_too(launched, tmp_path):
    call = loss(mf.Mask.tridiagonal(50_257), torch.bfloat16)
    step(call._replace(logits=empty(64, 50_304, dtype=torch.bfloat16)[:, 1:50_258]))
    for compiled in launched[1:3]:
        assert sass.count(machine_code(compiled, tmp_path).instructions, "LDG", "128")


@pytest.mark.parametrize(("card", "itemsize", "width"), tiled.TILINGS)
def test_each_tiling_of_a_head_fits_and_uses_tensor_cores(monkeypatch, tmp_path, card, itemsize, width):
    capability, shared, product = (90, 227, "HGMMA") if card == "sm_90" else (86, 99, "HMMA")
    monkeypatch.setattr(tiled, "card_of", lambda device: card)
    shapes, dtype = [(4096, width), (70_000, width), (70_000,)], TABLED_DTYPES[itemsize]
    operands = [empty(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    call = Head.of(operands, loss(mf.Mask.tridiagonal(70_000), dtype, 4096))
    with compiling(capability) as kernels:
        result, saved = tiled.head_forward(call)
        tiled.head_backward(call, saved, result, call.foreseen())
    for compiled in (kernels[0], kernels[-1]):
        kernel = machine_code(compiled, tmp_path)
        assert compiled.metadata.shared <= shared * 1024
        assert sass.count(kernel.instructions, product)
        assert sass.count(kernel.instructions, "LDGSTS", "128")
        loop = next(loop for loop in kernel.loops() if sass.count(loop, "LDGSTS", "128"))
        assert sass.count(loop, "STL") <= 4  # the fastest that were timed use every register, and a few more


def test_a_stray_label_is_asserted_and_other_sizes_compile_nothing_new(launched):
    for rows, classes in [(64, 1000), (1, 1001), (4099, 1024)]:
        step(loss(mf.Mask.tridiagonal(classes), torch.bfloat16, rows))
    assert launched[:4] == launched[4:8] == launched[8:]
    assert "__assertfail" in launched[1].asm["ptx"]
