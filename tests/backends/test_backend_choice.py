"""Which back end runs. Back ends round differently, so the bits of a result tell which one made it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kit.backends import Backend, cpu
from kit.compare import evaluate
from kit.errors import raises_naming
from kit.modules import job_of
from kit.problems import draw, in_float64, leaves, map_tensors
from torch.utils.checkpoint import checkpoint

import masking_fast as mf

pytestmark = pytest.mark.skipif(cpu is None, reason="the CPU kernels are not built")

PROBLEM = draw(mf.Mask.tridiagonal(100), 50, leak=0.1)
REFERENCE = Backend("reference")


@pytest.fixture
def kernels():
    return Backend("cpu", instruction_set=cpu.instruction_sets()[0])


def gradient():
    return evaluate(mf.masking_loss, PROBLEM, torch.ones_like)["logits"]


def made_by(result, backend):
    with backend.forced():
        return torch.equal(result, gradient())


def test_instruction_sets_come_best_first():
    found = list(cpu.instruction_sets())
    assert found == [name for name in ["avx512", "avx2", "portable"] if name in found]
    assert found[-1] == "portable"


def test_the_best_kernels_run_by_default(kernels):
    assert made_by(gradient(), kernels)
    assert not made_by(gradient(), REFERENCE)


def test_forcing_nests_and_ends_with_its_block(kernels):
    with mf.backend("reference"):
        with pytest.raises(KeyError), mf.backend("cpu"):
            raise KeyError
        inside = gradient()
    assert made_by(inside, REFERENCE)
    assert made_by(gradient(), kernels)


def test_forcing_holds_for_one_thread_only(kernels):
    with mf.backend("reference"), ThreadPoolExecutor(1) as pool:
        elsewhere = pool.submit(gradient).result()
    assert made_by(elsewhere, kernels)


def test_calls_from_several_threads_at_once(kernels):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: gradient(), range(40)))
    assert all(made_by(result, kernels) for result in results)


def test_backward_uses_the_back_end_of_its_forward(kernels):
    for forward, backward in [(kernels, REFERENCE), (REFERENCE, kernels)]:
        inputs = leaves(PROBLEM)
        with forward.forced():
            loss = mf.masking_loss(**PROBLEM | inputs)
        with backward.forced():
            loss.backward()
        assert made_by(inputs["logits"].grad, forward)


def test_float64_goes_to_the_reference_unless_the_kernels_are_forced():
    assert mf.masking_loss(**in_float64(PROBLEM)).dtype == torch.float64
    with mf.backend("cpu"), raises_naming(RuntimeError, "cpu", "float64"):
        mf.masking_loss(**in_float64(PROBLEM))


def test_other_devices_go_to_the_reference_unless_the_kernels_are_forced():
    problem = map_tensors(lambda tensor: tensor.to("meta"), PROBLEM)
    assert mf.masking_loss(**problem).device.type == "meta"
    with mf.backend("cpu"), raises_naming(RuntimeError, "cpu", "meta"):
        mf.masking_loss(**problem)


def test_forced_kernels_refuse_torch_func():
    with mf.backend("cpu"), raises_naming(RuntimeError, "cpu", "torch.func"):
        torch.func.grad(lambda logits: mf.masking_loss(**PROBLEM | {"logits": logits}))(PROBLEM["logits"])


def test_class_weights_that_take_a_gradient_get_one():
    weight = torch.ones(100, requires_grad=True)
    mf.masking_loss(**PROBLEM, weight=weight, reduction="sum").backward()
    torch.testing.assert_close(weight.grad.sum(), mf.masking_loss(**PROBLEM, reduction="sum"))


def test_unknown_names():
    with raises_naming(ValueError, "tpu", "reference"), mf.backend("tpu"):
        pass
    with raises_naming((ValueError, RuntimeError), "sse9", "portable"), cpu.instruction_set("sse9"):
        pass


def test_checkpointing_does_not_hand_one_back_end_what_another_saved(monkeypatch):
    kind = type(cpu.elbo(job_of("hard", mf.Mask.tridiagonal(5), "cpu")))

    def other_layout(*arguments, forward=kind.forward):
        loss, saved, grad_logits = forward(*arguments)
        return loss, saved.flip(0), grad_logits

    logits, expected = PROBLEM["logits"].clone().requires_grad_(), gradient()
    loss = checkpoint(lambda z: mf.masking_loss(**PROBLEM | {"logits": z}), logits, use_reentrant=False)
    monkeypatch.setattr(kind, "forward", other_layout)
    loss.backward()
    assert torch.equal(logits.grad, expected)
