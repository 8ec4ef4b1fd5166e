"""What a step asks of a card: few launches, nothing read back, and the same under torch.compile."""

import copy

import pytest
import torch
from kit.compare import check
from kit.training import assert_learned_the_same, noisy_batch, step, true_transition
from torch.profiler import ProfilerActivity, profile

import masking_fast as mf
from masking_fast.backends import GPU_NAMES, KERNELS
from masking_fast.backends.gpu import passes, plans
from masking_fast.backends.gpu.kernels import Kernels

MASK = mf.Mask.tridiagonal(10)
METHODS = [name for name in vars(Kernels) if not name.startswith("_")]
# The operators that launch nothing. A `to` that copies shows as `_to_copy` too.
FREE = {
    "to",
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "view",
    "slice",
    "select",
    "as_strided",
    "detach",
}


@pytest.fixture(autouse=True)
def gpu_only(backend):
    if backend.name not in GPU_NAMES:
        pytest.skip("only GPU back ends have launches")


@pytest.fixture
def launches(backend, monkeypatch):
    """Runs a function with its kernels left out, and lists them and the operators that it ran."""

    def record(function):
        called = []
        with monkeypatch.context() as patch:
            for name in METHODS:
                patch.setattr(KERNELS[backend.name].kernels, name, lambda *_, name=name: called.append(name))
            patch.setattr(passes.value_checks, "checked", lambda call: call)  # An emulator's extra check.
            torch._C._set_deterministic_algorithms(False)  # It fills fresh tensors.
            with profile(activities=[ProfilerActivity.CPU]) as seen:
                function()
        operators = [event.name[6:] for event in seen.events() if event.name.startswith("aten::")]
        return called, [name for name in operators if name not in FREE]

    return record


@pytest.mark.parametrize(("few_cells", "updates"), [(plans.FEW_CELLS, 1), (0, 2)])
def test_a_learning_step_is_two_launches_forward_one_back_and_at_most_two_more(
    backend, launches, monkeypatch, few_cells, updates
):
    monkeypatch.setattr(plans, "FEW_CELLS", few_cells)
    planned = KERNELS[backend.name]
    monkeypatch.setitem(KERNELS, backend.name, passes.Passes(backend.name, planned.kernels, planned.tiles))
    mask = mf.Mask.tridiagonal(200)
    criterion, one = mf.MaskingLoss(mask), torch.ones((), device=backend.device)
    logits, target = noisy_batch(true_transition(mask), 4, device=backend.device)
    step(criterion, logits.requires_grad_(), target)
    kernels, operators = launches(lambda: torch.autograd.grad(criterion(logits, target), logits, one))
    assert kernels == ["hard_forward", "hard_backward", *["update"] * updates]
    assert set(operators) <= {"item", "_local_scalar_dense"}  # the learner's handle, which is on the CPU
    assert len(operators) == 2


def test_the_forward_pass_of_the_op_is_two_launches(draw, launches, soft):
    problem = draw(MASK, 4, soft=soft, per_sample=True, weighted=True, wider=True)
    mf.masking_loss(**problem)
    second = "dense_forward" if soft else "hard_forward"
    assert launches(lambda: mf.masking_loss(**problem)) == ([second], [])


def test_compiled_ops_and_modules_run_these_kernels(backend, draw, launches):
    torch.compiler.reset()
    op = torch.compile(mf.masking_loss, fullgraph=True, backend="aot_eager", dynamic=True)
    for batch in (3, 5):
        check(op, draw(MASK, batch, leak=0.1), truth=mf.masking_loss)
    assert launches(lambda: op(**draw(MASK, 5, leak=0.1)))[0] == ["hard_forward"]

    actual = mf.MaskingLoss(MASK)
    expected, module = copy.deepcopy(actual), torch.compile(actual, fullgraph=True, backend="aot_eager")
    for batch in (3, 5):
        logits, target = noisy_batch(true_transition(MASK), batch)
        step(module, logits.to(backend.device), target.to(backend.device))
        with mf.backend("reference"):
            step(expected, logits, target)
    assert_learned_the_same(actual, expected, rtol=1e-4)
