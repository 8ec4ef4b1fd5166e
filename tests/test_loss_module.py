"""`MaskingLoss` as a module: its value, its state and its arguments."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from kit.compare import assert_same_bits
from kit.errors import raises_naming
from kit.training import assert_learned_the_same, learned, noisy_batch, snapshot, step, true_transition
from safetensors.torch import load_file, save_file

import masking_fast as mf
from masking_fast.ops import posterior

MASK = mf.Mask.tridiagonal(10)
TRUTH = true_transition(MASK)
BATCH = noisy_batch(TRUTH)


@pytest.fixture
def trained():
    criterion = mf.MaskingLoss(MASK)
    for seed in range(1, 4):
        step(criterion, *noisy_batch(TRUTH, seed=seed))
    return criterion


def forward_corrected(transition, **options):
    return lambda logits, target: F.cross_entropy((logits.softmax(1) @ transition).log(), target, **options)


def assert_continues_alike(restored, original):
    assert_same_bits(step(restored, *BATCH), step(original, *BATCH))
    assert_same_bits(snapshot(restored), snapshot(original))


def test_it_has_no_parameters_and_no_index_buffers():
    criterion = mf.MaskingLoss(mf.Mask.tridiagonal(1000))
    assert not list(criterion.parameters())
    assert any(buffer.is_floating_point() for buffer in criterion.buffers())
    assert all(buffer.is_floating_point() or buffer.numel() < 100 for buffer in criterion.buffers())


def test_the_start():
    transition = mf.MaskingLoss(MASK).transition()
    assert isinstance(transition, mf.Transition)
    assert transition.support == mf.Mask.full(10)
    assert transition.on(MASK).values.all()
    assert float(transition.leak) == pytest.approx(0.02)
    dense = transition.to_dense()
    torch.testing.assert_close(dense.flatten(), 0.98 * transition.values + 0.002)
    torch.testing.assert_close(dense.sum(1), torch.ones(10))
    assert dense.argmax(1).tolist() == list(range(10))


def test_a_transition_that_was_read_does_not_change_later(trained):
    transition = trained.transition()
    before = transition.to_dense()
    step(trained, *BATCH)
    assert_same_bits(transition.to_dense(), before)


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"weight": torch.arange(10.0), "ignore_index": 3, "label_smoothing": 0.1}],
    ids=["plain", "rows", "all"],
)
def test_the_loss_is_that_of_the_given_labels_under_the_current_transition(backend, options):
    criterion = mf.MaskingLoss(MASK, **options).to(backend.device)
    for _ in range(3):
        expected = step(forward_corrected(learned(criterion), **options), *BATCH)
        actual = step(criterion, *noisy_batch(TRUTH, device=backend.device))
        torch.testing.assert_close(actual, expected, check_device=False)


def test_a_fixed_transition_is_exactly_forward_correction():
    criterion = mf.MaskingLoss(mf.Mask.full(10), transition=TRUTH, learn=False)
    assert float(criterion.transition().leak) == 0
    torch.testing.assert_close(learned(criterion), TRUTH)
    torch.testing.assert_close(step(criterion, *BATCH), step(forward_corrected(TRUTH), *BATCH))


def test_a_start_value_is_used_and_then_improved():
    criterion = mf.MaskingLoss(MASK, transition=TRUTH)
    start = criterion.transition().values
    torch.testing.assert_close(start, TRUTH.flatten(), rtol=0, atol=1e-3)
    step(criterion, *BATCH)
    assert not torch.equal(criterion.transition().values, start)


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("support", [None, MASK], ids=["full", "sparse"])
def test_float64_with_the_kernels_votes_is_as_without_them(support, offset):
    def train():
        criterion, found = mf.MaskingLoss(MASK, support=support), []
        for seed, scale in enumerate([1, 1, 3, 1, 1, torch.inf]):
            logits, target = noisy_batch(TRUTH, seed=seed)
            target[: seed % 2] = -100
            if seed == 5:  # It meets the step that the last batch has planned.
                criterion.columns.data.mul_(0.5)
            found += step(criterion, logits.double() + offset, target, scale=scale)
        assert not found[-1][0].any()
        return found[:-1], snapshot(criterion)

    with mf.backend("reference"):
        expected = train()
    torch.testing.assert_close(train(), expected, rtol=2e-5, atol=1e-6)


def test_float64_logits_give_a_float64_loss_and_still_teach(trained):
    twin = copy.deepcopy(trained)
    loss, _ = step(trained, BATCH[0].double(), BATCH[1])
    assert loss.dtype == torch.float64
    torch.testing.assert_close(loss.float(), step(twin, *BATCH)[0])
    assert_learned_the_same(trained, twin)


def test_the_structure_term_takes_its_tempering_from_the_widest_row_of_the_mask():
    mask, support = mf.Mask.block(10, 5) | MASK, mf.Mask.full(10)
    criterion = mf.MaskingLoss(mask, support=support, structure_weight=0.5)
    transition = criterion.transition()
    options = {"support": support, "leak": transition.leak, "alpha": 1 / 24, "beta": 1 / 240}
    expected = mf.masking_loss(*BATCH, transition.values.log(), mask, structure_weight=0.5, **options)
    torch.testing.assert_close(criterion(*BATCH), expected)


@pytest.mark.parametrize("rows", [0, 4, 6, 30])
def test_the_posterior_of_repeated_ignored_and_impossible_labels(rows):
    transition = true_transition(mf.Mask.tridiagonal(6)).float()
    criterion = mf.MaskingLoss(mf.Mask.tridiagonal(6), transition=transition, learn=False, ignore_index=2)
    logits = torch.randn(30, 6, generator=torch.Generator().manual_seed(0))
    target = torch.tensor([5, 5, 2, 0, 1, 3] * 5)
    logits[3, :2] = -torch.inf
    columns = transition.T[target]
    columns[3] = columns[target == 2] = 1
    joint = logits.softmax(1) * columns
    actual = criterion.posterior(logits[:rows], target[:rows])
    torch.testing.assert_close(actual, (joint / joint.sum(1, keepdim=True))[:rows])


@pytest.mark.parametrize("ignore_index", [-100, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("table", ["sources", "dense", "none"])
def test_the_posterior_of_many_classes(table, dtype, ignore_index, monkeypatch):
    if table == "none":
        monkeypatch.setattr(posterior, "MOST_KEPT_CELLS", 0)
    mask = mf.Mask.tridiagonal(256) if table == "sources" else mf.Mask.column(256, [3, 5])
    criterion = mf.MaskingLoss(mask, ignore_index=ignore_index)
    logits, target = noisy_batch(torch.eye(256), 70, margin=2)
    logits, columns = logits.to(dtype), learned(criterion).T
    for first in ([0, 3, 255], [ignore_index, 3, 3]):
        target[:3] = torch.tensor(first)
        terms = columns[target].log().where(target[:, None] != ignore_index, 0)
        leaf = logits.clone().requires_grad_()
        expected, found = (leaf + terms).softmax(1), criterion.posterior(leaf, target)
        for actual in (found, *(criterion.posterior(x, target) for x in (logits, logits.T.contiguous().T))):
            torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-9)
        slopes = (torch.autograd.grad(x[:, 3].sum(), leaf)[0].to(dtype) for x in (found, expected))
        torch.testing.assert_close(*slopes, rtol=0.01, atol=1e-6)
    for stray in (-1, 256):
        with raises_naming(IndexError, "target", str(stray)):
            criterion.posterior(logits, torch.full_like(target, stray))


@pytest.mark.parametrize(
    "change",
    [
        lambda criterion: step(criterion, *BATCH),
        lambda criterion: criterion.load_state_dict(mf.MaskingLoss(MASK).state_dict()),
        lambda criterion: criterion.reset_parameters(),
        lambda criterion: criterion.columns.data.fill_(0.1),
        lambda criterion: criterion.leak.data.fill_(0.2),
        lambda criterion: setattr(criterion, "columns", torch.full((100,), 0.1)),
        lambda criterion: setattr(criterion, "ignore_index", 3),
    ],
    ids=["refresh", "load", "reset", "columns", "leak", "assigned", "ignore_index"],
)
def test_the_posterior_follows_each_change(trained, change):
    with torch.inference_mode():
        before = trained.posterior(*BATCH)
    change(trained)
    assert_same_bits(after := trained.posterior(*BATCH), copy.deepcopy(trained).posterior(*BATCH))
    assert not torch.equal(after, before)


def test_the_posterior_of_a_sparse_support_under_vmap():
    criterion, (logits, target) = mf.MaskingLoss(MASK, support=MASK), BATCH
    found = torch.func.vmap(criterion.posterior)(logits, target)
    torch.testing.assert_close(found, criterion.posterior(logits, target))


def test_the_posterior_is_bayes_rule(trained):
    logits, target = BATCH
    joint = logits.softmax(1) * learned(trained).T[target]
    before = snapshot(trained)
    torch.testing.assert_close(trained.posterior(logits, target), joint / joint.sum(1, keepdim=True))
    assert_same_bits(snapshot(trained), before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_state_keeps_every_bit_through_a_cast_of_the_model(trained, dtype):
    twin = copy.deepcopy(trained)
    torch.nn.Sequential(twin).to(dtype)
    assert_same_bits(snapshot(twin), snapshot(trained))
    assert_continues_alike(twin, trained)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_independent_and_continues_alike(trained, duplicate):
    before = snapshot(trained)
    step(duplicate(trained), *BATCH)
    assert_same_bits(snapshot(trained), before)
    assert_continues_alike(duplicate(trained), trained)


def test_the_state_survives_safetensors(trained, tmp_path):
    save_file(trained.state_dict(), tmp_path / "state.safetensors")
    restored = mf.MaskingLoss(mf.Mask.tridiagonal(10))
    restored(*BATCH)  # Whatever this call caches must not outlive the load.
    restored.load_state_dict(load_file(tmp_path / "state.safetensors"))
    assert_continues_alike(restored, trained)


def test_the_state_loads_as_part_of_a_model(trained, tmp_path):
    torch.save(torch.nn.ModuleDict({"criterion": trained}).state_dict(), tmp_path / "model.pt")
    restored = torch.nn.ModuleDict({"criterion": mf.MaskingLoss(MASK)})
    restored.load_state_dict(torch.load(tmp_path / "model.pt", weights_only=True))
    assert_continues_alike(restored["criterion"], trained)


@pytest.mark.parametrize("other", [mf.Mask.column(10, [4]), MASK], ids=["same-size", "other-size"])
def test_another_mask_s_state_is_refused_and_leaves_no_trace(other):
    source, criterion = mf.MaskingLoss(other), mf.MaskingLoss(mf.Mask.column(10, [3]))
    step(source, *BATCH)
    before = snapshot(criterion)
    with raises_naming((ValueError, RuntimeError), "mask"):
        criterion.load_state_dict(source.state_dict())
    assert_same_bits(snapshot(criterion), before)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"transition": TRUTH.T}, ["transition", "column"]),
        ({"transition": 2 * TRUTH}, ["transition", "sum", "2"]),
        ({"transition": 2 * TRUTH - torch.eye(10) * 2 + torch.eye(10).flip(0)}, ["transition", "negative"]),
        ({"transition": TRUTH * torch.nan}, ["transition", "nan"]),
        ({"transition": torch.full((10, 10), 0.1), "support": MASK}, ["transition", "support"]),
        ({"transition": torch.eye(9)}, ["transition", "9", "10"]),
        ({"support": mf.Mask.identity(10)}, ["support", "mask"]),
        ({"weight": torch.ones(9)}, ["weight", "9"]),
        ({"reduction": "average"}, ["reduction", "average"]),
        ({"label_smoothing": 1.5}, ["label_smoothing", "1.5"]),
    ],
    ids=lambda value: "-".join(value),
)
def test_bad_arguments(options, words):
    with raises_naming(ValueError, *words):
        mf.MaskingLoss(MASK, **options)


def test_a_bad_batch_raises_and_leaves_no_trace(trained):
    logits, target = BATCH
    before = snapshot(trained)
    for call in (trained, trained.posterior):
        with raises_naming(IndexError, "target", "17"):
            call(logits, torch.full_like(target, 17))
        with raises_naming(ValueError, "logits", "9", "10"):
            call(logits[:, :9], target)
    assert_same_bits(snapshot(trained), before)


def test_class_weights_follow_the_logits_to_their_device_and_stay():
    criterion = mf.MaskingLoss(mf.Mask.tridiagonal(10), weight=torch.ones(10))
    criterion(torch.zeros(2, 10, device="meta"), torch.zeros(2, dtype=torch.int64, device="meta"))
    assert criterion.weight.is_meta


def test_the_smoothing_of_soft_targets_is_not_learned_as_noise():
    # timm's Mixup smooths by default. Learned, that would put 0.09 off the diagonal.
    criterion = mf.MaskingLoss(10)
    for seed in range(16):
        logits, labels = noisy_batch(torch.eye(10), 256, seed=seed, margin=12)
        step(criterion, logits, 0.9 * F.one_hot(labels, 10) + 0.01)
    assert learned(criterion).diagonal().min() > 0.99


def test_a_file_name_is_not_a_mask():
    with pytest.raises(ValueError, match=r"see Mask\.from_file"):
        mf.MaskingLoss("learned.csv")
