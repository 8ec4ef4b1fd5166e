"""Where `MaskingLoss` ends up when the classifier knows the true classes."""

import pytest
import torch
from kit import masks
from kit.training import distance, learned, noisy_batch, step, true_transition

import masking_fast as mf
from masking_fast.backends import rule

MASK = mf.Mask.tridiagonal(10)
TRUTH = true_transition(MASK)
SAMPLES = 64_000


def fit(criterion, logits, target, batch=256):
    for pair in zip(logits.split(batch), target.split(batch), strict=True):
        step(criterion, *pair)
    return criterion


def fit_to(noise, mask=MASK, batch=256, **options):
    return fit(mf.MaskingLoss(mask, **options), *noisy_batch(noise, SAMPLES, margin=10.0), batch)


@pytest.mark.parametrize("family", ["tridiagonal", "column", "block", "groups"])
def test_it_finds_uneven_noise_rates(family):
    mask = masks.FAMILIES[family](10)
    truth = true_transition(mask)
    assert distance(learned(fit_to(truth, mask)), truth) < 0.05


def test_clean_labels_lead_to_the_identity():
    criterion = fit_to(torch.eye(10))
    assert distance(learned(criterion), torch.eye(10)) < 0.05
    assert 0 < criterion.transition().leak < 0.02


def test_the_batch_size_hardly_matters():
    # Their last refreshes see other samples, and sampling alone puts two estimates about 0.015 apart.
    assert distance(learned(fit_to(TRUTH, batch=32)), learned(fit_to(TRUTH, batch=512))) < 0.02


def test_five_million_samples_still_follow_a_change():
    criterion, other = mf.MaskingLoss(MASK), 0.5 * TRUTH + 0.5 * torch.eye(10)
    for transition, passes in ((other, 50), (TRUTH, 30)):
        batch = noisy_batch(transition, SAMPLES, margin=10.0)
        for _ in range(passes):
            fit(criterion, *batch, batch=8000)
    assert distance(learned(criterion), TRUTH) < 0.02


def test_accumulated_calls_learn_what_one_large_batch_does():
    criterion = mf.MaskingLoss(MASK)

    def in_quarters(logits, target):
        return sum(map(criterion, logits.chunk(4), target.chunk(4)))

    fit(in_quarters, *noisy_batch(TRUTH, SAMPLES, margin=10.0))
    assert distance(learned(criterion), learned(fit_to(TRUTH))) < 0.01


def test_the_leak_grows_with_flips_off_the_mask_but_stays_bounded():
    some, all_random = (
        fit_to((1 - leak) * TRUTH + leak / 10, support=MASK).transition().leak for leak in (0.1, 1.0)
    )
    assert 0.02 < some <= all_random < 0.9


def test_data_overrules_a_mask_unless_it_is_the_support():
    truth = TRUTH.clone()
    truth[0] = 0.7 * truth[0] + 0.3 * torch.eye(10)[7]
    assert learned(fit_to(truth))[0, 7] > 0.2
    assert learned(fit_to(truth, support=MASK))[0, 7] < 0.02


def test_a_class_with_no_sample_keeps_its_prior_and_a_rare_one_learns():
    logits, target = noisy_batch(TRUTH, SAMPLES, margin=10.0)
    true = logits.argmax(1)
    kept = (true != 4) & ((true != 7) | (torch.arange(SAMPLES) % 10 == 0))
    end = fit(mf.MaskingLoss(MASK, transition=TRUTH.lerp(torch.eye(10), 0.5)), logits[kept], target[kept])
    assert distance(learned(end)[4:5], TRUTH.lerp(torch.eye(10), 0.5)[4:5]) < 0.01
    assert distance(learned(end)[7:8], TRUTH[7:8]) < 0.1


@pytest.mark.parametrize("classes", [10, list("abcdefghij")], ids=["count", "names"])
def test_with_no_mask_it_finds_the_flips(classes):
    truth = 0.7 * torch.eye(10) + 0.3 * torch.eye(10).roll(1, 1)
    criterion = fit_to(truth, classes)
    assert distance(learned(criterion), truth) < 0.03
    assert criterion.learned_mask() == mf.Mask.from_dense(truth > 0, classes)
    assert fit_to(torch.eye(10), classes).learned_mask() == mf.Mask.identity(classes)


def test_with_no_mask_it_finds_the_flips_of_a_thousand_classes():
    truth = 0.6 * torch.eye(1000) + 0.4 * torch.eye(1000).roll(1, 1)
    criterion = mf.MaskingLoss(1000)
    for seed in range(61):
        step(criterion, *noisy_batch(truth, 512, seed=seed, margin=14.0))
    assert distance(learned(criterion), truth) < 0.15
    found = criterion.learned_mask().to_dense()
    assert not (found & (truth == 0)).any()
    assert found.sum() > 1950


def test_too_many_classes_for_no_mask_are_refused():
    with pytest.raises(ValueError, match="at most 2,048 classes, got 100,000"):
        mf.MaskingLoss(100_000)


def test_a_contradicted_sparse_mask_falls_back_to_cross_entropy():
    stay = torch.eye(200)
    # A third of the flips are on the mask, as a classifier's own confusion would put them there.
    truth = 0.55 * stay + 0.3 * stay.roll(1, 1) + 0.15 * stay.roll(-1, 1)
    criterion = mf.MaskingLoss(mf.Mask.from_dense(stay.roll(-1, 1)))
    fit(criterion, *noisy_batch(truth, 16_384, margin=12.0))
    true, given = criterion.support.indices()
    assert criterion.transition().values[true == given].min() > 0.99


@pytest.mark.parametrize("classes", [100, 200], ids=["full support", "sparse"])
def test_an_unsure_classifier_of_many_classes_is_corrected_only_for_one_way_flips(classes):
    stay = torch.eye(classes)
    one_way, both_ways = stay.roll(1, 1), stay[torch.arange(classes) ^ 1]
    for flips, least, most in [(one_way, 0.2, 0.4), (both_ways, 0, 0.001)]:
        logits, target = noisy_batch(0.7 * stay + 0.3 * flips, 16_384, margin=12.0)
        criterion = fit(mf.MaskingLoss(mf.Mask.from_dense(flips)), logits / 5, target)
        assert least <= (learned(criterion) * flips).sum(1).mean() < most


def test_a_start_may_say_that_a_class_mostly_gets_another_label():
    truth = torch.eye(10)
    truth[0, :2] = torch.tensor([0.2, 0.8])
    assert distance(learned(fit_to(truth, transition=truth))[:1], truth[:1]) < 0.03


def test_refreshing_at_every_step_learns_the_same(monkeypatch):
    expected = learned(fit_to(TRUTH))
    monkeypatch.setattr(rule, "next_refresh", lambda last, nnz: last + 1)
    assert distance(learned(fit_to(TRUTH)), expected) < 0.02


def test_votes_are_moved_on_before_their_float32_sums_stop_growing():
    voters = 8192
    assert (rule.next_refresh(10**7, MASK.nnz) - 10**7) * voters <= 2**21


def test_the_mistakes_of_a_classifier_that_is_still_learning_are_not_taken_for_noise():
    criterion, generator = mf.MaskingLoss(10), torch.Generator().manual_seed(0)
    for sharpness in torch.linspace(1, 3.5, 200):
        logits = sharpness * torch.randn(256, 10, generator=generator)
        step(criterion, logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0])
    assert distance(learned(criterion), torch.eye(10)) < 0.03


def shifted(odds, by):
    return (torch.eye(10) + odds * torch.eye(10).roll(by, 1)) / (1 + odds)


def fit_unsure(criterion, truth, shares, samples=SAMPLES):
    """With a classifier that knows the classes but gives them only 0.6, so that the mask still counts."""
    generator = torch.Generator().manual_seed(0)
    true = torch.multinomial(shares, samples, replacement=True, generator=generator)
    given = torch.multinomial(truth[true], 1, generator=generator)[:, 0]
    return learned(fit(criterion, 2.6 * torch.eye(10)[true], given))


def test_a_rare_class_that_contradicts_the_mask_is_not_given_its_flips():
    truth, mask = shifted(0.6, 1), shifted(0.6, 1) > 0
    mask[7] = torch.isin(torch.arange(10), torch.tensor([2, 7]))
    truth[7] = 0.9 * truth[7] + 0.1 * torch.eye(10)[2]
    end = fit_unsure(mf.MaskingLoss(mf.Mask.from_dense(mask)), truth, 0.7 ** torch.arange(10))
    assert end[7, 2] < 0.12
    assert end[7, 8] > 0.24


def test_a_mask_does_not_explain_a_rare_label_away():
    truth, shares = shifted(0.6, -1), 0.65 ** torch.arange(10)
    truth[0] = 0.8 * torch.eye(10)[0] + 0.2 * torch.eye(10)[9]
    end = fit_unsure(mf.MaskingLoss(mf.Mask.from_dense(truth > 0)), truth, shares)
    assert shares[0] * end[0, 9] < (shares @ truth)[9]


def test_a_mask_that_has_renamed_the_classes_is_not_soon_believed_again():
    mask, even = mf.Mask.from_dense(shifted(1, 1) > 0), torch.ones(10)
    with_mask, with_none = mf.MaskingLoss(mask), mf.MaskingLoss(10)
    for criterion in (with_mask, with_none):
        fit_unsure(criterion, shifted(1.2, 1), even, 8000)
        fit_unsure(criterion, shifted(0.6, 1), even, 32_000)
    assert (learned(with_mask).diagonal() > learned(with_none).diagonal()).all()


def test_a_rare_output_that_has_learned_a_larger_class_is_not_confirmed():
    truth = torch.eye(10)
    truth[8, 7:9] = torch.tensor([0.43, 0.57])
    on_a_tail, on_even = (
        fit_unsure(mf.MaskingLoss(10), truth, shares)[8, 7]
        for shares in (0.8 ** torch.arange(10), torch.ones(10))
    )
    assert on_a_tail < 0.2 < 0.3 < on_even
