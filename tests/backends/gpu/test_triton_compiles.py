"""Every Triton kernel and tile, compiled for real GPUs: it fits, hardly spills, and loads rows wide."""

import pytest
import torch
from backends.gpu import sass
from kit import masks

import masking_fast as mf
from masking_fast.backends import KERNELS
from masking_fast.backends.gpu import passes, table
from masking_fast.backends.jobs import MEAN, Elbo, Head, LossOptions, Product, Sigmoid, Structure
from masking_fast.backends.linear_loss import OPERANDS

triton = pytest.importorskip("triton")
from backends.gpu.triton_offline import compiling, machine_code  # noqa: E402

from masking_fast.backends.triton import tiled  # noqa: E402

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter compiles nothing")

META = torch.device("meta")
SHARED_BYTES = 48 * 1024  # what any GPU gives a block without being asked
ENTRIES = [entry for entry in table.read() if entry.backend == "triton"]
TABLED_DTYPES = {2: torch.bfloat16, 4: torch.float32}
SIZES = sorted({(entry.gpu, entry.bytes, min(entry.classes, 50_257)) for entry in ENTRIES})


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def launched(request, tmp_path):
    """Runs a test's launches, and then checks every kernel that they compiled."""
    with compiling(request.param) as kernels:
        yield kernels
    assert kernels
    for compiled in {id(compiled): compiled for compiled in kernels}.values():
        kernel = machine_code(compiled, tmp_path, code=False)
        if kernel.name == "loss" and kernel.stack:
            assert_spills_are_few_and_cold(machine_code(compiled, tmp_path))
        else:
            assert kernel.stack == kernel.local == 0, f"{kernel.name} spills"
        assert compiled.metadata.shared <= SHARED_BYTES
        assert kernel.registers * compiled.metadata.num_warps * 32 <= 2**16
        assert compiled.metadata.enable_fp_fusion


def assert_spills_are_few_and_cold(kernel):
    """ptxas may spill a few words to fit one more block, but no inner loop may store one."""
    assert kernel.stack <= 64
    loops = list(kernel.loops())
    for loop in loops:
        if not any(len(other) < len(loop) and other[0] in loop for other in loops):
            assert not sass.count(loop, "STL")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def loss(mask, dtype, rows=64, pixels=(), **options):
    """A job with a theta, unless it is `normalised`."""
    layout = mask.layout(META)
    logits, target = (
        empty(rows, layout.classes, *pixels, dtype=dtype),
        empty(rows, *pixels, dtype=torch.int64),
    )
    options = LossOptions(layout, ignore_index=-100, reduction=MEAN, **options)
    return Elbo(logits, target, empty(layout.nnz), empty(), None, options)


def module_loss(mask, dtype, **options):
    return loss(mask, dtype, normalised=True, votes=True, **options)


def step(job, wanted=("logits",)):
    passes = KERNELS["triton"].elbo(job)
    guess, evidence = (empty(2), empty(1)) if job.options.normalised else (None, None)
    result, saved, grad_logits = passes.forward(job.logits, job.target, guess)
    passes.backward(job.logits, job.target, saved, result, wanted, grad_logits, guess, evidence)


@pytest.mark.parametrize(("gpu", "itemsize", "classes"), SIZES)
def test_each_tile_of_the_table(launched, monkeypatch, gpu, itemsize, classes):
    monkeypatch.setattr(passes, "architecture", lambda device: gpu)
    monkeypatch.setitem(KERNELS, "triton", passes.Passes("triton", KERNELS["triton"].kernels, table.read()))
    step(module_loss(mf.Mask.tridiagonal(classes), TABLED_DTYPES[itemsize], rows=2048))


@pytest.mark.parametrize(
    ("mask", "options", "launches"),
    [
        (mf.Mask.full(100), {}, 2),
        (mf.Mask.column(1000, [3]), {"rows": 4096}, 3),
        (mf.Mask.column(50_257, [3]), {}, 3),
        (mf.Mask.tridiagonal(19), {"pixels": (4, 4)}, 2),
        (mf.Mask.tridiagonal(1000), {"smoothing": 0.1}, 2),
        (mf.Mask.tridiagonal(50_257), {"smoothing": 0.1}, 6),
    ],
    ids=["full", "many rows", "split rows", "pixels", "smoothed", "smoothed split rows"],
)
def test_a_modules_passes_share_their_machine_code(launched, mask, options, launches):
    step(module_loss(mask, torch.float16, **options))
    assert len(launched) == launches
    assert launched[-1] in launched[:-1]


@pytest.mark.parametrize("classes", [10, 50_257])
@pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])
def test_a_loss_with_every_gradient(launched, classes, soft):
    job = loss(mf.Mask.tridiagonal(classes), torch.bfloat16)
    wanted = ["logits", "theta", "leak", *["target"] * soft]
    step(job._replace(target=empty(64, classes)) if soft else job, wanted)


def test_the_product(launched):
    job = loss(mf.Mask.tridiagonal(1000), torch.float32)
    product = Product(job.logits, job.theta, None, job.options.layout)
    result, saved = KERNELS["triton"].product_forward(product)
    KERNELS["triton"].product_backward(product, saved, result, ["logits", "theta"])


@pytest.mark.parametrize("mask", [mf.Mask.full(10), masks.one_wide_row(20_000)], ids=["narrow", "wide"])
def test_the_structure_ops(launched, mask):
    theta = empty(8, mask.nnz, dtype=torch.bfloat16)
    for name, job in [
        ("structure", Structure(theta, mask.layout(META), 0.05, 0.005)),
        ("sigmoid", Sigmoid(theta, 0.05, 0.005)),
    ]:
        result, saved = getattr(KERNELS["triton"], f"{name}_forward")(job)
        getattr(KERNELS["triton"], f"{name}_backward")(job, saved, result, ["theta", "s"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [1000, 50_257])
def test_each_part_of_a_row_is_read_and_written_sixteen_bytes_at_a_time(launched, tmp_path, classes, dtype):
    step(module_loss(mf.Mask.tridiagonal(classes), dtype, rows=2048))
    code, depth = machine_code(launched[0], tmp_path).instructions, depth_of(launched[0])
    # A row that is held in registers is read once. A longer one has a loop in each sweep too.
    loads, stores = (1, 1) if classes == 1000 else (3, 2)
    assert sass.count(code, "LDG", "128") == loads * depth
    assert sass.count(code, "STG", "128") == stores * depth


def depth_of(compiled):
    return compiled.src.constants[compiled.src.fn.arg_names.index("DEPTH"),]


def test_a_view_of_padded_rows_is_read_wide_too(launched, tmp_path):
    job = module_loss(mf.Mask.tridiagonal(50_257), torch.bfloat16, rows=2048)
    step(job._replace(logits=empty(2048, 50_304, dtype=torch.bfloat16)[:, 1:50_258]))
    assert sass.count(machine_code(launched[0], tmp_path).instructions, "LDG", "128")


@pytest.mark.parametrize(("gpu", "itemsize", "width"), tiled.TILINGS)
def test_each_tiling_of_a_head_fits_and_uses_tensor_cores(monkeypatch, tmp_path, gpu, itemsize, width):
    capability, shared, product = (90, 227, "HGMMA") if gpu == "sm_90" else (86, 99, "HMMA")
    monkeypatch.setattr(tiled, "architecture", lambda device: gpu)
    shapes, dtype = [(4096, width), (70_000, width), (70_000,)], TABLED_DTYPES[itemsize]
    operands, of_loss = (
        [empty(*shape, dtype=dtype) for shape in shapes],
        module_loss(mf.Mask.tridiagonal(70_000), dtype, rows=4096),
    )
    job = Head(
        *operands, of_loss.target, of_loss.theta, of_loss.leak, None, of_loss.options, " ".join(OPERANDS)
    )
    with compiling(capability) as kernels:
        result, saved = tiled.head_forward(job)
        tiled.head_backward(job, saved, result, OPERANDS)
    for compiled in (kernels[0], kernels[-1]):
        kernel = machine_code(compiled, tmp_path)
        assert compiled.metadata.shared <= shared * 1024
        assert sass.count(kernel.instructions, product)
        assert sass.count(kernel.instructions, "LDGSTS", "128")
        loop = next(loop for loop in kernel.loops() if sass.count(loop, "LDGSTS", "128"))
        assert sass.count(loop, "STL") <= 8  # the fastest tilings use every register, and a few more


def test_a_stray_label_is_asserted_and_other_batch_sizes_compile_nothing_new(launched):
    for rows in (64, 1, 2000):
        step(module_loss(mf.Mask.tridiagonal(1000), torch.bfloat16, rows=rows))
    assert all(compiled is launched[0] for compiled in launched)
    assert "__assertfail" in launched[0].asm["ptx"]
