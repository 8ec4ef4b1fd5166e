"""`checked=` in the losses: its value, and what is learned from it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from kit import masks
from kit.errors import raises_naming
from kit.heads import shrink_chunks
from kit.training import distance, learned, noisy_batch, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import masking_fast as mf
from masking_fast.ops import trusted
from masking_fast.ops.trusted import WEIGHT

UNCHECKED = -100
# The first class gets the second's label more often than its own, and the other way round.
EXCHANGED = torch.tensor([[0.2, 0.8, 0.0], [0.75, 0.25, 0.0], [0.0, 0.0, 1.0]])
MILD = 0.8 * torch.eye(3) + 0.2 * torch.eye(3).roll(1, 1)


def batch(*shape, classes=3):
    """Logits, labels and checked classes. Rows have one of the two, both, or neither."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(shape[0], classes, *shape[1:], generator=generator)
    target, checked = torch.randint(classes, (2, *shape), generator=generator)
    target[::5], checked[::2] = UNCHECKED, UNCHECKED
    return logits.requires_grad_(), target, checked


def blobs(transition, count=6000, spread=0.35):
    generator = torch.Generator().manual_seed(0)
    true = torch.arange(count) % len(transition)
    inputs = F.one_hot(true).float() + spread * torch.randn(count, len(transition), generator=generator)
    return inputs, torch.multinomial(transition[true], 1, generator=generator)[:, 0], true


def only(rows, true):
    return torch.full_like(true, UNCHECKED).index_copy(0, rows, true[rows])


def fit(inputs, given, checked, true, steps=160):
    """The accuracy of a linear model on the true classes, and its criterion."""
    model, criterion = nn.Linear(inputs.shape[1], 3), mf.MaskingLoss(3)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    optimizer, generator = torch.optim.Adam(model.parameters(), 0.2), torch.Generator().manual_seed(0)
    for step in range(steps):
        rows = torch.randperm(len(inputs), generator=generator)[:1000]
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / steps)
        optimizer.zero_grad()
        criterion(model(inputs[rows]), given[rows], None if checked is None else checked[rows]).backward()
        optimizer.step()
    return float((model(inputs).argmax(1) == true).float().mean()), criterion


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(12,), (6, 2, 4)])
@pytest.mark.parametrize("training", [False, True])
def test_a_checked_row_has_the_cross_entropy_of_its_true_class(reduction, shape, training):
    (logits, target, checked), weight = batch(*shape), torch.tensor([1.0, 2.0, 0.5])
    criterion = mf.MaskingLoss(3, transition=MILD, learn=False, weight=weight, reduction=reduction)
    loss = criterion.train(training)(logits, target, checked=checked)

    rest = target.where(checked == UNCHECKED, UNCHECKED)
    given = (logits.softmax(1).movedim(1, -1) @ MILD).movedim(-1, 1).contiguous().log()
    rows = F.nll_loss(given, rest, weight, reduction="none")
    rows = rows + (WEIGHT[0] if training else 1) * F.cross_entropy(logits, checked, weight, reduction="none")
    mass = sum(weight[labels[labels != UNCHECKED]].sum() for labels in (rest, checked))
    expected = {"none": rows, "sum": rows.sum(), "mean": rows.sum() / mass}[reduction]
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), logits)[0] for value in (loss, expected)))


def test_with_no_row_checked_training_is_as_without_the_keyword():
    plain, given_none = mf.MaskingLoss(3), mf.MaskingLoss(3)
    for seed in range(20):
        logits, target = noisy_batch(MILD, seed=seed)
        losses = plain(logits.requires_grad_(), target), given_none(logits, target, target * 0 + UNCHECKED)
        torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in losses))
    torch.testing.assert_close(learned(given_none), learned(plain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_batch_of_checked_rows_alone_is_trained_on(dtype):
    logits, true = noisy_batch(torch.eye(3), 8, margin=1)
    logits = logits.to(dtype).requires_grad_()
    loss = mf.MaskingLoss(3)(logits, torch.full_like(true, UNCHECKED), true)
    expected = F.cross_entropy(logits.double(), true)
    torch.testing.assert_close(loss.double(), expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits)[0] for value in (loss, expected)))


def test_checked_rows_say_which_class_is_which():
    inputs, given, true = blobs(EXCHANGED)
    assert fit(inputs, given, None, true)[0] < 0.5
    accuracy, criterion = fit(inputs, given, only(torch.arange(90), true), true)
    assert accuracy > 0.93
    assert learned(criterion).argmax(1).tolist() == [1, 0, 2]


def test_one_row_in_a_thousand_is_enough():
    inputs, given, true = blobs(EXCHANGED, 60_000)
    assert fit(inputs, given, only(torch.arange(60), true), true, steps=300)[0] > 0.85


@pytest.mark.parametrize("labelled", [True, False])
def test_noise_that_depends_on_the_input_is_mended(labelled):
    inputs, _, true = blobs(torch.eye(3))
    cue = torch.rand(len(true), generator=torch.Generator().manual_seed(1)) < 0.45
    inputs, given = torch.cat([inputs, cue[:, None]], 1), true.masked_fill(cue, 0)  # A rule fires on the cue.
    flips = torch.eye(3).lerp(torch.eye(3)[0], 0.45)
    if labelled:
        assert fit(inputs, given, None, true)[0] < 0.75
    else:
        given[:90] = UNCHECKED
    accuracy, criterion = fit(inputs, given, only(torch.arange(90), true), true)
    assert accuracy > 0.88
    assert distance(learned(criterion), flips) < 0.1  # The blur that it trains with is not reported.


@pytest.mark.parametrize("picked", ["corrections", "suspects", "doubtful"])
def test_a_biased_pick_is_not_taken_for_a_random_one(picked):
    inputs, given, true = blobs(MILD)
    support = inputs.gather(1, given[:, None])[:, 0]
    wrong, right = (given != true).nonzero()[:, 0], (given == true).nonzero()[:, 0]
    rows = {
        "corrections": wrong[:90],
        "suspects": support.argsort()[:90],
        "doubtful": torch.cat([wrong[support[wrong].argsort()[:45]], right[support[right].argsort()[:45]]]),
    }[picked]
    (alone, _), (accuracy, criterion) = (fit(inputs, given, c, true) for c in (None, only(rows, true)))
    assert accuracy > alone - 0.01
    assert distance(learned(criterion), MILD) < 0.08


def test_flips_off_a_sparse_support_are_left_out_of_the_transition():
    mask = masks.scattered_groups(120, 3)
    criterion, (logits, target, checked) = mf.MaskingLoss(mask), batch(500, classes=120)
    for _ in range(3):
        criterion(logits, target, checked).backward()
    paired = (target != UNCHECKED) & (checked != UNCHECKED)
    assert criterion.checked[: mask.nnz].sum() == 3 * mask.to_dense()[checked[paired], target[paired]].sum()
    assert criterion.transition().support == mask


def anchored():
    inputs, given, true = blobs(EXCHANGED, 600)
    return fit(inputs, given, only(torch.arange(90), true), true, steps=20)[1]


def test_a_saved_state_stays_anchored_in_batches_without_the_keyword():
    original, loaded = anchored(), mf.MaskingLoss(3)
    loaded.load_state_dict(original.state_dict())
    for seed in range(16):
        logits, target = noisy_batch(EXCHANGED, seed=seed)
        for criterion in (original, loaded):
            criterion(logits.requires_grad_(), target).backward()
    torch.testing.assert_close(learned(loaded), learned(original))
    assert learned(loaded)[0, 1] > learned(loaded)[0, 0]


def test_evaluation_counts_nothing():
    criterion = anchored()
    before = snapshot(criterion)
    with torch.no_grad():
        criterion(*batch(12))
    criterion.eval()(*batch(12)).backward()
    torch.testing.assert_close(snapshot(criterion), before)


def test_logits_that_overflow_leave_the_counts_finite():
    criterion, (logits, target, checked) = anchored(), batch(12)
    criterion(logits * torch.inf, target, checked).backward()
    assert criterion.checked.isfinite().all()


@pytest.mark.parametrize("way", ["compiled", "checkpointed", "fused", "head", "compiled head"])
def test_every_way_of_calling_gives_the_same(way, monkeypatch):
    shrink_chunks(monkeypatch)
    plain, (features, target, checked) = anchored(), batch(24)
    head, other = mf.LinearMaskingLoss(3, 3), copy.deepcopy(plain)
    head.load_state_dict(plain.state_dict(), strict=False)
    linear = head.linear
    loss = {
        "compiled": lambda: torch.compile(other, fullgraph=True, backend="aot_eager")(
            linear(features), target, checked
        ),
        "checkpointed": lambda: checkpoint(other, linear(features), target, checked, use_reentrant=False),
        "fused": lambda: other.fused(features, linear.weight, linear.bias, target, checked),
        "head": lambda: head(features, target, checked=checked),
        "compiled head": lambda: torch.compile(head, fullgraph=True, backend="aot_eager")(
            features, target, checked=checked
        ),
    }[way]()
    expected, leaves = plain(linear(features), target, checked), [features, *linear.parameters()]
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, leaves) for value in (loss, expected)))
    torch.testing.assert_close((head if "head" in way else other).checked, plain.checked)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("classes", [3, 120])
def test_a_gpus_way_gives_what_picking_the_rows_gives(classes, reduction, monkeypatch):
    logits, target, checked = batch(60, classes=classes)
    with torch.no_grad():
        logits[3], logits[7, checked[7] - 1] = torch.nan, -torch.inf

    def train():
        criterion, found = mf.MaskingLoss(masks.scattered_groups(classes, 3), reduction=reduction), []
        for rows in (slice(None), slice(0, None, 2), slice(8, None), slice(10, 40)):
            loss = criterion(logits[rows], target[rows], checked[rows])
            found += [loss, *torch.autograd.grad(loss.sum(), logits)]
        return found, snapshot(criterion)

    picked = train()
    monkeypatch.setattr(trusted, "as_array", lambda tensor: tensor)
    monkeypatch.setattr(mf.loss, "_is_eager", lambda tensor: False)
    torch.testing.assert_close(train(), picked, equal_nan=True)


def test_a_checkpointed_call_is_repeated_after_another_has_moved_the_temperature():
    logits, target, checked = batch(24)
    paired, unlabelled = checked.where(target != UNCHECKED, UNCHECKED), target.where(checked < 0, UNCHECKED)

    def gradient(call):
        criterion = mf.MaskingLoss(3)
        first, second = call(criterion, logits, target, paired), call(criterion, logits, unlabelled, checked)
        return first, second, torch.autograd.grad(first + second, logits)[0][paired < 0]

    found = gradient(lambda *arguments: checkpoint(*arguments, use_reentrant=False))
    torch.testing.assert_close(found, gradient(lambda criterion, *arguments: criterion(*arguments)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_class_weights_are_summed_in_the_dtype_of_the_loss(dtype):
    weight = torch.tensor([1, 300, 30_000], dtype=dtype)
    losses = (mf.MaskingLoss(3, weight=w)(*batch(60)) for w in (weight, weight.float()))
    torch.testing.assert_close(*losses)


def test_the_callers_labels_are_left_as_they_were():
    logits, target, checked = batch(12)
    mf.MaskingLoss(3)(logits, target := target.clone(), checked).backward()
    torch.testing.assert_close((target, checked), batch(12)[1:])
    assert target.untyped_storage().resizable()  # A view in NumPy would end that.


@pytest.mark.parametrize("progress", [0.0, 0.9])
def test_the_teacher_does_not_overrule_a_checked_row(progress):
    model, (inputs, target, checked) = nn.Linear(3, 3), batch(24)
    logits, known = model(inputs), checked != UNCHECKED
    plus = mf.MaskingPlus(model, 3)(logits, target, inputs, progress, checked=checked)
    plain = mf.MaskingLoss(3)(logits, target, checked)
    with_teacher, without = (torch.autograd.grad(loss, logits)[0] for loss in (plus, plain))
    torch.testing.assert_close(with_teacher[known], without[known])
    assert torch.allclose(with_teacher, without, atol=1e-6) == (progress == 0)


def test_bad_checked_labels_are_refused_by_name():
    criterion, (logits, target, checked) = mf.MaskingLoss(3), batch(12)
    for bad, words in [
        (checked.tolist(), "list"),
        (checked > 0, "bool"),
        (checked[:5], "[5]"),
        (1.0 * checked, "float"),
    ]:
        with raises_naming(ValueError, "checked", words):
            criterion(logits, target, bad)
    with raises_naming(IndexError, "checked class 7"):
        criterion(logits, target, checked.masked_fill(checked == 1, 7))
    with raises_naming(ValueError, "class numbers", "checked"):
        criterion(logits, logits.softmax(1), checked)
    assert not criterion.checked.any()


def test_a_checked_rows_given_label_is_held_to_the_losss_own_ignore_index():
    criterion, logits = mf.MaskingLoss(3, ignore_index=-1), torch.zeros(2, 3, requires_grad=True)
    with pytest.raises(IndexError, match="-100"):
        criterion(logits, torch.tensor([-100, 1]), torch.tensor([2, -1]))
