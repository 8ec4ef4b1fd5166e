"""The data sets of the suite: made-up points, and saved features with real noisy labels."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

CROWD_SETS = ("worst", "cifar100n_25", "noisyag")
REAL_SETS = (*CROWD_SETS, "aggregate", "random1", "trec", "hausa")
CIFAR10N = ("worst", "aggregate", "random1")
TAIL = 50  # In a long-tailed set, the largest class is this many times the smallest.


@dataclass(frozen=True)
class Data:
    inputs: Tensor
    given: Tensor
    true: Tensor
    test_inputs: Tensor
    test_true: Tensor

    @property
    def classes(self) -> int:
        return int(self.true.max()) + 1

    def select(self, rows: Tensor) -> "Data":
        return replace(self, inputs=self.inputs[rows], given=self.given[rows], true=self.true[rows])

    def long_tailed(self) -> "Data":
        """Thins the training classes geometrically. The test set stays even."""
        share = TAIL ** -torch.linspace(0, 1, self.classes)
        draws = torch.rand(len(self.true), generator=torch.Generator().manual_seed(0))
        return self.select(draws < share[self.true])

    def counted_transition(self) -> Tensor:
        counts = (self.true * self.classes + self.given).bincount(minlength=self.classes**2)
        return torch.nn.functional.normalize(counts.view(self.classes, -1).float(), p=1, dim=1)


def made_up(samples: int = 30_000, classes: int = 10, spread: float = 1.0) -> Data:
    """Each class is three Gaussian clusters in 32 dimensions. A class overlaps the others of its family,
    which is its number modulo 4, and some classes are wider than others."""
    generator = torch.Generator().manual_seed(0)
    families, own, clusters = (
        torch.randn(*shape, 32, generator=generator) for shape in [(4, 1), (classes, 1), (classes, 3)]
    )
    centres = 0.5 * families[torch.arange(classes) % 4] + 0.3 * own + 0.3 * clusters
    width = spread * (0.8 + 0.4 * torch.rand(classes, 1, generator=generator))

    def draw(count: int) -> tuple[Tensor, Tensor]:
        true, cluster = torch.arange(count) % classes, torch.randint(3, (count,), generator=generator)
        return centres[true, cluster] + width[true] * torch.randn(count, 32, generator=generator), true

    inputs, true = draw(samples)
    return Data(inputs, true, true, *draw(10_000))


def real(name: str, tables: Path, features: Path) -> Data:
    """One of `REAL_SETS`. `tables` holds cifar10n.csv.gz and real_noise/, and `features` is the folder
    that `python -m benchmarks.noise.features` filled."""
    train, test = label_tables(name, tables)
    stem = "cifar10" if name in CIFAR10N else name
    inputs, test_inputs = (
        torch.from_numpy(np.load(features / f"{stem}-{part}.npy")).float() for part in ("train", "test")
    )
    centre = inputs.mean(0)
    length = (inputs - centre).norm(dim=1).mean()
    names = pd.Index(sorted(set(train["true"])))
    given, true, test_true = (
        torch.tensor(names.get_indexer(column)) for column in (train["given"], train["true"], test["true"])
    )
    return Data((inputs - centre) / length, given, true, (test_inputs - centre) / length, test_true)


def label_tables(name: str, tables: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The training rows, with `given` and `true`, and the test rows, with `true`."""
    if name in CIFAR10N:
        train = pd.read_csv(tables / "cifar10n.csv.gz").rename(columns={"clean": "true", name: "given"})
        test = [(f"test/{c}/{n:04}.jpg", c) for c in sorted(set(train["true"])) for n in range(1000)]
        return train, pd.DataFrame(test, columns=["path", "true"])
    train, test = (pd.read_csv(tables / "real_noise" / name / f"{part}.csv.gz") for part in ("train", "test"))
    return train[train["given_in_25"] == 1] if "given_in_25" in train else train, test
