"""A loss module's step, whose forward pass also writes the gradient for the last `grad_output` seen."""

import math

import pytest
import torch
from kit import masks
from kit.compare import assert_same_bits, check
from kit.modules import batch_of, check_module, check_votes, criterion_on, job_of
from torch.utils.checkpoint import checkpoint

import masking_fast as mf
from masking_fast.backends import KERNELS, full_support, jobs

MASKS = {
    "band": mf.Mask.tridiagonal(37),
    "column": mf.Mask.column(45, [3]) | masks.scattered_groups(45, 3),
    "full": mf.Mask.full(24),
}
FORMS = ["hard", "smoothed", "mixup", "soft", "pixels"]


def gradient(criterion, logits, target, factor):
    leaf = logits.detach().requires_grad_()
    (criterion(leaf, target) * factor).backward()
    return leaf.grad


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mask", MASKS)
def test_the_loss_and_its_gradient(backend, dtype, mask, form):
    logits, target, options = batch_of(form, MASKS[mask], dtype=dtype, device=backend.device)
    criterion = criterion_on(MASKS[mask], **options).eval()
    for reduction in ("mean", "sum", "none"):  # The first guesses wrong, and the second right.
        criterion.reduction = reduction
        check_module(criterion, logits, target)


@pytest.mark.parametrize("form", ["smoothed", "mixup", "soft"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_full_support_by_matrix_products(backend, monkeypatch, dtype, form, reduction):
    monkeypatch.setattr(full_support, "LEAST_CLASSES_ON_CPU", 1)
    monkeypatch.setattr(full_support, "LEAST_CLASSES_ON_GPU", 1)
    logits, target, options = batch_of(form, MASKS["full"], dtype=dtype, device=backend.device)
    check_module(criterion_on(MASKS["full"], reduction=reduction, **options), logits, target)


@pytest.mark.parametrize("form", ["hard", "mixup", "pixels"])
@pytest.mark.parametrize("mask", MASKS)
def test_a_label_whose_sources_are_far_below_the_top_class(backend, mask, form):
    logits, target, _ = batch_of(form, MASKS[mask], device=backend.device)
    logits[::2, 20] += 100
    logits[1, :10] = -math.inf
    fixed = criterion_on(MASKS[mask], leak=0.0, learn=False)
    for criterion in (fixed, criterion_on(MASKS[mask])):
        check_module(criterion, logits, target, slack=5)


@pytest.mark.parametrize("form", FORMS)
def test_the_gradient_has_the_same_bits_whatever_was_guessed(backend, dtype, form):
    logits, target, options = batch_of(form, MASKS["column"], dtype=dtype, device=backend.device)
    criterion, first = criterion_on(MASKS["column"], **options).eval(), {}
    for factor in (1.0, 3.0, 3.0, 1.0, 0.5, 3.0, 3.0, 3.0, math.nan, 1.0, 1.0, 1.0):
        found = gradient(criterion, logits, target, factor)
        assert_same_bits(found, first.setdefault(factor, found))
    assert_same_bits(
        first[0.5],
        gradient(lambda *batch: checkpoint(criterion, *batch, use_reentrant=False), logits, target, 0.5),
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_right_guess_leaves_the_backward_pass_nothing_to_write(backend, form):
    if backend.name == "reference":
        pytest.skip("it makes no guess")
    job = job_of(form, MASKS["band"], backend.device)
    passes, guess = KERNELS[backend.name].elbo(job), job.leak.new_tensor([2.0, 0.0])
    written = []
    for factor in (2.0, 3.0, 3.0, 4.0, 5.0, 5.0, 5.0):
        _, saved, ahead = passes.forward(job.logits, job.target, guess)
        grad_output = job.leak.new_tensor(factor)
        found = passes.backward(job.logits, job.target, saved, grad_output, ["logits"], ahead.fill_(7), guess)
        written.append(bool((found["logits"] != 7).any()))
    # After two misses in a row, it waits for a factor to repeat before it guesses again.
    assert written == [False, True, False, True, True, True, False]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("most_voters", [8192, 4])
def test_the_votes_and_their_sums(backend, monkeypatch, mask, form, most_voters):
    monkeypatch.setattr(jobs, "MOST_VOTERS", most_voters)
    monkeypatch.setattr(jobs, "VOTERS_PER_CLASS", 0)
    job = job_of(form, MASKS[mask], backend.device, rows=19)
    job.logits.mul_(2).round_()  # so that some rows tie for the top
    job.logits[0, 3], job.logits[2] = math.nan, torch.finfo(torch.float32).min
    assert job.voters <= most_voters
    check_votes(backend, job)


def test_the_mean_of_more_labels_than_one_block_adds_up(backend):
    mask = mf.Mask.tridiagonal(4)
    logits, target, options = batch_of("hard", mask, rows=2100, device=backend.device)
    check_module(criterion_on(mask, **options), logits, target)


def test_autograd_takes_the_gradient_over_with_no_copy(backend):
    if backend.name == "reference":
        pytest.skip("it makes no guess")
    logits, target, _ = batch_of("hard", MASKS["band"], device=backend.device)
    loss = criterion_on(MASKS["band"])(logits.requires_grad_(), target)
    _, _, ahead, _ = loss.grad_fn.kept
    address = ahead.data_ptr()
    del ahead
    loss.backward()
    assert logits.grad.data_ptr() == address


def test_no_gradient_is_made_under_no_grad_or_checkpointing(backend, monkeypatch):
    if backend.name == "reference":
        pytest.skip("it makes no guess")
    job = job_of("hard", MASKS["band"], backend.device)
    kind, made = type(KERNELS[backend.name].elbo(job)), []
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *given: made.append(found := forward(*given)) or found)
    criterion, logits = criterion_on(MASKS["band"]), job.logits.requires_grad_()
    with torch.no_grad():
        criterion(logits, job.target)
    checkpoint(criterion, logits, job.target, use_reentrant=False)
    criterion(logits, job.target)
    assert [grad_logits is not None for *_, grad_logits in made] == [False, False, True]


def test_a_planned_step_follows_every_change(backend):
    logits, target, options = batch_of("hard", MASKS["band"], device=backend.device)
    criterion = criterion_on(MASKS["band"], **options).to(backend.device).eval()
    wide = torch.cat([logits, logits], 1)
    changes = [
        lambda: setattr(criterion, "label_smoothing", 0.2),
        lambda: setattr(criterion, "ignore_index", -100),
        lambda: criterion.weight.mul_(2).add_(1),
        lambda: setattr(criterion, "weight", None),
        lambda: criterion.load_state_dict(criterion_on(MASKS["band"], leak=0.2).state_dict()),
        criterion.reset_parameters,
    ]
    for change in changes:
        check_module(criterion, logits, target)
        change()
    for other in (
        logits,
        wide[:, :37],
        wide[:, 37:],
        logits.half(),
        torch._neg_view(logits),
        logits.T.contiguous().T,
    ):
        check_module(criterion, other, target)


@pytest.mark.parametrize("form", ["hard", "smoothed"])
def test_a_second_pass_after_learning_uses_the_transition_of_its_forward_pass(backend, form):
    logits, target, options = batch_of(form, MASKS["column"], scale=5.0, device=backend.device)
    criterion = criterion_on(MASKS["column"], **options)
    expected = gradient(criterion_on(MASKS["column"], **options), logits, target, 7.0)
    start, pending = criterion.transition(), criterion(logits.requires_grad_(), target)
    while criterion.transition().distance(start) == 0:
        gradient(criterion, logits, target, 1.0)
    (7.0 * pending).backward()
    assert_same_bits(logits.grad, expected)


def test_a_soft_target_that_takes_a_gradient(backend):
    logits, target, _ = batch_of("soft", MASKS["band"], device=backend.device)
    criterion = criterion_on(MASKS["band"])
    transition = criterion.transition()

    def truth(logits, target):
        theta = transition.values.double().log()
        return mf.masking_loss(logits, target, theta, MASKS["band"], leak=transition.leak, structure_weight=0)

    check(lambda logits, target: criterion(logits, target), {"logits": logits, "target": target}, truth=truth)
