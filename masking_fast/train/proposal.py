"""A mask from the data alone.

A model takes the labels that it has memorised for right ones. So each half of the samples is judged by a
`noisy` run on the other half.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load

from masking_fast.audit import outputs
from masking_fast.audit.findings import examine
from masking_fast.audit.shortlist import Shortlist
from masking_fast.data.dataset import Dataset
from masking_fast.io.files import write_whole
from masking_fast.mask import Mask
from masking_fast.train import ranks
from masking_fast.train.classifier import Classifier
from masking_fast.train.experiment import Experiment
from masking_fast.train.findings import shortlist_of
from masking_fast.train.folder import MASK
from masking_fast.train.loader import Loader
from masking_fast.train.outputs import subject_of

FOLDER = "proposal"
_IN_USE = ".mask.csv"  # A continued run needs its own mask, whatever is done to the one on show.


def learned_mask(
    out: Path, run: Experiment, loader: Loader, noisy_model: Callable[[Path, Dataset], bytes]
) -> Mask:
    """`noisy_model` makes or finds a noisy run in a folder, and gives its saved model."""
    place, classes, log = out / FOLDER, run.dataset.classes, loader.progress.console.print
    if not ranks.on_main((place / _IN_USE).exists):
        log(f"no mask is named, so two noisy runs in {place} propose one")
        _propose(place, run, loader, noisy_model)
    mask = ranks.on_main(lambda: Mask.from_file(place / _IN_USE, classes))

    def show() -> bool:
        content = (place / _IN_USE).read_bytes()
        if not (out / MASK).exists():
            write_whole(out / MASK, content)
        return (out / MASK).read_bytes() == content

    if ranks.on_main(show):
        log(f"the learned mask is in {out / MASK}, and its evidence in {place / outputs.REPORT}")
    else:
        log(f"{out / MASK} has been edited, which this run ignores: hand it to --mask in a new one")
    return mask


def _propose(
    place: Path, run: Experiment, loader: Loader, noisy_model: Callable[[Path, Dataset], bytes]
) -> None:
    split, recipe = run.split, run.recipe
    halves = [np.sort(rows) for rows in np.array_split(np.random.default_rng(0).permutation(len(split)), 2)]
    parts, listed = [split.select(rows.tolist()) for rows in halves], []
    for number, (judged, seen) in enumerate([parts, parts[::-1]], start=1):
        model = run.card.build()
        model.load_state_dict(load(noisy_model(place / f"half-{number}", replace(run.dataset, train=seen))))
        classifier = Classifier(model, run.card, recipe.precision, recipe.batch_size)
        classifier.fuse_head(0)
        listed.append(shortlist_of(classifier, loader.pipeline(judged, recipe.image_size), judged.labels))
    everyone = Shortlist.join(listed).in_order(torch.from_numpy(np.concatenate(halves)))
    findings = examine(everyone, Mask.identity(run.dataset.classes), None, of_labels=True)

    def save() -> None:
        outputs.save(
            findings, place, subject_of(split, run.dataset.classes, run.settings.data, "two noisy runs")
        )
        findings.advice.mask.to_file(place / _IN_USE)

    ranks.on_main(save)
