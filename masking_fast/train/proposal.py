"""A mask from the data alone.

A model takes the labels that it has memorised for right ones. So each half of the samples is judged by a
`noisy` run on the other half.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load

from masking_fast.audit import outputs
from masking_fast.audit.findings import examine
from masking_fast.audit.shortlist import Shortlist
from masking_fast.data.dataset import Dataset, Split
from masking_fast.io.atomic import write_whole
from masking_fast.mask import Mask
from masking_fast.train import ranks
from masking_fast.train.classifier import Classifier
from masking_fast.train.experiment import Experiment
from masking_fast.train.folder import MASK
from masking_fast.train.loader import Loader
from masking_fast.train.results import subject_of
from masking_fast.train.self_audit import shortlist_of

FOLDER = "proposal"
_IN_USE = ".mask.csv"  # A continued run needs its own mask, whatever is done to the one on show.


class Proposal:
    """The proposal of the run in `out`."""

    def __init__(self, out: Path, experiment: Experiment) -> None:
        self.out, self.place, self.experiment = out, out / FOLDER, experiment

    def exists(self) -> bool:
        return ranks.on_main((self.place / _IN_USE).exists)

    def halves(self) -> list[tuple[Path, Dataset]]:
        """The folder and the data of each noisy run. The first trains on the second half."""
        return [
            (self.place / f"half-{number}", replace(self.experiment.dataset, train=seen))
            for number, seen in enumerate(reversed(self._parts), start=1)
        ]

    def make(self, models: list[bytes], loader: Loader) -> None:
        """From the saved models of the two runs."""
        run, listed = self.experiment, []
        for stored, judged in zip(models, self._parts, strict=True):
            model = run.card.build()
            model.load_state_dict(load(stored))
            classifier = Classifier(model, run.card, run.recipe.precision, run.recipe.batch_size)
            classifier.fuse_head()
            images = loader.pipeline(judged, run.recipe.image_size)
            listed.append(shortlist_of(classifier, images, judged.labels))
        everyone = Shortlist.join(listed).in_order(torch.from_numpy(np.concatenate(self._rows)))
        findings = examine(everyone, Mask.identity(run.dataset.classes), None, of_labels=True)
        subject = subject_of(run.task.given, run.dataset.classes, run.settings.data, "two noisy runs")
        ranks.on_main(lambda: outputs.save(findings, self.place, subject))
        ranks.on_main(lambda: findings.advice.mask.to_file(self.place / _IN_USE))

    def read(self, log: Callable[[str], None]) -> Mask:
        """The proposed mask. A copy goes to the run's folder, for review."""
        in_use, shown = self.place / _IN_USE, self.out / MASK

        def show() -> bool:
            if not shown.exists():
                write_whole(shown, in_use.read_bytes())
            return shown.read_bytes() == in_use.read_bytes()

        if ranks.on_main(show):
            log(f"the learned mask is in {shown}, and its evidence in {self.place / outputs.REPORT}")
        else:
            log(f"{shown} has been edited, which this run ignores: hand it to --mask in a new one")
        return ranks.on_main(lambda: Mask.from_file(in_use, self.experiment.dataset.classes))

    @cached_property
    def _rows(self) -> list[np.ndarray]:
        shuffled = np.random.default_rng(0).permutation(len(self.experiment.task.given))
        return [np.sort(rows) for rows in np.array_split(shuffled, 2)]

    @cached_property
    def _parts(self) -> list[Split]:
        return [self.experiment.task.given.select(rows.tolist()) for rows in self._rows]
