"""Out-of-sample scores.

A model takes the labels that it has memorised for right ones. So each half of the samples is judged by a
`noisy` run on the other half.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import load
from torch import nn

from masking_fast.audit.shortlist import Shortlist
from masking_fast.data.dataset import Dataset, Split
from masking_fast.train.device_model import Classifier
from masking_fast.train.experiment import Experiment, Result
from masking_fast.train.loader import Loader
from masking_fast.train.models import LINEAR
from masking_fast.train.self_audit import shortlist_of

LEAST_SAMPLES = 20
# A run has memorised its labels if it gets held-out ones wrong this many times as often, and enough to tell:
# this number or, of a small test split, this share.
MEMORISED_RATIO, LEAST_ERRORS, LEAST_SHARE = 4, 10, 0.1


def wanted(experiment: Experiment, result: Result) -> bool:
    """They double the time of a run. And until a network memorises its labels, it finds the wrong ones better
    than networks that have half of its data."""
    if (asked := experiment.settings.cross_validate) is None:
        asked = experiment.recipe.model == LINEAR or _has_memorised(result)
    return asked and len(experiment.split) >= LEAST_SAMPLES


def _has_memorised(result: Result) -> bool:
    error = 1 - result.metrics["test_accuracy"]
    telling = min(LEAST_ERRORS / result.metrics["test_size"], LEAST_SHARE)
    return error >= max(MEMORISED_RATIO * result.findings.disagreement, telling)


class Halves:
    def __init__(self, experiment: Experiment, split: Split) -> None:
        shuffled = np.random.default_rng(0).permutation(len(split))
        self.experiment, self.rows = experiment, [np.sort(rows) for rows in np.array_split(shuffled, 2)]
        self.parts = [split.select(rows.tolist()) for rows in self.rows]

    def datasets(self) -> list[Dataset]:
        """What each judge trains on. The first judges the first half, so it trains on the second."""
        return [replace(self.experiment.dataset, train=seen) for seen in reversed(self.parts)]

    def train_and_score(self, loader: Loader) -> Shortlist:
        """The judges are not saved. They start from no earlier run, which may have seen what they judge."""
        settings = replace(self.experiment.settings.as_noisy(), init=None, noise=None, tracker=())
        datasets = (replace(data, test=data.test.select([0]), validation=None) for data in self.datasets())
        return self._score((Experiment(data, settings).run(loader).model for data in datasets), loader)

    def score_saved(self, models: list[bytes], loader: Loader) -> Shortlist:
        def built(stored: bytes) -> nn.Module:
            model = self.experiment.card.build()
            model.load_state_dict(load(stored))
            return model

        return self._score(map(built, models), loader)

    def _score(self, models: Iterable[nn.Module], loader: Loader) -> Shortlist:
        run, listed = self.experiment, []
        for model, judged in zip(models, self.parts, strict=True):
            classifier = Classifier(model, run.card, run.recipe.precision, run.recipe.batch_size)
            classifier.fuse_head()
            listed.append(
                shortlist_of(classifier, loader.pipeline(judged, run.recipe.image_size), judged.labels)
            )
        return Shortlist.join(listed).in_order(torch.from_numpy(np.concatenate(self.rows)))
