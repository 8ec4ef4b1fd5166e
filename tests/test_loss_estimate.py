"""Where `MaskingLoss` ends up when the classifier knows the true classes."""

import pytest
import torch
from kit import masks
from kit.training import distance, learned, noisy_batch, step, true_transition

import masking_fast as mf

MASK = mf.Mask.tridiagonal(10)
TRUTH = true_transition(MASK)
SAMPLES = 64_000


def fit(criterion, logits, target, batch=256):
    for pair in zip(logits.split(batch), target.split(batch), strict=True):
        step(criterion, *pair)
    return criterion


def fit_to(transition, mask=MASK, batch=256, **options):
    return fit(mf.MaskingLoss(mask, **options), *noisy_batch(transition, SAMPLES, margin=10.0), batch)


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
    assert distance(learned(fit_to(TRUTH, batch=32)), learned(fit_to(TRUTH, batch=512))) < 0.01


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
        float(fit_to((1 - leak) * TRUTH + leak / 10).transition().leak) for leak in (0.1, 1.0)
    )
    assert 0.02 < some <= all_random < 0.9


def test_data_overrules_the_mask_on_a_wider_support():
    truth = TRUTH.clone()
    truth[0] = 0.7 * truth[0] + 0.3 * torch.eye(10)[7]
    assert learned(fit_to(truth, support=mf.Mask.full(10)))[0, 7] > 0.2


def test_a_class_with_no_sample_keeps_its_prior_and_a_rare_one_learns():
    logits, target = noisy_batch(TRUTH, SAMPLES, margin=10.0)
    true = logits.argmax(1)
    kept = (true != 4) & ((true != 7) | (torch.arange(SAMPLES) % 10 == 0))
    start, end = mf.MaskingLoss(MASK), fit(mf.MaskingLoss(MASK), logits[kept], target[kept])
    row = MASK.indices()[0] == 4
    torch.testing.assert_close(
        end.transition().values[row], start.transition().values[row], rtol=0, atol=0.01
    )
    assert distance(learned(end)[7:8], TRUTH[7:8]) < 0.1
