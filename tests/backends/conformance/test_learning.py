"""When `MaskingLoss` learns and from what. No test here depends on the constants of its rule."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from kit import masks
from kit.backends import threads
from kit.compare import assert_same_bits
from kit.training import (
    assert_learned_the_same,
    learned,
    noisy_batch,
    samples_seen,
    snapshot,
    step,
    true_transition,
)
from torch.utils.checkpoint import checkpoint

import masking_fast as mf

MASK = mf.Mask.tridiagonal(10)
TRUTH = true_transition(MASK)


@pytest.fixture
def batch(backend):
    return noisy_batch(TRUTH, device=backend.device)


@pytest.fixture
def criterion():
    return mf.MaskingLoss(MASK)


@pytest.fixture
def after_one_step(batch):
    """A criterion that took one plain step on `batch`."""
    criterion = mf.MaskingLoss(MASK)
    step(criterion, *batch)
    return criterion


def frozen_gradient(criterion, logits, target):
    return step(copy.deepcopy(criterion).eval(), logits, target)[1]


def learn_beside_the_reference(backend, mask, batches, **options):
    options = {"support": mask} | options
    actual, expected = mf.MaskingLoss(mask, **options), mf.MaskingLoss(mask, **options)
    for logits, target in batches:
        results = step(actual, logits.to(backend.device), target.to(backend.device))
        with mf.backend("reference"):
            loss, gradient = step(expected, logits.float(), target)
        torch.testing.assert_close(results, (loss, gradient.to(logits.dtype)), check_device=False)
    torch.testing.assert_close(actual.counts.cpu(), expected.counts, rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(learned(actual), learned(expected), rtol=0, atol=1e-4)
    assert not torch.equal(learned(actual), learned(mf.MaskingLoss(mask, **options)))


@pytest.mark.parametrize("form", ["hard", "soft", "smoothed"])
@pytest.mark.parametrize(
    "mask", [MASK, masks.ladder(40), masks.ladder(40, scattered=True)], ids=lambda m: m.nnz
)
def test_it_learns_what_the_reference_learns(backend, mask, form):
    batches = [noisy_batch(true_transition(mask), 67, seed=seed, margin=1.5 * seed) for seed in range(4)]
    if form == "soft":
        batches = [(logits, F.one_hot(y, mask.num_classes).float()) for logits, y in batches]
        batches = [(logits, 0.7 * t + 0.3 * t.roll(1, 0)) for logits, t in batches]
    learn_beside_the_reference(backend, mask, batches, label_smoothing=0.1 * (form == "smoothed"))


def test_it_learns_the_same_in_each_dtype_and_on_a_wider_support(backend, dtype):
    logits, target = noisy_batch(TRUTH)
    learn_beside_the_reference(backend, MASK, [(logits.to(dtype), target)] * 2, support=mf.Mask.full(10))


@pytest.mark.parametrize(("rows", "classes"), [(10_007, 11), (53, 2100)])
@pytest.mark.large
def test_it_learns_the_same_across_threads(backend, rows, classes):
    mask = mf.Mask.column(classes, [3])
    batch = noisy_batch(mask.to_dense().float(), rows, margin=12.0)
    with threads(3):
        learn_beside_the_reference(backend, mask, [batch])


def test_it_learns_in_backward_only(criterion, batch):
    logits, target = batch
    before = snapshot(criterion)
    criterion(logits.requires_grad_(), target)
    with torch.no_grad():
        criterion(logits, target)
    loss = criterion(logits, target)
    torch.testing.assert_close(snapshot(criterion), before, rtol=0, atol=0, check_device=False)
    loss.backward()
    assert not torch.equal(learned(criterion), learned(mf.MaskingLoss(MASK)))


def test_it_does_not_learn_in_eval_mode_or_when_told_not_to(batch):
    for criterion in (mf.MaskingLoss(MASK).eval(), mf.MaskingLoss(MASK, transition=TRUTH, learn=False)):
        before = learned(criterion)
        step(criterion, *batch)
        assert_same_bits(learned(criterion), before)


@pytest.mark.repeatable
def test_a_second_backward_gives_the_same_gradient_and_teaches_nothing(criterion, batch, after_one_step):
    logits, target = batch
    loss = criterion(logits.requires_grad_(), target)
    first = torch.autograd.grad(loss, logits, retain_graph=True)
    assert_same_bits(torch.autograd.grad(loss, logits), first)
    assert_same_bits(snapshot(criterion), snapshot(after_one_step))


def test_it_learns_once_under_create_graph(criterion, batch, after_one_step):
    def second_derivative(criterion):
        logits = batch[0].detach().requires_grad_()
        loss = criterion(logits, batch[1])
        (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
        return torch.autograd.grad(loss + 1e3 * gradient.square().sum(), logits)

    torch.testing.assert_close(second_derivative(criterion), second_derivative(mf.MaskingLoss(MASK).eval()))
    assert_learned_the_same(criterion, after_one_step)


@pytest.mark.parametrize("how", ["plain", "checkpointed", "reentrant"])
@pytest.mark.parametrize("calls", [1, 3])
def test_backward_uses_the_transition_that_its_forward_saw(criterion, batch, calls, how):
    def run(logits):
        if how == "plain":
            return criterion(logits, target)
        return checkpoint(lambda x: criterion(x * 1, target), logits, use_reentrant=how == "reentrant")

    logits, target = batch
    expected = frozen_gradient(criterion, logits, target)
    inputs = [logits.clone().requires_grad_() for _ in range(calls)]
    sum(run(logits) for logits in inputs).backward()
    for leaf in inputs:
        torch.testing.assert_close(leaf.grad, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_forward_counts_once(criterion, batch, after_one_step, reentrant):
    step(lambda *inputs: checkpoint(criterion, *inputs, use_reentrant=reentrant), *batch)
    assert_learned_the_same(criterion, after_one_step)


def test_a_backward_that_comes_after_another_step(criterion, batch):
    logits, target = batch
    expected = frozen_gradient(criterion, logits, target)
    pending = criterion(logits.requires_grad_(), target)
    step(criterion, logits, target)
    between = learned(criterion)
    pending.backward()
    torch.testing.assert_close(logits.grad, expected)
    assert not torch.equal(learned(criterion), between)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("backward", "teaches"),
    [
        (lambda loss, inputs, bias, logits: torch.autograd.grad(loss, inputs), False),
        (lambda loss, inputs, bias, logits: loss.backward(inputs=[inputs]), False),
        (lambda loss, inputs, bias, logits: torch.autograd.grad(loss, [inputs, bias]), True),
        (lambda loss, inputs, bias, logits: loss.backward(inputs=[bias]), True),
        (lambda loss, inputs, bias, logits: logits.backward(torch.autograd.grad(loss, logits)), True),
    ],
)
def test_a_pass_for_the_inputs_gradient_alone_teaches_nothing(batch, reduction, backward, teaches):
    (inputs, target), criterion = batch, mf.MaskingLoss(MASK, reduction=reduction)
    bias = torch.nn.Parameter(inputs.new_zeros(MASK.num_classes))
    logits = inputs.requires_grad_() + bias
    backward(criterion(logits, target).sum(), inputs, bias, logits)
    assert samples_seen(criterion) == teaches * len(target)


UNTRACEABLE = pytest.mark.xfail(reason="a reentrant repeat cannot tell which forward it repeats", strict=True)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=UNTRACEABLE)])
def test_a_checkpointed_backward_after_another_step_and_forward(criterion, batch, reentrant):
    # The order of a pipeline schedule.
    logits, target = batch
    expected = frozen_gradient(criterion, logits, target)
    pending = checkpoint(criterion, logits.requires_grad_(), target, use_reentrant=reentrant)
    step(criterion, logits, target)
    criterion(logits, target)
    pending.backward()
    torch.testing.assert_close(logits.grad, expected)


@pytest.mark.parametrize("scale", [65536.0, -1.0, 0.0, math.inf])
def test_learning_ignores_the_grad_output_gradient(criterion, batch, after_one_step, scale):
    step(criterion, *batch, scale=scale)
    assert_learned_the_same(criterion, after_one_step)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_learning_ignores_class_weights_and_the_reduction(batch, after_one_step, reduction):
    weight = torch.arange(10.0).to(batch[0])
    criterion = mf.MaskingLoss(MASK, weight=weight, reduction=reduction)
    step(criterion, *batch)
    assert_learned_the_same(criterion, after_one_step)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
@pytest.mark.parametrize("fault", ["ignored", math.nan, math.inf, -math.inf])
def test_ignored_and_non_finite_rows_add_nothing(batch, fault, label_smoothing):
    logits, target = batch
    actual, expected = (mf.MaskingLoss(MASK, label_smoothing=label_smoothing) for _ in range(2))
    if fault == "ignored":
        target[:9] = -100
    else:
        logits[:9] = fault
    for _ in range(2):
        step(actual, logits, target)
        step(expected, logits[9:], target[9:])
    assert_learned_the_same(actual, expected)


def test_a_batch_with_no_sample_changes_nothing(batch, after_one_step):
    logits, target = batch
    criterion = copy.deepcopy(after_one_step)
    step(criterion, logits[:0], target[:0])
    step(criterion, logits, torch.full_like(target, -100))
    assert_learned_the_same(criterion, after_one_step)


def test_positions_count_as_samples(criterion, batch, after_one_step):
    logits, target = batch
    step(criterion, logits.view(8, 8, 10).transpose(1, 2), target.view(8, 8))
    assert_learned_the_same(criterion, after_one_step)


@pytest.mark.repeatable
def test_autocast_leaves_learning_in_float32(backend, criterion, batch, after_one_step):
    with torch.autocast(backend.device, dtype=torch.bfloat16):
        step(criterion, *batch)
    assert_same_bits(snapshot(criterion), snapshot(after_one_step))


@pytest.mark.repeatable
def test_a_first_call_under_inference_mode(backend, batch, after_one_step):
    criterion = mf.MaskingLoss(mf.Mask.tridiagonal(10))
    with torch.inference_mode():
        criterion(*batch)
    step(criterion, *batch)
    assert_same_bits(snapshot(criterion), snapshot(after_one_step))
    assert criterion.columns.device.type == backend.device
