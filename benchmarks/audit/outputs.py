"""Cross-validated outputs of a linear head: `python -m benchmarks.audit.outputs TABLES FEATURES`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import typer

from benchmarks.noise.data import label_tables, real
from benchmarks.noise.training import LEARNERS, of_logits
from masking_fast.data.noise import corrupt, named_noise

SETS = "worst", "cifar100n_25", "noisyag", "trec", "hausa"


def out_of_sample(data, folds=3, seed=0):
    learner = LEARNERS["features"]
    fold = torch.randperm(len(data.given), generator=torch.Generator().manual_seed(seed)) % folds
    logits = torch.empty(len(fold), data.classes)
    for judged in range(folds):
        seen = data.select(fold != judged)
        model = learner.train(learner.build(data, seed), seen, of_logits(F.cross_entropy), seed)
        logits[fold == judged] = model(data.inputs[fold == judged]).detach()
    return logits


def main(tables: Path, features: Path, out: Path = Path("build/audit")):
    out.mkdir(parents=True, exist_ok=True)
    sets = {name: real(name, tables, features) for name in SETS}
    cifar10, classes = sets["worst"], sorted(set(label_tables("worst", tables)[0]["true"]))
    for name in ("tridiagonal", "column"):
        sets[name] = replace(cifar10, given=corrupt(cifar10.true, named_noise(name, classes), 0))
    for name, data in sets.items():
        names = {} if name in SETS else {"classes": classes}
        np.savez(out / name, logits=out_of_sample(data), given=data.given, true=data.true, **names)


if __name__ == "__main__":
    typer.run(main)
