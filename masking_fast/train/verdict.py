"""`--compare`: a run against cross-entropy, on the same held-out samples."""

import json
import math
from pathlib import Path

import torch
from torch import Tensor

from masking_fast.data.dataset import Dataset, Split
from masking_fast.io.answers import UNCHECKED, read_checked
from masking_fast.io.atomic import write_whole
from masking_fast.train import ranks
from masking_fast.train.device_model import Classifier
from masking_fast.train.folder import COMPARISON
from masking_fast.train.loader import Loader
from masking_fast.train.methods import method_class
from masking_fast.train.settings import Settings
from masking_fast.train.weights import load_run

FORMAT_VERSION = 1
Z = 1.959964  # for 95%


def paired_interval(first: Tensor, second: Tensor) -> tuple[float, float]:
    """For the difference of two accuracies, from which samples each got right.

    It is Bonett and Price's: Wald's interval, with one more sample that each model alone gets right.
    """
    count = len(first) + 2
    wins, losses = (int((first & ~second).sum()) + 1) / count, (int((second & ~first).sum()) + 1) / count
    reach = Z * math.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return max(wins - losses - reach, -1), min(wins - losses + reach, 1)


def compare(run: Path, baseline: Path, dataset: Dataset, settings: Settings, loader: Loader) -> list[str]:
    """Write the comparison into `run`, and return it in words. `settings` hold the runs' recipe."""
    split = _judge(dataset, settings)
    noisy = dataset.parted and split is dataset.test and settings.noise is None
    source = (
        f" of {split.list_file}" if split.list_file and not (dataset.parted and split is dataset.test) else ""
    )
    if noisy and settings.checked and (checked := _checked_part(dataset, Path(settings.checked))):
        split, noisy, source = checked, False, f" that are checked in {settings.checked}"
    images = loader.pipeline(split, settings.image_size or 0)

    def right(folder: Path) -> Tensor:
        classifier = Classifier(*load_run(folder), settings.precision or "fp32", settings.batch_size or 1)
        classifier.fuse_head()
        batches = classifier.predictions(images, range(len(split)))
        return torch.cat([logits.argmax(1) for _, logits in batches]) == split.labels

    ours, theirs = ranks.on_main(lambda: (right(run), right(baseline)))
    accuracy, other = (int(each.sum()) / len(split) for each in (ours, theirs))
    low, high = paired_interval(ours, theirs)
    figures = {
        "format_version": FORMAT_VERSION,
        "samples": len(split),
        "labels_as_noisy_as_training": noisy,
        "accuracy": accuracy,
        "cross_entropy_accuracy": other,
        "difference": accuracy - other,
        "low": low,
        "high": high,
    }
    ranks.on_main(lambda: write_whole(run / COMPARISON, (json.dumps(figures, indent=2) + "\n").encode()))
    better = f"{settings.method if low > 0 else 'cross-entropy'} is the better"
    lines = [
        f"on {len(split):,} held-out samples{source}: "
        f"{settings.method} {accuracy:.1%}, cross-entropy {other:.1%}",
        f"difference {100 * (accuracy - other):+.1f} points, "
        f"95% interval {100 * low:+.1f} to {100 * high:+.1f}: "
        + ("it holds zero, so these samples show no difference" if low <= 0 <= high else better),
    ]
    if noisy:
        lines.append(
            "note: those labels are as noisy as the rest, so a model loses for each one that it corrects. "
            "For a fair verdict, add a test split of checked labels, or list held-out samples in --checked"
        )
    return lines


def _checked_part(dataset: Dataset, file: Path) -> Split | None:
    """The held-out samples that the file has checked, with their true classes. No model has seen those."""
    test = dataset.test
    true = read_checked(file, [*test.names, *dataset.names() - {*test.names}], dataset.classes)[: len(test)]
    rows = (true != UNCHECKED).nonzero()[:, 0].tolist()
    return test.relabelled(true).select(rows) if rows else None


def _judge(dataset: Dataset, settings: Settings) -> Split:
    """The test split, unless only another one that is not trained on is named as clean."""
    splits = [dataset.test, dataset.validation]
    learned = settings.method == "clean" or (
        settings.clean_train and method_class(settings.method).takes_checked
    )
    if dataset.parted and dataset.clean and not learned:
        splits += [dataset.clean] * {*dataset.clean.names}.isdisjoint(dataset.train.names)
    clean = (split for split in splits if split and Path(split.list_file).name.lower().startswith("clean_"))
    return next(clean, dataset.test)
