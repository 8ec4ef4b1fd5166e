"""What a step asks of a GPU: few launches, nothing read back, and the same under torch.compile."""

import copy

import pytest
import torch
from kit.compare import check
from kit.modules import batch_of, job_of
from kit.training import assert_learned_the_same, noisy_batch, step, true_transition
from torch.profiler import ProfilerActivity, profile

import masking_fast as mf
from masking_fast.backends import GPU_NAMES, KERNELS
from masking_fast.backends.gpu import passes

MASK = mf.Mask.tridiagonal(10)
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
    "expand",
}


@pytest.fixture(autouse=True)
def gpu_only(backend):
    if backend.name not in GPU_NAMES:
        pytest.skip("only GPU back ends have launches")


@pytest.fixture
def launches(backend, monkeypatch):
    """Runs a function with its kernels left out, and lists their passes and the operators that it ran."""
    kernels = KERNELS[backend.name]
    kind = type(kernels.elbo(job_of("hard", MASK, backend.device)).launches)

    def record(function):
        called = []
        with monkeypatch.context() as patch:
            for name in ("forward", "backward"):
                patch.setattr(kind, name, lambda *_, name=name: called.append(name))
            patch.setattr(passes.value_checks, "checked", lambda job: job)  # An emulator's extra check.
            torch._C._set_deterministic_algorithms(False)  # It fills fresh tensors.
            with profile(activities=[ProfilerActivity.CPU]) as seen:
                function()
        operators = [event.name[6:] for event in seen.events() if event.name.startswith("aten::")]
        return called, [name for name in operators if name not in FREE]

    return record


@pytest.mark.parametrize("form", ["hard", "smoothed", "mixup", "pixels"])
def test_most_learning_steps_are_one_call_each_way_and_no_operator(backend, launches, form):
    logits, target, options = batch_of(form, MASK, device=backend.device)
    criterion, one = mf.MaskingLoss(MASK, **options), torch.ones((), device=backend.device)
    step(criterion, logits.requires_grad_(), target)
    seen = [launches(lambda: torch.autograd.grad(criterion(logits, target), logits, one)) for _ in range(2)]
    assert (["forward", "backward"], []) in seen  # The other may refresh the transition.


def test_the_forward_pass_of_the_op_is_one_call(draw, launches, soft):
    problem = draw(MASK, 4, soft=soft, per_sample=True, weighted=True, wider=True)
    mf.masking_loss(**problem)
    assert launches(lambda: mf.masking_loss(**problem)) == (["forward"], [])


def test_compiled_ops_and_modules_run_these_kernels(backend, draw, launches):
    torch.compiler.reset()
    op = torch.compile(mf.masking_loss, fullgraph=True, backend="aot_eager", dynamic=True)
    for batch in (3, 5):
        check(op, draw(MASK, batch, leak=0.1), truth=mf.masking_loss)
    assert launches(lambda: op(**draw(MASK, 5, leak=0.1)))[0] == ["forward"]

    actual = mf.MaskingLoss(MASK)
    expected, module = copy.deepcopy(actual), torch.compile(actual, fullgraph=True, backend="aot_eager")
    for batch in (3, 5):
        logits, target = noisy_batch(true_transition(MASK), batch)
        step(module, logits.to(backend.device), target.to(backend.device))
        with mf.backend("reference"):
            step(expected, logits, target)
    assert_learned_the_same(actual, expected, rtol=1e-4)
