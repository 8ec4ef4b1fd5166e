"""The losses that the suite compares, and their scores over several seeds.

A method takes a new model and its data, and gives the `Step` that trains it.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

import masking_fast as mf
from benchmarks.noise import training

LOST, KEPT = 10, 30  # A class is lost if its accuracy is under 10% where cross-entropy's is over 30%.


def cross_entropy(model, data):
    return training.of_logits(F.cross_entropy)


def generalised_cross_entropy(model, data):
    return training.of_logits(training.generalised_cross_entropy)


def true_transition(model, data):
    return training.of_logits(training.true_transition(data))


def masking(mask):
    return lambda model, data: training.of_logits(mf.MaskingLoss(mask))


def masking_plus(mask):
    """Both views of a sample are the same, so its figures owe nothing to augmentation."""

    def method(model, data):
        criterion = mf.MaskingPlus(model, mask)
        return lambda model, inputs, labels, progress: criterion(model(inputs), labels, inputs, progress)

    return method


class Score(NamedTuple):
    accuracy: float
    by_class: Tensor

    def __str__(self):
        return f"{self.accuracy:.1f}"

    def lost_classes(self, plain):
        return int(((self.by_class < LOST) & (plain.by_class > KEPT)).sum())

    def beside(self, plain):
        """A table's cell, which says if any class was lost that cross-entropy's `plain` keeps."""
        return f"{self} ({lost} lost)" if (lost := self.lost_classes(plain)) else str(self)


def trained(learner, data, method, seed):
    model = learner.build(data, seed)
    return learner.train(model, data, method(model, data), seed)


def scorer(learner, draw, seeds):
    """A function from a method to its mean `Score`. `draw` gives a seed's data."""

    def score(method):
        runs = [training.recalls(trained(learner, data := draw(seed), method, seed), data) for seed in seeds]
        return Score(*(sum(column) / len(seeds) for column in zip(*runs, strict=True)))

    return score
