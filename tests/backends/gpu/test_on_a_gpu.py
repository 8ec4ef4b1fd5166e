"""What only a GPU can show: streams, graphs, asserts, other devices and real sizes. Skipped without one."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from kit import modules
from kit.compare import assert_same_bits, check, evaluate
from kit.problems import LOSS_FEATURES, draw
from kit.training import assert_learned_the_same, noisy_batch, step, true_transition

import masking_fast as mf

MASK = mf.Mask.tridiagonal(1001)


@pytest.fixture(autouse=True)
def gpu(backend):
    if backend.device != "cuda":
        pytest.skip("needs a GPU")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def batches(count, device="cuda"):
    drawn = (noisy_batch(true_transition(MASK), 300, seed=seed) for seed in range(count))
    return [(logits.to(device), target.to(device)) for logits, target in drawn]


def taught(data):
    criterion = mf.MaskingLoss(MASK)
    with mf.backend("reference"):
        for logits, target in data:
            step(criterion, logits.cpu(), target.cpu())
    return criterion


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_no_step_after_the_first_waits_for_the_gpu(label_smoothing):
    criterion, ((logits, target),) = mf.MaskingLoss(MASK, label_smoothing=label_smoothing), batches(1)
    theta = torch.zeros(MASK.nnz, device="cuda", requires_grad=True)
    step(criterion, logits, target)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(criterion, logits, target)
        mf.masking_loss(logits, target, theta, MASK, leak=0.1, label_smoothing=label_smoothing).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert theta.grad.isfinite().all()


def test_kernels_run_on_the_current_stream():
    problem = draw(MASK, 300, device="cuda", leak=0.1)
    expected, late = evaluate(mf.masking_loss, problem)["value"], torch.zeros_like(problem["logits"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel on any other stream would read the zeros.
        actual = mf.masking_loss(**problem | {"logits": late.copy_(problem["logits"])})
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


def test_a_graph_learns_from_each_replay():
    data, criterion, graph = batches(4), mf.MaskingLoss(MASK), torch.cuda.CUDAGraph()
    logits, target = (tensor.clone() for tensor in data[0])
    step(criterion, logits, target)
    with torch.cuda.graph(graph):
        step(criterion, logits, target)
    for new_logits, new_target in data[1:]:
        logits.copy_(new_logits)
        target.copy_(new_target)
        graph.replay()
    # A graph refreshes the transition at every step, and eager steps only now and then.
    expected = taught(data)
    assert criterion.counts[-1] == expected.counts[-1]
    assert criterion.transition().distance(expected.transition()) < 0.05


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_losses_each_learn_once_a_step(mode):
    torch.compiler.reset()
    data, mask = batches(9), mf.Mask.tridiagonal(MASK.num_classes)
    compiled = torch.compile(lambda loss, logits, y: loss(2 * logits, y), fullgraph=True, mode=mode)
    criteria = {mf.MaskingLoss(mask).cuda(): own for own in (data[:5], data[5:])}
    for criterion, own in criteria.items():
        for logits, target in own:
            step(partial(compiled, criterion), logits / 2, target)
    for criterion, own in criteria.items():
        assert_learned_the_same(criterion, taught(own), rtol=1e-4)


def test_the_compiled_op_replays_in_a_graph():
    torch.compiler.reset()
    compiled = torch.compile(mf.masking_loss, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        check(compiled, draw(MASK, 300, device="cuda", leak=0.1, seed=seed), truth=mf.masking_loss)


@pytest.mark.parametrize(("rows", "classes"), [(32, 14), (128, 100), (1024, 1000)])
def test_a_small_step_is_one_launch_each_way(rows, classes):
    logits, target, _ = modules.batch_of("hard", mf.Mask.tridiagonal(classes), rows, device="cuda")
    criterion, one = mf.MaskingLoss(mf.Mask.tridiagonal(classes)), torch.ones((), device="cuda")
    step(criterion, logits.requires_grad_(), target)

    def launches():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as seen:
            torch.autograd.grad(criterion(logits, target), logits, one)
            torch.cuda.synchronize()
        return sum(event.device_type.name == "CUDA" for event in seen.events())

    assert min(launches(), launches()) == 2  # One of the two may refresh the transition.


@pytest.mark.parametrize("form", ["hard", "smoothed", "mixup"])
@pytest.mark.parametrize(("rows", "classes"), [(20_000, 10), (3000, 1000), (150, 50_257), (5, 1_000_003)])
def test_a_module_s_step_at_sizes_that_fill_a_gpu(backend, form, rows, classes):
    mask = mf.Mask.tridiagonal(classes)
    logits, target, options = modules.batch_of(form, mask, rows, dtype=torch.bfloat16, device="cuda")
    criterion = modules.criterion_on(mask, **options).eval()
    first = modules.check_module(criterion, logits, target)  # It guesses wrong, and the next right.
    assert_same_bits(evaluate(lambda logits: criterion(logits, target), {"logits": logits}), first)
    modules.check_votes(backend, modules.job_of(form, mask, "cuda", rows))


def test_split_rows_on_streams_that_compete_for_the_gpu():
    """A row's blocks may then be kept apart, and must not wait for each other for ever."""
    mask = mf.Mask.tridiagonal(1_000_003)
    logits, target, _ = modules.batch_of("hard", mask, 24, device="cuda")
    criterion, found = modules.criterion_on(mask).eval(), []
    expected = step(criterion, logits, target)
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(priority=-(n % 3)) for n in range(12)]:
        with torch.cuda.stream(stream):
            found.append(step(criterion, logits, target))
    torch.cuda.synchronize()
    assert_same_bits(found, [expected] * len(found))


@pytest.mark.parametrize("classes", [10, 300_000])
def test_kernels_that_start_early_see_each_new_transition(classes):
    """With no wait between the steps, and the same memory for each, a stale read would show."""
    problem = draw(mf.Mask.tridiagonal(classes), 64, device="cuda", leak=0.1)
    thetas = [problem["transition_logits"] * scale for scale in (1, -2)]
    torch.cuda._sleep(10**8)
    results = [evaluate(mf.masking_loss, problem | {"transition_logits": theta}) for theta in 20 * thetas]
    for theta, own in zip(thetas, (results[::2], results[1::2]), strict=True):
        expected = check(mf.masking_loss, problem | {"transition_logits": theta})
        torch.testing.assert_close(own, [expected] * 20, rtol=1e-4, atol=1e-7)


@pytest.mark.usefixtures("deterministic")
def test_learning_repeats_in_deterministic_mode():
    first = mf.MaskingLoss(MASK)
    second, data = copy.deepcopy(first), batches(3)
    for criterion in (first, second):
        for logits, target in data:
            step(criterion, logits.repeat(50, 1), target.repeat(50))
    assert_same_bits(first.state_dict(), second.state_dict())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_tensors_on_a_gpu_that_is_not_the_current_one():
    check(mf.masking_loss, draw(MASK, 300, device="cuda:1", **LOSS_FEATURES["weighted"]))


@pytest.mark.parametrize(("batch", "classes"), [(300_000, 10), (9000, 1000), (600, 50_257), (3, 1_000_003)])
def test_sizes_that_fill_a_gpu(batch, classes):
    check(mf.masking_loss, draw(mf.Mask.tridiagonal(classes), batch, dtype=torch.bfloat16, device="cuda"))


def test_a_gradient_of_more_than_two_billion_cells():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    tail = draw(mf.Mask.tridiagonal(2**16 + 1), 4, dtype=torch.bfloat16, device="cuda", reduction="sum")
    whole = tail | {"logits": tail["logits"].repeat(2**13 + 1, 1), "target": tail["target"].repeat(2**13 + 1)}
    actual, expected = (evaluate(mf.masking_loss, problem)["logits"][-4:] for problem in (whole, tail))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_a_target_out_of_range_is_a_device_side_assert(backend, label_smoothing):
    program = f"""
import torch, masking_fast as mf
criterion = mf.MaskingLoss(mf.Mask.full(10), label_smoothing={label_smoothing})
with mf.backend({backend.name!r}):
    criterion(torch.zeros(2, 10, device="cuda"), torch.tensor([1, 10], device="cuda")).item()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "device-side assert" in done.stderr
    assert "out of range" in done.stdout + done.stderr
