"""A small part of the accuracy suite: made-up data, with the right mask, a wrong one or none."""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import masking_fast as mf
from masking_fast.data.noise import corrupt, named_noise

sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.noise import cases, data, training

LEARNER = replace(training.LEARNERS["perceptron"], hidden=32, steps=400, rate=0.01)


@cache
def points(noise):
    return cases.with_noise(data.made_up(), noise, seed=0)


@cache
def cross_entropy(noise):
    return training.run(LEARNER, points(noise), F.cross_entropy, seed=0)[0]


def masking(noise, mask):
    criterion = mf.MaskingLoss(cases.mask(noise, mask))
    return training.run(LEARNER, points(noise), criterion, seed=0)


@pytest.mark.parametrize(
    ("noise", "mask"),
    [
        ("tridiagonal", "right"),
        ("tridiagonal", "none"),
        ("column", "right"),
        ("column", "unrelated"),
        ("pairs", "transposed"),
        ("sink", "half right"),
    ],
)
def test_most_of_the_accuracy_comes_back_and_no_class_is_lost(noise, mask):
    accuracy, by_class = masking(noise, mask)
    gap = cross_entropy("none") - cross_entropy(noise)
    assert accuracy - cross_entropy(noise) > (0.85 if mask == "right" else 0.5) * gap
    assert by_class.min() > 30


@pytest.mark.parametrize("mask", ["unrelated", "none"])
def test_clean_labels_lose_nothing(mask):
    assert masking("none", mask)[0] > cross_entropy("none") - 0.5


def test_a_rare_class_with_clean_labels_is_kept():
    tail, learner = data.made_up().long_tailed(), replace(LEARNER, steps=900)
    expected = training.run(learner, tail, F.cross_entropy, seed=0)[1]
    assert (training.run(learner, tail, mf.MaskingLoss(10), seed=0)[1] > expected - 15).all()


def test_the_right_mask_keeps_a_rare_class_whose_label_mostly_comes_from_others():
    tail, mask = data.made_up().long_tailed(), cases.mask("drawn 2", "right")
    runs = [
        training.run(
            training.LEARNERS["perceptron"],
            cases.with_noise(tail, "drawn 2", seed),
            mf.MaskingLoss(mask),
            seed,
        )
        for seed in range(3)
    ]
    assert sum(by_class[-1] for _, by_class in runs) / 3 > 15


def test_a_half_right_mask_does_not_keep_a_rare_class_from_being_learned():
    """Class 8 is learned late, and until then the mask's flips explain all the samples with its label."""
    tail = cases.with_noise(data.made_up().long_tailed(), "drawn 4", seed=0)
    criterion = mf.MaskingLoss(cases.mask("drawn 4", "half right"))
    assert training.run(training.LEARNERS["perceptron"], tail, criterion, seed=0)[1][8] > 15


def test_with_no_mask_a_rare_class_is_kept_whose_label_is_a_sink():
    """Nine in ten of the samples labelled 5 come from four larger classes."""
    tail = data.made_up().long_tailed()
    runs = [
        training.run(
            training.LEARNERS["perceptron"], cases.with_noise(tail, "drawn 1", seed), mf.MaskingLoss(10), seed
        )
        for seed in range(2)
    ]
    assert min(by_class[0] for _, by_class in runs) > 85  # Its largest source keeps its own samples.
    assert sum(by_class[5] for _, by_class in runs) / 2 > 15


@pytest.mark.parametrize("mask", [mf.Mask.block(100, 5), 100], ids=["right", "none"])
def test_a_weak_classifier_of_many_look_alikes_keeps_its_classes(mask):
    """Strong decay holds it back, and makes one large logit for each family cheaper than five."""
    clean, learner = data.made_up(classes=100, spread=0.7), training.Learner(0, 300, 256, 0.02, penalty=100)
    family = torch.arange(100).view(25, 4).T.flatten().argsort()  # The look-alikes become neighbours.
    true, noise = family[clean.true], named_noise("block", [*map(str, range(100))])
    noisy = replace(clean, true=true, given=corrupt(true, noise, 0), test_true=family[clean.test_true])
    expected = training.run(learner, noisy, F.cross_entropy, seed=0)[0]
    assert training.run(learner, noisy, mf.MaskingLoss(mask), seed=0)[0] > expected - 1
